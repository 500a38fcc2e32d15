"""The interface, the tensor operations and the loss that all segmentation networks share."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from hilum.tasks.tissue.tiling import EMBEDDING_STRIDE


class SegmentationOutput(NamedTuple):
    """The output of a segmentation network. The field names are those of stored ONNX outputs."""

    logits: torch.Tensor  # (B, K, H, W), for the pixels of the first view
    embedding: torch.Tensor  # (B, D, H / EMBEDDING_STRIDE, W / EMBEDDING_STRIDE), for out-of-distribution detection


class SegmentationNetwork(nn.Module):
    """Maps concentric (B, H, W, 3) uint8 views, the finest first, to a `SegmentationOutput`.

    Attributes:
        has_dynamic_input_size: Whether it can run on tiles of another size than it was trained on.
    """

    has_dynamic_input_size: bool = True


def to_float_image(view: torch.Tensor) -> torch.Tensor:
    """Convert a (B, H, W, 3) uint8 view, which is a quarter of the bytes to transfer, to (B, 3, H, W) in 0..1."""
    return view.permute(0, 3, 1, 2).float() / 255


def crop_center(feature_map: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Crop a (B, C, H, W) map to (B, C, height, width)."""
    top = (feature_map.shape[2] - height) // 2
    left = (feature_map.shape[3] - width) // 2
    return feature_map[:, :, top : top + height, left : left + width]


def pool_to_embedding_stride(feature_map: torch.Tensor, stride: int) -> torch.Tensor:
    """Average-pool a (B, C, h, w) map whose stride is `stride` input pixels to `EMBEDDING_STRIDE`."""
    return functional.avg_pool2d(feature_map, max(EMBEDDING_STRIDE // stride, 1))


def masked_cross_entropy(
    logits: torch.Tensor, labels: torch.Tensor, class_weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Compute the mean cross-entropy over the labeled pixels, or 0 if there is none.

    Args:
        logits: (B, K, H, W).
        labels: (B, H, W) classes from 1 to K, and 0 where there is no label.
        class_weights: (K,) factors on each class's loss.
    """
    targets = labels.long() - 1
    loss_sum = functional.cross_entropy(logits.float(), targets, class_weights, ignore_index=-1, reduction="sum")
    return loss_sum / (labels > 0).sum().clamp(min=1)
