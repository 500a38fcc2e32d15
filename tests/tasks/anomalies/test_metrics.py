"""Image-level and pixel-level metrics match scikit-learn's."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import f1_score, precision_score, recall_score, roc_auc_score

from hilum.io.geometry import Region
from hilum.metrics.bootstrap import Bootstrap
from hilum.tasks.anomalies.image_metrics import compute_decision_rates
from hilum.tasks.anomalies.pixel_metrics import PixelHistograms


def create_prediction(heat_map):
    height, width = heat_map.shape
    region = Region(0, 0, width, height)
    return SimpleNamespace(image="scan.png", height=height, width=width, region=region, grey_map=heat_map.copy)


def test_decision_rates_match_scikit_learn():
    rng = np.random.default_rng(0)
    statuses = rng.integers(-1, 2, 200)
    is_flagged = rng.random(200) < 0.4
    labeled_pairs = statuses[statuses >= 0], is_flagged[statuses >= 0]
    specificity = recall_score(*labeled_pairs, pos_label=0)
    expected = {
        "sensitivity": recall_score(*labeled_pairs),
        "specificity": specificity,
        "precision": precision_score(*labeled_pairs),
        "recall": recall_score(*labeled_pairs),
        "npv": precision_score(*labeled_pairs, pos_label=0),
        "false_alarm_rate": 1 - specificity,
    }
    rates = compute_decision_rates(Bootstrap(np.arange(200)), is_flagged, statuses)
    assert {name: statistic.value for name, statistic in rates.items()} == pytest.approx(expected)


def test_pixel_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    masks = rng.random((6, 20, 30)) < 0.2
    masks[-1] = False
    heat_maps = (rng.integers(0, 180, masks.shape) + 70 * masks).astype(np.uint8)
    histograms = PixelHistograms(np.arange(7))
    for row_index in range(5):
        histograms.add_file(row_index, [create_prediction(heat_maps[row_index])], masks[row_index, None], False)
    histograms.add_file(5, [create_prediction(heat_maps[5])], None, is_healthy=True)
    histograms.add_file(6, [create_prediction(heat_maps[0])], None, is_healthy=False)  # not counted: it has no mask
    metrics = histograms.compute_metrics()["pixels"]
    assert metrics["auc"]["value"] == pytest.approx(roc_auc_score(masks.ravel(), heat_maps.ravel()), abs=1e-5)
    assert metrics["dice"]["value"] == pytest.approx(f1_score(masks.ravel(), heat_maps.ravel() >= 128), abs=1e-5)


def test_mask_of_another_shape_is_reported_and_not_counted(caplog):
    histograms = PixelHistograms(np.arange(1))
    histograms.add_file(0, [create_prediction(np.zeros((20, 30), np.uint8))], np.ones((1, 5, 30), bool), False)
    assert histograms.compute_metrics() == {}
    assert histograms.report_mask_errors() == ["1 mask could not be used."]
    assert "(1, 5, 30) and not (1, 20, 30)" in caplog.text
