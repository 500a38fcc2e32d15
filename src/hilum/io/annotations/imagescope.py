"""Parser of Aperio ImageScope's XML annotations."""

from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from shapely import affinity

from hilum.io.annotations.shapes import Color, Shape, create_polygon, parse_xml_points, select_class_name, unpack_color
from hilum.io.annotations.strokes import join_strokes

_ALGORITHM_LAYER_TYPE = "3"
_PEN_REGION_TYPE = "0"
_RECTANGLE_REGION_TYPE = "1"
_ELLIPSE_REGION_TYPE = "2"
_SEGMENTS_PER_QUADRANT = 32


def parse_imagescope_shapes(root: Element) -> Iterator[Shape]:
    """Yield a shape for each region in an `<Annotations>` element, with the negative regions subtracted.

    The class is the layer's name, else one of the layer's attributes, else the region's text.
    """
    for layer in root.iterfind("Annotation"):
        layer_name = _parse_layer_name(layer)
        line_color = _parse_line_color(layer)
        color = line_color if layer_name else None
        is_detection = layer.get("Type") == _ALGORITHM_LAYER_TYPE
        regions = _parse_regions(layer, layer_name)
        holes = [region.geometry for region in regions if region.is_exclusion]
        for region in regions:
            if not region.is_exclusion:
                smaller_holes = [hole for hole in holes if hole.area < region.geometry.area]
                geometry = region.geometry.difference(shapely.union_all(smaller_holes))
                yield Shape(region.name, geometry, color, is_detection=is_detection)


def _parse_layer_name(layer: Element) -> str | None:
    candidates = [layer.get("Name")]
    for attribute in layer.iterfind("Attributes/Attribute"):
        candidates += [attribute.get("Value"), attribute.get("Name")]
    return select_class_name(*candidates)


def _parse_line_color(layer: Element) -> Color | None:
    text = layer.get("LineColor")
    if text is None:
        return None
    blue, green, red = unpack_color(int(text))
    return red, green, blue


def _parse_regions(layer: Element, layer_name: str | None) -> list[Shape]:
    """Parse a layer's regions, and join the strokes of each outline. The negative pen draws exclusions."""
    regions = []
    strokes_by_class = defaultdict(list)
    for region in layer.iterfind("Regions/Region"):
        name = select_class_name(layer_name, region.get("Text"))
        is_negative = region.get("NegativeROA") == "1"
        region_type = region.get("Type", _PEN_REGION_TYPE)
        points = parse_xml_points(region.iterfind("Vertices/Vertex"))
        is_freehand = region_type == _PEN_REGION_TYPE and layer.get("Type") != _ALGORITHM_LAYER_TYPE
        if is_freehand and _is_open_stroke(points) and (name or is_negative):
            strokes_by_class[name, is_negative].append(points)
        else:
            regions.append(Shape(name, _create_geometry(region_type, points), is_exclusion=is_negative))
    for (name, is_negative), strokes in strokes_by_class.items():
        regions += [Shape(name, create_polygon(ring), is_exclusion=is_negative) for ring in join_strokes(strokes)]
    return regions


def _is_open_stroke(points: np.ndarray) -> bool:
    return bool(len(points) > 1 and np.isfinite(points).all() and np.hypot(*(points[0] - points[-1])) >= 1)


def _create_geometry(region_type: str, points: np.ndarray) -> shapely.Geometry:
    if region_type == _ELLIPSE_REGION_TYPE and len(points) > 1:  # `points` are corners of its bounding box
        center = (points.min(axis=0) + points.max(axis=0)) / 2
        x_radius, y_radius = np.ptp(points, axis=0) / 2
        unit_circle = shapely.Point(center).buffer(1, _SEGMENTS_PER_QUADRANT)
        return create_polygon(affinity.scale(unit_circle, x_radius, y_radius).exterior.coords)
    if region_type == _RECTANGLE_REGION_TYPE and len(points) == 2:
        (left, top), (right, bottom) = points
        return create_polygon([(right, top), (right, bottom), (left, bottom), (left, top)])
    if region_type in (_PEN_REGION_TYPE, _RECTANGLE_REGION_TYPE):
        return create_polygon(points)
    return shapely.Polygon()  # an arrow or a ruler
