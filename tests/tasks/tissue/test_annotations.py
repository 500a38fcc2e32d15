"""Rasterizing polygon files and label images."""

import json
import math

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.common import read_rows

from hilum.io.annotations import read_annotations
from hilum.io.geometry import Region
from hilum.io.masks import trace_polygons
from hilum.io.slides.slide import SlideGeometry
from hilum.tasks.tissue.annotations import AnnotationSource, open_annotations
from hilum.utils.errors import Unreadable

WHOLE_SLIDE = Region(0, 0, 100, 100)
GEOMETRY = SlideGeometry(100, 100, (1, 1), WHOLE_SLIDE, WHOLE_SLIDE)
GRID = GEOMETRY.get_grid(1)
MASK_VALUES = np.zeros((100, 100), np.uint8)
MASK_VALUES[:20] = 3
MASK_VALUES[50:, 60:] = 200


def create_feature(class_name, shape, /, **properties):
    if class_name:
        properties["classification"] = {"name": class_name}
    return {"type": "Feature", "geometry": shapely.geometry.mapping(shape), "properties": properties}


def create_asap_xml(shape_type, points):
    coordinates = "".join(f'<Coordinate Order="{index}" X="{x}" Y="{y}"/>' for index, (x, y) in enumerate(points))
    shape = f'<Annotation Type="{shape_type}" PartOfGroup="A"><Coordinates>{coordinates}</Coordinates></Annotation>'
    return f"<ASAP_Annotations><Annotations>{shape}</Annotations></ASAP_Annotations>"


def open_polygons(path, content, geometry=GEOMETRY):
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")
    return open_annotations(AnnotationSource(path, {}, None), geometry)


def open_mask(path):
    return open_annotations(AnnotationSource(path, {3: "A", 200: "B"}, None), GEOMETRY)


def test_every_real_file_is_read_or_refused_by_format(shared):
    layer_class_names = {"imagescope-tcga.xml": {"CaP"}, "imagescope-shapes.xml": {"Fold", "Necrosis"}}
    for row in read_rows(shared / "formats/annotations.csv"):
        path = shared / "formats" / row["file"]
        if path.suffix == ".ndpa":
            with pytest.raises(Unreadable, match=r"NDP\.view"):
                read_annotations(path)
            continue
        annotations = read_annotations(path)
        assert len(annotations.shapes) + annotations.skipped.total() == int(row["objects"]), path
        expected_names = layer_class_names.get(path.name, set(row["labels"].split("; ")) - {"", "None"})
        assert {shape.name for shape in annotations.shapes} == expected_names, path
        assert all(shape.is_valid for _, shape in annotations.resolve_overlaps())


def test_polygon_area_matches_imagescope_measurement(shared):
    shapes = read_annotations(shared / "formats/annotations/imagescope-layers.xml").shapes
    assert shapes[0].geometry.area == pytest.approx(27934759.5, rel=1e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_inner_polygons_take_precedence_and_holes_stay_unlabeled(order, tmp_path):
    features = [
        create_feature("Stroma ü", shapely.box(0, 0, 80, 80).difference(shapely.box(60, 60, 70, 70))),
        create_feature("Tumor", shapely.box(10, 10, 50, 50)),
        create_feature("Stroma ü", shapely.box(20, 20, 30, 30)),
        create_feature("Tumor", shapely.box(0, 0, 5, 5), objectType="cell"),
        create_feature(None, shapely.box(0, 0, 9, 9), name="Tumor"),
        create_feature("Tumor", shapely.LineString([(0, 0), (9, 9)])),
    ]
    reader = open_polygons(tmp_path / "a.geojson", {"type": "FeatureCollection", "features": features[::order]})
    expected = np.zeros((100, 100))
    expected[:80, :80] = 2
    expected[60:70, 60:70] = 0
    expected[10:50, 10:50] = 1
    expected[20:30, 20:30] = 2
    assert (reader.read_labels(GRID, WHOLE_SLIDE, ["tumor", "Stroma ü"]) == expected).all()
    assert reader.count_class_pixels() == {"Tumor": 1500, "Stroma ü": 4800}
    assert reader.skipped_counts == {"detections": 1, "unclassified shapes": 1, "points and lines": 1}


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=3, max_size=9), st.floats(0.7, 5))
def test_rasterization_of_any_ring_matches_shapely(tmp_path_factory, points, mpp):
    ring = (np.array(points) * [0.9931, 0.9873] + 0.137).tolist()  # no edge passes through a pixel center
    content = create_feature("A", shapely.Point(0, 0)) | {"geometry": {"type": "Polygon", "coordinates": [ring]}}
    path = tmp_path_factory.getbasetemp() / "ring.json"
    reader = open_polygons(path, content)
    grid = GEOMETRY.get_grid(mpp)
    window = Region(3, 2, grid.width - 5, grid.height - 3)
    polygon = shapely.union_all([shape.geometry for shape in read_annotations(path).shapes])
    expected = shapely.contains_xy(polygon, *np.meshgrid(*grid.get_pixel_centers(window)))
    assert (reader.read_labels(grid, window, ["A"]) == expected).all()


def test_imagescope_ellipses_holes_and_decimal_commas_are_read(tmp_path):
    def create_region(region_type, points, is_negative=False):
        vertices = "".join(f'<Vertex X="{x},0" Y="{y}"/>' for x, y in points)
        return f'<Region Type="{region_type}" NegativeROA="{int(is_negative)}"><Vertices>{vertices}</Vertices></Region>'

    ellipse = create_region(2, [(10, 10), (90, 50)])
    hole = create_region(1, [(40, 20), (50, 30)], is_negative=True)
    ruler = create_region(4, [(0, 0), (9, 9)])
    layer = f'<Annotation Name="Tumor" LineColor="255"><Regions>{ellipse}{hole}{ruler}</Regions></Annotation>'
    reader = open_polygons(tmp_path / "a.xml", f"<Annotations>{layer}</Annotations>")
    assert reader.count_class_pixels()["Tumor"] == pytest.approx(math.pi * 40 * 20 - 100, abs=2)
    assert reader.colors == {"Tumor": (255, 0, 0)}
    assert reader.skipped_counts == {"points and lines": 1}


def test_asap_spline_interpolates_its_points(tmp_path):
    angles = np.arange(8) * math.pi / 4
    points = 50 + 40 * np.column_stack([np.cos(angles), np.sin(angles)])
    reader = open_polygons(tmp_path / "a.xml", create_asap_xml("Spline", points))
    assert reader.count_class_pixels()["A"] == pytest.approx(math.pi * 40**2, rel=0.015)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cropped.json", create_feature("A", shapely.box(5, 5, 15, 15))),
        ("uncropped.json", create_feature("A", shapely.box(55, 45, 65, 55))),
        ("asap.xml", create_asap_xml("Polygon", shapely.box(55, 45, 65, 55).exterior.coords)),
    ],
    ids=["QuPath from the bounds", "QuPath from the slide", "ASAP from the slide"],
)
def test_coordinate_origin_is_resolved_on_a_slide_with_bounds(name, content, tmp_path):
    bounds = Region(50, 40, 40, 40)
    reader = open_polygons(tmp_path / name, content, GEOMETRY._replace(bounds=bounds, area=bounds))
    labels = reader.read_labels(GRID, WHOLE_SLIDE, ["A"])
    assert labels.sum() == labels[45:55, 55:65].sum() == 100


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.geojson", '{"type": "Feature", "geom', "damaged"),
        ("a.geojson", '{"rows": 3}', "not GeoJSON"),
        ("a.xml", "<Annotations><Annot", "damaged"),
        ("a.xml", "<svg/>", "<svg>"),
        ("a.qpdata", "", "Export objects"),
        ("a.json", create_feature("A", shapely.box(500, 500, 600, 600)), "outside the slide"),
    ],
)
def test_unusable_polygon_file_is_refused_with_the_reason(name, content, reason, tmp_path):
    with pytest.raises(Unreadable, match=reason):
        open_polygons(tmp_path / name, content)


def test_label_image_values_are_read_from_any_encoding(tmp_path):
    palette_image = Image.fromarray(MASK_VALUES)
    palette_image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    palette_image.save(tmp_path / "palette.png")
    Image.fromarray(MASK_VALUES.astype(np.uint16)).save(tmp_path / "16.png")
    Image.fromarray(np.dstack([MASK_VALUES] * 3)).save(tmp_path / "rgb.png")
    Image.fromarray(MASK_VALUES[::2, ::2]).save(tmp_path / "half.png")
    tifffile.imwrite(tmp_path / "32.tif", MASK_VALUES.astype(np.int32), tile=(32, 32))
    expected = np.searchsorted([0, 3, 200], MASK_VALUES)
    for path in tmp_path.iterdir():
        reader = open_mask(path)
        assert reader.count_class_pixels() == {"A": 2000, "B": 2000}, path
        assert (reader.read_labels(GRID, WHOLE_SLIDE, ["A", "B"]) == expected).all(), path


@pytest.mark.parametrize(
    ("name", "pixels", "reason"),
    [
        ("a.png", MASK_VALUES[:80], "another shape"),
        ("a.png", MASK_VALUES + 1, r"no name \(1, 4, 201\)"),
        ("a.png", np.dstack([MASK_VALUES, MASK_VALUES, 0 * MASK_VALUES]), "color image"),
        ("a.jpg", MASK_VALUES, "JPEG"),
    ],
)
def test_unusable_label_image_is_refused_with_the_reason(name, pixels, reason, tmp_path):
    Image.fromarray(pixels).save(tmp_path / name)
    with pytest.raises(Unreadable, match=reason):
        open_mask(tmp_path / name).count_class_pixels()


@given(st.integers(0, 10**6), st.integers(1, 6), st.floats(0.2, 0.8), st.floats(0.3, 9))
def test_traced_polygons_are_valid_and_follow_the_pixels(seed, cell_size, fill_fraction, scale):
    mask = (np.random.default_rng(seed).random((12, 14)) < fill_fraction).repeat(cell_size, 0).repeat(cell_size, 1)
    traced_polygons = trace_polygons(mask, lambda corners: corners * scale)
    polygons = [shapely.from_geojson(shapely.to_geojson(polygon)) for polygon in traced_polygons]
    assert all(polygon.geom_type == "Polygon" and polygon.is_valid for polygon in polygons)
    if cell_size >= 4:
        ys, xs = (np.indices(mask.shape) + 0.5) * scale
        assert (shapely.contains_xy(shapely.union_all(polygons), xs, ys) == mask).mean() > 0.98


def test_unrequested_class_does_not_take_the_default_class(tmp_path):
    Image.fromarray(np.uint8([[0, 1, 2, 0]])).save(tmp_path / "mask.png")
    window = Region(0, 0, 4, 1)
    geometry = SlideGeometry(4, 1, (1, 1), window, window)
    reader = open_annotations(AnnotationSource(tmp_path / "mask.png", {1: "Tumor", 2: "Necrosis"}, "Other"), geometry)
    tissue_mask = np.array([[True, True, True, False]])
    labels = reader.read_labels(geometry.get_grid(1), window, ["Other", "Tumor"], "Other", tissue_mask)
    assert labels.tolist() == [[1, 2, 0, 0]]
