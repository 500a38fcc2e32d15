"""Heat maps, masks and boxes drawn over an image."""

from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np

from hilum.io.geometry import Region
from hilum.outputs.color_bar import COLOR_MAP, get_color_scale, render_color_bar
from hilum.outputs.display_result import UNFAMILIAR_NOTICE, DisplayResult, Mask
from hilum.outputs.text_banner import AMBER, MIN_BANNER_WIDTH, WHITE, append_banners, render_text_banner

Boxes = Iterable[Any]  # (x, y, width, height), in the pixels of the source file
_PREDICTED_COLOR = (255, 255, 255)
_TRUE_COLOR = (90, 255, 90)
_BOX_BORDER_COLOR = (0, 0, 0)  # keeps a box visible on a slide's background, bone and green fluorescence
_MAX_LEGEND_CLASS_COUNT = 12
_JPEG_QUALITY = 80
# A heat map is at most half opaque, so the image stays readable under it.
_HEAT_ALPHA = COLOR_MAP[:, 3] / 255 / 2
_HEAT_PREMULTIPLIED = np.rint(COLOR_MAP[:, :3] * _HEAT_ALPHA[:, None]).astype(np.uint8)[:, None]
_HEAT_TRANSMISSION = np.rint(255 * (1 - _HEAT_ALPHA)).astype(np.uint8)
_HEAT_COVERAGE = np.ascontiguousarray(COLOR_MAP[:, 3])


def draw_overlay(
    result: DisplayResult, label: str | None, background: np.ndarray | None = None, true_boxes: Boxes = ()
) -> np.ndarray:
    """Draw the mask, or else the heat map and boxes of `label`. For a finished picture, use `draw_with_legend`.

    Args:
        result: The result.
        label: The finding or class to draw, or None for no heat map. Only a predicted label gets boxes.
        background: An (h, w) or (h, w, 3) uint8 image that spans `result.region`. The default is the preview.
        true_boxes: Ground-truth boxes, which are drawn in green.

    Returns:
        A new (h, w, 3) RGB uint8 array.
    """
    background = result.preview if background is None else background
    assert background is not None
    if result.mask:
        picture = _blend_mask(_to_rgb(background), result.mask)
    elif label is not None and label in result.maps:
        picture = _blend_heat_map(background, result.maps[label])
    else:
        picture = _to_rgb(background).copy()
    _draw_boxes(picture, result.region, true_boxes, _TRUE_COLOR)
    if label in result.predicted_labels:  # a heat map always has a peak, so an absent finding has boxes too
        predicted_boxes = [box.rectangle for box in result.boxes if box.finding == label]
        _draw_boxes(picture, result.region, predicted_boxes, _PREDICTED_COLOR)
    return picture


def draw_with_legend(
    result: DisplayResult, label: str | None, background: np.ndarray | None = None, true_boxes: Boxes = ()
) -> np.ndarray:
    """Attach the legend under the picture of `draw_overlay`, which stays at the top left."""
    return append_legend(draw_overlay(result, label, background, true_boxes), result, label)


def append_legend(picture: np.ndarray, result: DisplayResult, label: str | None) -> np.ndarray:
    """Attach the legend of `label` under an (h, w, 3) picture, which may hold several panels."""
    return append_banners(picture, *render_legends(result, label, max(picture.shape[1], MIN_BANNER_WIDTH)))


def render_legends(result: DisplayResult, label: str | None, width: int) -> list[np.ndarray]:
    """Render a mask's class colors, a heat map's color bar, or the notice for an unfamiliar image."""
    if result.mask:
        return _render_mask_legend(result, result.mask, width)
    if label in result.maps:
        return [render_color_bar(get_color_scale(result.result_type), width)]
    return [render_text_banner(UNFAMILIAR_NOTICE, AMBER, width)] if result.unfamiliar else []


def render_mask_layer(mask: Mask) -> np.ndarray:
    """Color a mask, as (h, w, 4) RGBA uint8. Pixels of no class are transparent."""
    palette = np.zeros((256, 4), np.uint8)
    for label, value in mask.values.items():
        palette[value] = *mask.colors[label], 255
    return palette[mask.pixels]


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode an (h, w) grayscale or (h, w, 3) RGB uint8 image."""
    pixels = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, buffer = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return buffer.tobytes()


def encode_png(image: np.ndarray) -> bytes:
    """Encode an (h, w) grayscale or (h, w, 4) RGBA image."""
    pixels = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGBA2BGRA)
    _, buffer = cv2.imencode(".png", pixels)
    return buffer.tobytes()


def _render_mask_legend(result: DisplayResult, mask: Mask, width: int) -> list[np.ndarray]:
    banners = []
    labels_by_area = sorted(result.scores, key=lambda label: -result.scores[label])
    for label in labels_by_area[:_MAX_LEGEND_CLASS_COUNT]:
        red, green, blue = mask.colors.get(label, WHITE)  # the banner cache needs a tuple
        text = f"■ {label:.30}: {result.scores[label]:.4g} {result.result_type.score_unit}"
        banners.append(render_text_banner(text, (red, green, blue), width))
    return banners


def _resize_to_match(layer: np.ndarray, image: np.ndarray, interpolation: int) -> np.ndarray:
    height, width = image.shape[:2]
    return cv2.resize(layer, (width, height), interpolation=interpolation)


def _to_rgb(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image


def _blend_heat_map(image: np.ndarray, heat_map: np.ndarray) -> np.ndarray:
    # Interpolating the values, and not their colors, keeps every pixel on the color bar.
    heat_map = _resize_to_match(heat_map, image, cv2.INTER_LINEAR)
    gray = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    dimmed = _to_rgb(cv2.multiply(gray, cv2.LUT(heat_map, _HEAT_TRANSMISSION), scale=1 / 255))
    if image.ndim == 3:
        dimmed = _restore_color(dimmed, image, heat_map)
    return cv2.add(dimmed, cv2.applyColorMap(heat_map, _HEAT_PREMULTIPLIED))


def _restore_color(dimmed: np.ndarray, image: np.ndarray, heat_map: np.ndarray) -> np.ndarray:
    """Keep the image's hue only where the heat map is transparent, since a stain would shift the map's colors."""
    coverage = cv2.LUT(heat_map, _HEAT_COVERAGE)
    weight = cv2.multiply(255 - coverage, cv2.LUT(heat_map, _HEAT_TRANSMISSION), scale=1 / 255)
    colored = cv2.multiply(image, _to_rgb(weight), scale=1 / 255)
    return cv2.add(colored, cv2.multiply(dimmed, _to_rgb(coverage), scale=1 / 255))


def _blend_mask(image: np.ndarray, mask: Mask) -> np.ndarray:
    layer = _resize_to_match(render_mask_layer(mask), image, cv2.INTER_NEAREST_EXACT)
    blended = cv2.addWeighted(image, 0.5, cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB), 0.5, 0)
    return np.where(layer[..., 3:], blended, image)


def _draw_boxes(picture: np.ndarray, region: Region, boxes: Boxes, color: tuple[int, int, int]) -> None:
    height, width = picture.shape[:2]
    scale = np.array([width / region.width, height / region.height])
    thickness = max(2, max(width, height) // 400)
    for x, y, box_width, box_height in boxes:
        file_corners = np.array([(x, y), (x + box_width, y + box_height)])
        corners = np.rint((file_corners - region.origin) * scale).astype(int)
        top_left, bottom_right = corners.tolist()
        cv2.rectangle(picture, top_left, bottom_right, _BOX_BORDER_COLOR, thickness + 2)
        cv2.rectangle(picture, top_left, bottom_right, color, thickness)
