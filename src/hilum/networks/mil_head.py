"""A frozen patch feature extractor, and a multiple-instance-learning head that scores the patches.

The findings default trains the head. The classes default can reuse a trained one as features.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from hilum.networks.backbones import Backbone, BackboneSource, FeatureSelection
from hilum.networks.layers import FeatureOutput, global_pool
from hilum.networks.pretrained_weights import PretrainedWeights

MIL_HEAD_PREFIX = "mil_head."  # the attribute name under which a network stores its `MilHead`
_MIDDLE_LEVELS = FeatureSelection(stages=(-2, None), block_depths=(Fraction(1, 2), Fraction(2, 3)))


class PatchFeatureExtractor(nn.Module):
    """Concatenates two middle levels of a frozen backbone on the finer one's grid.

    Args:
        source: The backbone.
        size: The input's side, in pixels.
    """

    def __init__(self, source: BackboneSource, size: int) -> None:
        super().__init__()
        self.backbone = Backbone(source, size, _MIDDLE_LEVELS).requires_grad_(False)
        self.channel_count = sum(shape[0] for shape in self.backbone.feature_shapes)
        self.grid_shape = tuple(self.backbone.feature_shapes[0][1:])

    def forward(self, images: torch.Tensor) -> FeatureOutput:
        """Map (B, 1 or 3, S, S) images in 0..1 to (B, H, W, C) features."""
        levels = self.backbone.forward_on_grid(images, self.grid_shape)
        return FeatureOutput(torch.cat(levels, 1).permute(0, 2, 3, 1))


class MilHeadShape(NamedTuple):
    """The sizes of a `MilHead`: K classes, E ensemble members, and each member's hidden channels."""

    class_count: int
    member_count: int
    width: int


class MilHead(nn.Module):
    """An ensemble of small networks that score every patch, with log-sum-exp pooling over the patches.

    The members are groups of the same layers, so they train in one pass.

    Args:
        channel_count: C, the channels of the patch features.
        grid_shape: H and W of the patch features.
        shape: The head's own sizes.
        dropout: The probability of dropping a feature channel for a whole image.
    """

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, channel_count: int, grid_shape: tuple[int, ...], shape: MilHeadShape, dropout: float) -> None:
        super().__init__()
        member_count, hidden_count = shape.member_count, shape.member_count * shape.width
        self._member_count = member_count
        self._dropout = dropout
        self.project = nn.Linear(channel_count, hidden_count)
        self.position = nn.Parameter(torch.zeros(*grid_shape, hidden_count))
        self.context = nn.Sequential(
            nn.Conv2d(hidden_count, hidden_count, 3, padding=1, groups=hidden_count),
            nn.GroupNorm(member_count, hidden_count),
            nn.Conv2d(hidden_count, hidden_count, 1, groups=member_count),
            nn.GELU(),
        )
        self.score = nn.Conv2d(hidden_count, member_count * shape.class_count, 1, groups=member_count)
        self.register_buffer("mean", torch.zeros(channel_count))
        self.register_buffer("scale", torch.ones(channel_count))

    @torch.no_grad()
    def initialize_from_data(self, features: torch.Tensor, prevalence: np.ndarray) -> None:
        """Standardize by a (B, H, W, C) sample of `features`, and set the biases to predict the (K,) `prevalence`."""
        std, mean = torch.std_mean(features.float(), (0, 1, 2))
        self.mean.copy_(mean)
        self.scale.copy_(1 / (std + 0.02 * std.median() + 1e-8))
        assert self.score.bias is not None
        self.score.bias.copy_(torch.from_numpy(prevalence).logit().repeat(self._member_count))

    def forward_heads(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Map (B, H, W, C) features to each member's (B, E, K) logits and (B, E, K, H, W) patch scores."""
        scale = functional.dropout(self.scale.expand_as(features[:, :1, :1]), self._dropout, self.training)
        standardized = (features.float() - self.mean).mul_(scale)
        hidden = functional.gelu(self.project(standardized) + self.position).permute(0, 3, 1, 2)
        maps = self.score(hidden + self.context(hidden)).float()
        member_axes = (self._member_count, -1)
        return global_pool(maps, "lse", 1).unflatten(1, member_axes), maps.unflatten(1, member_axes)


def read_mil_head_shape(weights: PretrainedWeights) -> MilHeadShape | None:
    """Return the sizes of the `MilHead` in the trained model that `weights` come from, if it has one."""
    state = weights.get_submodule_state(MIL_HEAD_PREFIX) if weights.source_model else {}
    if "score.weight" not in state:
        return None
    output_count, width = state["score.weight"].shape[:2]
    member_count = len(state["project.bias"]) // width
    return MilHeadShape(output_count // member_count, member_count, width)
