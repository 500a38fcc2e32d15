"""Thresholds keep their stated false-alarm rate."""

import numpy as np
import pytest
from scipy.stats import norm

from hilum.tasks.anomalies.thresholds import ScoreReference, compute_conformal_threshold


def create_reference(scores, files):
    """Fit a reference at a 5% false-alarm rate, with one patient per file."""
    return ScoreReference.from_scores(scores, heat_peaks=scores, files=files, patients=files, false_alarm_rate=0.05)


@pytest.mark.parametrize(("patient_count", "expected"), [(99, 95), (19, 19)])
def test_threshold_is_the_conformal_order_statistic(patient_count, expected):
    patients = np.arange(patient_count)
    assert compute_conformal_threshold(patients + 1.0, patients, 0.05) == pytest.approx(expected, abs=1e-3)


def test_patient_with_many_scans_counts_once():
    scores = np.r_[np.arange(1.0, 100), np.ones(5000)]
    patients = np.r_[np.arange(99), np.zeros(5000)]
    assert compute_conformal_threshold(scores, patients, 0.05) == pytest.approx(95, abs=1e-3)


def test_rate_holds_per_scan_when_patients_with_many_scans_score_higher():
    rng = np.random.default_rng(0)
    scan_counts = np.r_[np.ones(90, int), np.full(10, 10)]
    patients = np.arange(100).repeat(scan_counts)
    means = np.where(scan_counts > 1, 1.0, 0).repeat(scan_counts)
    thresholds = np.array([compute_conformal_threshold(rng.normal(means), patients, 0.05) for _ in range(100)])
    assert 0.03 < norm.sf(thresholds[:, None] - means).mean() < 0.055


@pytest.mark.parametrize(("patient_count", "rate"), [(5, 0.05), (12, 0.05), (60, 0.05), (60, 0.2)])
def test_new_healthy_patients_are_flagged_at_the_stated_rate(patient_count, rate):
    rng = np.random.default_rng(0)
    patients = np.arange(patient_count).repeat(3)
    thresholds = []
    for _ in range(400):
        scores = 0.8 * rng.normal(size=patient_count)[patients] + 0.6 * rng.normal(size=len(patients))
        thresholds.append(compute_conformal_threshold(scores, patients, rate))
    assert 0.5 * rate < norm.sf(thresholds).mean() < 1.1 * rate


@pytest.mark.parametrize(
    ("training_frame_count", "frame_count", "min_rate"), [(20, 20, 0.02), (20, 100, 0.005), (1, 50, 0.0005)]
)
def test_volume_threshold_limits_false_alarms_per_volume(training_frame_count, frame_count, min_rate):
    rng = np.random.default_rng(0)
    files = np.arange(100).repeat(training_frame_count)
    references = [create_reference(rng.normal(size=len(files)), files) for _ in range(60)]

    def compute_volume_false_alarm_rate(thresholds):
        return np.mean(1 - norm.cdf(thresholds) ** frame_count)

    assert compute_volume_false_alarm_rate([reference.get_threshold() for reference in references]) > 0.5
    volume_thresholds = [reference.get_threshold(frame_count) for reference in references]
    assert min_rate < compute_volume_false_alarm_rate(volume_thresholds) < 0.06


@pytest.mark.parametrize(("score", "expected"), [(-1, 0), (49.5, 0.25), (1000, 1)])
def test_exceeded_fraction_counts_healthy_scans(score, expected):
    reference = create_reference(np.arange(200.0), np.arange(200))
    assert reference.compute_exceeded_fraction(score) == expected
