"""The class indices that a network of classes or grades learns, and its validation metrics."""

import numpy as np

from hilum.metrics.calibration import softmax
from hilum.metrics.classification import compute_mean_auc
from hilum.training.context import TrainingContext


def get_class_indices(context: TrainingContext) -> np.ndarray:
    """Return the (N,) class index of each row."""
    return context.targets.values.argmax(axis=1)


def compute_classification_metrics(context: TrainingContext, logits: np.ndarray) -> dict[str, float]:
    """Score the validation rows' (N, K) logits. The `score` is the mean AUC, which varies less than accuracy."""
    probabilities = softmax(logits)
    targets = context.targets.values[context.val_indices]
    likelihoods = (probabilities * targets).sum(axis=1)
    return {
        "score": compute_mean_auc(probabilities, targets),
        "validation_loss": float(-np.log(likelihoods.clip(1e-12)).mean()),
        "validation_accuracy": float((logits.argmax(axis=1) == targets.argmax(axis=1)).mean()),
    }
