import math

import pytest
import torch

from hilum.tasks.findings.losses import compute_multilabel_loss


@pytest.mark.parametrize(
    ("loss_name", "expected"),
    [
        ("cel", -math.log(0.8) - math.log(0.5) - math.log(0.2)),
        ("w-cel", -3 * math.log(0.8) - 1.5 * (math.log(0.5) + math.log(0.2))),
        ("euclidean", 0.2**2 + 0.5**2 + 0.8**2),
        ("hinge", 0 + 1 + (1 + math.log(4))),
    ],
)
def test_losses_match_worked_examples_and_ignore_uncertain_labels(loss_name, expected):
    logits, targets = torch.tensor([[0.8, 0.5, 0.8, 0.01]]).logit(), torch.tensor([[1, 0, 0, -1]])
    assert compute_multilabel_loss(loss_name, logits, targets, targets).item() == pytest.approx(expected, rel=1e-5)


def test_a_batch_with_no_positive_has_a_finite_weighted_loss():
    zeros = torch.zeros(2, 2)
    assert compute_multilabel_loss("w-cel", zeros, zeros, zeros).item() == pytest.approx(4 * math.log(2))
