"""Color spaces of slides: that of a JPEG tile, and ICC profiles."""

from io import BytesIO
from typing import Literal

import cv2
import numpy as np
from PIL import Image, ImageCms

_APP0 = 0xE0
_APP14 = 0xEE
_START_OF_SCAN = 0xDA
_START_OF_FRAME = (0xC0, 0xC1, 0xC2)


def detect_jpeg_color_space(stream: bytes) -> Literal["rgb", "ycbcr"] | None:
    """Return the color space that a JPEG stream's markers give, or None if only its container does.

    Args:
        stream: The stream, at least up to its first scan.
    """
    segments: dict[int, bytes] = {}
    offset = 2
    while offset + 4 <= len(stream) and stream[offset] == 0xFF and stream[offset + 1] != _START_OF_SCAN:
        end = offset + 2 + int.from_bytes(stream[offset + 2 : offset + 4])
        segments.setdefault(stream[offset + 1], stream[offset + 4 : end])
        offset = end
    frame = next((segments[marker] for marker in _START_OF_FRAME if marker in segments), b"")
    component_ids, sampling_factors = frame[6::3], frame[7::3]
    if len(component_ids) != 3:
        return None
    if component_ids == b"RGB":
        return "rgb"
    if len(set(sampling_factors)) > 1:  # only chroma is ever subsampled
        return "ycbcr"
    adobe_segment = segments.get(_APP14, b"")
    if adobe_segment.startswith(b"Adobe"):
        color_transform = adobe_segment[11:12]
        return "rgb" if color_transform == b"\0" else "ycbcr"
    return "ycbcr" if segments.get(_APP0, b"").startswith(b"JFIF") else None


def convert_full_range_ycbcr(pixels: np.ndarray) -> np.ndarray:
    """Convert (h, w, 3) uint8 Y, Cb and Cr, as JPEG defines them, to RGB."""
    return cv2.cvtColor(np.ascontiguousarray(pixels[..., [0, 2, 1]]), cv2.COLOR_YCrCb2RGB)


def create_srgb_transform(icc_profile: bytes | None) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from a slide's profile to sRGB.

    Returns:
        None if there is no usable RGB profile. Viewers then show the stored values too.
    """
    if not icc_profile:
        return None
    try:
        profile = ImageCms.getOpenProfile(BytesIO(icc_profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(profile))
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
    except (ImageCms.PyCMSError, ValueError):
        return None


def apply_color_transform(pixels: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    """Apply an ICC transform to (h, w, 3) uint8 RGB."""
    return np.array(transform.apply(Image.fromarray(pixels)))
