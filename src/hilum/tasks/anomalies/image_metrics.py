"""Image-level metrics of anomaly scores, in the layout of metrics.json."""

import numpy as np

from hilum.metrics.bootstrap import Bootstrap
from hilum.metrics.classification import compute_ranking_statistics, compute_rates, find_youden_threshold
from hilum.metrics.statistic import Statistic
from hilum.tasks.anomalies.targets import DISEASED, HEALTHY, UNLABELED, AnomalyTargets
from hilum.tasks.base import Metrics

ANY_DISEASE = "any disease"


def get_statuses_by_disease(targets: AnomalyTargets) -> dict[str, np.ndarray]:
    """Return (N,) statuses for ANY_DISEASE, and for each disease with the other diseases' rows set to UNLABELED."""
    statuses_by_disease = {ANY_DISEASE: targets.statuses}
    for disease, has_disease in targets.group_by_disease().items():
        is_compared = has_disease | (targets.statuses == HEALTHY)
        statuses_by_disease[disease] = np.where(is_compared, targets.statuses, UNLABELED)
    return statuses_by_disease


def compute_decision_rates(bootstrap: Bootstrap, is_flagged: np.ndarray, statuses: np.ndarray) -> dict[str, Statistic]:
    """Compute the rates of (N,) boolean decisions against (N,) `statuses`. UNLABELED rows do not count."""
    rates = compute_rates(bootstrap, is_flagged, statuses)
    is_healthy = statuses == HEALTHY
    return {
        "sensitivity": rates["sensitivity"],
        "specificity": rates["specificity"],
        "precision": rates["ppv"],
        "recall": rates["sensitivity"],
        "npv": rates["npv"],
        "false_alarm_rate": bootstrap.compute_proportion(is_flagged & is_healthy, is_healthy),
    }


def compute_detection_metrics(
    bootstrap: Bootstrap, scores: np.ndarray, is_flagged: np.ndarray, statuses: np.ndarray
) -> Metrics:
    """Compute the row counts, ranking statistics and decision rates of N rows."""
    counts: Metrics = {"diseased": int((statuses == DISEASED).sum()), "healthy": int((statuses == HEALTHY).sum())}
    ranking = compute_ranking_statistics(bootstrap, scores, statuses)
    return counts | ranking | compute_decision_rates(bootstrap, is_flagged, statuses)


def compute_subset_metrics(
    patient_groups: np.ndarray, scores: np.ndarray, is_flagged: np.ndarray, statuses: np.ndarray
) -> Metrics:
    """Return `compute_detection_metrics` of a subgroup or of frames, with its image and patient counts."""
    counts = {"images": len(scores), "patients": len(set(patient_groups))}
    return counts | compute_detection_metrics(Bootstrap(patient_groups), scores, is_flagged, statuses)


def compute_youden_metrics(bootstrap: Bootstrap, scores: np.ndarray, statuses: np.ndarray) -> Metrics:
    """Return `compute_detection_metrics` at the threshold that maximizes Youden's index on these rows.

    The optimization biases the rates, so they have no interval.
    """
    is_labeled = statuses != UNLABELED
    threshold = find_youden_threshold(scores[is_labeled], statuses[is_labeled] == DISEASED)
    metrics = compute_detection_metrics(bootstrap, scores, scores >= threshold, statuses)
    for name in ("sensitivity", "specificity", "precision", "recall", "npv", "false_alarm_rate"):
        metrics[name] = metrics[name].drop_interval()
    return {"threshold": round(threshold, 5), "chosen_on_these_rows": True} | metrics
