"""Parser of ASAP's XML annotations."""

from xml.etree.ElementTree import Element

import numpy as np
import shapely

from hilum.io.annotations.shapes import Shape, create_polygon, parse_xml_points, select_class_name, unpack_color

_TYPES_WITH_AREA = ("Polygon", "Rectangle", "Spline")
_EXCLUSION_GROUPS = {"exclusion", "exclusions", "exclude", "excluded"}
_CAMELYON16_GROUPS = {"_0", "_1", "_2"}
_CAMELYON16_EXCLUSION_GROUP = "_2"
_SAMPLES_PER_SPLINE_SEGMENT = 8
_CATMULL_ROM_BASIS = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2


def parse_asap_shapes(root: Element) -> list[Shape]:
    """Return a shape for each annotation in an `<ASAP_Annotations>` element. Its group is its class."""
    group_colors = {}
    for group in root.iter("Group"):
        hexadecimal = group.get("Color", "#0")[1:]
        group_colors[group.get("Name")] = unpack_color(int(hexadecimal, 16))
    shapes = []
    for annotation in root.iter("Annotation"):
        group_name = annotation.get("PartOfGroup")
        shapes.append(Shape(select_class_name(group_name), _parse_geometry(annotation), group_colors.get(group_name)))
    return _subtract_exclusions(shapes)


def _parse_geometry(annotation: Element) -> shapely.Geometry:
    coordinates = sorted(annotation.iter("Coordinate"), key=lambda coordinate: int(coordinate.get("Order", 0)))
    points = parse_xml_points(coordinates)
    annotation_type = annotation.get("Type")
    if annotation_type not in _TYPES_WITH_AREA:
        return shapely.Polygon()
    if annotation_type == "Spline" and len(points) > 2:
        points = _interpolate_spline(points)
    return create_polygon(points)


def _interpolate_spline(points: np.ndarray) -> np.ndarray:
    """Return (8 * N, 2) points on the closed Catmull-Rom spline through (N, 2) control points."""
    parameters = np.linspace(0, 1, _SAMPLES_PER_SPLINE_SEGMENT, endpoint=False)
    weights = (parameters[:, None] ** np.arange(4)) @ _CATMULL_ROM_BASIS  # (8, 4)
    control_points = np.stack([np.roll(points, -offset, axis=0) for offset in (-1, 0, 1, 2)], axis=1)  # (N, 4, 2)
    return (weights @ control_points).reshape(-1, 2)


def _subtract_exclusions(shapes: list[Shape]) -> list[Shape]:
    """Subtract each exclusion from the larger shapes that enclose it, since ASAP has no polygons with holes.

    An exclusion lies mostly inside a classified shape. As in CAMELYON, it has no group, or the group `Exclusion`,
    or the group `_2` in a file whose groups are `_0`, `_1` and `_2`.
    """
    exclusion_groups = set(_EXCLUSION_GROUPS)
    if {shape.name for shape in shapes if shape.name} <= _CAMELYON16_GROUPS:
        exclusion_groups.add(_CAMELYON16_EXCLUSION_GROUP)
    is_candidate = [shape.name is None or shape.name.casefold() in exclusion_groups for shape in shapes]
    tree = shapely.STRtree([shape.geometry for shape in shapes])
    results = list(shapes)
    for index in np.flatnonzero(is_candidate):
        hole = shapes[index].geometry
        outer_indices = [
            other_index
            for other_index in tree.query(hole, "intersects")
            if not is_candidate[other_index] and _encloses_hole(shapes[other_index].geometry, hole)
        ]
        for outer_index in outer_indices:
            outer = results[outer_index]
            results[outer_index] = outer._replace(geometry=outer.geometry.difference(hole))
        if outer_indices or (shapes[index].name or "").casefold() in _EXCLUSION_GROUPS:
            results[index] = shapes[index]._replace(is_exclusion=True)
    return results


def _encloses_hole(outer: shapely.Geometry, hole: shapely.Geometry) -> bool:
    return outer.area > hole.area and outer.intersection(hole).area > hole.area / 2
