"""Rasterizing a slide's annotations, from polygons or from a label image, on any grid."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import shapely

from hilum.io.annotations import ANNOTATION_SUFFIXES, Color, is_ignored_class, read_annotations
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.slides.pyramid import open_pyramid
from hilum.io.slides.slide import Grid, SlideGeometry, sample_nearest, split_into_tiles
from hilum.utils.errors import Unreadable, format_names

_UNREQUESTED_LABEL = 255  # for a class that the caller did not list
_COUNTING_TILE_SIZE = 2048
_MAX_SHAPE_ERROR_PIXELS = 1.5  # of a label image, from rounding its size
_MIN_INSIDE_FRACTION = 0.5  # of the polygons' area, within the slide's bounds
_BOUNDS_ORIGIN_PREFERENCE = 0.1  # the inside fraction that QuPath's default origin may lose and still be selected


def normalize_class_name(name: str) -> str:
    """Return the key under which names that differ only in case or whitespace are one class."""
    return " ".join(name.casefold().split())


@dataclass(frozen=True)
class AnnotationSource:
    """Where a slide's labels are.

    Attributes:
        path: A label image or a polygon file. None means that nothing is annotated.
        class_names_by_value: The class of each pixel value of a label image.
        default_class: The class of tissue that has no annotation, from `--unlabelled-as`.
    """

    path: Path | None = field(repr=False)
    class_names_by_value: Mapping[int, str]
    default_class: str | None


class AnnotationReader:
    """Reads a slide's labels. This base class represents a slide without annotations.

    Attributes:
        skipped_counts: The number of objects of each kind that are not used as labels.
        colors: The RGB color that the file gives each class, if any.
    """

    def __init__(self, geometry: SlideGeometry) -> None:
        self.geometry = geometry
        self.skipped_counts: Counter[str] = Counter()
        self.colors: dict[str, Color] = {}

    def count_class_pixels(self) -> Counter[str]:
        """Return the level-0 pixels of each class within the slide's area."""
        return Counter()

    def _rasterize_labels(self, xs: np.ndarray, ys: np.ndarray, labels_by_key: Mapping[str, int]) -> np.ndarray:
        """Return the (len(ys), len(xs)) uint8 labels at ascending level-0 coordinates."""
        return np.zeros((len(ys), len(xs)), np.uint8)

    def read_labels(
        self,
        grid: Grid,
        window: Region,
        class_names: Sequence[str],
        default_class: str | None = None,
        tissue_mask: np.ndarray | None = None,
    ) -> np.ndarray:
        """Rasterize a window of `grid`.

        Args:
            grid: The resolution.
            window: The region of `grid` to read.
            class_names: The classes to read. Pixels of any other class are 0, and do not take `default_class`.
            default_class: The class of the pixels of `tissue_mask` that have no annotation.
            tissue_mask: (h, w) bool.

        Returns:
            (h, w) uint8: each pixel's 1-based index in `class_names`, or 0.
        """
        labels_by_key = {normalize_class_name(name): label for label, name in enumerate(class_names, 1)}
        labels = self._rasterize_labels(*grid.get_pixel_centers(window), labels_by_key)
        if default_class and tissue_mask is not None:
            labels[(labels == 0) & tissue_mask] = labels_by_key.get(normalize_class_name(default_class), 0)
        is_valid = (labels != _UNREQUESTED_LABEL) & self.geometry.get_area_mask(grid, window)
        return labels * is_valid


def open_annotations(source: AnnotationSource, geometry: SlideGeometry) -> AnnotationReader:
    """Create the reader for the type of `source.path`.

    Raises:
        Unreadable: The file is damaged, or does not match the slide.
    """
    if source.path is None:
        return AnnotationReader(geometry)
    if source.path.suffix.lower() in ANNOTATION_SUFFIXES:
        return PolygonReader(source.path, geometry)
    return MaskReader(source.path, source.class_names_by_value, geometry)


class MaskReader(AnnotationReader):
    """Reads a label image that spans the whole slide, at any resolution."""

    def __init__(self, path: Path, class_names_by_value: Mapping[int, str], geometry: SlideGeometry) -> None:
        super().__init__(geometry)
        self._class_names_by_value = class_names_by_value
        self._level = open_pyramid(ImageSource(path.name, path), labels=True).levels[0]
        self._scale_x = self._level.width / geometry.width
        self._scale_y = self._level.height / geometry.height
        if abs(self._scale_x - self._scale_y) > _MAX_SHAPE_ERROR_PIXELS * (1 / geometry.width + 1 / geometry.height):
            raise Unreadable(
                f"its {self._level.width:,} x {self._level.height:,} pixels have another shape than the slide's "
                f"{geometry.width:,} x {geometry.height:,}; save a mask of the whole slide"
            )

    def count_class_pixels(self) -> Counter[str]:
        grid = Grid(self._level.width, self._level.height, 1 / self._scale_x, 1 / self._scale_y)
        histogram = self._compute_histogram(grid.get_covering_region(self.geometry.area))
        unnamed_values = [
            value for value in np.flatnonzero(histogram) if value and value not in self._class_names_by_value
        ]
        if unnamed_values:
            raise Unreadable(
                f"it holds pixel values that have no name ({format_names(unnamed_values)}); list each under `value` "
                "and `name` in a classes.csv beside the table"
            )
        pixel_counts: Counter[str] = Counter()
        for value, name in self._class_names_by_value.items():
            if not is_ignored_class(name):
                pixel_counts[name] += round(histogram[value] * grid.scale_x * grid.scale_y)
        return +pixel_counts  # without the absent classes

    def _compute_histogram(self, region: Region) -> np.ndarray:
        histogram = np.zeros(256, int)
        for tile in split_into_tiles(region, _COUNTING_TILE_SIZE):
            values = self._level.read(tile)
            invalid_values = values[values != values.astype(np.uint8)]
            if invalid_values.size:
                raise Unreadable(f"it holds the pixel value {invalid_values[0]}; number the classes from 1 to 255")
            histogram += np.bincount(values.astype(np.uint8).ravel(), minlength=256)
        return histogram

    def _rasterize_labels(self, xs: np.ndarray, ys: np.ndarray, labels_by_key: Mapping[str, int]) -> np.ndarray:
        lookup_table = np.zeros(256, np.uint8)
        for value, name in self._class_names_by_value.items():
            lookup_table[value] = labels_by_key.get(normalize_class_name(name), _UNREQUESTED_LABEL)
        values = sample_nearest(self._level, xs * self._scale_x, ys * self._scale_y)
        return lookup_table[values.astype(np.uint8)]


class PolygonReader(AnnotationReader):
    """Reads the polygons of a QuPath, ASAP or ImageScope file."""

    def __init__(self, path: Path, geometry: SlideGeometry) -> None:
        super().__init__(geometry)
        annotations = read_annotations(path)
        self.skipped_counts = annotations.skipped
        self.colors = {shape.name: shape.color for shape in annotations.shapes if shape.name and shape.color}
        named_polygons = annotations.resolve_overlaps()
        self._class_names = np.array([name for name, _ in named_polygons], object)
        polygons = np.array([polygon for _, polygon in named_polygons], object)
        self._polygons = _to_slide_coordinates(polygons, geometry, annotations.from_bounds)
        self._edges_by_class = {
            name: _extract_edges(self._polygons[self._class_names == name]) for name in dict.fromkeys(self._class_names)
        }

    def count_class_pixels(self) -> Counter[str]:
        areas = _compute_clipped_areas(self._polygons, self.geometry.area)
        names = [name for name in self._edges_by_class if not is_ignored_class(name)]
        pixel_counts = Counter({name: round(areas[self._class_names == name].sum()) for name in names})
        return +pixel_counts  # without the absent classes

    def _rasterize_labels(self, xs: np.ndarray, ys: np.ndarray, labels_by_key: Mapping[str, int]) -> np.ndarray:
        labels = np.zeros((len(ys), len(xs)), np.uint8)
        for name, edges in self._edges_by_class.items():
            is_inside = _rasterize_edges(edges, xs, ys)
            if is_inside is not None:
                labels[is_inside] = labels_by_key.get(normalize_class_name(name), _UNREQUESTED_LABEL)
        return labels


def _to_slide_coordinates(polygons: np.ndarray, geometry: SlideGeometry, may_use_bounds_origin: bool) -> np.ndarray:
    """Translate polygons to level-0 coordinates.

    QuPath's origin is the corner of the slide's bounds, unless it was configured not to crop the slide. Its files do
    not record which, so the origin that puts the polygons inside the bounds is selected.
    """
    inside_fraction = _compute_inside_fraction(polygons, geometry.bounds)
    max_inside_fraction = inside_fraction
    if may_use_bounds_origin:
        translated_polygons = shapely.transform(polygons, lambda points: points + geometry.bounds.origin)
        translated_inside_fraction = _compute_inside_fraction(translated_polygons, geometry.bounds)
        max_inside_fraction = max(inside_fraction, translated_inside_fraction)
        if translated_inside_fraction > inside_fraction - _BOUNDS_ORIGIN_PREFERENCE:
            polygons = translated_polygons
    if len(polygons) and max_inside_fraction < _MIN_INSIDE_FRACTION:
        raise Unreadable(
            f"its outlines lie outside the slide's {geometry.width:,} x {geometry.height:,} pixels; "
            "check that they were drawn on this slide, at full resolution"
        )
    return polygons


def _compute_inside_fraction(polygons: np.ndarray, region: Region) -> float:
    return _compute_clipped_areas(polygons, region).sum() / (shapely.area(polygons).sum() or 1)


def _compute_clipped_areas(polygons: np.ndarray, region: Region) -> np.ndarray:
    x, y, width, height = region
    return shapely.area(shapely.intersection(polygons, shapely.box(x, y, x + width, y + height)))


def _extract_edges(polygons: np.ndarray) -> np.ndarray:
    """Return the (4, N) start x, start y, end x and end y of all edges. Holes wind opposite to their shells."""
    rings = shapely.get_rings(shapely.orient_polygons(shapely.get_parts(polygons)))
    points, ring_indices = shapely.get_coordinates(rings, return_index=True)
    is_within_ring = ring_indices[:-1] == ring_indices[1:]
    return np.hstack([points[:-1], points[1:]])[is_within_ring].T.copy()


def _rasterize_edges(edges: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray | None:
    """Test a lattice of points by scanlines and the nonzero winding rule.

    `cv2.fillPoly` would also fill the pixels that an edge only touches.

    Args:
        edges: From `_extract_edges`.
        xs: (w,) ascending coordinates of the columns.
        ys: (h,) ascending coordinates of the scanlines.

    Returns:
        (h, w) bool for the points inside, or None if there is none.
    """
    _, start_y, _, end_y = edges
    is_in_range = (np.maximum(start_y, end_y) >= ys[0]) & (np.minimum(start_y, end_y) <= ys[-1])
    start_x, start_y, end_x, end_y = edges[:, is_in_range]
    start_rows, stop_rows = np.sort(np.searchsorted(ys, [start_y, end_y]), axis=0)
    crossing_counts = stop_rows - start_rows

    # One entry for each crossing of an edge and a scanline.
    edge_indices = np.repeat(np.arange(len(crossing_counts)), crossing_counts)
    row_indices = np.arange(len(edge_indices)) + (stop_rows - np.cumsum(crossing_counts))[edge_indices]
    delta_x = (end_x - start_x)[edge_indices]
    delta_y = (end_y - start_y)[edge_indices]
    crossing_xs = start_x[edge_indices] + (ys[row_indices] - start_y[edge_indices]) * delta_x / delta_y

    winding_changes = np.zeros((len(ys), len(xs) + 1), np.int8)
    np.add.at(winding_changes, (row_indices, np.searchsorted(xs, crossing_xs)), np.sign(delta_y).astype(np.int8))
    winding_changes = winding_changes[:, :-1]
    return winding_changes.cumsum(axis=1, dtype=np.int8) != 0 if winding_changes.any() else None
