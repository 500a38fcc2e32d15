"""A DCGAN for patches of 64 x 64 pixels in -1..1, and AnoGAN's losses."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from hilum.tasks.anomalies.preprocessing import TILE_SIZE

PATCH_SIZE = TILE_SIZE
LATENT_SIZE = 100
GRID_SIZE = 4  # the side of the smallest feature map


class Generator(nn.Module):
    """Maps (N, LATENT_SIZE) vectors to (N, 1, 64, 64) patches.

    Args:
        width: The channels of the last hidden feature map.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(LATENT_SIZE, GRID_SIZE**2 * 8 * width)
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise([8 * width, 4 * width, 2 * width, width, 1]):
            upsample = nn.ConvTranspose2d(in_channels, out_channels, 5, stride=2, padding=2, output_padding=1)
            layers += [nn.BatchNorm2d(in_channels), nn.ReLU(), upsample]
        self.layers = nn.Sequential(*layers, nn.Tanh())
        _initialize_weights(self)

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        feature_maps = self.project(latents).unflatten(1, (GRID_SIZE, GRID_SIZE, -1))
        return self.layers(feature_maps.permute(0, 3, 1, 2))


class EncoderOutput(NamedTuple):
    """The outputs of a `ConvEncoder`."""

    features: torch.Tensor  # (N, 4 * 4 * channels), the last feature map in channels-last order
    logits: torch.Tensor  # (N, output_count)


class ConvEncoder(nn.Module):
    """The mirror image of `Generator`, which serves as the discriminator and as the encoder.

    Args:
        width: The channels of the first hidden feature map.
        output_count: The outputs of the final linear layer.
    """

    def __init__(self, width: int, output_count: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise([1, width, 2 * width, 4 * width, 8 * width]):
            layers.append(nn.Conv2d(in_channels, out_channels, 5, stride=2, padding=2))
            if in_channels > 1:
                layers.append(nn.BatchNorm2d(out_channels))
            layers.append(nn.LeakyReLU(0.2))
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(GRID_SIZE**2 * 8 * width, output_count)
        _initialize_weights(self)

    def forward(self, patches: torch.Tensor) -> EncoderOutput:
        features = self.layers(patches).permute(0, 2, 3, 1).flatten(1)
        return EncoderOutput(features, self.head(features))


def _initialize_weights(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, 0, 0.02)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]


def compute_adversarial_loss(logits: torch.Tensor, *, is_real: bool) -> torch.Tensor:
    """Return the (N,) binary cross-entropy of a discriminator's (N, 1) `logits` against the label `is_real`."""
    return nn.functional.softplus(-logits.float() if is_real else logits.float())[:, 0]


def compute_l1_distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the (N,) sums of absolute differences between two (N, ...) tensors."""
    return (first.float() - second.float()).abs().flatten(1).sum(1)


def compute_anomaly_score(residual_loss: torch.Tensor, discrimination_loss: torch.Tensor) -> torch.Tensor:
    """Combine AnoGAN's two losses with the paper's weight, lambda = 0.1."""
    return 0.9 * residual_loss + 0.1 * discrimination_loss
