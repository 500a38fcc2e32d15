"""Curves and operating points, checked against scikit-learn and against exhaustive search."""

import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve, precision_score, recall_score, roc_curve

from hilum import Refusal
from hilum.metrics.outcomes import compute_net_benefit, compute_precision_recall_curve
from hilum.metrics.threshold_selection import OperatingPoint, UnreachableOperatingPoint

RNG = np.random.default_rng(0)
LABELS = (RNG.random(300) < 0.3).astype(int)
SCORES = (1 / (1 + np.exp(1 - 1.5 * LABELS - RNG.normal(size=300)))).round(2)  # with ties
PATIENTS = np.arange(300)


def select_flags(text):
    return OperatingPoint.parse(text).select_threshold(SCORES, LABELS, PATIENTS) <= SCORES


def test_precision_recall_curve_matches_scikit_learn():
    expected_precisions, expected_recalls, _ = precision_recall_curve(LABELS, SCORES)
    recalls, precisions = compute_precision_recall_curve(SCORES, LABELS == 1)
    assert recalls == pytest.approx(expected_recalls[-2::-1])
    assert precisions == pytest.approx(expected_precisions[-2::-1])


@pytest.mark.parametrize("threshold", [0.0, 0.2, 0.5, 0.9])
def test_net_benefit_matches_its_definition_by_rates(threshold):
    flags, prevalence = threshold <= SCORES, LABELS.mean()
    sensitivity, specificity = recall_score(LABELS, flags), recall_score(1 - LABELS, ~flags)
    expected = sensitivity * prevalence - (1 - specificity) * (1 - prevalence) * threshold / (1 - threshold)
    assert compute_net_benefit(SCORES, LABELS == 1, np.array([threshold])) == pytest.approx([expected])


def test_operating_points_match_the_roc_curve_of_scikit_learn():
    false_positive_rates, sensitivities, thresholds = roc_curve(LABELS, SCORES, drop_intermediate=False)
    expected_thresholds = {
        "sensitivity=0.9": thresholds[sensitivities >= 0.9].max(),
        "specificity=0.95": thresholds[false_positive_rates <= 0.05].min(),
        "youden": thresholds[np.argmax(sensitivities - false_positive_rates)],
        "ppv=0.7": min(value for value in thresholds[1:] if precision_score(LABELS, value <= SCORES) >= 0.7),
        "prevalence": min(thresholds, key=lambda value: abs((value <= SCORES).sum() - LABELS.sum())),
    }
    for text, threshold in expected_thresholds.items():
        assert np.array_equal(select_flags(text), threshold <= SCORES), text


def test_specificity_flags_nothing_if_the_negatives_score_highest():
    scores = np.r_[np.ones(20), np.zeros(20)]
    labels = np.r_[np.zeros(20, int), np.ones(20, int)]
    assert OperatingPoint.parse("specificity=0.9").select_threshold(scores, labels, np.arange(40)) > 1


def test_too_few_cases_are_counted_in_patients():
    with pytest.raises(UnreachableOperatingPoint, match=r"9 positive patients, and sensitivity=0\.9 needs 10"):
        OperatingPoint.parse("sensitivity=0.9").select_threshold(SCORES, LABELS, PATIENTS % 9)


def test_unreachable_ppv_names_the_highest():
    with pytest.raises(UnreachableOperatingPoint, match="highest PPV"):
        OperatingPoint.parse("ppv=0.9").select_threshold(-SCORES, LABELS, PATIENTS)


@pytest.mark.parametrize("text", ["sensitivity", "sensitivity=90", "ppv=nan", "youden=1", "recall=0.9", ""])
def test_invalid_operating_point_is_refused(text):
    with pytest.raises(Refusal, match=r"operating.point"):
        OperatingPoint.parse(text)
