"""Border cropping and the percentile range, on synthetic images."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.common import FIXTURES

import hilum
from hilum.data.image_index import ImageInspector
from hilum.inference.model_directory import ModelDirectory
from hilum.inference.preprocessing import Preprocessing, preprocess_image
from hilum.io.borders import find_content_bounds
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.resizing import downsample_to_uint8
from hilum.synthetic.chest import draw_chest
from hilum.tasks.anomalies.preprocessing import FramePreprocessor

CHEST = (draw_chest(np.random.default_rng(0), 160, 192).pixels * 215 + 20).astype(np.uint8)
HEIGHT, WIDTH = CHEST.shape


def create_preprocessing(stretch=True):
    return Preprocessing(size=64, detail=128, channels=1, stretch=stretch, crop_borders=True, percentile=0.5)


def add_border(pixels, value, top=0, bottom=0, left=0, right=0):
    widths = [(top, bottom), (left, right), (0, 0)][: pixels.ndim]
    return np.pad(pixels, widths, constant_values=value)


@pytest.mark.parametrize("stretch", [True, False])
@pytest.mark.parametrize("value", [0, 128, 255])
@pytest.mark.parametrize("widths", [(0, 0, 30, 30), (25, 9, 0, 0), (0, 0, 0, 50), (10, 20, 30, 40)], ids=str)
def test_a_border_does_not_change_the_input(widths, value, stretch):
    preprocessing = create_preprocessing(stretch=stretch)
    preprocessed = preprocess_image(ImageSource("image", add_border(CHEST, value, *widths)), preprocessing)
    assert preprocessed.region == (widths[2], widths[0], WIDTH, HEIGHT)
    np.testing.assert_array_equal(
        preprocessed.planes, preprocess_image(ImageSource("image", CHEST), preprocessing).planes
    )


def add_noise_to_border(pixels):
    noisy = np.random.default_rng(0).normal(248, 2, pixels.shape).clip(0, 255).astype(np.uint8)
    return np.where(pixels == 255, noisy, pixels)


def add_text(pixels):
    return cv2.putText(pixels.copy(), "R", (4, 60), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 90, 2)


DEGRADATIONS = {
    "jpeg": lambda pixels: cv2.imdecode(cv2.imencode(".jpg", pixels)[1], cv2.IMREAD_GRAYSCALE),
    "noise": add_noise_to_border,
    "penumbra": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 1),
    "text": add_text,
    "color": lambda pixels: np.dstack([pixels, pixels, pixels // 2]),
    "float": lambda pixels: pixels / np.float32(255),
    "nested": lambda pixels: add_border(pixels[6:-6, 6:-6], 0, 6, 6, 6, 6),
}


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_imperfect_collimation_is_found(name):
    pixels = DEGRADATIONS[name](add_border(CHEST, 255, 27, 27, 27, 27))
    np.testing.assert_allclose(find_content_bounds(pixels, True), (27, 27 + HEIGHT, 27, 27 + WIDTH), atol=2)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_black_bars_with_faint_noise_are_found(channel_count):
    pixels = np.random.default_rng(0).integers(0, 4, (HEIGHT, WIDTH + 60, channel_count), np.uint8)
    pixels[:, 30:-30] = CHEST[..., None]
    assert find_content_bounds(pixels.squeeze(), trim_background=True) == (0, HEIGHT, 30, 30 + WIDTH)


def test_a_noisy_dark_background_above_a_flat_layer_is_kept():
    pixels = np.random.default_rng(0).integers(0, 16, (160, 160), np.uint8)
    pixels[60:100] += 200
    assert find_content_bounds(pixels, trim_background=True) == (0, 160, 0, 160)


@pytest.mark.parametrize("noise", [0, 2])
@pytest.mark.parametrize("trim_background", [True, False])
@pytest.mark.parametrize(
    "circles", [[(80, 80, 55)], [(40, 50, 12), (110, 60, 15), (70, 115, 10)]], ids=["disk", "cells"]
)
def test_the_background_around_objects_is_kept(circles, trim_background, noise):
    pixels = np.random.default_rng(0).integers(0, noise + 1, (160, 160), np.uint8)
    for x, y, radius in circles:
        cv2.circle(pixels, (x, y), radius, 200, cv2.FILLED)
    assert find_content_bounds(pixels, trim_background) == (0, 160, 0, 160)


def test_a_tables_rectangle_is_not_cropped_further():
    rectangle = Region(5, 0, 150, 100)
    source = ImageSource("image", add_border(CHEST, 0, left=30), rectangle)
    assert preprocess_image(source, create_preprocessing()).region == rectangle


def test_a_volume_is_cropped_by_only_the_border_that_all_frames_have():
    volume = np.stack([add_border(CHEST[:, width:], 0, left=width) for width in (40, 20, 30, 40, 40)])
    frames = FramePreprocessor(create_preprocessing()).preprocess_file(ImageSource("volume", volume))
    assert frames.region == (20, 0, WIDTH - 20, HEIGHT)


def test_a_marker_does_not_flatten_the_contrast():
    original = CHEST.astype(np.uint16) * 8
    marked = original.copy()
    marked[20:26, 20:26] = 65535

    def compute_contrast_ratio(percentile):
        marked_std, original_std = (
            downsample_to_uint8(pixels, 128, True, percentile).std() for pixels in (marked, original)
        )
        return marked_std / original_std

    assert compute_contrast_ratio(percentile=0) < 0.2
    assert compute_contrast_ratio(percentile=0.5) > 0.85


def test_a_stored_model_keeps_its_preprocessing():
    preprocessing = ModelDirectory(FIXTURES / "format-1-findings").config.preprocessing
    inspector = ImageInspector.from_settings(preprocessing)
    assert not inspector.crop_borders
    assert inspector.percentile == 0
    source = ImageSource("image", add_border(CHEST, 0, left=30))
    assert preprocess_image(source, preprocessing).region == (0, 0, WIDTH + 30, HEIGHT)
    assert preprocess_image(source, replace(preprocessing, crop_borders=True)).region == (30, 0, WIDTH, HEIGHT)


def test_a_new_model_stores_its_preprocessing_and_predicts_in_file_coordinates(run, in_process_workers):
    stored = json.loads((run / "model/model.json").read_bytes())["preprocessing"]
    assert stored["crop_borders"] is True
    assert stored["percentile"] == 0.5
    original, padded = hilum.load(run).predict([CHEST, add_border(CHEST, 255, 10, 20, 30, 40)])
    assert padded.probabilities == pytest.approx(original.probabilities, abs=1e-4)
    assert (padded.height, padded.width) == (HEIGHT + 30, WIDTH + 70)
    for finding in original.probabilities:
        box, padded_box = (prediction.boxes_of(finding)[0] for prediction in (original, padded))
        expected_box = box.x + 30, box.y + 10, box.width, box.height
        actual_box = padded_box.x, padded_box.y, padded_box.width, padded_box.height
        assert actual_box == pytest.approx(expected_box, abs=0.02)
        expected_map = add_border(original.heat_map(finding), 0, 10, 20, 30, 40)
        np.testing.assert_allclose(padded.heat_map(finding), expected_map, atol=0.01)
