"""Class areas under each tool's conventions: ASAP exclusions, ImageScope strokes, and QuPath's special classes."""

import json
import math

import numpy as np
import pytest
import shapely
from PIL import Image

from hilum.io.image_source import ImageSource
from hilum.tasks.tissue.annotations import AnnotationSource
from hilum.tasks.tissue.label_statistics import compute_label_statistics
from hilum.utils.errors import Refusal

TISSUE = np.full((120, 120, 3), (200, 120, 180), np.uint8)
CIRCLE_AREA = math.pi * 50**2


def count_class_pixels(path, content=None, default_class=None, class_names_by_value=None):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    annotation_source = AnnotationSource(path, class_names_by_value or {}, default_class)
    statistics = compute_label_statistics((ImageSource("slide", TISSUE, mpp=4.0), annotation_source))
    return {statistics.class_names[class_key]: count for class_key, count in statistics.pixel_counts.items()}


def create_asap_xml(*boxes):
    annotations = ""
    for group, bounds in boxes:
        corners = enumerate(shapely.box(*bounds).exterior.coords[:-1])
        points = "".join(f'<Coordinate Order="{index}" X="{x}" Y="{y}"/>' for index, (x, y) in corners)
        annotations += (
            f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>{points}</Coordinates></Annotation>'
        )
    return f"<ASAP_Annotations><Annotations>{annotations}</Annotations></ASAP_Annotations>"


@pytest.mark.parametrize(("tumor", "exclusion"), [("Tumor", "None"), ("Tumor", "Exclusion"), ("_0", "_2")])
def test_asap_exclusion_is_cut_out_and_an_island_inside_it_stays(tumor, exclusion, tmp_path):
    content = create_asap_xml((exclusion, (20, 20, 70, 60)), (tumor, (0, 0, 100, 80)), (tumor, (30, 30, 40, 40)))
    assert count_class_pixels(tmp_path / "a.xml", content) == {tumor: 8000 - 2000 + 100}
    assert count_class_pixels(tmp_path / "a.xml", content, "Other") == {tumor: 6100, "Other": 120 * 120 - 6100}


def test_ungrouped_asap_shape_around_or_beside_an_outline_excludes_nothing(tmp_path):
    content = create_asap_xml(("None", (0, 0, 110, 110)), ("Tumor", (10, 10, 60, 60)), ("None", (58, 10, 80, 30)))
    assert count_class_pixels(tmp_path / "a.xml", content) == {"Tumor": 2500}


def create_arc(start_degrees, end_degrees, radius=50):
    angles = np.radians(np.linspace(start_degrees, end_degrees, 30))
    return 60 + radius * np.c_[np.cos(angles), np.sin(angles)]


def create_imagescope_xml(strokes, negative_strokes=()):
    regions = ""
    for is_negative, group in enumerate([strokes, negative_strokes]):
        for points in group:
            vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
            regions += f'<Region Type="0" NegativeROA="{is_negative}"><Vertices>{vertices}</Vertices></Region>'
    return f'<Annotations><Annotation Name="Tumor"><Regions>{regions}</Regions></Annotation></Annotations>'


@pytest.mark.parametrize(
    ("strokes", "negative_strokes", "expected_area"),
    [
        ([create_arc(start, start + 90) for start in (0, 90, 180, 270)], [], CIRCLE_AREA),
        ([create_arc(243, 357), create_arc(0, 117), create_arc(240, 120)], [], CIRCLE_AREA),
        ([create_arc(0, 184), create_arc(180, 364)], [], CIRCLE_AREA),
        ([create_arc(0, 330), create_arc(331, 359)], [], CIRCLE_AREA),
        ([create_arc(0, 350)], [], CIRCLE_AREA),
        ([create_arc(0, 360)], [create_arc(0, 180, 25), create_arc(180, 360, 25)], 0.75 * CIRCLE_AREA),
        ([[(0, 0), (50, 0)], [(50, 0), (50, 50)], [(50, 50), (0, 50), (0, 0)]], [], 2500),
        ([[(0, 0), (50, 0), (50, 50), (0, 50)], [(0, 50), (20, 60), (20, 100), (0, 100)]], [], 2500 + 900),
        ([create_arc(0, 360), np.linspace((0, 115), (100, 118), 30)], [], CIRCLE_AREA),
    ],
    ids=["quarters", "reversed", "overlap", "uneven", "one", "negative", "sparse", "shared vertex", "stray line"],
)
def test_imagescope_strokes_are_joined(strokes, negative_strokes, expected_area, tmp_path):
    counts = count_class_pixels(tmp_path / "a.xml", create_imagescope_xml(strokes, negative_strokes))
    assert counts == {"Tumor": pytest.approx(expected_area, rel=0.015)}


def test_imagescope_outline_that_stays_open_is_refused(tmp_path):
    with pytest.raises(Refusal, match=r"open between x=110, y=60 and x=10, y=60.*close it"):
        count_class_pixels(tmp_path / "a.xml", create_imagescope_xml([create_arc(0, 90), create_arc(90, 180)]))


def create_geojson(*boxes):
    return json.dumps(
        [
            {"geometry": shapely.geometry.mapping(shapely.box(*bounds)), "properties": {"classification": name}}
            for name, bounds in boxes
        ]
    )


def test_qupath_derived_classes_keep_their_parents(tmp_path):
    classifications = [
        {"name": "Positive", "parentClass": {"name": "Tumor"}},
        {"name": "Tumor: Positive", "parentClass": {"name": "Tumor"}},
        {"names": ["Tumor", "Positive"]},
        {"name": "Positive", "parentClass": {"name": "Stroma"}},
        {"name": "1+", "parentClass": {"name": "Invasive", "parentClass": {"name": "Tumor"}}},
    ]
    content = create_geojson(
        *((name, (10 * index, 0, 10 * index + 10, 10)) for index, name in enumerate(classifications))
    )
    expected = {"Tumor: Positive": 300, "Stroma: Positive": 100, "Tumor: Invasive: 1+": 100}
    assert count_class_pixels(tmp_path / "a.geojson", content) == expected


@pytest.mark.parametrize("ignored", ["Ignore*", "Fold*", {"names": ["Ignore*", "Positive"]}])
def test_ignored_class_is_not_counted_and_takes_no_default_class(ignored, tmp_path):
    content = create_geojson(("Tumor", (0, 0, 60, 60)), (ignored, (10, 10, 30, 30)), ("Region*", (70, 70, 90, 90)))
    assert count_class_pixels(tmp_path / "a.geojson", content, "Other") == {"Tumor": 3200, "Other": 120 * 120 - 3600}


def test_ignored_class_of_a_label_image_takes_no_class(tmp_path):
    Image.fromarray(np.uint8([[0, 1], [2, 1]]).repeat(60, 0).repeat(60, 1)).save(tmp_path / "mask.png")
    counts = count_class_pixels(tmp_path / "mask.png", None, "Other", {1: "Tumor", 2: "Ignore*"})
    assert counts == {"Tumor": 7200, "Other": 3600}
