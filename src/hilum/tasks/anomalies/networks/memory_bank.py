"""The default network: a PatchCore-style memory bank of frozen patch features, with per-position normalization."""

import math
from fractions import Fraction
from typing import NamedTuple, Self

import torch
from torch import nn
from torch.nn import functional

from hilum.networks.backbones import Backbone, BackboneSource, FeatureSelection
from hilum.networks.layers import FeatureOutput
from hilum.tasks.anomalies.preprocessing import (
    FOREGROUND_CHANNEL,
    HEAT_WEIGHT_CHANNEL,
    IMAGE_CHANNELS,
    MASK_CHANNEL_COUNT,
)

_MIDDLE_LEVELS = FeatureSelection(stages=(-3, -1), block_depths=(Fraction(1, 4), Fraction(7, 12)))
_MAX_COMPONENT_COUNT = 128
_RECONSTRUCTION_ERROR_WEIGHT = 3  # relative to the squared nearest-neighbor distance
_QUERY_CHUNK_SIZE = 512
_POINT_BLOCK_SIZE = 100
_PRIOR_PATCH_COUNT = 10  # the strength of each position's shrinkage toward the mean of all positions


class MemoryBankOutput(NamedTuple):
    """The field names are those of stored ONNX outputs."""

    scores: torch.Tensor  # (B, 1)
    heat: torch.Tensor  # (B, H, W), non-negative
    embedding: torch.Tensor  # (B, D), for out-of-distribution detection
    features: torch.Tensor  # (B, D), of the most anomalous part


class MaskedPatchFeatureExtractor(nn.Module):
    """Concatenates two L2-normalized middle levels of a frozen backbone, and the input's masks, on one patch grid.

    Args:
        source: The backbone.
        input_shape: The input's height and width, in pixels.
    """

    def __init__(self, source: BackboneSource, input_shape: tuple[int, int]) -> None:
        super().__init__()
        self.backbone = Backbone(source, input_shape, _MIDDLE_LEVELS).requires_grad_(False)
        self.channel_count = sum(shape[0] for shape in self.backbone.feature_shapes)
        self.grid_shape = tuple(self.backbone.feature_shapes[-1][1:])
        self._patch_shape = [size // count for size, count in zip(input_shape, self.grid_shape, strict=True)]

    def extra_repr(self) -> str:
        """State the output layout, since the feature cache is keyed by the module's repr."""
        return f"output_channels={self.channel_count + MASK_CHANNEL_COUNT}"

    def forward(self, inputs: torch.Tensor) -> FeatureOutput:
        """Return (B, h, w, D + 2) features, whose last channels are the masks in the input's order."""
        levels = self.backbone.forward_on_grid(inputs[:, IMAGE_CHANNELS], self.grid_shape)
        features = [functional.normalize(level.permute(0, 2, 3, 1), dim=3) for level in levels]
        foreground = functional.avg_pool2d(inputs[:, FOREGROUND_CHANNEL].unsqueeze(1), self._patch_shape)
        heat_weights = functional.max_pool2d(inputs[:, HEAT_WEIGHT_CHANNEL].unsqueeze(1), self._patch_shape)
        masks = torch.cat([foreground, heat_weights], 1).permute(0, 2, 3, 1)
        return FeatureOutput(torch.cat([*features, masks], 3))


class MemoryBank(nn.Module):
    """A sample of healthy patch features, reduced by PCA.

    Args:
        channel_count: D, the length of a patch's feature vector.
        size: The number of stored points, a multiple of 100.
    """

    mean: torch.Tensor
    axes: torch.Tensor
    points: torch.Tensor

    def __init__(self, channel_count: int, size: int) -> None:
        super().__init__()
        component_count = min(_MAX_COMPONENT_COUNT, channel_count // 4)
        self.register_buffer("mean", torch.zeros(channel_count))
        self.register_buffer("axes", torch.zeros(channel_count, component_count))
        self.register_buffer("points", torch.zeros(size, component_count))

    @classmethod
    def from_patches(cls, patches: torch.Tensor, size: int) -> Self:
        """Fit the PCA to (N, D) shuffled `patches`, and store the first `size`, rounded up to a multiple of 100."""
        point_count = math.ceil(min(size, len(patches)) / _POINT_BLOCK_SIZE) * _POINT_BLOCK_SIZE
        bank = cls(patches.shape[1], point_count)
        component_count = bank.axes.shape[1]
        bank.mean = patches.mean(0)
        centered = patches - bank.mean
        _, eigenvectors = torch.linalg.eigh(centered.T @ centered / len(centered))
        bank.axes = eigenvectors[:, -component_count:].contiguous()
        bank.points = centered[torch.arange(point_count) % len(centered)] @ bank.axes
        return bank

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        """Map (N, D) features to (N,) distances, of the nearest neighbor and the PCA reconstruction combined."""
        centered = patches - self.mean
        projected = centered @ self.axes
        neighbor_distances = (projected - self._find_nearest_points(projected)).square().sum(1)
        reconstruction_errors = (centered.square().sum(1) - projected.square().sum(1)).clamp(min=0)
        return (neighbor_distances + _RECONSTRUCTION_ERROR_WEIGHT * reconstruction_errors + 1e-8).sqrt()

    def compute_masked_distances(self, patches: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Map (..., D) features to (...) distances in bounded memory, with 1 wherever the (...) `mask` is false."""
        distances = torch.ones(mask.shape, device=patches.device)
        distances[mask] = torch.cat([self(chunk) for chunk in patches[mask].split(_QUERY_CHUNK_SIZE)])
        return distances

    def _find_nearest_points(self, projected: torch.Tensor) -> torch.Tensor:
        similarities = functional.linear(projected, self.points, -0.5 * self.points.square().sum(1))
        # A two-level argmax, since the engines compute a maximum many times faster than its index.
        blocks = similarities.view(-1, len(self.points) // _POINT_BLOCK_SIZE, _POINT_BLOCK_SIZE)
        block_indices = blocks.amax(2).argmax(1)
        best_blocks = blocks.gather(1, block_indices[:, None, None].expand(-1, 1, _POINT_BLOCK_SIZE))[:, 0]
        return self.points[block_indices * _POINT_BLOCK_SIZE + best_blocks.argmax(1)]


class PositionNormalizer(nn.Module):
    """Standardizes distances by the healthy mean and standard deviation at each position of the patch grid.

    Args:
        grid_shape: h and w of the patch grid.
        top_k: How many of the most anomalous patches are averaged into the score.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, grid_shape: tuple[int, ...], top_k: int) -> None:
        super().__init__()
        self._top_k = min(top_k, math.prod(grid_shape))
        self.register_buffer("mean", torch.zeros(grid_shape))
        self.register_buffer("std", torch.ones(grid_shape))

    def fit(self, distances: torch.Tensor, foreground: torch.Tensor) -> None:
        """Estimate the statistics from (N, h, w) healthy `distances`, weighted by the (N, h, w) `foreground`."""

        def sum_by_position(values: torch.Tensor) -> torch.Tensor:
            # Frames may be few, so each position is pooled with its mirror image and its horizontal neighbors.
            totals = (values * foreground).sum(0)
            padded = functional.pad(totals + totals.flip(1), (1, 1), mode="replicate")
            return (padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]) / 4

        def estimate_position_means(values: torch.Tensor) -> torch.Tensor:
            overall_mean = (values * foreground).sum() / foreground.sum()
            patch_counts = sum_by_position(torch.ones(())) + _PRIOR_PATCH_COUNT
            return (sum_by_position(values) + _PRIOR_PATCH_COUNT * overall_mean) / patch_counts

        self.mean = estimate_position_means(distances)
        self.std = estimate_position_means((distances - self.mean).square()).sqrt().clamp(min=1e-4)

    def forward(self, distances: torch.Tensor, foreground: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the (B, 1) scores, in which patches are weighted by `foreground`, and (B, h, w) z-scores from 0."""
        z_scores = (distances - self.mean) / self.std
        top_z_scores = (z_scores * foreground).flatten(1).topk(self._top_k).values
        return top_z_scores.mean(1, keepdim=True), z_scores.clamp(min=0)


class MemoryBankDetector(nn.Module):
    """Scores an image by its patches' standardized distances from a memory bank.

    Args:
        source: The backbone.
        input_shape: The input's height and width, in pixels.
        bank_size: The number of points in the memory bank.
        top_k: How many of the most anomalous patches are averaged into the score.
    """

    def __init__(self, source: BackboneSource, input_shape: tuple[int, int], bank_size: int, top_k: int) -> None:
        super().__init__()
        self.patch_extractor = MaskedPatchFeatureExtractor(source, input_shape)
        self.memory_bank = MemoryBank(self.patch_extractor.channel_count, bank_size)
        self.position_normalizer = PositionNormalizer(self.patch_extractor.grid_shape, top_k)

    def forward(self, inputs: torch.Tensor) -> MemoryBankOutput:
        patches = self.patch_extractor(inputs).features
        features, foreground = patches[..., IMAGE_CHANNELS], patches[..., FOREGROUND_CHANNEL]
        distances = self.memory_bank(features.flatten(0, 2)).view_as(foreground)
        scores, z_scores = self.position_normalizer(distances, foreground)
        heat = functional.interpolate(_close_holes(z_scores[:, None]), inputs.shape[2:], mode="bilinear")[:, 0]
        return MemoryBankOutput(
            scores=scores,
            heat=heat * inputs[:, HEAT_WEIGHT_CHANNEL],
            embedding=compute_embedding(features, distances, foreground),
            features=_average_patches(features, foreground * (z_scores + 0.1) ** 4),
        )


def compute_embedding(features: torch.Tensor, distances: torch.Tensor, foreground: torch.Tensor) -> torch.Tensor:
    """Pool (B, h, w, D) `features` to (B, D), weighting the healthiest patches most, so that lesions add little."""
    return _average_patches(features, foreground / (distances + 0.05) ** 4)


def _average_patches(features: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    total_weights = weights.sum((1, 2)).clamp(min=1e-20)
    return (features * weights[..., None]).sum((1, 2)) / total_weights[:, None]


def _close_holes(maps: torch.Tensor) -> torch.Tensor:
    """Apply a morphological closing: the center of a large fluid pocket looks like healthy background."""
    dilated = functional.max_pool2d(maps, (3, 5), stride=1, padding=(1, 2))
    return -functional.max_pool2d(-dilated, (3, 5), stride=1, padding=(1, 2))
