"""`preparation=retina`: flattening a B-scan along the eye's wall, at a standard thickness and brightness."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from hilum.tasks.anomalies.surfaces import RetinaSurfaces, find_surfaces

# Lengths in units of the retina's thickness.
_HEIGHT_ABOVE_BASELINE = 1.9
_HEIGHT_BELOW_BASELINE = 0.4
BAND_HEIGHT = _HEIGHT_ABOVE_BASELINE + _HEIGHT_BELOW_BASELINE
FOREGROUND_MARGIN = 0.1  # beyond the surfaces

_NORMALIZED_EPITHELIUM_LEVEL = 0.78
_MIN_INTENSITY_RANGE = 8  # gray levels


@dataclass(frozen=True)
class RetinaBand:
    """The curved band of a B-scan that flattening maps to a rectangle.

    Attributes:
        surfaces: The band follows their baseline.
        thickness: The retina's thickness, as a fraction of the scan's height.
    """

    surfaces: RetinaSurfaces
    thickness: float

    @classmethod
    def from_surfaces(cls, surfaces: RetinaSurfaces) -> Self:
        """Measure the thickness on the thinner parts, so that a swelling stays visible, unless it would not fit."""
        edge_width = len(surfaces.top) // 8  # where the optic disc may be
        max_height = (surfaces.baseline - surfaces.top)[edge_width:-edge_width].max()
        min_thickness = max_height / (_HEIGHT_ABOVE_BASELINE - 0.1)
        return cls(surfaces, max(_measure_thickness(surfaces), min_thickness, 0.01))

    def flatten_image(self, image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Resample the band of an (H, W) scan to a float32 rectangle of `shape`."""
        height, width = shape
        scan_height = max(round(height / BAND_HEIGHT / self.thickness), 1)
        image = _resize_one_axis(image, len(image), width)
        image = _resize_one_axis(image, scan_height, width)
        depths = _get_pixel_centers(height)[:, None] * BAND_HEIGHT * self.thickness + self._get_upper_edge(width)
        return sample_columns(image.astype(np.float32), depths * scan_height)

    def unflatten_image(self, flattened: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Invert `flatten_image` for a scan of `shape`. Pixels outside the band are 0."""
        height, width = shape
        flattened = cv2.resize(flattened, (width, len(flattened)), interpolation=cv2.INTER_LINEAR)
        depths = _get_pixel_centers(height)[:, None] - self._get_upper_edge(width)
        return sample_columns(flattened, depths * (len(flattened) / BAND_HEIGHT / self.thickness))

    def compute_band_depths(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the (H, W) depth of each pixel of a scan of `shape`: 0 at the band's upper edge, 1 at its lower."""
        height, width = shape
        return (_get_pixel_centers(height)[:, None] - self._get_upper_edge(width)) / (BAND_HEIGHT * self.thickness)

    def to_scan_depths(self, band_depths: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
        """Convert (N,) depths in 0..1 of the band, at `columns` of `width`, to fractions of the scan's height."""
        return band_depths * BAND_HEIGHT * self.thickness + self._get_upper_edge(width)[columns]

    def create_mask(self, shape: tuple[int, ...], margin: float = 0) -> np.ndarray:
        """Return a flattened mask of `shape` that is 1 between the surfaces, widened by `margin` thicknesses."""
        surfaces = self.surfaces
        rows = np.arange(shape[0], dtype=np.float32)[:, None] + 0.5
        top_rows = self.flatten_surface(surfaces.top, shape)
        bottom_rows = self.flatten_surface(np.maximum(surfaces.bottom, surfaces.baseline), shape)
        signed_distance = np.minimum(rows - top_rows, bottom_rows - rows)
        margin_rows = margin * shape[0] / BAND_HEIGHT
        return (signed_distance + np.float32(margin_rows + 0.5)).clip(0, 1)

    def flatten_surface(self, surface: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return a surface's (W,) rows in a flattened band of `shape`."""
        offsets = _resample_surface(surface - self.surfaces.baseline, shape[1]) / self.thickness
        return (offsets + _HEIGHT_ABOVE_BASELINE) * np.float32(shape[0] / BAND_HEIGHT)

    def _get_upper_edge(self, width: int) -> np.ndarray:
        return _resample_surface(self.surfaces.baseline - _HEIGHT_ABOVE_BASELINE * self.thickness, width)


def flatten_retina(image: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, RetinaBand]:
    """Flatten a B-scan and normalize its intensity.

    Args:
        image: (H, W) uint8, without wedges.
        shape: The height and width of the result.

    Returns:
        The flattened band as float32 in 0..1, and its position in the scan.
    """
    surfaces = find_surfaces(image)
    band = RetinaBand.from_surfaces(surfaces)
    smoothed = cv2.GaussianBlur(band.flatten_image(image, shape), (0, 0), 1)  # speckle depends on the scanner only
    gain = np.float32(_NORMALIZED_EPITHELIUM_LEVEL / _get_intensity_range(surfaces))
    return ((smoothed - np.float32(surfaces.vitreous_level)) * gain).clip(0, 1), band


def compute_heat_weights(flattened: np.ndarray, band: RetinaBand) -> np.ndarray:
    """Return each pixel's factor in the heat map. It is highest in dark pixels, which outlines fluid."""
    smoothed = cv2.GaussianBlur(flattened, (0, 0), 1.2)
    interior = band.create_mask(flattened.shape, -0.04)
    median_level = max(float(np.median(smoothed[interior >= interior.max()])), 1e-3)
    darkness = ((0.85 - smoothed / median_level) / 0.5).clip(0, 1) * interior
    return band.create_mask(flattened.shape, FOREGROUND_MARGIN) * (0.6 + 0.9 * darkness)


def compute_scanner_features(image: np.ndarray, band: RetinaBand) -> np.ndarray:
    """Return positive features that distinguish scanners: the aspect ratio, scale, gray levels and noise of `image`.

    Flattening removes most of these, so a network's embedding changes more with disease than with the scanner.
    """
    surfaces = band.surfaces
    resized = cv2.resize(image, (256, 256), interpolation=cv2.INTER_AREA)
    normalized = resized / np.float32(_get_intensity_range(surfaces))
    noise_levels = []
    for fine_kernel, coarse_kernel in [((1, 3), (1, 7)), ((3, 1), (7, 1))]:
        fine = cv2.blur(normalized, fine_kernel)
        coarse = cv2.blur(normalized, coarse_kernel)
        noise_levels += [np.abs(normalized - fine).mean(), np.abs(fine - coarse).mean()]
    aspect_ratio = image.shape[0] / image.shape[1]
    geometry = [aspect_ratio, 1 / aspect_ratio, _measure_thickness(surfaces)]
    gray_levels = [surfaces.vitreous_level / 255 + 0.05, surfaces.epithelium_level / 255]
    return np.array([*geometry, *gray_levels, *np.quantile(normalized, [0.5, 0.75]), *noise_levels])


def _measure_thickness(surfaces: RetinaSurfaces) -> float:
    return np.quantile(surfaces.bottom - surfaces.top, 0.3)


def _get_intensity_range(surfaces: RetinaSurfaces) -> float:
    return max(surfaces.epithelium_level - surfaces.vitreous_level, _MIN_INTENSITY_RANGE)


def _resize_one_axis(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize along one axis. OpenCV's INTER_AREA averages only if neither axis grows."""
    is_downscaling = height * width < image.size
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR)


def _get_pixel_centers(pixel_count: int) -> np.ndarray:
    return (np.arange(pixel_count, dtype=np.float32) + 0.5) / pixel_count


def _resample_surface(surface: np.ndarray, width: int) -> np.ndarray:
    return cv2.resize(surface[None].astype(np.float32), (width, 1), interpolation=cv2.INTER_LINEAR)[0]


def sample_columns(image: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Interpolate each column of `image` at its (h, W) `depths`, in pixels from the upper edge."""
    columns = np.tile(np.arange(image.shape[1], dtype=np.float32), (len(depths), 1))
    return cv2.remap(image, columns, (depths - 0.5).astype(np.float32), cv2.INTER_LINEAR)
