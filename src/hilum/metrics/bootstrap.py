"""95% confidence intervals from resampling patients, never images.

Each resample weights every patient by an independent exponential variate (the Bayesian bootstrap), so no resample
lacks a class. Resampling cannot produce an outcome that the cohort lacks, which makes plain percentile intervals too
narrow for few patients or few errors. So the lower limit also allows for one added worst-case pseudo-patient, and
the upper limit for a best-case one. A proportion of independent patients gets the Clopper-Pearson interval, which is
the closed form of that idea. `benchmarks/interval_coverage.py` measures the coverage of every metric.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from scipy.sparse import csr_array
from scipy.special import betaincinv

from hilum.metrics.statistic import RESAMPLE_COUNT, UNDEFINED, Statistic

MIN_INTERVAL_PATIENTS = 5  # for a metric that has no worst-case patient, whose spread must be observed
_TAIL_PROBABILITY = 0.025


class Estimate(TypedDict):
    """A metric and its 95% interval, as in metrics.json. None means undefined."""

    value: float | None
    low: float | None
    high: float | None


class Bootstrap:
    """Patient weights that all metrics of one cohort share, so that their means and differences are paired.

    Args:
        patient_ids: (N,) the patient of each row.

    Attributes:
        weights: (P, 1 + RESAMPLE_COUNT) weight of each patient. The first column, all ones, is the observed cohort.
    """

    def __init__(self, patient_ids: np.ndarray) -> None:
        unique_patients, self._patient_indices = np.unique(patient_ids, return_inverse=True)
        rng = np.random.default_rng(0)
        # Evenly spaced quantiles keep Monte Carlo error out of the tail that decides the limits.
        self._pseudo_weights = rng.permutation(-np.log((np.arange(RESAMPLE_COUNT) + 0.5) / RESAMPLE_COUNT))
        self.weights = rng.standard_exponential((len(unique_patients), 1 + RESAMPLE_COUNT), np.float32)
        self.weights.clip(1e-6, out=self.weights)
        self.weights[:, 0] = 1

    def count_by_bin(self, indices: np.ndarray, bins: np.ndarray, bin_count: int) -> np.ndarray:
        """Return the (bin_count, 1 + RESAMPLE_COUNT) weighted histogram of the rows at `indices`."""
        ones = np.ones(len(indices), np.float32)
        patient_counts = csr_array((ones, (bins, self._patient_indices[indices])), (bin_count, len(self.weights)))
        return patient_counts @ self.weights

    def sum_by_patient(self, values: np.ndarray) -> np.ndarray:
        """Return the (P,) sums of (N,) values, one for each row."""
        return np.bincount(self._patient_indices, values, len(self.weights))

    def resample_totals(self, patient_values: np.ndarray) -> np.ndarray:
        """Return the (..., 1 + RESAMPLE_COUNT) weighted totals of (..., P) values, one for each patient."""
        totals = (patient_values.astype(np.float32) @ self.weights).astype(np.float64)
        totals[..., 0] = patient_values.sum(axis=-1)
        return totals

    def get_pseudo_weights(self, *patient_sizes: np.ndarray) -> np.ndarray:
        """Return the (RESAMPLE_COUNT,) weights of a pseudo-patient, given the (P,) rows or areas of the real ones.

        Its size is the size-weighted mean size, because large patients dominate a pooled metric's error. Given
        several kinds of size, it takes the largest such mean.
        """
        return self._pseudo_weights * max(sizes @ sizes / sizes.sum() for sizes in patient_sizes if sizes.any())

    def compute_proportion(
        self, numerators: np.ndarray, denominators: np.ndarray, is_bounded: bool = True
    ) -> Statistic:
        """Compute sum(numerators) / sum(denominators), from (N,) non-negative values for each row.

        Args:
            numerators: The counts or areas of the outcome.
            denominators: The counts or areas at risk of it.
            is_bounded: False if a numerator can exceed its denominator, as wrong boxes can exceed true boxes.
                An interval then needs MIN_INTERVAL_PATIENTS patients.

        Returns:
            The proportion, which is undefined if the denominators sum to 0.
        """
        successes = self.sum_by_patient(numerators)
        sizes = self.sum_by_patient(denominators)
        patient_mask = sizes > 0
        if not patient_mask.any():
            return UNDEFINED
        numerator, denominator = self.resample_totals(np.stack([successes, sizes]))
        fractions = successes[patient_mask] / sizes[patient_mask]
        max_fraction = 1 if is_bounded else fractions.max() + 1
        failure_weights = self.get_pseudo_weights(sizes, (sizes - successes).clip(0))
        success_weights = self.get_pseudo_weights(sizes, successes / max_fraction)
        lower = numerator[1:] / (denominator[1:] + failure_weights)
        upper = (numerator[1:] + max_fraction * success_weights) / (denominator[1:] + success_weights)
        statistic = Statistic.from_bounds(numerator / denominator, lower, upper, patient_mask)
        if not is_bounded:
            return statistic if len(fractions) >= MIN_INTERVAL_PATIENTS else statistic.drop_interval()
        is_binomial = np.ptp(sizes[patient_mask]) == 0 and ((fractions == 0) | (fractions == 1)).all()
        if is_binomial:
            return replace(statistic, exact_interval=compute_exact_interval(int(fractions.sum()), len(fractions)))
        return statistic


def compute_exact_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval of a binomial proportion."""
    failure_count = trial_count - success_count
    low = betaincinv(success_count, failure_count + 1, _TAIL_PROBABILITY) if success_count else 0.0
    high = betaincinv(success_count + 1, failure_count, 1 - _TAIL_PROBABILITY) if failure_count else 1.0
    return float(low), float(high)


def safe_divide(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Divide elementwise. The result is NaN where a denominator is not positive."""
    return numerators / np.where(denominators > 0, denominators, np.nan)


def macro_average(statistics: Sequence[Statistic]) -> Statistic:
    """Return the mean of the defined statistics, which must come from one `Bootstrap`.

    Their pseudo-patient shifts add linearly as far as they rest on the same patients, and otherwise in quadrature.
    """
    defined = [statistic for statistic in statistics if statistic.is_defined]
    if len(defined) < 2:
        return defined[0] if defined else UNDEFINED
    samples = np.mean([statistic.samples for statistic in defined], axis=0)
    varying = [statistic for statistic in defined if statistic.patient_mask is not None]
    if not varying:
        return Statistic.from_constant(samples[0])
    masks = np.array([statistic.patient_mask for statistic in varying], np.float32)
    unit_masks = masks / np.linalg.norm(masks, axis=1, keepdims=True)
    overlap = unit_masks @ unit_masks.T

    def combine_shifts(shifts: np.ndarray) -> np.ndarray:
        return np.sqrt((shifts * (overlap @ shifts)).sum(axis=0)) / len(defined)

    shift_down = combine_shifts(np.array([statistic.shift_down for statistic in varying]))
    shift_up = combine_shifts(np.array([statistic.shift_up for statistic in varying]))
    return Statistic(
        samples, shift_down, shift_up, masks.sum(axis=0) > 0, paired_shift_factor=varying[0].paired_shift_factor
    )


def compute_interval(statistic: Statistic, candidate_count: int = 1) -> Estimate:
    """Return a statistic's value and 95% interval, rounded for metrics.json.

    Args:
        statistic: The metric. An undefined one gives three nulls, and a constant one null limits.
        candidate_count: How many candidates the statistic was selected from, as the largest on the same rows.
            The interval is widened by Bonferroni's correction.
    """
    if not statistic.has_interval:
        return {"value": round(statistic.value, 5) if statistic.is_defined else None, "low": None, "high": None}
    if statistic.exact_interval and candidate_count == 1:
        low, high = statistic.exact_interval
    else:
        tail_probability = _TAIL_PROBABILITY / max(candidate_count / 2, 1)
        rank = max(int(tail_probability * RESAMPLE_COUNT), 1)
        deviations = statistic.samples[1:] - statistic.value
        low = statistic.value - _compute_margin(-deviations, statistic.shift_down, rank)
        high = statistic.value + _compute_margin(deviations, statistic.shift_up, rank)
    return {"value": round(statistic.value, 5), "low": round(float(low), 5), "high": round(float(high), 5)}


def compute_intervals(metrics: Any) -> Any:
    """Replace each `Statistic` in nested mappings and lists with its `compute_interval`. Other values are kept."""
    if isinstance(metrics, Statistic):
        return compute_interval(metrics)
    if isinstance(metrics, Mapping):
        return {key: compute_intervals(value) for key, value in metrics.items()}
    if isinstance(metrics, list):
        return [compute_intervals(value) for value in metrics]
    return metrics


def _compute_margin(deviations: np.ndarray, shifts: np.ndarray, rank: int) -> float:
    """Return the distance from a value to one limit, which `rank` of the resamples reach.

    The pseudo-patient's (RESAMPLE_COUNT,) `shifts` matter where few errors were observed. Adding them in quadrature
    keeps the Clopper-Pearson margin there, and approaches the plain percentile margin as errors become many.
    """
    margins = np.partition([deviations, shifts, deviations + shifts], -rank)[:, -rank].clip(0)
    percentile_margin, shift_margin, combined_margin = margins
    return float(min(combined_margin, np.hypot(percentile_margin, shift_margin)))
