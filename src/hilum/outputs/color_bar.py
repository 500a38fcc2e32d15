"""The color map of all heat maps, and the color bar that explains it."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from hilum.outputs.display_result import ResultType
from hilum.outputs.text_banner import WHITE, get_font_size, load_font

# RGBA at equal steps. Blue and orange occur in neither green fluorescence nor H&E, and color-blind readers
# can tell them apart.
COLOR_STOPS = (
    (0, 40, 255, 0),
    (0, 40, 255, 0),
    (0, 70, 255, 120),
    (0, 110, 255, 210),
    (0, 170, 255, 255),
    (190, 225, 225, 255),
    (255, 205, 0, 255),
    (255, 165, 0, 255),
    (255, 130, 0, 255),
    (255, 95, 0, 255),
    (255, 60, 0, 255),
)
_STOP_VALUES = np.linspace(0, 255, len(COLOR_STOPS))
_CHANNELS = [np.interp(np.arange(256), _STOP_VALUES, channel) for channel in np.transpose(COLOR_STOPS)]
COLOR_MAP = np.rint(np.stack(_CHANNELS, axis=1)).astype(np.uint8)  # (256, 4) RGBA
_BAR_BACKGROUND = 48  # gray level under the bar's transparent end


class ColorScale(NamedTuple):
    """What a heat map's colors mean: a title, and labels for the values 0, 128 and 255."""

    title: str
    labels: tuple[str, str, str]


_RELATIVE_SCALE = ColorScale("Relative evidence, not a probability", ("least in this image", "", "most"))
_ANOMALY_SCALE = ColorScale("Deviation from healthy scans", ("≤ 0.6\u00d7", "healthy limit", "≥ 1.7\u00d7"))


def get_color_scale(result_type: ResultType) -> ColorScale:
    """Return the scale of a result type's heat maps."""
    return _ANOMALY_SCALE if result_type.has_absolute_maps else _RELATIVE_SCALE


@lru_cache(maxsize=32)
def render_color_bar(scale: ColorScale, width: int) -> np.ndarray:
    """Render the title, gradient and labels on black, as a read-only (h, width, 3) RGB uint8 array."""
    font_size = get_font_size(width)
    font = load_font(font_size)
    margin = font_size // 2
    line_height = font_size * 3 // 2
    bar_height = font_size * 3 // 4
    banner = Image.new("RGB", (width, 2 * line_height + bar_height))

    colors = COLOR_MAP[np.linspace(0, 255, width - 2 * margin).round().astype(int)]
    alpha = colors[:, 3:] / 255
    gradient = np.rint(colors[:, :3] * alpha + _BAR_BACKGROUND * (1 - alpha)).astype(np.uint8)
    banner.paste(Image.fromarray(np.tile(gradient, (bar_height, 1, 1))), (margin, line_height))

    canvas = ImageDraw.Draw(banner)
    canvas.text((margin, line_height / 2), scale.title, WHITE, font, anchor="lm")
    positions = (margin, width / 2, width - margin)
    for label, x, anchor in zip(scale.labels, positions, ("lm", "mm", "rm"), strict=True):
        canvas.text((x, 1.5 * line_height + bar_height), label, WHITE, font, anchor=anchor)
    return np.asarray(banner)
