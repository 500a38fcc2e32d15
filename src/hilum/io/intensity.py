"""Intensity normalization: one scale for a whole cohort, or the robust range of each image."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hilum.io.decoded_image import DecodedImage
from hilum.utils.errors import Unreadable

# The intensity statistics of one image, in its file's stored values.
INTENSITY_DTYPE = np.dtype(
    [
        ("type", "S8"),  # the name of the pixels' dtype
        ("is_stretched", "?"),  # the file states no display range
        ("dark", "f4"),  # the minimum after downsampling
        ("bright", "f4"),  # the maximum after downsampling
        ("peak", "f4"),  # the maximum at full resolution
        ("saturated", "f4"),  # the fraction of the pixels that equal `peak`
    ]
)
COMMON_BIT_DEPTHS = (8, 10, 12, 14, 16)
DEFAULT_PERCENTILE = 0.5
_MAX_SATURATION_SAMPLES = 2**16
_COHORT_QUANTILE = 0.99  # instead of the maximum, so that one outlier image cannot set the white level
_HEADROOM = 0.1  # of the percentile range, at each end, so that a small lesion stays brighter than all tissue
_MAX_SAMPLES_PER_AXIS = 64
_NOISE_RANGE = 10  # in median differences of adjacent pixels; Gaussian noise alone spans 5.4


def measure_intensity(image: DecodedImage, pixels: np.ndarray, downsampled: np.ndarray) -> np.ndarray:
    """Return an `INTENSITY_DTYPE` record.

    Args:
        image: The decoded frame.
        pixels: (H, W) or (H, W, 3), the stored values of the region that the network receives.
        downsampled: `pixels` after downsampling.
    """
    height, width = pixels.shape[:2]
    stride = max(round((height * width / _MAX_SATURATION_SAMPLES) ** 0.5), 1)
    samples = pixels[::stride, ::stride]
    if samples.ndim == 3:
        samples = samples.max(axis=2)
    record = np.zeros((), INTENSITY_DTYPE)
    peak = pixels.max()
    record["type"] = pixels.dtype.name
    record["is_stretched"] = image.stretched_from is not None
    record["dark"] = downsampled.min()
    record["bright"] = downsampled.max()
    record["peak"] = peak
    record["saturated"] = (samples == peak).mean()
    return record


def infer_bit_depth(peak: float) -> int:
    """Return the smallest of `COMMON_BIT_DEPTHS` that can represent `peak`."""
    return next(bit_depth for bit_depth in COMMON_BIT_DEPTHS if peak < 2**bit_depth)


@dataclass(frozen=True)
class IntensityScale:
    """One intensity scale for a cohort, for labels that depend on absolute brightness.

    The field names are keys of model.json.

    Attributes:
        levels: The black level and the white level, by dtype name.
        own_values: A file that states no display range is read in its stored values, without a stretch.
        types: The dtype names of the training images.
    """

    levels: dict[str, tuple[float, float]]
    own_values: bool
    types: list[str]

    @classmethod
    def from_measurements(cls, records: np.ndarray) -> Self:
        """Fit the scale to the (N,) `INTENSITY_DTYPE` records of the training images.

        Each dtype's full range is estimated first, so that 8-bit and 12-bit exports of one field agree. Then one
        gain, common to all dtypes, maps the cohort's brightest images to white.
        """
        dtype_names = records["type"].astype(str)
        uint16_records = records[dtype_names == "uint16"]
        float_records = records[dtype_names == "float32"]
        full_ranges = {"uint8": (0.0, 255.0), "uint16": (0.0, 65535.0), "float32": (0.0, 1.0)}
        if len(uint16_records):
            bit_depth = infer_bit_depth(_compute_robust_max(uint16_records["peak"]))
            full_ranges["uint16"] = 0.0, 2.0**bit_depth - 1
        uses_stored_values = bool(float_records["is_stretched"].any())
        if uses_stored_values:
            robust_min = -_compute_robust_max(-float_records["dark"])
            full_ranges["float32"] = min(robust_min, 0.0), _compute_robust_max(float_records["bright"])
        elif not len(float_records) and len(uint16_records) > len(records) / 2:
            # A float32 input is then expected to be a uint16 file as `read_image` returns it.
            full_ranges["float32"] = 0.0, full_ranges["uint16"][1] / 65535

        lows, highs = np.array([full_ranges[name] for name in dtype_names]).T
        relative_maxima = (records["bright"] - lows) / (highs - lows).clip(1e-30)
        used_fraction = min(_compute_robust_max(relative_maxima), 1.0) or 1.0
        levels = {name: (low, low + used_fraction * (high - low or 1)) for name, (low, high) in full_ranges.items()}
        return cls(levels, uses_stored_values, sorted(set(dtype_names.tolist())))

    def validate_pixels(self, pixels: np.ndarray) -> None:
        """Raise `Unreadable` if `pixels` have a range that this scale would map to all black or all white."""
        dtype_name = pixels.dtype.name
        black, white = self.levels[dtype_name]
        has_low_bit_depth = dtype_name == "uint16" and dtype_name not in self.types and 0 < pixels.max() < 2**12
        is_normalized = dtype_name == "float32" and white > 16 and 0 < pixels.max() <= 1
        is_too_bright = dtype_name != "uint8" and pixels.mean() - black > 2 * (white - black)
        if has_low_bit_depth or is_normalized or is_too_bright:
            expected = ", ".join(f"{name} up to {self.levels[name][1]:.4g}" for name in self.types)
            raise Unreadable(
                f"its pixels ({dtype_name} up to {pixels.max():.4g}) are not on the model's scale of intensity "
                f"({expected}); save it in the format of the training images"
            )

    def normalize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Map the black level to 0 and the white level to 1, as clipped float32."""
        black, white = self.levels[pixels.dtype.name]
        return ((pixels.astype(np.float32) - np.float32(black)) / np.float32(white - black)).clip(0, 1)


def _compute_robust_max(values: np.ndarray) -> float:
    return float(np.quantile(values, _COHORT_QUANTILE, method="lower"))


def find_intensity_range(pixels: np.ndarray, percentile: float) -> tuple[float, float]:
    """Return the values of one image that become black and white.

    These are the minimum and the maximum, limited to a margin around the range from `percentile` to
    `100 - percentile`, so that a marker or a defective pixel cannot flatten the contrast.

    Args:
        pixels: (H, W) or (H, W, 3).
        percentile: In percent. With 0, the minimum and the maximum are returned.
    """
    minimum, maximum = float(pixels.min()), float(pixels.max())
    if not percentile:
        return minimum, maximum
    row_step, column_step = (max(length // _MAX_SAMPLES_PER_AXIS, 1) for length in pixels.shape[:2])
    samples = pixels[::row_step, ::column_step].astype(np.float32)
    sorted_samples = np.sort(samples, axis=None)
    tail_count = int(len(sorted_samples) * percentile / 100)
    low, high = float(sorted_samples[tail_count]), float(sorted_samples[-1 - tail_count])
    headroom = _HEADROOM * (high - low)
    black, white = max(minimum, low - headroom), min(maximum, high + headroom)
    if white - black < 0.8 * (maximum - minimum):
        noise = float(np.median(np.abs(np.diff(samples, axis=1)))) if samples.shape[1] > 1 else 0.0
        if high - low <= max(_NOISE_RANGE * noise, 1e-3 * (maximum - minimum)):
            return minimum, maximum  # a featureless background: the outliers are the content
    return black, white
