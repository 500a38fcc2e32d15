"""The levels of a slide's pyramid, and the geometry and pixel conversions that all slide readers share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from hilum.io.decoded_image import get_white_value
from hilum.io.geometry import Region
from hilum.io.intensity import infer_bit_depth
from hilum.utils.errors import Unreadable, summarize_exception

TILE_CACHE_BYTES = 64 * 2**20  # of decoded tiles, for all slides together
MAX_SLIDE_PIXELS = 100_000_000_000
_MIN_STATED_DOWNSAMPLE = 1.05  # a smaller one means that the level repeats the pixel size of level 0
_POWER_OF_TWO_DOWNSAMPLES = [2**exponent for exponent in range(1, 12)]


class Level(NamedTuple):
    """One stored resolution of a slide.

    Attributes:
        width: In the level's pixels.
        height: In the level's pixels.
        read: Returns a region of the level: (h, w, 3) uint8 RGB, or the (h, w) values of a label image.
        tile_size: Width and height, if the level may be padded to whole tiles.
        stated_downsample: Along x and y, from the pixel sizes in the file.
    """

    width: int
    height: int
    read: Callable[[Region], np.ndarray]
    tile_size: tuple[int, int] | None = None
    stated_downsample: tuple[float, float] | None = None

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)."""
        return self.width, self.height


@dataclass(frozen=True)
class Pyramid:
    """A slide's levels and metadata, as its file states them.

    Attributes:
        levels: In order of decreasing resolution.
        mpp: Microns per level-0 pixel, along x and y.
        bounds: The scanned part of level 0.
        header: As in `DecodedImage`.
        icc_profile: The color profile of the pixels.
    """

    levels: Sequence[Level]
    mpp: tuple[float, float] | None = None
    bounds: Region | None = None
    header: dict[str, str] = field(default_factory=dict)
    icc_profile: bytes | None = None


class _Axis(NamedTuple):
    """The lengths of level 0, of another level, and of their tiles, along x or y."""

    base_length: int
    level_length: int
    base_tile_length: int
    tile_length: int

    def allows_downsample(self, downsample: float) -> bool:
        """Return whether padding to whole tiles can explain the difference of the lengths."""
        excess = self.level_length * downsample - self.base_length
        return -self.base_tile_length - downsample < excess < (self.tile_length + 1) * downsample

    def compute_padded_length(self, downsample: int) -> int:
        return math.ceil(self.base_length / downsample / self.tile_length) * self.tile_length


def resolve_downsample(base: Level, level: Level) -> tuple[float, float]:
    """Return the number of level-0 pixels per pixel of `level`, along x and y.

    The ratio of the sizes is wrong for a level that is padded, so a stated downsample that fits the sizes has priority.
    """
    x_ratio = _compute_size_ratio(base.width, level.width)
    y_ratio = _compute_size_ratio(base.height, level.height)
    if level is base or level.tile_size is None:
        return x_ratio, y_ratio
    x_axis, y_axis = map(_Axis, base.size, level.size, base.tile_size or (0, 0), level.tile_size)
    is_integer_ratio = x_ratio == y_ratio == round(x_ratio)
    stated = level.stated_downsample
    if stated and min(stated) > _MIN_STATED_DOWNSAMPLE:
        if is_integer_ratio and math.isclose(stated[0], x_ratio, rel_tol=0.05):  # the spacing was rounded
            return x_ratio, y_ratio
        x_downsample, y_downsample = map(_round_if_near_integer, stated)
        if x_axis.allows_downsample(x_downsample) and y_axis.allows_downsample(y_downsample):
            return x_downsample, y_downsample
    if not is_integer_ratio:
        for downsample in _POWER_OF_TWO_DOWNSAMPLES:
            if (x_axis.compute_padded_length(downsample), y_axis.compute_padded_length(downsample)) == level.size:
                return downsample, downsample
    return x_ratio, y_ratio


def _round_if_near_integer(value: float) -> float:
    return round(value) if math.isclose(value, round(value), rel_tol=0.01) else value


def _compute_size_ratio(base_length: int, level_length: int) -> float:
    """Prefer an integer: rounded lengths turn a downsample of 4 into 4.0002, which would drift across a slide."""
    ratio = base_length / level_length
    for candidate in (2 ** round(math.log2(ratio)), round(ratio)):
        if candidate and abs(base_length / candidate - level_length) < 1:
            return candidate
    return ratio


def check_slide_size(width: int, height: int) -> None:
    """Raise `Unreadable` if level 0 is empty or exceeds `MAX_SLIDE_PIXELS`."""
    if not width * height:
        raise Unreadable("it has no pixels")
    if width * height > MAX_SLIDE_PIXELS:
        raise Unreadable(f"it has {width:,} x {height:,} pixels, over the limit of {MAX_SLIDE_PIXELS:,}")


def assemble_region(
    region: Region, tile_width: int, tile_height: int, get_tile: Callable[[int, int], np.ndarray]
) -> np.ndarray:
    """Return the (h, w, ...) pixels of a non-empty region, from the tiles that `get_tile(row, column)` returns."""
    rows = range(region.y // tile_height, (region.y + region.height - 1) // tile_height + 1)
    columns = range(region.x // tile_width, (region.x + region.width - 1) // tile_width + 1)
    pixels = None
    for row in rows:
        top = row * tile_height - region.y
        for column in columns:
            left = column * tile_width - region.x
            overlap = get_tile(row, column)[max(-top, 0) : region.height - top, max(-left, 0) : region.width - left]
            if pixels is None:
                pixels = np.empty((*region.shape, *overlap.shape[2:]), overlap.dtype)
            pixels[max(top, 0) : top + tile_height, max(left, 0) : left + tile_width] = overlap
    assert pixels is not None
    return pixels


def estimate_white_level(pixels: np.ndarray) -> int:
    """Estimate the value of white. A slide's background is nearly white, which reveals 12-bit data in uint16."""
    if pixels.dtype != np.uint16:
        return get_white_value(pixels)
    return 2 ** infer_bit_depth(np.atleast_3d(pixels)[..., :3].max()) - 1


def composite_on_white(pixels: np.ndarray, white_level: int | None = None) -> np.ndarray:
    """Convert pixels to (h, w, 3) uint8 RGB. Transparent pixels become white, like the slide's background.

    Args:
        pixels: (h, w) or (h, w, C): gray or RGB, with or without alpha; uint8, uint16, or floats in 0..1.
        white_level: The value of white in the whole slide. By default it is estimated from `pixels`.
    """
    if pixels.dtype != np.uint8:
        if pixels.dtype != np.uint16 and not 0 <= pixels.min() <= pixels.max() <= 1:
            raise Unreadable(f"its pixels are {pixels.dtype}; save it as 8-bit or 16-bit RGB")
        scale = np.float32(255 / (white_level or estimate_white_level(pixels)))
        pixels = np.rint(pixels * scale).clip(0, 255).astype(np.uint8)
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] == 4 and cv2.extractChannel(pixels, 3).min() == 255:  # much faster than NumPy's strided copy
        return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1:]
        if alpha.min() < 255:
            pixels = (255 - (255 - pixels.astype(np.uint16)) * alpha // 255).astype(np.uint8)
    if pixels.shape[2] > 3:
        raise Unreadable(f"it has {pixels.shape[2]} channels; save it as RGB")
    return np.ascontiguousarray(pixels) if pixels.shape[2] == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def to_label_values(pixels: np.ndarray) -> np.ndarray:
    """Return the (h, w) values of a label image, which may be stored as three equal channels."""
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise Unreadable("it is a color image, but a label image must have one value per pixel")
    return pixels[..., 0]


def create_tile_error(x: float, y: float, error: BaseException) -> Unreadable:
    """Create the failure for a damaged tile whose corner is at (x, y) in level 0."""
    return Unreadable(f"the tile at x={round(x)}, y={round(y)} is damaged ({summarize_exception(error)})")
