"""Synthetic slides of tumor, stroma and fat. They resemble H&E only enough to exercise the tools."""

from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import tifffile

from hilum.io.masks import write_outlines
from hilum.io.tables import write_table

CLASSES = {"Tumor": 1, "Stroma": 2, "Fat": 3}
COLORS = {"Tumor": (200, 0, 0), "Stroma": (150, 200, 150), "Fat": (255, 200, 0)}

_BACKGROUND_COLOR = np.array([243, 243, 245])
_EOSIN_COLOR = np.array([226, 140, 185])
_NUCLEUS_COLOR = np.array([70, 35, 120])
_CYTOPLASM_COLOR = np.array([175, 115, 190])
_FAT_CELL_MICRONS = 55
_ANNOTATION_GAP_MICRONS = 12  # the unlabeled band along each class boundary


class SyntheticSlide(NamedTuple):
    """An image and its ground truth."""

    pixels: np.ndarray  # (H, W, 3) uint8
    labels: np.ndarray  # (H, W) values of CLASSES, and 0 on the background


def _blend_colors(base_color: np.ndarray, top_color: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Alpha-blend two RGB colors or images by an (H, W) opacity, which is clipped to 0..1."""
    difference = (top_color - base_color).astype(np.float32)
    return base_color.astype(np.float32) + difference * opacity.clip(0, 1)[..., None]


def _draw_fat_membranes(rng: np.random.Generator, width: int, height: int, mpp: float) -> np.ndarray:
    """Return the (H, W) opacity of the edges of a random Voronoi diagram."""
    is_not_seed = rng.random((height, width), np.float32) > (mpp / _FAT_CELL_MICRONS) ** 2
    _, cell_ids = cv2.distanceTransformWithLabels(is_not_seed.view(np.uint8), cv2.DIST_L2, 5)
    gradient = cv2.morphologyEx(cell_ids.astype(np.float32), cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    return np.where(gradient > 0, min(2 / mpp, 1) * 0.6, 0.0)


def draw_slide(rng: np.random.Generator, width: int, height: int, mpp: float) -> SyntheticSlide:
    """Draw an elliptical tissue section on a slide of `width` x `height` pixels, at `mpp` microns per pixel."""

    def sample_noise(scale_microns: float, aspect_ratio: float = 1) -> np.ndarray:
        """Return (H, W) smooth Gaussian noise."""
        shape = round(height * mpp / scale_microns) + 2, round(width * mpp / scale_microns / aspect_ratio) + 2
        return cv2.resize(rng.standard_normal(shape, np.float32), (width, height), interpolation=cv2.INTER_CUBIC)

    ys, xs = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    is_tissue = np.hypot(ys, xs) + 0.05 * sample_noise(200) < 0.8
    class_noise = sample_noise(250) + 0.15 * sample_noise(50)
    stroma_threshold, tumor_threshold = np.quantile(class_noise[is_tissue][::50], [0.25, 0.65])
    labels = np.select(
        [~is_tissue, class_noise > tumor_threshold, class_noise > stroma_threshold],
        [0, CLASSES["Tumor"], CLASSES["Stroma"]],
        CLASSES["Fat"],
    ).astype(np.uint8)

    membranes = _draw_fat_membranes(rng, width, height, mpp)
    nuclei = sample_noise(5)
    fibers = _blend_colors(_EOSIN_COLOR, _BACKGROUND_COLOR, 0.3 + 0.25 * sample_noise(3, aspect_ratio=8))
    textures = {
        "Tumor": _blend_colors(_CYTOPLASM_COLOR, _NUCLEUS_COLOR, 3 * nuclei),
        "Stroma": _blend_colors(fibers, _NUCLEUS_COLOR, 3 * (nuclei - 1.9)),
        "Fat": _blend_colors(_BACKGROUND_COLOR, _EOSIN_COLOR, membranes),
    }
    class_masks = [labels[..., None] == CLASSES[name] for name in textures]
    pixels = np.select(class_masks, list(textures.values()), _BACKGROUND_COLOR.astype(np.float32))
    stain_gains = rng.uniform(0.85, 1.15, 3)
    pixels = _BACKGROUND_COLOR + (pixels - _BACKGROUND_COLOR) * stain_gains + sample_noise(mpp)[..., None]
    return SyntheticSlide(pixels.clip(0, 255).astype(np.uint8), labels)


def write_slide(
    path: Path, pixels: np.ndarray, mpp: float | None, downsamples: tuple[int, ...] = (1, 4), **tiff_options: Any
) -> None:
    """Write a tiled pyramidal TIFF that OpenSlide can open too.

    Args:
        path: The file to write.
        pixels: (H, W, 3) uint8 level 0.
        mpp: The microns per pixel to record, or None to record none.
        downsamples: The downsample factor of each level.
        **tiff_options: Override the arguments of `tifffile.TiffWriter.write`.
    """
    height, width = pixels.shape[:2]
    with tifffile.TiffWriter(path) as tiff:
        for factor in downsamples:
            cropped_pixels = pixels[: height - height % factor, : width - width % factor]
            level = cv2.resize(cropped_pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
            options: dict[str, Any] = {
                "tile": (256, 256),
                "compression": "jpeg",
                "photometric": "rgb",
                "metadata": None,
            }
            if mpp:
                options |= {"resolution": (1e4 / mpp / factor,) * 2, "resolutionunit": "centimeter"}
            tiff.write(level, subfiletype=int(factor > 1), **(options | tiff_options))


def write_cohort(directory: Path, slide_count: int = 8, width: int = 1200, mpp: float = 1.0, seed: int = 0) -> Path:
    """Write 4:3 slides with partial QuPath annotations, which omit each class boundary and each slide's right third.

    Returns:
        The path of the cohort's table.
    """
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    gap_size = round(_ANNOTATION_GAP_MICRONS / mpp) | 1  # odd
    gap_kernel = np.ones((gap_size, gap_size), np.uint8)
    table_rows = []
    for index in range(slide_count):
        name = f"slide{index:02}"
        pixels, labels = draw_slide(rng, width, width * 3 // 4, mpp)
        write_slide(directory / f"{name}.tif", pixels, mpp)
        is_near_boundary = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, gap_kernel) > 0
        labels[is_near_boundary] = 0
        labels[:, 2 * width // 3 :] = 0
        write_outlines(directory / f"{name}.geojson", labels, lambda corners: corners.astype(float), CLASSES, COLORS)
        table_rows.append([f"{name}.tif", f"{name}.geojson", f"synthetic-{seed}-{index}"])
    write_table(directory / "slides.csv", ["image", "mask", "patient"], table_rows)
    return directory / "slides.csv"
