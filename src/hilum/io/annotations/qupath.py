"""Parser of QuPath's GeoJSON exports."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely

from hilum.io.annotations.shapes import Color, Shape, create_polygon, select_class_name, unpack_color

_DETECTION_TYPES = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")
_DETECTION_SENTINEL = {"geometry": None}
_TYPES_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")


def parse_qupath_shapes(content: bytes) -> Iterator[Shape]:
    """Yield a shape for each feature of a FeatureCollection, a list of features, or a single feature or geometry.

    Raises:
        ValueError: `content` is not valid GeoJSON.
    """
    document = json.loads(content, object_hook=_replace_detection)
    if isinstance(document, dict):
        document = document.get("features", [document])
    for feature in _require_array(document, "features"):
        if feature is _DETECTION_SENTINEL:
            yield Shape(None, shapely.Polygon(), is_detection=True)
        else:
            yield _parse_feature(_require_object(feature, "a feature"))


def _require_object(value: object, description: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object for {description}")
    return value


def _require_array(value: object, description: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"expected a JSON array for {description}")
    return value


def _replace_detection(json_object: dict[str, Any]) -> dict[str, Any]:
    """Discard a detection's coordinates during parsing, because a file may hold millions of detections."""
    if "geometry" not in json_object:
        return json_object
    properties = _require_object(json_object.get("properties") or {}, "properties")
    for object_type in (properties.get("objectType"), properties.get("object_type"), json_object.get("id")):
        if object_type in _DETECTION_TYPES:
            return _DETECTION_SENTINEL
    return json_object


def _parse_feature(feature: dict[str, Any]) -> Shape:
    properties = _require_object(feature.get("properties") or {}, "properties")
    classification = properties.get("classification") or {}
    if isinstance(classification, str):
        classification = {"name": classification}
    classification = _require_object(classification, "classification")

    if "coordinates" in feature:
        geometry = feature
    elif "geometry" in feature:
        geometry = feature["geometry"]
    else:
        raise ValueError("a feature has no geometry")
    polygons = [_parse_polygon(rings) for rings in _list_polygon_coordinates(geometry)]
    parts = [part for part in shapely.get_parts(np.array(polygons, object)) if part.area]
    return Shape(_parse_class_name(classification), shapely.MultiPolygon(parts), _parse_color(classification))


def _parse_class_name(classification: dict[str, Any]) -> str | None:
    """Return the full name of a class, such as `Tumor: Positive`. QuPath 0.3 nests its parents; 0.4 lists them."""
    name_parts = _require_array(classification.get("names") or [], "names")
    name = select_class_name(": ".join(map(str, name_parts)), classification.get("name"))
    parent = classification.get("parentClass")
    parent_name = _parse_class_name(parent) if isinstance(parent, dict) else select_class_name(parent)
    if name and parent_name and not name.startswith(f"{parent_name}:"):
        return f"{parent_name}: {name}"
    return name or parent_name


def _parse_color(classification: dict[str, Any]) -> Color | None:
    color = classification.get("color", classification.get("colorRGB"))
    if isinstance(color, list):
        components = color[:3]
        if not all(isinstance(component, int | float | str) for component in components):
            raise ValueError("a color component is not a number")
        color = int.from_bytes(bytes(map(int, components)))
    return unpack_color(color) if isinstance(color, int) else None


def _list_polygon_coordinates(geometry: Any) -> list[Any]:
    """Return the list of rings of each polygon in a GeoJSON geometry."""
    if not geometry:
        return []
    geometry_type = _require_object(geometry, "geometry").get("type")
    if geometry_type == "Polygon":
        return [geometry.get("coordinates")]
    if geometry_type == "MultiPolygon":
        return _require_array(geometry.get("coordinates"), "coordinates")
    if geometry_type == "GeometryCollection":
        members = _require_array(geometry.get("geometries"), "geometries")
        return [rings for member in members for rings in _list_polygon_coordinates(member)]
    if geometry_type in _TYPES_WITHOUT_AREA:
        return []
    raise ValueError(f"unknown geometry type {geometry_type!r}")


def _parse_polygon(rings: object) -> shapely.Geometry:
    return create_polygon(*map(_parse_ring, _require_array(rings, "coordinates")))


def _parse_ring(ring: object) -> np.ndarray:
    """Return (N, 2) points without any z coordinate; N is 0 for a ring that has no area."""
    positions = _require_array(ring, "a ring")
    if len(positions) < 3:
        return np.empty((0, 2))
    try:
        points = np.array(positions, float)
    except TypeError:
        raise ValueError("a coordinate is not a number") from None
    if points.ndim != 2 or points.shape[1] < 2:
        raise ValueError("a ring is not a list of [x, y] positions")
    return points[:, :2]
