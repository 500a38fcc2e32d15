"""Binary classification metrics: ROC AUC, average precision, and the rates at a threshold."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hilum.metrics.bootstrap import Bootstrap
from hilum.metrics.statistic import UNDEFINED, Statistic

MIN_AUC_PATIENTS = 5  # positive patients, and negative patients
# A patient on whom one of two models fails is ranked at random by it, which is half as far as last.
_RANKING_PAIRED_SHIFT_FACTOR = 0.35


class RocCurve(NamedTuple):
    """One point for each distinct score, from the highest."""

    false_positive_rates: np.ndarray
    true_positive_rates: np.ndarray
    thresholds: np.ndarray


def compute_binary_statistics(
    bootstrap: Bootstrap, scores: np.ndarray, labels: np.ndarray, threshold: float | np.ndarray
) -> dict[str, Statistic]:
    """Compute the ranking metrics of (N,) `scores`, and the rates at `threshold`."""
    return compute_ranking_statistics(bootstrap, scores, labels) | compute_rates(bootstrap, scores >= threshold, labels)


def compute_rates(bootstrap: Bootstrap, flagged: np.ndarray, labels: np.ndarray) -> dict[str, Statistic]:
    """Compute `sensitivity`, `specificity`, `ppv` and `npv`.

    Args:
        bootstrap: The resamples of the N rows.
        flagged: (N,) boolean decisions, or (N, K) to pool K findings.
        labels: Labels of the same shape. A label other than 0 or 1 does not count.
    """

    def count_outcomes(label: int, decision: bool) -> np.ndarray:
        return ((labels == label) & (flagged == decision)).reshape(len(labels), -1).sum(axis=1)

    true_positives = count_outcomes(1, True)
    false_negatives = count_outcomes(1, False)
    false_positives = count_outcomes(0, True)
    true_negatives = count_outcomes(0, False)
    return {
        "sensitivity": bootstrap.compute_proportion(true_positives, true_positives + false_negatives),
        "specificity": bootstrap.compute_proportion(true_negatives, true_negatives + false_positives),
        "ppv": bootstrap.compute_proportion(true_positives, true_positives + false_positives),
        "npv": bootstrap.compute_proportion(true_negatives, true_negatives + false_negatives),
    }


def compute_ranking_statistics(bootstrap: Bootstrap, scores: np.ndarray, labels: np.ndarray) -> dict[str, Statistic]:
    """Compute `auc` and `average_precision`, which are undefined below MIN_AUC_PATIENTS patients of either label.

    Args:
        bootstrap: The resamples of the N rows.
        scores: (N,) scores, higher for a positive.
        labels: (N,) labels. A label other than 0 or 1 does not count.
    """
    positive_sizes = bootstrap.sum_by_patient(labels == 1)
    negative_sizes = bootstrap.sum_by_patient(labels == 0)
    if not has_enough_patients(positive_sizes, negative_sizes):
        return {"auc": UNDEFINED, "average_precision": UNDEFINED}
    positive_indices = np.flatnonzero(labels == 1)
    negative_indices = np.flatnonzero(labels == 0)
    # Both curves bend only at the positives' scores, so the negatives need only be counted between those.
    negated_thresholds, positive_bins = np.unique(-scores[positive_indices], return_inverse=True)
    threshold_count = len(negated_thresholds)
    positive_histogram = bootstrap.count_by_bin(positive_indices, positive_bins, threshold_count)

    def count_negatives_above(include_ties: bool) -> np.ndarray:
        bins = np.searchsorted(negated_thresholds, -scores[negative_indices], "left" if include_ties else "right")
        return _accumulate_rows(bootstrap.count_by_bin(negative_indices, bins, threshold_count + 1)[:-1])

    above = count_negatives_above(include_ties=False)
    above_or_tied = count_negatives_above(include_ties=True)
    misordered_pairs = (positive_histogram * (above + above_or_tied)).sum(axis=0, dtype=np.float64) / 2
    auc = compute_auc(bootstrap, misordered_pairs, positive_sizes, negative_sizes)
    average_precision = _compute_average_precision(
        bootstrap, positive_histogram, above_or_tied, positive_sizes, negative_sizes
    )
    return {
        "auc": replace(auc, paired_shift_factor=_RANKING_PAIRED_SHIFT_FACTOR),
        "average_precision": replace(average_precision, paired_shift_factor=_RANKING_PAIRED_SHIFT_FACTOR),
    }


def _accumulate_rows(values: np.ndarray) -> np.ndarray:
    """Compute the cumulative sum over the first axis in place, which is faster than `cumsum` on wide rows."""
    for previous_row, row in pairwise(values):
        row += previous_row
    return values


def has_enough_patients(positive_sizes: np.ndarray, negative_sizes: np.ndarray) -> bool:
    """Return whether an AUC is reported, given each patient's (P,) number of positives and of negatives."""
    return all(np.count_nonzero(sizes) >= MIN_AUC_PATIENTS for sizes in (positive_sizes, negative_sizes))


def compute_auc(
    bootstrap: Bootstrap, misordered_pairs: np.ndarray, positive_sizes: np.ndarray, negative_sizes: np.ndarray
) -> Statistic:
    """Compute the AUC from the (1 + RESAMPLE_COUNT,) weight of pairs in which the negative outranks the positive.

    The pseudo-patient joins the label of which it is the larger fraction, and ranks first or last.
    """
    positives, negatives = bootstrap.resample_totals(np.stack([positive_sizes, negative_sizes]))
    auc = (1 - misordered_pairs / (positives * negatives)).clip(0, 1)
    positive_ratio = bootstrap.get_pseudo_weights(positive_sizes) / positives[1:]
    negative_ratio = bootstrap.get_pseudo_weights(negative_sizes) / negatives[1:]
    is_positive_rarer = positive_ratio.mean() >= negative_ratio.mean()
    pseudo_ratio, sizes = (positive_ratio, positive_sizes) if is_positive_rarer else (negative_ratio, negative_sizes)
    lower = auc[1:] / (1 + pseudo_ratio)
    upper = (auc[1:] + pseudo_ratio) / (1 + pseudo_ratio)
    return Statistic.from_bounds(auc, lower, upper, sizes > 0)


def _compute_average_precision(
    bootstrap: Bootstrap,
    positive_histogram: np.ndarray,
    false_positives: np.ndarray,
    positive_sizes: np.ndarray,
    negative_sizes: np.ndarray,
) -> Statistic:
    """Compute average precision from two (T, 1 + RESAMPLE_COUNT) arrays, at T thresholds from the highest."""
    true_positives = _accumulate_rows(positive_histogram.copy())
    flagged = true_positives + false_positives
    positives = true_positives[-1]
    samples = (positive_histogram * (true_positives / flagged)).sum(axis=0, dtype=np.float64) / positives

    # The limits use only the resamples, without the observed cohort.
    positive_histogram = positive_histogram[:, 1:]
    true_positives = true_positives[:, 1:]
    flagged = flagged[:, 1:]
    false_positives = false_positives[:, 1:]
    pseudo_positive = bootstrap.get_pseudo_weights(positive_sizes).astype(np.float32)
    pseudo_negative = bootstrap.get_pseudo_weights(negative_sizes).astype(np.float32)
    enlarged_positives = positives[1:] + pseudo_positive
    # A cohort that barely reaches MIN_AUC_PATIENTS tends to overstate the prevalence, and with it the precision.
    # So the lower limit weights the negatives up, by an excess that halves with each further positive patient.
    surplus_patients = int(np.count_nonzero(positive_sizes)) - MIN_AUC_PATIENTS
    negative_factor = 1 + (MIN_AUC_PATIENTS - 1) * 0.5**surplus_patients
    lowered_precision = true_positives / (true_positives + negative_factor * (false_positives + pseudo_negative))
    with_negative_first = (positive_histogram * lowered_precision).sum(axis=0) / positives[1:]
    with_positive_last = samples[1:] * positives[1:] / enlarged_positives
    raised_precision = (true_positives + pseudo_positive) / (flagged + pseudo_positive)
    with_positive_first = ((positive_histogram * raised_precision).sum(axis=0) + pseudo_positive) / enlarged_positives
    lower = np.minimum(with_negative_first, with_positive_last)
    # Average precision is biased upward with few positives. Averaging findings does not cancel a bias, so the mask
    # holds all labeled patients, which makes `macro_average` add the shifts linearly.
    return Statistic.from_bounds(samples, lower, with_positive_first, positive_sizes + negative_sizes > 0)


def compute_roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> RocCurve:
    """Compute the ROC curve of (N,) `scores` and boolean labels."""
    negated_thresholds, threshold_indices = np.unique(-scores, return_inverse=True)

    def compute_flagged_fractions(mask: np.ndarray) -> np.ndarray:
        return np.bincount(threshold_indices, mask).cumsum() / max(mask.sum(), 1)

    return RocCurve(
        compute_flagged_fractions(~is_positive), compute_flagged_fractions(is_positive), -negated_thresholds
    )


def compute_mean_auc(scores: np.ndarray, labels: np.ndarray) -> float:
    """Compute the macro-averaged AUC of (N, K) arrays, over the columns that have both labels. NaN if none has."""
    aucs = []
    for class_scores, class_labels in zip(scores.T, labels.T, strict=True):
        if (class_labels == 1).any() and (class_labels == 0).any():
            is_labeled = class_labels >= 0
            curve = compute_roc_curve(class_scores[is_labeled], class_labels[is_labeled] == 1)
            aucs.append(np.trapezoid(np.r_[0, curve.true_positive_rates], np.r_[0, curve.false_positive_rates]))
    return float(np.mean(aucs)) if aucs else float("nan")


def find_youden_threshold(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the threshold that maximizes Youden's J, moved midway to the next lower score."""
    curve = compute_roc_curve(scores, is_positive)
    best_index = int(np.argmax(curve.true_positive_rates - curve.false_positive_rates))
    return float(curve.thresholds[best_index : best_index + 2].mean())
