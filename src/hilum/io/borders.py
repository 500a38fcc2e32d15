"""Detection of the uniform borders around an image: padding bars and collimation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SAMPLES_PER_LINE = 96
_MIN_CONTENT_FRACTION = 0.25  # of each side; anything smaller is an object on a background
_MIN_CONTENT_PIXELS = 16
_MAX_PASSES = 3  # for nested borders, such as collimation inside bars
_TOLERANCE = 0.04  # of the image's range: JPEG ringing, or the noise in collimation
_DARK_TOLERANCE = 0.015  # of the image's range: the noise in a black bar
_EDGE_FRACTION = 0.5  # of a line's pixels differ from the border where the content starts
_CLEAR_FRACTION = 0.1  # at most, just outside the content
_MAX_ANNOTATION_FRACTION = 0.03  # of a border's area may hold burned-in text
_MAX_TEXT_FRACTION = 0.15  # of one line in a border
_JPEG_BLOCK_SIZE = 16
_PENUMBRA_FRACTION = 0.01  # of the side: the width of a blurred edge


class Bounds(NamedTuple):
    """The edges of a rectangle, in pixels. `bottom` and `right` are exclusive."""

    top: int
    bottom: int
    left: int
    right: int

    def move_inward(self, depths: Sequence[int]) -> "Bounds":
        """Move the top, bottom, left and right edges toward the center by these numbers of pixels."""
        top, bottom, left, right = depths
        return Bounds(self.top + top, self.bottom - bottom, self.left + left, self.right - right)

    def measure_depths(self, inner: "Bounds") -> list[int]:
        """Return the argument of `move_inward` that gives `inner`."""
        return [inner.top - self.top, self.bottom - inner.bottom, inner.left - self.left, self.right - inner.right]


def find_content_bounds(pixels: np.ndarray, trim_background: bool) -> Bounds:
    """Find the part of an image inside its uniform borders.

    A border is a band of one value along a side that ends in a straight edge. The dark background around cells
    or a retina ends in no such edge.

    Args:
        pixels: (H, W) or (H, W, 3), of any type.
        trim_background: Also remove exactly constant rows and columns that end in no straight edge, provided
            that the content is cut off on some side. Bars merge with a radiograph's black margin, so only
            this gives the same bounds with and without them.
    """
    full_bounds = _get_full_bounds(pixels)
    bounds = full_bounds
    trimmed = _trim_constant_lines(pixels)
    if trimmed != full_bounds and _is_large_enough(trimmed, full_bounds):
        content = _crop_to_bounds(pixels, trimmed)
        if _has_padded_edge(pixels, trimmed) or (trim_background and _is_cut_off(content)):
            bounds = _skip_ringing(pixels, trimmed)
    for _ in range(_MAX_PASSES):
        inner = _trim_straight_borders(pixels, bounds)
        if inner == bounds or not _is_large_enough(inner, full_bounds):
            break
        bounds = inner
    if bounds != full_bounds and is_constant(_crop_to_bounds(pixels, bounds)):
        return full_bounds
    return bounds


def is_constant(pixels: np.ndarray) -> bool:
    """Return whether all pixels of an (H, W) or (H, W, 3) image have one value."""
    first = pixels[0, 0]
    return bool((pixels[len(pixels) // 2] == first).all() and (pixels == first).all())


def _get_full_bounds(pixels: np.ndarray) -> Bounds:
    return Bounds(0, pixels.shape[0], 0, pixels.shape[1])


def _crop_to_bounds(pixels: np.ndarray, bounds: Bounds) -> np.ndarray:
    return pixels[bounds.top : bounds.bottom, bounds.left : bounds.right]


def _is_large_enough(bounds: Bounds, full_bounds: Bounds) -> bool:
    min_height = max(_MIN_CONTENT_FRACTION * full_bounds.bottom, _MIN_CONTENT_PIXELS)
    min_width = max(_MIN_CONTENT_FRACTION * full_bounds.right, _MIN_CONTENT_PIXELS)
    return bounds.bottom - bounds.top >= min_height and bounds.right - bounds.left >= min_width


def _get_edge_views(pixels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return views whose first row is the top, bottom, left and right line of the image."""
    transposed = pixels.swapaxes(0, 1)
    return pixels, pixels[::-1], transposed, transposed[::-1]


def _trim_constant_lines(pixels: np.ndarray) -> Bounds:
    bounds = _get_full_bounds(pixels)
    for _ in range(2 * _MAX_PASSES):
        views = _get_edge_views(_crop_to_bounds(pixels, bounds))
        inner = bounds.move_inward([_count_constant_lines(view) for view in views])
        if inner == bounds or inner.top >= inner.bottom or inner.left >= inner.right:
            return inner
        bounds = inner
    return bounds


def _count_constant_lines(view: np.ndarray) -> int:
    """Count the leading rows that equal the first pixel, and the rows of burned-in text between them."""
    value = view[0, 0]
    count = 0
    start = 0
    chunk_size = 1
    while start < len(view):
        chunk = view[start : start + chunk_size]
        differs = (chunk != value).reshape(len(chunk), -1)
        for index, differing_count in enumerate(np.count_nonzero(differs, axis=1).tolist(), start):
            if differing_count > _MAX_TEXT_FRACTION * differs.shape[1]:
                return count
            if not differing_count:
                count = index + 1
        start += chunk_size
        chunk_size = min(8 * chunk_size, 64)
    return count


def _sample_lines(view: np.ndarray) -> np.ndarray:
    """Return (rows, samples) float32 brightness at evenly spaced columns."""
    stride = math.ceil(view.shape[1] / _SAMPLES_PER_LINE)
    samples = view[:, ::stride].astype(np.float32)
    return samples if samples.ndim == 2 else samples[..., 0] + samples[..., 1] + samples[..., 2]


def _measure_range(pixels: np.ndarray) -> tuple[float, float]:
    samples = _sample_lines(pixels[:: max(len(pixels) // 32, 1)])
    return float(samples.min()), float(samples.max())


def _has_padded_edge(pixels: np.ndarray, trimmed: Bounds) -> bool:
    """Return whether some band of constant lines ends in a straight edge, however faint."""
    top_view, bottom_view, _, _ = _get_edge_views(pixels[:, trimmed.left : trimmed.right])
    _, _, left_view, right_view = _get_edge_views(pixels[trimmed.top : trimmed.bottom])
    depths = _get_full_bounds(pixels).measure_depths(trimmed)
    for view, depth in zip((top_view, bottom_view, left_view, right_view), depths, strict=True):
        if depth:
            last_border_line, first_content_line = _sample_lines(view[depth - 1 : depth + 1])
            if (last_border_line != first_content_line).mean() >= _EDGE_FRACTION:
                return True
    return False


def _skip_ringing(pixels: np.ndarray, trimmed: Bounds) -> Bounds:
    """Move each edge past the JPEG block in which a bar ends, where ringing makes the bar's lines vary."""
    edge_depths = trimmed.measure_depths(_trim_straight_borders(pixels, _get_full_bounds(pixels)))
    inner_views = _get_edge_views(_crop_to_bounds(pixels, trimmed))
    low, high = _measure_range(pixels)
    ringing_depths = []
    for outer_view, inner_view, depth in zip(_get_edge_views(pixels), inner_views, edge_depths, strict=True):
        is_ringing = False
        if 0 < depth < _JPEG_BLOCK_SIZE:
            middle = outer_view.shape[1] // 2
            bar_value = _sample_lines(outer_view[:1, middle : middle + 1])[0, 0]
            # Ringing averages nearly to the bar's value, and the first lines of the content do not.
            is_ringing = np.abs(_sample_lines(inner_view[:depth]) - bar_value).mean() <= _TOLERANCE * (high - low)
        ringing_depths.append(depth if is_ringing else 0)
    return trimmed.move_inward(ringing_depths)


def _is_cut_off(content: np.ndarray) -> bool:
    """Return whether anatomy fills much of some edge, unlike the bounding box of round or scattered objects."""
    low, high = _measure_range(content)
    lines = [_sample_lines(view[:1])[0] for view in _get_edge_views(content)]
    top_line, bottom_line = lines[:2]
    # Around isolated objects, the corners hold the background.
    background = np.sort([top_line[0], top_line[-1], bottom_line[0], bottom_line[-1]])[1]
    return any((np.abs(line - background) > _TOLERANCE * (high - low)).mean() >= _EDGE_FRACTION for line in lines)


def _trim_straight_borders(pixels: np.ndarray, bounds: Bounds) -> Bounds:
    content = _crop_to_bounds(pixels, bounds)
    if min(content.shape[:2]) <= _MIN_CONTENT_PIXELS:
        return bounds
    low, high = _measure_range(content)
    tolerance = _TOLERANCE * (high - low)
    depths = []
    for view in _get_edge_views(content):
        border_value = _find_border_value(view, low, high)
        depths.append(0 if border_value is None else _measure_border_depth(view, border_value, tolerance))
    return bounds.move_inward(depths)


def _find_border_value(view: np.ndarray, low: float, high: float) -> float | None:
    """Return the value of the outermost line if that line is uniform."""
    line = np.sort(_sample_lines(view[:1])[0])
    value = float(line[len(line) // 2])
    margin = len(line) // 10
    value_range = high - low
    if value > low + 0.75 * value_range:  # collimation
        allowed_spread = _TOLERANCE * value_range
    elif value <= low + _DARK_TOLERANCE * value_range:  # a black bar; with more noise, it is a real background
        allowed_spread = _DARK_TOLERANCE * value_range
    else:
        allowed_spread = 0
    return value if line[-1 - margin] - line[margin] <= allowed_spread else None


def _measure_border_depth(view: np.ndarray, value: float, tolerance: float) -> int:
    """Count the leading rows that belong to a border of `value`; 0 unless they end in a straight edge."""
    deviations = np.abs(_sample_lines(view) - value)
    differs = deviations > tolerance
    # Columns that never differ lie in the borders of the adjacent sides.
    content_columns = np.flatnonzero(differs.mean(axis=0) > _CLEAR_FRACTION)
    if not len(content_columns):
        return 0
    columns = slice(content_columns[0], content_columns[-1] + 1)
    fractions = differs[:, columns].mean(axis=1)
    depth = int((fractions >= _EDGE_FRACTION).argmax())
    if not depth:
        return 0
    # The steepest rise marks the edge: JPEG ringing precedes it, and a penumbra surrounds it.
    penumbra = max(round(_PENUMBRA_FRACTION * len(view)), 1)
    start = max(depth - penumbra - 1, 0)
    profile = deviations[start : depth + 2 * penumbra + 4, columns].mean(axis=1)
    if fractions[start] > _CLEAR_FRACTION and profile[0] > _CLEAR_FRACTION * profile.max():
        return 0
    if fractions[: max(start - 8, 1)].mean() > _MAX_ANNOTATION_FRACTION:
        return 0
    rises = np.diff(profile)
    end = int(rises.argmax())
    while end + 1 < len(rises) and rises[end + 1] > 0.35 * rises.max():
        end += 1
    return start + end + 1
