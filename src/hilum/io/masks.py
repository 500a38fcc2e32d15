"""Writers of a slide's segmentation: a pyramidal OME-TIFF mask, and GeoJSON polygons for QuPath."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import shapely
import tifffile

from hilum.io.annotations import Color
from hilum.io.geometry import Region
from hilum.io.slides.slide import Grid, split_into_tiles
from hilum.utils.atomic_write import atomic_write

WindowReader = Callable[[int, Region], np.ndarray]  # (downsample factor, window at that factor) to (h, w) uint8
PointTransform = Callable[[np.ndarray], np.ndarray]  # (N, 2) pixel corners of a mask to level-0 coordinates

_TILE_SIZE = 512
_MIN_POLYGON_AREA = 12  # in mask pixels; smaller components and holes stay in the mask, but get no polygon
_SIMPLIFICATION_TOLERANCE = 0.75  # in mask pixels
_MICRONS_PER_CM = 1e4


def write_mask(path: Path, grid: Grid, mpp: tuple[float, float], read_window: WindowReader) -> None:
    """Write class values as a tiled, pyramidal OME-TIFF.

    Args:
        path: The output file.
        grid: The mask's pixel grid.
        mpp: The slide's microns per level-0 pixel, along x and y.
        read_window: Returns the pixels of a window. It is called with downsample factors that are powers of two.
    """
    factors = [1]
    while max(grid.downsample_by(factors[-1]).size) > _TILE_SIZE // 2:
        factors.append(2 * factors[-1])
    x_mpp = float(mpp[0] * grid.scale_x)
    y_mpp = float(mpp[1] * grid.scale_y)
    metadata = {
        "axes": "YX",
        "PhysicalSizeX": x_mpp,
        "PhysicalSizeY": y_mpp,
        "PhysicalSizeXUnit": "µm",
        "PhysicalSizeYUnit": "µm",
    }
    with atomic_write(path) as temporary_path, tifffile.TiffWriter(temporary_path, bigtiff=True, ome=True) as tiff:
        for factor in factors:
            level_grid = grid.downsample_by(factor)
            windows = split_into_tiles(Region(0, 0, *level_grid.size), _TILE_SIZE)
            is_base_level = factor == 1
            tiff.write(
                (_encode_tile(read_window(factor, window)) for window in windows),
                shape=level_grid.shape,
                dtype=np.uint8,
                tile=(_TILE_SIZE, _TILE_SIZE),
                compression="zlib",
                photometric="minisblack",
                resolution=(_MICRONS_PER_CM / x_mpp / factor, _MICRONS_PER_CM / y_mpp / factor),
                resolutionunit="centimeter",
                subifds=len(factors) - 1 if is_base_level else None,
                subfiletype=0 if is_base_level else tifffile.FILETYPE.REDUCEDIMAGE,
                metadata=metadata if is_base_level else None,
            )


def _encode_tile(pixels: np.ndarray) -> bytes:
    if pixels.min() == pixels.max():
        return _encode_constant_tile(int(pixels[0, 0]))
    padded = np.pad(pixels, [(0, _TILE_SIZE - length) for length in pixels.shape])
    return bytes(imagecodecs.deflate_encode(padded.tobytes(), level=1))


@lru_cache
def _encode_constant_tile(value: int) -> bytes:
    return bytes(imagecodecs.deflate_encode(bytes([value]) * _TILE_SIZE**2))


def trace_polygons(mask: np.ndarray, to_level0: PointTransform) -> Iterator[shapely.Polygon]:
    """Yield valid polygons, in level-0 coordinates, along the edges of the true pixels of an (H, W) bool mask."""
    bounding_box = Region(*cv2.boundingRect(mask.view(np.uint8)))
    if not bounding_box.width:
        return
    # OpenCV's contours pass through pixel centers. At twice the size, those round to the original pixels' corners.
    upsampled = cv2.resize(mask[bounding_box.slices].view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    del upsampled
    parent_indices = hierarchy[0, :, 3]  # -1 for a shell, so shells are sorted before holes
    rings_by_shell: dict[int, list[np.ndarray]] = {}
    for index in np.argsort(parent_indices, kind="stable"):
        corners = (contours[index] + 1) // 2
        if cv2.contourArea(corners) < _MIN_POLYGON_AREA:
            continue
        simplified = cv2.approxPolyDP(corners, _SIMPLIFICATION_TOLERANCE, closed=True)
        if len(simplified) > 3:
            corners = simplified
        ring = to_level0(corners[:, 0] + bounding_box.origin).round(1)
        parent_index = parent_indices[index]
        if parent_index < 0:
            rings_by_shell[index] = [ring]
        elif parent_index in rings_by_shell:
            rings_by_shell[parent_index].append(ring)

    for shell, *holes in rings_by_shell.values():
        polygon = shapely.Polygon(shell, holes)
        if polygon.is_valid:
            yield polygon
        else:
            # Pixels touch at a corner. QuPath rounds the coordinates, so the repair must stay valid after rounding.
            repaired = shapely.make_valid(polygon, method="structure", keep_collapsed=False)
            yield from (part for part in shapely.get_parts(shapely.set_precision(repaired, 0.1)) if part.area)


def write_outlines(
    path: Path,
    mask: np.ndarray,
    to_level0: PointTransform,
    class_values: Mapping[str, int],
    colors: Mapping[str, Color],
) -> None:
    """Write the polygons of each class as GeoJSON annotations for QuPath.

    Args:
        path: The output file.
        mask: (H, W) class values.
        to_level0: Converts the mask's coordinates.
        class_values: The value in `mask` of each class to write, by name.
        colors: The display color of each class, by name.
    """
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        separator = "\n"
        for name, value in class_values.items():
            classification = {"name": name, "color": colors[name]}
            properties = json.dumps({"objectType": "annotation", "classification": classification})
            for polygon in trace_polygons(mask == value, to_level0):
                geometry = shapely.to_geojson(polygon)
                file.write(f'{separator}{{"type":"Feature","geometry":{geometry},"properties":{properties}}}')
                separator = ",\n"
        file.write("\n]}\n")
