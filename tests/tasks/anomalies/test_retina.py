"""Retinal surface segmentation, flattening, and its inverse."""

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hilum
from hilum.synthetic.chest import draw_chest
from hilum.synthetic.retina import add_lesion, draw_bscan
from hilum.tasks.anomalies.retina import BAND_HEIGHT, compute_heat_weights, flatten_retina
from hilum.tasks.anomalies.surfaces import contains_retina, find_surfaces, remove_wedges

BAND_SHAPE = 140, 392
SEEDS = st.integers(0, 1000)
WIDTHS = st.integers(200, 900)
HEIGHTS = st.integers(160, 700)


def to_uint8(pixels):
    return cv2.convertScaleAbs(pixels, alpha=255)


def find_surface_rows(image):
    """Return the top, the bottom and the baseline, each as the (W,) depth in pixels of every column."""
    height, width = image.shape
    surfaces = find_surfaces(remove_wedges(image))
    depths = surfaces.top, surfaces.bottom, surfaces.baseline
    return [cv2.resize(depth[None], (width, 1))[0] * height for depth in depths]


def test_surfaces_match_the_spectralis_segmentation(shared):
    top, bottom, _ = find_surface_rows(to_uint8(hilum.read_image(shared / "formats/oct/spectralis_line.png")))
    device_surfaces = pd.read_csv(shared / "formats/oct/spectralis_line_layers.csv")
    for actual, expected in ((top, device_surfaces["ilm"]), (bottom, device_surfaces["bm"])):
        errors = (actual - 0.5 - expected).abs().dropna()
        assert errors.mean() < 1.5
        assert errors.quantile(0.95) < 4


@settings(max_examples=15)
@given(SEEDS, WIDTHS, HEIGHTS, st.booleans())
def test_wedges_and_icons_do_not_move_the_surfaces(seed, width, height, has_wedges):
    scan = draw_bscan(np.random.default_rng(seed), width, height)
    image = to_uint8(scan.pixels)
    if has_wedges:
        cv2.fillPoly(image, [np.array([[0, 0], [width, 0], [width, height // 8]])], 255)
        cv2.fillPoly(image, [np.array([[0, height], [width, height], [0, height * 7 // 8]])], 255)
    cv2.rectangle(image, (width // 20, height // 16), (width // 8, height // 8), 230, -1)
    cv2.putText(image, "200 um", (width // 2, height * 19 // 20), cv2.FONT_HERSHEY_SIMPLEX, height / 500, 255, 2)
    top, bottom, baseline = find_surface_rows(image)
    tolerance = 0.08 * np.median(scan.bottom - scan.top)
    assert np.quantile(np.abs(top - scan.top), 0.98) < tolerance
    assert np.abs(bottom - scan.bottom).max() < tolerance
    assert np.abs(baseline - scan.bottom).max() < tolerance


@pytest.mark.parametrize("kind", ["detachment", "drusen", "subretinal fluid", "cysts"])
@pytest.mark.parametrize("seed", range(3))
def test_flattening_preserves_lesions(kind, seed):
    rng = np.random.default_rng(seed)
    healthy = draw_bscan(rng)
    diseased = add_lesion(healthy, kind, rng)
    image = to_uint8(diseased.pixels)
    thickness = np.median(healthy.bottom - healthy.top)
    _, _, baseline = find_surface_rows(image)
    assert np.abs(baseline - healthy.bottom).mean() < 0.05 * thickness

    _, band = flatten_retina(image, BAND_SHAPE)
    flattened_mask = band.flatten_image(diseased.lesion.astype(np.float32), BAND_SHAPE)
    assert flattened_mask.mean() * BAND_HEIGHT * band.thickness == pytest.approx(diseased.lesion.mean(), rel=0.1)
    assert band.thickness * len(image) == pytest.approx(thickness, rel=0.12)


@settings(max_examples=15)
@given(SEEDS, WIDTHS, HEIGHTS, st.floats(0.1, 0.9))
def test_unflatten_restores_the_position_of_a_spot(seed, width, height, x_fraction):
    scan = draw_bscan(np.random.default_rng(seed), width, height)
    _, band = flatten_retina(to_uint8(scan.pixels), BAND_SHAPE)
    x = int(x_fraction * width)
    y = int(scan.bottom[x] - 0.1 * height)
    spot = cv2.circle(np.zeros((height, width), np.float32), (x, y), 6, 1, -1)
    moments = cv2.moments(band.unflatten_image(band.flatten_image(spot, BAND_SHAPE), spot.shape))
    assert moments["m10"] / moments["m00"] == pytest.approx(x, abs=0.4)
    assert moments["m01"] / moments["m00"] == pytest.approx(y, abs=0.4)


def test_flattening_is_invariant_to_size_and_brightness():
    image = to_uint8(draw_bscan(np.random.default_rng(0), 512, 496).pixels)
    expected, _ = flatten_retina(image, BAND_SHAPE)
    for variant in (cv2.resize(image, (1024, 744), interpolation=cv2.INTER_CUBIC), image // 2 + 20):
        actual, _ = flatten_retina(variant, BAND_SHAPE)
        assert np.abs(actual - expected).mean() < 0.015


@pytest.mark.parametrize(("draw_image", "expected"), [(draw_bscan, True), (draw_chest, False)])
def test_contains_retina_only_for_bscans(draw_image, expected):
    rng = np.random.default_rng(0)
    assert [contains_retina(to_uint8(draw_image(rng).pixels)) for _ in range(10)] == [expected] * 10


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([0, 1, 128, 255]), st.booleans())
def test_any_image_gives_a_finite_band(height, width, max_level, is_noisy):
    image = np.random.default_rng(0).integers(0 if is_noisy else max_level, max_level + 1, (height, width), np.uint8)
    flattened, band = flatten_retina(image, BAND_SHAPE)
    assert np.isfinite(flattened).all()
    assert np.isfinite(compute_heat_weights(flattened, band)).all()
    assert band.create_mask(BAND_SHAPE, 0.1).max() > 0.5
