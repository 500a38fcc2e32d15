"""Decision thresholds at which about as many findings are flagged as occur."""

import numpy as np
from scipy.special import expit, stdtrit

MATCHED_COUNT = "matched-count"  # the rule's name in model.json and metrics.json
_PRIOR_RANK = 2  # the normal approximation and the order statistic weigh alike at this rank from either end
_PROBABILITY_STEP = 1e-6  # predicted probabilities are rounded to this


def choose_threshold(log_odds: np.ndarray) -> float:
    """Choose the threshold at which the expected number of flagged images equals the number of positive images.

    Expected false positives then equal expected false negatives. The labels enter only through the calibration,
    which shrinks a rare finding's rate toward its prevalence in training.

    Args:
        log_odds: (N,) calibrated log odds of one finding on the validation rows.
    """
    probabilities = np.sort(expit(log_odds))
    rate = float(probabilities.mean().clip(_PROBABILITY_STEP, 1 - _PROBABILITY_STEP))
    threshold = expit(_estimate_upper_quantile(log_odds, rate))

    # Where the classes separate well, the quantile falls at the edge of one of them. These limits, which seldom
    # bind otherwise, move it into the gap. Half the expected PPV is the threshold that maximizes F1.
    flagged_fractions = (rate * len(log_odds) - np.arange(len(log_odds))[::-1]).clip(0, 1)
    expected_ppv = np.average(probabilities, weights=flagged_fractions)
    expected_npv = np.average(1 - probabilities, weights=1 - flagged_fractions)
    threshold = np.clip(threshold, expected_ppv / 2, 1 - expected_npv / 2)
    return round(float(threshold) + _PROBABILITY_STEP, 7)  # a constant output flags nothing


def _estimate_upper_quantile(values: np.ndarray, rate: float) -> float:
    """Estimate the level that a new value exceeds with probability `rate`.

    A small sample has no order statistic that far out, so it is blended with a normal prediction bound.
    """
    sample_count = len(values)
    if sample_count == 1:
        return float(values[0] + np.log((1 - rate) / rate))
    empirical_quantile = np.quantile(values, 1 - rate, method="weibull")
    normal_quantile = values.mean() + stdtrit(sample_count - 1, 1 - rate) * values.std(ddof=1) * np.sqrt(
        1 + 1 / sample_count
    )
    rank = min(rate, 1 - rate) * (sample_count + 1)
    empirical_weight = rank**2 / (rank**2 + _PRIOR_RANK**2)
    return float(empirical_weight * empirical_quantile + (1 - empirical_weight) * normal_quantile)
