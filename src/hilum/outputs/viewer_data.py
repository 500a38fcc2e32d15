"""A result's images as JSON, which image_viewer.js draws on the review page and the upload page."""

from typing import Any

import cv2
import numpy as np

from hilum.outputs.color_bar import COLOR_STOPS, get_color_scale
from hilum.outputs.display_result import DisplayResult, Mask
from hilum.outputs.html import to_data_uri
from hilum.outputs.overlays import encode_jpeg, encode_png, render_mask_layer


def to_jpeg_uri(image: np.ndarray) -> str:
    """Encode an (h, w) or (h, w, 3) RGB uint8 image as a JPEG data URI."""
    return to_data_uri(encode_jpeg(image), "jpeg")


def encode_view(result: DisplayResult) -> dict[str, Any]:
    """Encode the preview, grayscale heat maps and mask as data URIs, with the boxes, color scale and notes.

    The keys are public: they appear under `view` in HTTP responses.
    """
    assert result.preview is not None
    max_size = max(result.preview.shape[:2])
    class_colors = result.mask.colors if result.mask else {}
    return {
        "preview": to_jpeg_uri(result.preview),
        "is_color": result.preview.ndim == 3,
        "region": list(map(int, result.region)),
        "maps": {label: _encode_heat_map(heat_map, max_size) for label, heat_map in result.maps.items()},
        "color_scale": get_color_scale(result.result_type)._asdict() | {"stops": COLOR_STOPS},
        "mask": _encode_mask(result.mask, max_size) if result.mask else None,
        "colours": {label: list(map(int, color)) for label, color in class_colors.items()},
        "boxes": [[box.finding, *map(float, box.rectangle)] for box in result.boxes],
        "beside": {title: to_jpeg_uri(image) for title, image in result.comparison_images.items()},
        "notes": result.format_remarks(),
    }


def _encode_heat_map(heat_map: np.ndarray, max_size: int) -> str:
    return to_data_uri(encode_png(_limit_size(heat_map, max_size, cv2.INTER_AREA)), "png")


def _encode_mask(mask: Mask, max_size: int) -> str:
    pixels = _limit_size(mask.pixels, max_size, cv2.INTER_NEAREST_EXACT)
    return to_data_uri(encode_png(render_mask_layer(mask._replace(pixels=pixels))), "png")


def _limit_size(layer: np.ndarray, max_size: int, interpolation: int) -> np.ndarray:
    height, width = layer.shape
    return cv2.resize(layer, (min(width, max_size), min(height, max_size)), interpolation=interpolation)
