"""Probability calibration: Platt scaling, bias-corrected temperature scaling and reliability curves."""

from typing import NamedTuple

import numpy as np

# With this many expected held-out cases, their rate weighs as much as the training prevalence.
_PRIOR_CASE_COUNT = 10
# Precisions of the Gaussian priors of Platt scaling. That of the shared log slope is 1.
_CLASS_LOG_SLOPE_PRECISION = 16
_INTERCEPT_PRECISION = 0.25
_MAX_BIN_COUNT = 10
_MIN_BIN_SIZE = 30


class ReliabilityBins(NamedTuple):
    """Equal-frequency bins of predicted probability. Each array has shape (B,)."""

    mean_probabilities: np.ndarray
    positive_fractions: np.ndarray
    row_counts: np.ndarray


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Compute the logistic function in float64, without overflow."""
    return 0.5 + 0.5 * np.tanh(np.asarray(logits, np.float64) / 2)


def softmax(logits: np.ndarray) -> np.ndarray:
    """Compute the softmax over the last axis, in float64."""
    exponentials = np.exp(np.asarray(logits, np.float64) - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def fit_softmax(logits: np.ndarray, labels: np.ndarray, prior_scale: float) -> tuple[float, np.ndarray]:
    """Fit bias-corrected temperature scaling by maximum a posteriori estimation.

    Args:
        logits: (N, K) logits of held-out rows.
        labels: (N,) class indices.
        prior_scale: The standard deviation of the intercepts' zero-mean prior.

    Returns:
        The slope (the inverse temperature), which stays near 1 if N is small, and the (K,) intercepts.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    class_count = logits.shape[1]
    one_hot = labels[:, None] == np.arange(class_count)
    centered = (logits - logits.mean(axis=1, keepdims=True)).astype(np.float64)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = centered * np.exp(parameters[0])
        log_probabilities = log_softmax(scaled + parameters[1:] * prior_scale, axis=1)
        residuals = np.exp(log_probabilities) - one_hot
        gradient = parameters + np.r_[(residuals * scaled).sum(), residuals.sum(axis=0) * prior_scale]
        return float(parameters @ parameters / 2 - log_probabilities[one_hot].sum()), gradient

    bounds = [(-5, 4)] + [(None, None)] * class_count
    parameters = minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    return float(np.exp(parameters[0])), parameters[1:] * prior_scale


def fit_platt(logits: np.ndarray, labels: np.ndarray, prevalence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit hierarchical Platt scaling to K binary outputs.

    Each slope is shrunk toward a shared slope, and each intercept toward the class's prevalence, which stabilizes
    classes with few held-out cases. Slopes are positive, so no ranking changes.

    Args:
        logits: (N, K) logits of held-out rows.
        labels: (N, K) 1, 0, or -1 for a label that is ignored.
        prevalence: (K,) prevalence in the training rows.

    Returns:
        The (K,) slopes, and the (K,) intercepts that make the probabilities sum to the expected number of cases.
    """
    from scipy.optimize import minimize

    is_labeled = labels >= 0
    class_count = logits.shape[1]
    means = logits.mean(axis=0)
    std = max(float(logits.std(axis=0).mean()), 1e-3) if len(logits) > 2 else 1.0
    standardized = (logits - means).astype(np.float64) / std
    prior_log_odds = np.log(prevalence / (1 - prevalence))

    def split_parameters(parameters: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        return parameters[0], parameters[1 : class_count + 1], parameters[class_count + 1 :]

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        shared_log_slope, class_log_slopes, offsets = split_parameters(parameters)
        scaled = standardized * np.exp(shared_log_slope + class_log_slopes)
        log_odds = scaled + prior_log_odds + offsets
        cross_entropy = ((np.logaddexp(0, log_odds) - labels * log_odds) * is_labeled).sum()
        penalty = (
            shared_log_slope**2 / 2
            + _CLASS_LOG_SLOPE_PRECISION / 2 * (class_log_slopes**2).sum()
            + _INTERCEPT_PRECISION / 2 * (offsets**2).sum()
        )
        residuals = (sigmoid(log_odds) - labels) * is_labeled
        slope_gradients = (residuals * scaled).sum(axis=0)
        gradient = np.r_[
            slope_gradients.sum() + shared_log_slope,
            slope_gradients + _CLASS_LOG_SLOPE_PRECISION * class_log_slopes,
            residuals.sum(axis=0) + _INTERCEPT_PRECISION * offsets,
        ]
        return float(cross_entropy + penalty), gradient

    bounds = [(-4, 3)] * (class_count + 1) + [(None, None)] * class_count
    solution = minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds)
    shared_log_slope, class_log_slopes, offsets = split_parameters(solution.x)
    slopes = np.exp(shared_log_slope + class_log_slopes) / std
    intercepts = prior_log_odds + offsets - slopes * means
    log_odds = logits * slopes + intercepts
    corrections = [_match_case_count(log_odds[:, k], labels[:, k], prevalence[k]) for k in range(class_count)]
    return slopes, intercepts + corrections


def _match_case_count(log_odds: np.ndarray, labels: np.ndarray, prevalence: float) -> float:
    """Return the offset to the (N,) `log_odds` that makes their mean probability the rows' expected case rate.

    That rate is the observed one, shrunk toward the training `prevalence`. It is shrunk less where cases are many,
    and where the scores explain the labels, since the rows' scores then reflect their own case count.
    """
    from scipy.optimize import brentq

    is_labeled = labels >= 0
    rate = prevalence
    if is_labeled.any():
        log_odds = log_odds[is_labeled]
        is_positive = labels[is_labeled] == 1
        probabilities = sigmoid(log_odds)
        explained_variance = probabilities.var() / max(probabilities.mean() * (1 - probabilities.mean()), 1e-12)
        expected_case_count = len(is_positive) * min(prevalence, 1 - prevalence)
        prior_weight = (1 - explained_variance) * _PRIOR_CASE_COUNT / (_PRIOR_CASE_COUNT + expected_case_count)
        rate = prior_weight * prevalence + (1 - prior_weight) * is_positive.mean()
    rate = float(np.clip(rate, 1e-9, 1 - 1e-9))
    max_offset = np.abs(log_odds).max() + 30
    return brentq(lambda offset: sigmoid(log_odds + offset).mean() - rate, -max_offset, max_offset)


def compute_reliability_curve(probabilities: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y of a reliability diagram. Few rows get smaller bins, so that there are several points."""
    min_bin_size = int(np.clip(len(is_positive) // 4, 1, _MIN_BIN_SIZE))
    bins = compute_reliability_bins(probabilities, is_positive, min_bin_size)
    return bins.mean_probabilities, bins.positive_fractions


def compute_reliability_bins(
    probabilities: np.ndarray, is_positive: np.ndarray, min_bin_size: int = _MIN_BIN_SIZE
) -> ReliabilityBins:
    """Divide (N,) `probabilities` into up to ten equal-frequency bins of at least `min_bin_size` rows."""
    bin_count = np.clip(len(is_positive) // min_bin_size, 1, _MAX_BIN_COUNT)
    bins = np.array_split(np.argsort(probabilities), bin_count)
    return ReliabilityBins(
        mean_probabilities=np.array([probabilities[indices].mean() for indices in bins]),
        positive_fractions=np.array([is_positive[indices].mean() for indices in bins]),
        row_counts=np.array([len(indices) for indices in bins]),
    )
