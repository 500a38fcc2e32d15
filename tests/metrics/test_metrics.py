"""Binary metrics against scikit-learn, and probability calibration."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from hilum.metrics.bootstrap import Bootstrap, compute_interval
from hilum.metrics.calibration import fit_platt, sigmoid
from hilum.metrics.classification import compute_binary_statistics, compute_mean_auc, find_youden_threshold


@settings(max_examples=20)
@given(st.integers(0, 10_000))
def test_every_resample_agrees_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    patients = np.arange(120) // 3
    labels = rng.choice([1, 0, -1], 120, p=[0.4, 0.5, 0.1])
    scores = (rng.random(120) + 0.3 * labels).round(1)  # with many ties
    bootstrap = Bootstrap(patients)
    statistics = compute_binary_statistics(bootstrap, scores, labels, 0.6)
    is_labeled = labels >= 0
    for resample in (0, 7):
        weights = {"sample_weight": bootstrap.weights[patients, resample][is_labeled]}
        expected = {
            "auc": metrics.roc_auc_score(labels[is_labeled], scores[is_labeled], **weights),
            "average_precision": metrics.average_precision_score(labels[is_labeled], scores[is_labeled], **weights),
            "sensitivity": metrics.recall_score(labels[is_labeled], scores[is_labeled] >= 0.6, **weights),
            "specificity": metrics.recall_score(labels[is_labeled], scores[is_labeled] >= 0.6, pos_label=0, **weights),
            "ppv": metrics.precision_score(labels[is_labeled], scores[is_labeled] >= 0.6, **weights),
            "npv": metrics.precision_score(labels[is_labeled], scores[is_labeled] >= 0.6, pos_label=0, **weights),
        }
        assert {name: values.samples[resample] for name, values in statistics.items()} == pytest.approx(expected)
    assert compute_mean_auc(scores[:, None], labels[:, None]) == pytest.approx(statistics["auc"].value)


def test_more_images_of_the_same_patients_do_not_narrow_an_interval():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 60)
    scores = rng.normal(labels)

    def compute_auc_interval(patients, repeats):
        statistics = compute_binary_statistics(Bootstrap(patients), scores.repeat(repeats), labels.repeat(repeats), 0)
        return compute_interval(statistics["auc"])

    single_image = compute_auc_interval(np.arange(60), 1)
    independent = compute_auc_interval(np.arange(600), 10)
    assert compute_auc_interval(np.arange(60).repeat(10), 10) == single_image
    assert independent["high"] - independent["low"] < (single_image["high"] - single_image["low"]) / 2


def test_a_single_label_has_no_auc():
    statistics = compute_binary_statistics(Bootstrap(np.arange(3)), np.array([0.1, 0.2, 0.9]), np.zeros(3), 0.5)
    assert compute_interval(statistics["auc"])["value"] is None
    assert statistics["specificity"].value == pytest.approx(2 / 3)


def test_youdens_threshold_lies_between_the_classes():
    scores = np.array([0.1, 0.2, 0.3, 0.4, 0.6, 0.8])
    is_positive = np.array([0, 1, 0, 0, 1, 1], bool)
    assert find_youden_threshold(scores, is_positive) == pytest.approx(0.5)


def test_calibration_undoes_a_known_distortion():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(-1, 1.5, (20_000, 2))
    labels = (rng.random(true_logits.shape) < sigmoid(true_logits)).astype(int)
    labels[::5] = -1
    slopes, intercepts = fit_platt(true_logits * [4, 2] + [3, -1], labels, np.array([0.3, 0.3]))
    assert slopes == pytest.approx([0.25, 0.5], rel=0.06)
    assert intercepts == pytest.approx([-0.75, 0.5], abs=0.1)


def test_calibration_keeps_the_ranking_and_handles_a_class_without_positives():
    logits = np.linspace(-2, 2, 10)[:, None].repeat(2, axis=1)
    slopes, intercepts = fit_platt(logits, np.column_stack([logits[:, 0] < 0, np.zeros(10)]), np.array([0.5, 0.05]))
    assert (slopes > 0).all()
    assert 0.005 < sigmoid(intercepts[1]) < 0.05
