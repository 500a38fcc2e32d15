"""Multiple-kernel ridge regression, with a random intercept per patient and leave-one-patient-out predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize

_MAX_WEIGHT_FITTING_ROWS = 800
_CANDIDATE_SCALES = (1, 0.1, 0.3, 3, 10)
_LOG_WEIGHT_PRIOR_MEAN = -1
_LOG_WEIGHT_BOUNDS = (-8, 6)


class RidgeSolution(NamedTuple):
    """The fit of N rows with S outputs.

    Attributes:
        dual_coefficients: (N, S). A new row's prediction is its weighted kernel with the N rows, times these.
        held_out_predictions: (N, S) each row's prediction from a fit without its patient.
    """

    dual_coefficients: np.ndarray
    held_out_predictions: np.ndarray


def solve_kernel_ridge(
    kernels: Sequence[np.ndarray], weights: np.ndarray, targets: np.ndarray, patient_ids: np.ndarray
) -> RidgeSolution:
    """Solve the regression with a ridge penalty of 1.

    Args:
        kernels: K feature kernels, each (N, N).
        weights: (K + 1,) as `fit_kernel_weights` returns them.
        targets: (N, S), centered.
        patient_ids: (N,).
    """
    inverse, _ = _invert_covariance(weights, _append_patient_kernel(kernels, patient_ids))
    dual_coefficients = inverse @ targets
    held_out_predictions = targets.astype(np.float64)
    for patient_id in np.unique(patient_ids):
        indices = np.flatnonzero(patient_ids == patient_id)
        held_out_predictions[indices] -= np.linalg.solve(inverse[np.ix_(indices, indices)], dual_coefficients[indices])
    return RidgeSolution(dual_coefficients, held_out_predictions)


def fit_kernel_weights(kernels: Sequence[np.ndarray], targets: np.ndarray, patient_ids: np.ndarray) -> np.ndarray:
    """Choose the kernels' proportions by marginal likelihood, and their scale by leave-one-patient-out correlation.

    Args:
        kernels: K feature kernels, each (N, N).
        targets: (N, S), centered.
        patient_ids: (N,).

    Returns:
        (K + 1,) weights, of which the last is the same-patient kernel's.
    """
    indices = np.argsort(patient_ids, kind="stable")[:_MAX_WEIGHT_FITTING_ROWS]
    kernels = [kernel[np.ix_(indices, indices)] for kernel in kernels]
    targets = targets[indices]
    patient_ids = patient_ids[indices]
    base_weights = _maximize_marginal_likelihood(_append_patient_kernel(kernels, patient_ids), targets)

    def compute_correlation(weights: np.ndarray) -> float:
        predictions = solve_kernel_ridge(kernels, weights, targets, patient_ids).held_out_predictions
        return float((predictions * targets).sum() / (np.linalg.norm(predictions) + 1e-12))

    candidates = [np.append(base_weights[:-1] * scale, base_weights[-1]) for scale in _CANDIDATE_SCALES]
    return max(candidates, key=compute_correlation)


def _append_patient_kernel(kernels: Sequence[np.ndarray], patient_ids: np.ndarray) -> np.ndarray:
    """Return (K + 1, N, N) kernels. Without the last, the regression fits patient identity instead of the label."""
    return np.stack([*kernels, patient_ids[:, None] == patient_ids], dtype=np.float64)


def _invert_covariance(weights: np.ndarray, kernels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the inverse and the log-determinant of the weighted sum of `kernels` plus the identity."""
    identity = np.eye(kernels.shape[1])
    factor, is_lower = cho_factor(np.tensordot(weights, kernels, 1) + identity, check_finite=False)
    log_determinant = 2 * float(np.log(np.diag(factor)).sum())
    return cho_solve((factor, is_lower), identity, check_finite=False), log_determinant


def _maximize_marginal_likelihood(kernels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit a Gaussian process's kernel weights, with the noise variance profiled out and a log-normal prior."""
    row_count, output_count = targets.shape

    def compute_loss_and_gradient(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp(log_weights)
        inverse, log_determinant = _invert_covariance(weights, kernels)
        dual_coefficients = inverse @ targets
        quadratic_form = (dual_coefficients * targets).sum() + 1e-9
        prior_deviations = log_weights - _LOG_WEIGHT_PRIOR_MEAN
        loss = output_count * log_determinant + targets.size * np.log(quadratic_form) + (prior_deviations**2).sum() / 4
        data_term = targets.size / quadratic_form * dual_coefficients @ dual_coefficients.T
        gradient = weights * np.tensordot(kernels, output_count * inverse - data_term, 2) + prior_deviations / 2
        return loss / row_count, gradient / row_count

    result = minimize(
        compute_loss_and_gradient,
        np.full(len(kernels), float(_LOG_WEIGHT_PRIOR_MEAN)),
        jac=True,
        bounds=[_LOG_WEIGHT_BOUNDS] * len(kernels),
        options={"maxfun": 20, "ftol": 1e-5},
    )
    return np.exp(result.x)
