"""Warnings about a cohort's pixels: unused channels, mixed bit depths and saturation."""

import numpy as np

from hilum.data.audit import AuditedCohort
from hilum.data.notes import PrivateNote
from hilum.io.intensity import COMMON_BIT_DEPTHS, infer_bit_depth
from hilum.utils.errors import format_names

_MAX_SATURATED_FRACTION = 0.01  # of an image's pixels
_FULL_RANGE_FRACTION = 0.995  # of the bit depth's maximum: a peak above it has reached that maximum
_MIN_CLIPPED_FRACTION = 1e-4  # of an image's pixels: more at exactly a bit depth's maximum indicate that depth
# Two sets of images have different bit depths if both are this large and their peaks differ by this ratio.
_MIN_GAP_IMAGE_COUNT = 8
_MIN_GAP_RATIO = 1.5


def get_channel_warnings(data: AuditedCohort) -> list[str]:
    """Return a warning if some files have channels that the model would not see."""
    affected_count = int((data.metadata["unused_channels"] > 0).sum())
    if not affected_count:
        return []
    return [
        f"{affected_count:,} of the {len(data.metadata):,} images have more than 3 channels. The model sees the red, "
        "green and blue ones, or else the first three. Choose others with --channels."
    ]


def get_exposure_warnings(data: AuditedCohort) -> list[str]:
    """Return warnings about mixed bit depths and saturated images, if the images share one intensity scale."""
    intensities = data.metadata["levels"]
    dtype_names = intensities["type"].astype(str)
    if not dtype_names[0]:  # each image is stretched to its own range
        return []
    bit_depths = np.where(dtype_names == "uint8", 8, 0)  # 0 means floating point
    is_uint16 = dtype_names == "uint16"
    if is_uint16.any():
        bit_depths[is_uint16] = _infer_sensor_bit_depths(intensities[is_uint16])
    image_names = data.cohort.rows["image"].to_numpy()
    return [
        *_get_bit_depth_warnings(image_names, dtype_names, bit_depths),
        *_get_saturation_warnings(image_names, intensities, bit_depths),
    ]


def _get_bit_depth_warnings(image_names: np.ndarray, dtype_names: np.ndarray, bit_depths: np.ndarray) -> list[str]:
    descriptions = np.array([_describe_bit_depth(*pair) for pair in zip(dtype_names, bit_depths, strict=True)])
    distinct_descriptions = np.unique(descriptions)
    if len(distinct_descriptions) < 2:
        return []
    private_parts = []
    shareable_parts = []
    for description in distinct_descriptions:
        names = image_names[descriptions == description]
        private_parts.append(f"{description} ({len(names):,} images, such as {names[0]})")
        shareable_parts.append(f"{description} ({len(names):,} images)")
    if len(set(bit_depths[dtype_names == "uint16"])) > 1:
        hint = (
            "All 16-bit files share one scale, so those that use fewer bits look darker. If they come from another "
            "camera or export, save them all at one depth."
        )
    else:
        hint = "Each is scaled by its own full range, which holds only if no export changed the brightness."
    private_text = f"Mixed bit depths: {'; '.join(private_parts)}. {hint}"
    return [PrivateNote(private_text, f"Mixed bit depths: {'; '.join(shareable_parts)}. {hint}")]


def _get_saturation_warnings(image_names: np.ndarray, intensities: np.ndarray, bit_depths: np.ndarray) -> list[str]:
    reaches_maximum = (bit_depths > 0) & (intensities["peak"] >= _FULL_RANGE_FRACTION * (2.0**bit_depths - 1))
    saturated_names = image_names[reaches_maximum & (intensities["saturated"] > _MAX_SATURATED_FRACTION)]
    if not len(saturated_names):
        return []
    prefix = (
        f"Saturated, with over {_MAX_SATURATED_FRACTION:.0%} of their pixels at the top of the range, are "
        f"{len(saturated_names):,} of the {len(image_names):,} images"
    )
    suffix = "Their intensities are clipped."
    return [PrivateNote(f"{prefix}: {format_names(saturated_names, 3)}. {suffix}", f"{prefix}. {suffix}")]


def _describe_bit_depth(dtype_name: str, bit_depth: int) -> str:
    if not bit_depth:
        return "floating-point numbers"
    if dtype_name == "uint16" and bit_depth < 16:
        return f"{bit_depth} bits in 16-bit files"
    return f"{bit_depth} bits"


def _infer_sensor_bit_depths(intensities: np.ndarray) -> np.ndarray:
    """Return the (N,) effective bit depths of 16-bit files, from their INTENSITY_DTYPE records."""
    peaks = intensities["peak"]
    max_bit_depth = infer_bit_depth(peaks.max())
    bit_depths = np.full(len(peaks), max_bit_depth)
    for bit_depth in reversed(COMMON_BIT_DEPTHS):
        if bit_depth >= max_bit_depth:
            continue
        # A dim image also fits in fewer bits, but it is not clipped there, and no gap separates it from the others.
        level_count = 2**bit_depth
        fits = peaks < level_count
        is_clipped = ((peaks == level_count - 1) & (intensities["saturated"] > _MIN_CLIPPED_FRACTION)).any()
        has_gap = (
            min(fits.sum(), (~fits).sum()) >= _MIN_GAP_IMAGE_COUNT
            and peaks[~fits].min() / _MIN_GAP_RATIO > peaks[fits].max() > level_count / 2
        )
        if is_clipped or has_gap:
            bit_depths[fits] = bit_depth
    return bit_depths
