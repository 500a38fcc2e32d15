"""Segmentation metrics from confusion matrices.

A confusion matrix is (K, K + 1). Its rows are the true classes. Its first column is what tissue detection skipped,
and the others are the predicted classes.
"""

import numpy as np

from hilum.metrics.agreement import compute_overlap_statistics, is_too_rare_for_interval
from hilum.metrics.bootstrap import Bootstrap, macro_average, safe_divide
from hilum.metrics.statistic import RESAMPLE_COUNT, UNDEFINED, Statistic

METRIC_NAMES = ("iou", "dice", "recall", "precision")


def compute_confusion_matrix(true_labels: np.ndarray, predicted_labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the (K, K + 1) pixel counts of two label arrays in 0..K. Pixels whose true label is 0 are ignored."""
    label_count = class_count + 1
    pair_indices = true_labels.astype(np.uint16) * label_count + predicted_labels
    return np.bincount(pair_indices.ravel(), minlength=label_count**2).reshape(label_count, label_count)[1:]


def compute_class_iou(matrices: np.ndarray) -> np.ndarray:
    """Map (..., K, K + 1) confusion matrices to each class's (..., K) IoU, which is NaN if it is nowhere labeled."""
    intersections = np.diagonal(matrices[..., 1:], axis1=-2, axis2=-1)
    true_areas = matrices.sum(axis=-1)
    predicted_areas = matrices[..., 1:].sum(axis=-2)
    return np.where(true_areas > 0, safe_divide(intersections, true_areas + predicted_areas - intersections), np.nan)


def bootstrap_metrics(
    bootstrap: Bootstrap, matrices: np.ndarray
) -> tuple[dict[str, list[Statistic]], dict[str, Statistic]]:
    """Compute each of `METRIC_NAMES` from the areas of all slides together.

    Args:
        bootstrap: The resamples of the slides' patients.
        matrices: (N, K, K + 1) confusion matrix of each slide.

    Returns:
        By metric name, the K classes' statistics, and their macro average over the classes that are labeled.
    """
    by_class = [_bootstrap_class_metrics(bootstrap, matrices, index) for index in range(matrices.shape[1])]
    by_metric = {}
    for name in METRIC_NAMES:
        by_metric[name] = [class_metrics[name] for class_metrics in by_class]
    return by_metric, {name: macro_average(statistics) for name, statistics in by_metric.items()}


def _bootstrap_class_metrics(bootstrap: Bootstrap, matrices: np.ndarray, class_index: int) -> dict[str, Statistic]:
    intersections = matrices[:, class_index, class_index + 1]
    true_areas = matrices[:, class_index].sum(axis=1)
    predicted_areas = matrices[:, :, class_index + 1].sum(axis=1)
    if not true_areas.any():
        return dict.fromkeys(METRIC_NAMES, UNDEFINED)
    patient_mask = bootstrap.sum_by_patient(true_areas) > 0
    statistics = compute_overlap_statistics(bootstrap, intersections, true_areas + predicted_areas - intersections)
    statistics["precision"] = bootstrap.compute_proportion(intersections, predicted_areas)
    if not statistics["precision"].is_defined:  # a class that is never predicted scores 0, with an interval of 0 to 1
        statistics["precision"] = Statistic(
            np.zeros(1 + RESAMPLE_COUNT), np.zeros(RESAMPLE_COUNT), np.ones(RESAMPLE_COUNT), patient_mask
        )
    if is_too_rare_for_interval(patient_mask):
        statistics = {name: statistic.drop_interval() for name, statistic in statistics.items()}
    return statistics | {"recall": bootstrap.compute_proportion(intersections, true_areas)}
