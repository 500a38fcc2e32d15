"""Default thresholds flag about as many findings as occur, and calibrated probabilities sum to that number."""

from typing import NamedTuple

import numpy as np
import pytest

from hilum.data.targets import Targets
from hilum.tasks.findings.evaluation import FindingsEvaluator
from hilum.tasks.findings.inference import FindingsPredictor

PREVALENCES = np.array([0.01, 0.02, 0.03, 0.05, 0.05, 0.1, 0.15, 0.25])


class Decisions(NamedTuple):
    probabilities: np.ndarray
    is_flagged: np.ndarray
    is_positive: np.ndarray


def sample_cohort(rng, row_count, separation):
    labels = (rng.random((row_count, len(PREVALENCES))) < PREVALENCES).astype(np.int8)
    logits = 3 * (rng.normal(size=labels.shape) + separation * labels) + 5
    return {"logits": logits}, Targets(list("abcdefgh"), labels)


def predict_new_cohort(rng, val_count, separation):
    """Calibrate on a cohort with the default split, and return the decisions on new rows."""
    _, train_targets = sample_cohort(rng, 7 * val_count, separation)
    val_outputs, val_targets = sample_cohort(rng, val_count, separation)
    calibration, thresholds = FindingsEvaluator().calibrate(val_outputs, val_targets, train_targets)
    outputs, targets = sample_cohort(rng, 2000, separation)
    probabilities = FindingsPredictor.compute_probabilities(calibration, outputs)
    return Decisions(probabilities, probabilities >= thresholds, targets.values == 1)


@pytest.mark.parametrize("separation", [0, 1, 2.5])
@pytest.mark.parametrize(("val_count", "tolerance"), [(10, 0.3), (30, 0.2), (500, 0.1)])
def test_flagged_and_expected_counts_match_true_count(val_count, tolerance, separation):
    rng = np.random.default_rng(0)
    runs = [predict_new_cohort(rng, val_count, separation) for _ in range(12)]
    flagged_ratios = [run.is_flagged.sum() / run.is_positive.sum() for run in runs]
    expected_ratios = [run.probabilities.sum() / run.is_positive.sum() for run in runs]
    assert np.mean(flagged_ratios) == pytest.approx(1, abs=tolerance)
    assert np.mean(expected_ratios) == pytest.approx(1, abs=tolerance)
    for run in runs:
        is_normal = ~run.is_positive.any(axis=1)
        assert run.is_flagged[is_normal].any(axis=1).mean() <= 0.7


def test_separable_findings_are_thresholded_between_the_classes():
    _, is_flagged, is_positive = predict_new_cohort(np.random.default_rng(0), 100, 10)
    assert is_flagged[is_positive].mean() > 0.99
    assert is_flagged[~is_positive].mean() < 0.005


@pytest.mark.parametrize("val_count", [1, 2, 20])
@pytest.mark.parametrize("label", [0, -1])
def test_constant_output_without_validation_positives_flags_nothing(val_count, label):
    outputs = {"logits": np.full((val_count, 1), 2.0, np.float32)}
    val_targets = Targets(["a"], np.full((val_count, 1), label, np.int8))
    train_targets = Targets(["a"], (np.arange(100) < 10)[:, None].astype(np.int8))
    calibration, thresholds = FindingsEvaluator().calibrate(outputs, val_targets, train_targets)
    probabilities = FindingsPredictor.compute_probabilities(calibration, outputs)
    assert 0.07 < probabilities[0, 0] < 0.11
    assert (probabilities < thresholds).all()
