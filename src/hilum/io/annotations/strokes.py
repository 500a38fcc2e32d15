"""Joining the pen strokes of one outline. ImageScope starts a new region each time that the pen is lifted."""

import numpy as np
import shapely

from hilum.utils.errors import Unreadable

_MAX_CHORD_FRACTION = 0.35  # of an outline's length, for the gap that a straight line may close
_MAX_JOIN_FRACTION = 0.25  # of the longer stroke's length, for the distance between two ends that meet
_MIN_LINE_FRACTION = 0.9  # a stroke whose ends are this far apart, relative to its length, is a line


def join_strokes(strokes: list[np.ndarray]) -> list[np.ndarray]:
    """Join the strokes whose ends meet, in any order and direction.

    Args:
        strokes: (N, 2) points each, with N >= 2, all of one class.

    Returns:
        (N, 2) rings, which their last edge closes. A straight line, which has no area, is a ring with no points.

    Raises:
        Unreadable: A curve stays open, so its area is unknown.
    """
    partners = _match_ends(strokes)
    rings: list[np.ndarray] = []
    visited: set[int] = set()
    # Stroke i has the ends 2 * i and 2 * i + 1. Chains are traversed first, from an unmatched end, and then cycles.
    for first_end in sorted(range(2 * len(strokes)), key=lambda end: end in partners):
        chain = []
        end = first_end
        while end >= 0 and end // 2 not in visited:
            stroke_index, is_reversed = divmod(end, 2)
            visited.add(stroke_index)
            chain.append(strokes[stroke_index][::-1] if is_reversed else strokes[stroke_index])
            opposite_end = end - 1 if is_reversed else end + 1
            end = partners.get(opposite_end, -1)
        if not chain:
            continue
        points = np.concatenate(chain)
        if end == first_end:
            rings.append(points)
        elif all(map(_is_closable, chain)):  # neighboring polygons that share a vertex
            rings += chain
        elif _is_closable(points):
            rings.append(points)
        elif _compute_gap(points) >= _MIN_LINE_FRACTION * _compute_length(points):
            rings.append(points[:0])
        else:
            (start_x, start_y), (end_x, end_y) = points[[0, -1]]
            raise Unreadable(
                f"an outline is open between x={start_x:.0f}, y={start_y:.0f} and x={end_x:.0f}, y={end_y:.0f}, "
                "so its area is unknown; close it or delete it in ImageScope"
            )
    return rings


def _compute_gap(points: np.ndarray) -> float:
    return float(np.hypot(*(points[-1] - points[0])))


def _compute_length(points: np.ndarray) -> float:
    return float(np.hypot(*np.diff(points, axis=0).T).sum())


def _is_closable(points: np.ndarray) -> bool:
    """Return whether the gap is small, or is like any other edge, as in a polygon that omits its closing vertex."""
    longest_edge = np.hypot(*np.diff(points, axis=0).T).max()
    max_gap = max(_MAX_CHORD_FRACTION * _compute_length(points), 3 * longest_edge)
    return len(points) > 2 and _compute_gap(points) <= max_gap


def _match_ends(strokes: list[np.ndarray]) -> dict[int, int]:
    """Pair the ends of different strokes, nearest first, where they are much nearer than each stroke's two ends."""
    if len(strokes) < 2:
        return {}
    ends = np.array([stroke[[0, -1]] for stroke in strokes]).reshape(-1, 2)
    gaps = np.repeat([_compute_gap(stroke) for stroke in strokes], 2)
    lengths = np.repeat([_compute_length(stroke) for stroke in strokes], 2)
    points = shapely.points(ends)
    first, second = shapely.STRtree(points).query(points, "dwithin", gaps / 2)
    distances = np.hypot(*(ends[first] - ends[second]).T)
    is_near = distances < np.minimum(gaps[first], gaps[second]) / 2
    is_near &= distances <= _MAX_JOIN_FRACTION * np.maximum(lengths[first], lengths[second])
    partners: dict[int, int] = {}
    for index in np.flatnonzero(is_near)[np.argsort(distances[is_near], kind="stable")]:
        end, other_end = int(first[index]), int(second[index])
        if end // 2 != other_end // 2 and end not in partners and other_end not in partners:
            partners[end], partners[other_end] = other_end, end
    return partners
