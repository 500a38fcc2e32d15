"""The shape type and the geometry helpers that all annotation formats share."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from hilum.utils.errors import Unreadable

Color = tuple[int, int, int]  # red, green and blue in 0..255

_MAX_COORDINATE = 1e9
_MAX_PERIMETER_RATIO = 300  # the length of a self-intersecting polygon, divided by its bounding box's diagonal
_PLACEHOLDER_NAMES = {"", "none", "null", "description", "region*"}  # QuPath's Region* is not a tissue class


class Shape(NamedTuple):
    """One annotated object.

    Attributes:
        name: The class name, or None if the object is unclassified.
        geometry: Polygons in level-0 pixels. Empty for a point or a line.
        color: The display color of the class, if the file states one.
        is_detection: An algorithm generated the object, for example a cell or a tile.
        is_exclusion: The object is a hole, which is subtracted from the shapes that enclose it.
    """

    name: str | None
    geometry: shapely.Geometry
    color: Color | None = None
    is_detection: bool = False
    is_exclusion: bool = False


def select_class_name(*candidates: object) -> str | None:
    """Return the first candidate that is neither None nor an annotation tool's placeholder."""
    names = (str(candidate).strip() for candidate in candidates if candidate is not None)
    return next((name for name in names if name.casefold() not in _PLACEHOLDER_NAMES), None)


def unpack_color(packed: int) -> Color:
    """Return the three low bytes of an integer, the most significant first."""
    return packed >> 16 & 255, packed >> 8 & 255, packed & 255


def create_polygon(*rings: Any) -> shapely.Geometry:
    """Create a valid polygon from a shell and its holes, and repair self-intersections.

    Args:
        rings: Each of shape (N, 2), the shell first. A ring with fewer than 3 points has no area.

    Raises:
        ValueError: A coordinate is not finite or is out of range.
        Unreadable: The polygon intersects itself and is too long to repair.
    """
    if not rings or len(rings[0]) < 3:
        return shapely.Polygon()
    ring_points = [np.asarray(ring, float) for ring in rings if len(ring) >= 3]
    if not all((np.abs(points) < _MAX_COORDINATE).all() for points in ring_points):
        raise ValueError("a coordinate is not finite or is out of range")
    shell, *holes = ring_points
    polygon = shapely.Polygon(shell, holes)
    if polygon.is_valid:
        return polygon
    diagonal = np.hypot(*np.ptp(np.concatenate(ring_points), axis=0))
    if polygon.length > _MAX_PERIMETER_RATIO * diagonal:  # `make_valid` would take hours
        raise Unreadable(
            f"an outline intersects itself, and its length is over the limit of {_MAX_PERIMETER_RATIO} times "
            "the diagonal of its bounding box"
        )
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def parse_xml_points(elements: Iterable[Element]) -> np.ndarray:
    """Return the X and Y attributes of N elements, with the shape (N, 2)."""
    return np.array([(_parse_coordinate(element, "X"), _parse_coordinate(element, "Y")) for element in elements])


def _parse_coordinate(element: Element, axis: str) -> float:
    text = element.get(axis)
    if text is None:
        raise ValueError(f"a <{element.tag}> has no {axis} attribute")
    return float(text.replace(",", "."))  # ASAP and ImageScope write the locale's decimal separator
