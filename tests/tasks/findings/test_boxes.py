"""Extracting boxes from heat maps, reading true boxes, and scoring one against the other."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hilum.io.geometry import Region
from hilum.tasks.findings.box_metrics import compute_box_metrics, compute_overlaps, select_fixed_boxes
from hilum.tasks.findings.inference import BoxExtractor, FindingsPrediction
from hilum.tasks.findings.true_boxes import read_boxes

MAP_SIZE = 16
ALL_COMPONENTS = BoxExtractor(box_levels=[60, 180], one_box=False, whole_organ=[])
PEAK_COMPONENT = BoxExtractor(box_levels=[127, 200], one_box=True, whole_organ=["Organ"])


def create_prediction(heat_map, box_extractor=PEAK_COMPONENT, region=None, width=160, height=160):
    return FindingsPrediction(
        image="a",
        width=width,
        height=height,
        unfamiliar=False,
        probabilities={"Mass": 0.5, "Organ": 0.5},
        region=region or Region(0, 0, width, height),
        maps={"Mass": heat_map, "Organ": heat_map},
        findings=[],
        thresholds={},
        box_extractor=box_extractor,
    )


def create_heat_map(*blocks):
    heat_map = np.zeros((MAP_SIZE, MAP_SIZE), np.uint8)
    for x, y, width, height, value in blocks:
        heat_map[y : y + height, x : x + width] = value
    return heat_map


def get_best_box(prediction, finding="Mass"):
    box = prediction.boxes_of(finding)[0]
    return box.x, box.y, box.width, box.height


def generate_rectangles(max_origin, min_size, max_size):
    origins, sizes = st.integers(0, max_origin), st.integers(min_size, max_size)
    return st.builds(Region, origins, origins, sizes, sizes)


@given(block=generate_rectangles(11, 2, 4), region=generate_rectangles(99, 64, 700))
def test_boxes_and_maps_are_in_file_pixels(block, region):
    height = region.y + region.height + 9
    prediction = create_prediction(create_heat_map((*block, 255)), region=region, width=800, height=height)
    scale = np.tile([region.width, region.height], 2) / MAP_SIZE
    expected = block * scale + (region.x, region.y, 0, 0)
    assert get_best_box(prediction) == pytest.approx(expected, abs=0.01)
    heat_map = prediction.heat_map("Mass")
    assert heat_map.shape == (height, 800)
    y, x = np.nonzero(heat_map > 0.5)
    assert (x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1) == pytest.approx(expected, abs=1.5)


def test_every_component_is_boxed_at_every_level():
    prediction = create_prediction(create_heat_map((2, 2, 3, 3, 255), (10, 10, 3, 3, 120)), ALL_COMPONENTS)
    centers_and_widths = [(box.x + box.width / 2, box.width) for box in prediction.boxes_of("Mass")]
    assert centers_and_widths == [(35, 25), (35, 35), (115, 30)]


def test_large_component_is_split_unless_it_is_a_whole_organ():
    prediction = create_prediction(create_heat_map((1, 6, 14, 4, 150), (1, 6, 4, 4, 255)))
    assert prediction.boxes_of("Mass")[0].width < 50
    assert prediction.boxes_of("Organ")[0].width > 130


def test_constant_map_gives_the_whole_region():
    assert get_best_box(create_prediction(create_heat_map())) == (0, 0, 160, 160)


@given(predicted_box=generate_rectangles(9, 1, 9), true_box=generate_rectangles(9, 1, 9))
def test_overlaps_match_pixel_counts(predicted_box, true_box):
    predicted_mask, true_mask = np.zeros((2, 20, 20), bool)
    predicted_mask[predicted_box.slices] = True
    true_mask[true_box.slices] = True
    intersection = (predicted_mask & true_mask).sum()
    overlaps = compute_overlaps(np.array([predicted_box], float), np.array([true_box], float))
    assert overlaps["iou"].item() == pytest.approx(intersection / (predicted_mask | true_mask).sum())
    assert overlaps["iobb"].item() == pytest.approx(intersection / predicted_mask.sum())


def test_fixed_box_comes_from_another_patient():
    left, right = [0.1, 0.1, 0.2, 0.2], [0.7, 0.1, 0.2, 0.2]
    fixed_boxes = select_fixed_boxes(np.array([left, left, left, right, right]), np.array(list("aaabc")))
    assert fixed_boxes.tolist() == [right, right, right, left, left]


def test_acc_and_afp_match_worked_example():
    predictions = [create_prediction(create_heat_map((2, 2, 4, 4, 255)))] * 3  # each box is (20, 20, 40, 40)
    identical, larger, disjoint = [20, 20, 40, 40], [20, 20, 80, 80], [100, 100, 20, 20]
    true_boxes = {
        "Mass": {0: np.array([identical, disjoint]), 1: np.array([larger])},
        "Organ": {2: np.array([disjoint])},
    }
    metrics = compute_box_metrics(true_boxes, predictions, np.array(list("abc")))
    assert list(metrics) == ["true_boxes", "best_box", "fixed_box"]

    def get_acc_and_afp(measure, threshold, finding):
        estimates = metrics["best_box"][measure][threshold]["findings"][finding]
        return [estimates["acc"]["value"], estimates["afp"]["value"]]

    assert get_acc_and_afp("iou", "0.2", "Mass") == pytest.approx([2 / 3, 0], abs=1e-4)
    assert get_acc_and_afp("iou", "0.3", "Mass") == pytest.approx([1 / 3, 1 / 4], abs=1e-4)
    assert get_acc_and_afp("iobb", "0.9", "Mass") == pytest.approx([2 / 3, 0], abs=1e-4)
    assert get_acc_and_afp("iou", "0.1", "Organ") == [0, 1 / 4]
    assert metrics["best_box"]["iou"]["0.2"]["mean"]["acc"]["value"] == pytest.approx(1 / 3, abs=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "Image Index,Finding Label,Bbox [x,y,w,h],,,\na.png,Infiltrate,1.5,2,3,4\n",
        "Image;Finding;X;Y;Width;Height\na.png;Infiltrate;1,5;2;3;4\n",
    ],
)
def test_read_boxes_accepts_nih_and_semicolon_tables(tmp_path, text):
    path = tmp_path / "boxes.csv"
    path.write_text(text)
    assert read_boxes(path, None).to_numpy().tolist() == [["a.png", "Infiltrate", 1.5, 2, 3, 4]]
