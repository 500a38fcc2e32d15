"""A frozen VGG-16 on the center of the image, with an attention feature fusion head or a plain pooling head."""

from abc import ABC, abstractmethod

import torch
from torch import nn
from torch.nn import functional

from hilum.networks.backbones import Backbone, BackboneSource, FeatureSelection
from hilum.networks.layers import ClassifierOutput, FeatureOutput
from hilum.utils.errors import Refusal

STRIDE = 16  # of VGG-16's last convolution
_BORDER_DIVISOR = 16  # the center crop removes this part of the side at each edge
_MAP_SIZE = 32
_MAP_BORDER = _MAP_SIZE // _BORDER_DIVISOR
_CBAM_REDUCTION = 16


class VggFeatureExtractor(nn.Module):
    """Maps images to (B, D) vectors: the first convolution's pooled map, then the last convolution's flattened map.

    Args:
        source: The backbone, which must begin with a convolution.
        size: The input's side before the center crop, in pixels.

    Attributes:
        first_channel_count: C1, the channels of the first convolution.
        last_shape: The (C, H, W) of the last convolution's map.
    """

    def __init__(self, source: BackboneSource, size: int) -> None:
        super().__init__()
        self._border = size // _BORDER_DIVISOR
        crop_size = size - 2 * self._border
        self.backbone = Backbone(source, crop_size, FeatureSelection(max_stride=STRIDE)).requires_grad_(False)
        self.first_channel_count = self._get_first_convolution().out_channels
        self.last_shape = self.backbone.feature_shapes[0]

    def _get_first_convolution(self) -> nn.Conv2d:
        for layer in self.backbone.modules():
            if isinstance(layer, nn.Conv2d):
                return layer
        raise Refusal("This recipe needs a backbone that begins with a convolution. Choose another.")

    def forward(self, images: torch.Tensor) -> FeatureOutput:
        crops = images[..., self._border : -self._border, self._border : -self._border]
        first_map = self._get_first_convolution()((crops - self.backbone.mean) / self.backbone.std).relu()
        return FeatureOutput(torch.cat([first_map.mean((2, 3)), self.backbone(crops)[0].flatten(1)], 1))

    def split_features(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Split (B, D) features into the (B, C1) pooled first map and the (B, C, H, W) last map, in float32."""
        first_pooled = features[:, : self.first_channel_count].float()
        last_map = features[:, self.first_channel_count :].float().reshape(-1, *self.last_shape)
        return first_pooled, last_map


class VggHead(nn.Module, ABC):
    """A linear classifier on pooled, L2-normalized feature maps."""

    linear: nn.Linear

    @abstractmethod
    def pool_features(self, first_pooled: torch.Tensor, last_map: torch.Tensor) -> torch.Tensor:
        """Return (B, D) unit vectors from the (B, C1) pooled first map and the (B, C, H, W) last map."""

    @abstractmethod
    def compute_maps(self, last_map: torch.Tensor) -> torch.Tensor:
        """Return the (B, K, H, W) class activation maps."""

    def forward(self, first_pooled: torch.Tensor, last_map: torch.Tensor) -> torch.Tensor:
        """Return the (B, K) logits."""
        return self.linear(self.pool_features(first_pooled, last_map))


class AveragePoolingHead(VggHead):
    """Classifies the global average of the last map."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channel_count, class_count)

    def pool_features(self, first_pooled: torch.Tensor, last_map: torch.Tensor) -> torch.Tensor:
        return functional.normalize(last_map.mean((2, 3)))

    def compute_maps(self, last_map: torch.Tensor) -> torch.Tensor:
        return functional.conv2d(last_map, self.linear.weight[..., None, None])


class AttentionFusionHead(VggHead):
    """Applies CBAM's channel and spatial attention in parallel to the last map, and concatenates the first map."""

    def __init__(self, first_channel_count: int, channel_count: int, class_count: int) -> None:
        super().__init__()
        hidden_count = max(channel_count // _CBAM_REDUCTION, 1)
        self.channel = nn.Sequential(
            nn.Linear(channel_count, hidden_count), nn.ReLU(), nn.Linear(hidden_count, channel_count)
        )
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)
        self.linear = nn.Linear(2 * channel_count + first_channel_count, class_count)
        self._attended_channel_count = 2 * channel_count

    def compute_attention(self, last_map: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the (B, C) channel weights and the (B, 1, H, W) spatial weights of a (B, C, H, W) map."""
        channel_logits = self.channel(last_map.mean((2, 3))) + self.channel(last_map.amax((2, 3)))
        spatial_logits = self.spatial(torch.stack([last_map.mean(1), last_map.amax(1)], 1))
        return channel_logits.sigmoid(), spatial_logits.sigmoid()

    def pool_features(self, first_pooled: torch.Tensor, last_map: torch.Tensor) -> torch.Tensor:
        channel_weights, spatial_weights = self.compute_attention(last_map)
        # The means of the two weighted maps, computed without allocating those maps.
        channel_pooled = last_map.mean((2, 3)) * channel_weights
        spatial_sums = (last_map.flatten(2) @ spatial_weights.flatten(1)[..., None])[..., 0]
        spatial_pooled = spatial_sums / (last_map.shape[2] * last_map.shape[3])
        return functional.normalize(torch.cat([channel_pooled, spatial_pooled, first_pooled], 1))

    def compute_maps(self, last_map: torch.Tensor) -> torch.Tensor:
        channel_weights, spatial_weights = self.compute_attention(last_map)
        attended_maps = torch.cat([last_map * channel_weights[..., None, None], last_map * spatial_weights], 1)
        return functional.conv2d(attended_maps, self.linear.weight[:, : self._attended_channel_count, None, None])


class VggClassifier(nn.Module):
    """A frozen feature extractor and its trainable head."""

    def __init__(self, feature_extractor: VggFeatureExtractor, head: VggHead) -> None:
        super().__init__()
        self.feature_extractor = feature_extractor
        self.head = head

    def forward(self, images: torch.Tensor) -> ClassifierOutput:
        """Classify (B, 1 or 3, S, S) images in 0..1. The heat maps are zero outside the center crop."""
        first_pooled, last_map = self.feature_extractor.split_features(self.feature_extractor(images).features)
        activation_maps = self.head.compute_maps(last_map)
        contrast_maps = (activation_maps - activation_maps.mean(1, keepdim=True)).relu()
        crop_maps = functional.interpolate(contrast_maps, _MAP_SIZE - 2 * _MAP_BORDER, mode="bilinear")
        maps = functional.pad(crop_maps, [_MAP_BORDER] * 4)
        return ClassifierOutput(self.head(first_pooled, last_map), maps, last_map.mean((2, 3)))
