"""The multi-label losses of ChestX-ray8. A target of -1 is uncertain, and adds nothing to the loss."""

from typing import Literal

import torch
from torch.nn import functional

# `cel` is binary cross-entropy, and `w-cel` weights it by the inverse frequency of each target value in the batch.
LossName = Literal["w-cel", "cel", "hinge", "euclidean"]


def compute_multilabel_loss(
    loss_name: LossName, logits: torch.Tensor, targets: torch.Tensor, step_targets: torch.Tensor
) -> torch.Tensor:
    """Return the loss summed over images and findings.

    Args:
        loss_name: The loss.
        logits: (B, K).
        targets: (B, K) with 1, 0 or -1.
        step_targets: The targets of the whole optimizer step. W-CEL takes its weights from these, so that the
            losses of micro-batches add up to that of one large batch.
    """
    if loss_name == "hinge":
        positive_losses = (1 - logits).relu()
        negative_losses = (1 + logits).relu()
    elif loss_name == "euclidean":
        positive_losses = (1 - logits.sigmoid()) ** 2
        negative_losses = logits.sigmoid() ** 2
    else:
        positive_losses = functional.softplus(-logits)
        negative_losses = functional.softplus(logits)
    if loss_name == "w-cel":
        positive_count = (step_targets == 1).sum()
        negative_count = (step_targets == 0).sum()
        labeled_count = positive_count + negative_count
        positive_losses = positive_losses * labeled_count / positive_count.clamp(min=1)
        negative_losses = negative_losses * labeled_count / negative_count.clamp(min=1)
    return (positive_losses * (targets == 1) + negative_losses * (targets == 0)).sum()
