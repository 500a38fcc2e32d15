"""Yamaguchi et al.'s AlexNet, with half the filters and with batch normalization."""

import torch
from torch import nn

from hilum.networks.layers import ClassifierOutput

_HIDDEN_WIDTH = 2048


def _create_convolutions() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(3, 48, 11, stride=4),
        nn.BatchNorm2d(48),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Conv2d(48, 128, 5, padding=2),
        nn.BatchNorm2d(128),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Conv2d(128, 192, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(192, 192, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(192, 128, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
    )


class HalfAlexNet(nn.Module):
    """Five convolutions and three fully connected layers.

    Args:
        size: The input's side, in pixels.
        class_count: K.
        dropout: The dropout probability after each hidden fully connected layer.
    """

    def __init__(self, size: int, class_count: int, dropout: float) -> None:
        super().__init__()
        self.convolutions = _create_convolutions()
        with torch.no_grad():
            feature_count = self.convolutions.eval()(torch.zeros(1, 3, size, size)).numel()
        self.first = nn.Linear(feature_count, _HIDDEN_WIDTH)
        self.second = nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH)
        self.last = nn.Linear(_HIDDEN_WIDTH, class_count)
        self.dropout = nn.Dropout(dropout)

    def forward(self, images: torch.Tensor) -> ClassifierOutput:
        """Classify (B, 1 or 3, S, S) images in 0..1. In training mode, only the logits are valid."""
        rgb_images = images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        activations = self.convolutions(rgb_images)
        first_hidden = self.first(activations.flatten(1)).relu()
        second_hidden = self.second(self.dropout(first_hidden)).relu()
        logits = self.last(self.dropout(second_hidden))
        if self.training:
            return ClassifierOutput(logits, activations, first_hidden)
        # Gradient times activation. The gradient is written out, because the inference engines have no backward pass.
        gradients = (self.last.weight - self.last.weight.mean(0)) * (second_hidden > 0)[:, None]
        gradients = gradients @ self.second.weight * (first_hidden > 0)[:, None]
        gradients = (gradients @ self.first.weight).unflatten(2, activations.shape[1:])
        maps = (gradients * activations[:, None]).sum(2).relu()
        return ClassifierOutput(logits, maps, activations.mean((2, 3)))
