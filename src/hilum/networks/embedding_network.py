"""A published backbone as its authors run it: from an image to one vector."""

from typing import Any, NamedTuple

import timm
import torch
from torch import nn

from hilum.networks.backbones import Backbone, FeatureSelection
from hilum.networks.presets import find_preset
from hilum.networks.pretrained_weights import TORCHVISION_WEIGHTS, PretrainedWeights
from hilum.networks.transformers_models import TransformersBody

_DEFAULT_SIZE = 224


class EmbeddingOutput(NamedTuple):
    """The output of an `EmbeddingNetwork`."""

    embedding: torch.Tensor  # (B, D)


def get_published_size(weights: PretrainedWeights) -> int:
    """Return the side of the input that the backbone's publisher uses, in pixels."""
    if weights.hub_model:
        return weights.hub_model.size
    config = None if weights.name in TORCHVISION_WEIGHTS else timm.get_pretrained_cfg(weights.name)
    return config.input_size[-1] if config else _DEFAULT_SIZE


class EmbeddingNetwork(nn.Module):
    """All layers of a backbone, with its own pooling: a transformer's class token, or the mean of the last map.

    Args:
        weights: Published weights.
        size: The input's side, in pixels.

    Raises:
        Refusal: The weights do not fit the architecture, or it cannot run at `size`.
    """

    def __init__(self, weights: PretrainedWeights, size: int) -> None:
        super().__init__()
        preset = find_preset(weights.name.partition("@")[0])
        self._appends_patch_mean = bool(preset and preset.appends_patch_mean)
        self.backbone = Backbone(weights, size, FeatureSelection(), keep_head=True)
        self.requires_grad_(False).eval()

    def forward(self, images: torch.Tensor) -> EmbeddingOutput:
        """Map (B, 1 or 3, S, S) images in 0..1 to (B, D) embeddings."""
        body: Any = self.backbone.body
        images = self.backbone.normalize_images(images)
        if isinstance(body, TransformersBody):
            return EmbeddingOutput(body.compute_embedding(images))
        if self._appends_patch_mean:
            tokens = body.forward_features(images)
            return EmbeddingOutput(torch.cat([tokens[:, 0], tokens[:, body.num_prefix_tokens :].mean(1)], 1))
        features = body(images)
        if features.ndim == 3:  # the config turns pooling off
            features = features[:, 0] if getattr(body, "num_prefix_tokens", 0) else features.mean(1)
        return EmbeddingOutput(features.mean((2, 3)) if features.ndim == 4 else features)
