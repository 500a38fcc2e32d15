"""Reading an annotation file of any supported format into classified polygons."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import shapely

from hilum.io.annotations.asap import parse_asap_shapes
from hilum.io.annotations.imagescope import parse_imagescope_shapes
from hilum.io.annotations.qupath import parse_qupath_shapes
from hilum.io.annotations.shapes import Shape
from hilum.io.xml_parser import parse_xml
from hilum.utils.errors import Unreadable
from hilum.utils.read_errors import convert_read_errors

ANNOTATION_SUFFIXES = (".geojson", ".json", ".xml", ".ndpa", ".qpdata", ".qpproj")
MAX_ANNOTATION_BYTES = 1_000_000_000
MAX_VERTEX_COUNT = 20_000_000
_QUPATH_BINARY_SUFFIXES = (".qpdata", ".qpproj")
_IGNORED_LEADING_BYTES = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte order marks and whitespace, in UTF-8 or UTF-16
_READ_CHUNK_SIZE = 2**22  # bytes


@dataclass(frozen=True)
class Annotations:
    """The content of an annotation file.

    Attributes:
        shapes: The shapes that have a class and an area.
        skipped: The number of other objects, by kind.
        from_bounds: Coordinates are relative to the corner of the slide's scanned bounds, as in QuPath.
        ignored: The shapes of ignored classes, whose pixels get no label. They are counted in `skipped`.
    """

    shapes: list[Shape] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    from_bounds: bool = False
    ignored: list[Shape] = field(default_factory=list)

    def resolve_overlaps(self) -> list[tuple[str, shapely.Geometry]]:
        """Return (class name, geometry) pairs that do not overlap. An overlap belongs to the smaller polygon."""
        named_polygons = []
        for shape in [*self.shapes, *self.ignored]:
            named_polygons += [(str(shape.name), polygon) for polygon in shapely.get_parts(shape.geometry)]
        named_polygons.sort(key=lambda pair: -shapely.Polygon(pair[1].exterior).area)
        tree = shapely.STRtree([polygon for _, polygon in named_polygons])
        results = []
        for index, (name, polygon) in enumerate(named_polygons):
            intersecting_indices = tree.query(polygon, "intersects")
            smaller_polygons = tree.geometries[intersecting_indices[intersecting_indices > index]]
            if len(smaller_polygons):
                polygon = polygon.difference(shapely.union_all(smaller_polygons))
            results.append((name, polygon))
        return results


def is_ignored_class(name: str) -> bool:
    """Return whether a class, or a part of a derived class, ends in `*`, as QuPath's `Ignore*` does."""
    return any(part.strip().endswith("*") for part in name.split(":"))


def read_annotations(path: Path) -> Annotations:
    """Read QuPath GeoJSON, ASAP XML or ImageScope XML. The content determines the format.

    Raises:
        Unreadable: The file is damaged, has another format, or exceeds a limit.
    """
    if path.suffix.lower() in _QUPATH_BINARY_SUFFIXES:
        raise Unreadable("only QuPath can read this format; in QuPath choose File > Export objects as GeoJSON")
    content = _read_within_limits(path)
    is_json = not content.lstrip(_IGNORED_LEADING_BYTES).startswith(b"<")
    annotations = Annotations(from_bounds=is_json)
    with convert_read_errors("it is damaged, or is not GeoJSON, ASAP XML or ImageScope XML"):
        shapes = parse_qupath_shapes(content) if is_json else _parse_xml_shapes(content)
        for shape in shapes:
            if shape.is_detection:
                annotations.skipped["detections"] += 1
            elif shape.geometry.is_empty:
                annotations.skipped["points and lines"] += 1
            elif shape.is_exclusion:
                annotations.skipped["exclusions, which are cut out"] += 1
            elif shape.name is None:
                annotations.skipped["unclassified shapes"] += 1
            elif is_ignored_class(shape.name):
                annotations.skipped["shapes of ignored classes"] += 1
                annotations.ignored.append(shape)
            else:
                annotations.shapes.append(shape)
    return annotations


def _read_within_limits(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_ANNOTATION_BYTES or _estimate_vertex_count(path) > MAX_VERTEX_COUNT:
            raise Unreadable(
                f"it is over the limit of {MAX_ANNOTATION_BYTES:,} bytes or {MAX_VERTEX_COUNT:,} vertices; "
                "export the annotations without the detections"
            )
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(f"cannot open it ({error.strerror})") from None


def _estimate_vertex_count(path: Path) -> int:
    """Return an upper bound without parsing the file: each vertex starts a JSON array or an XML tag."""
    with path.open("rb") as file:
        chunks = iter(partial(file.read, _READ_CHUNK_SIZE), b"")
        return sum(chunk.count(b"[") + chunk.count(b"<") for chunk in chunks)


def _parse_xml_shapes(content: bytes) -> Iterable[Shape]:
    root = parse_xml(content)
    if root.tag == "ASAP_Annotations":
        return parse_asap_shapes(root)
    # HALO has the same root element as ImageScope, but names its vertices <V>.
    if root.tag == "Annotations" and root.find("Annotation/Regions/Region/V") is None:
        return parse_imagescope_shapes(root)
    format_name = "NDP.view" if root.find("ndpviewstate") is not None else f"<{root.tag}>"
    raise Unreadable(f"hilum does not read {format_name} outlines; give QuPath GeoJSON, ASAP XML or ImageScope XML")
