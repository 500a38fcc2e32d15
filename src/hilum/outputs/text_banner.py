"""Text rendered as pixels, and attached under a picture."""

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, int, int]
WHITE = (255, 255, 255)
AMBER = (255, 200, 60)
MIN_BANNER_WIDTH = 256  # pixels


@lru_cache(maxsize=16)
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's font, which has Greek, Cyrillic and ±, without the half second that its import costs."""
    package = find_spec("matplotlib")
    assert package and package.origin
    return ImageFont.truetype(Path(package.origin).with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf", size)


def get_font_size(width: int) -> int:
    """Return the font size in pixels for a banner that is `width` pixels wide."""
    return max(width // 42, 13)


@lru_cache(maxsize=32)
def render_text_banner(text: str, color: Color, width: int) -> np.ndarray:
    """Render word-wrapped text on black, as a read-only (h, width, 3) RGB uint8 array."""
    font_size = get_font_size(width)
    font = load_font(font_size)
    margin = font_size // 2
    line_height = font_size * 3 // 2
    lines: list[str] = []
    for word in text.split():
        if lines and font.getlength(f"{lines[-1]} {word}") <= width - 2 * margin:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    banner = Image.new("RGB", (width, line_height * len(lines)))
    for index, line in enumerate(lines):
        ImageDraw.Draw(banner).text((margin, (index + 0.5) * line_height), line, color, font, anchor="lm")
    return np.asarray(banner)


def append_banners(picture: np.ndarray, *banners: np.ndarray) -> np.ndarray:
    """Stack (h, w, 3) banners under a picture, left-aligned on black. The picture keeps its pixel coordinates."""
    parts = [picture, *banners]
    width = max(part.shape[1] for part in parts)
    canvas = np.zeros((sum(len(part) for part in parts), width, 3), np.uint8)
    top = 0
    for part in parts:
        canvas[top : top + len(part), : part.shape[1]] = part
        top += len(part)
    return canvas
