"""Heat maps are visible and explained, and no picture suggests a verdict that the model cannot give."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.common import FIXTURES
from support.display_results import HEIGHT, PREVIEW_GRAY, WIDTH, create_result, create_volume_results

import hilum
from hilum.io.image_source import ImageSource
from hilum.outputs.captions import draw_captioned_result
from hilum.outputs.color_bar import COLOR_STOPS
from hilum.outputs.display_result import UNFAMILIAR_NOTICE, ResultType, withhold_unfamiliar
from hilum.outputs.overlays import draw_overlay, draw_with_legend
from hilum.outputs.review_page import write_case
from hilum.tasks.anomalies.inference import RECONSTRUCTION_NOTE

BACKGROUNDS = {
    "lung": (40, 40, 40),
    "bone": (230, 230, 230),
    "green fluorescence": (20, 230, 20),
    "eosin": (235, 130, 180),
    "hematoxylin": (90, 50, 140),
}


def convert_to_lab(color):
    return cv2.cvtColor(np.float32([[color]]) / 255, cv2.COLOR_RGB2Lab)[0, 0]


def has_color_bar(picture):
    """Return whether a row of pixels runs through the color map's opaque colors."""
    stops = np.array([stop[:3] for stop in COLOR_STOPS if stop[3] == 255])
    distances = np.abs(picture[:, :, None].astype(int) - stops).max(axis=3)
    return bool((distances.min(axis=1) < 30).all(axis=1).any())


@pytest.mark.parametrize("background", BACKGROUNDS.values(), ids=BACKGROUNDS)
def test_weak_and_strong_evidence_are_distinct_on_any_stain(background):
    image = np.full((4, 4, 3), background, np.uint8)
    results = [
        create_result(ResultType.SINGLE_LABEL, maps={"++": np.full((2, 2), value, np.uint8)}) for value in (0, 100, 255)
    ]
    no_evidence, weak, strong = (draw_overlay(result, "++", image)[0, 0] for result in results)
    assert no_evidence.tolist() == list(background)
    for first, second in [(no_evidence, weak), (no_evidence, strong), (weak, strong)]:
        assert np.linalg.norm(convert_to_lab(first) - convert_to_lab(second)) > 25


@pytest.mark.parametrize("background", [(255, 255, 255), (90, 255, 90), (0, 0, 0)])
def test_boxes_are_visible_on_their_own_color(background):
    image = np.full((HEIGHT, WIDTH, 3), background, np.uint8)
    picture = draw_overlay(create_result(ResultType.MULTILABEL, maps={}), "Mass", image, [(10, 30, 20, 20)])
    contrast = np.abs(picture.astype(int) - image).max(axis=2)
    assert contrast[10, 55:65].max() == contrast[40, 5:15].max() == 255


def test_an_absent_finding_gets_no_box():
    assert (draw_overlay(create_result(ResultType.MULTILABEL, maps={}), "Effusion") == PREVIEW_GRAY).all()


def test_a_saved_mask_names_its_classes_in_their_colors():
    result = create_result(ResultType.SEGMENTATION)
    legend = draw_with_legend(result, None)[HEIGHT:]
    assert all((legend == color).all(axis=2).any() for color in result.mask.colors.values())


@pytest.mark.parametrize("result_type", [ResultType.MULTILABEL, ResultType.SINGLE_LABEL, ResultType.ANOMALY])
def test_every_drawn_heat_map_has_a_color_bar_and_saved_maps_stay_gray(result_type, tmp_path):
    result = create_result(result_type)
    write_case(tmp_path, 1, result, ImageSource("scan", np.zeros(1)), {})
    [picture_path], [map_path] = tmp_path.glob("pictures/*"), tmp_path.glob("maps/*")
    assert has_color_bar(cv2.imread(picture_path)[..., ::-1])
    assert cv2.imread(map_path, cv2.IMREAD_UNCHANGED).shape == (HEIGHT, WIDTH)
    assert has_color_bar(draw_captioned_result(result, result.predicted_labels[0], result.preview, "warning"))
    assert not has_color_bar(draw_with_legend(result, None))


@pytest.mark.parametrize("result_type", ResultType)
def test_an_unfamiliar_image_is_drawn_with_the_notice_and_no_overlay(result_type):
    original = create_result(result_type, unfamiliar=True)
    [result] = withhold_unfamiliar([original])
    assert result.scores == original.scores
    assert result.format_remarks() == [UNFAMILIAR_NOTICE]
    assert result.select_pictured_labels() == [None]
    picture = draw_with_legend(result, None)
    assert (picture[:HEIGHT, :WIDTH] == PREVIEW_GRAY).all()
    assert picture[HEIGHT:].any()
    captioned = draw_captioned_result(original, original.select_pictured_labels()[0], original.preview, "")
    assert (captioned[:400] == PREVIEW_GRAY).all()


@pytest.mark.parametrize(
    ("scores", "unfamiliar_frames", "expected"),
    [
        ([1, 9, 2], [], True),
        ([1, 9, 2], [1], True),
        ([1, 3, 2], [2], False),
        ([1, 9, 2], [2], None),
        ([1, 3, 2], [1, 2], None),
    ],
)
def test_a_volume_keeps_only_a_verdict_that_its_familiar_frames_support(scores, unfamiliar_frames, expected):
    frames = withhold_unfamiliar(create_volume_results(scores, unfamiliar_frames=unfamiliar_frames))
    for frame in [*frames, *withhold_unfamiliar(frames)]:
        assert (frame.volume and frame.volume.anomalous) == expected


@pytest.mark.usefixtures("in_process_workers")
def test_a_stored_default_anomaly_model_shows_no_healthy_counterpart():
    [prediction] = hilum.load(FIXTURES / "format-1-anomalies").predict(FIXTURES / "retina.png")
    assert prediction.anomalous
    assert prediction.to_display_result().comparison_images == {}
    gan_result = replace(prediction, reconstruction=np.zeros((8, 8), np.uint8)).to_display_result()
    assert list(gan_result.comparison_images) == ["GAN reconstruction"]
    assert RECONSTRUCTION_NOTE in set(gan_result.notes) - set(prediction.to_display_result().notes)
