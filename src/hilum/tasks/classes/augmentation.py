"""Random augmentation for fine-tuning, and the test of whether flips preserve a cohort's labels."""

import numpy as np
import torch
from torch.nn import functional

from hilum.inference.preprocessing import Preprocessing
from hilum.tasks.classes.validation import get_class_indices
from hilum.training.context import TrainingContext, split_into_batches

SYMMETRY_GRID_SIZE = 8
_SYMMETRY_SAMPLE_COUNT = 256
_SYMMETRY_BATCH_SIZE = 16
_MAX_ROTATION = 0.12  # radians
_MAX_LOG_SCALE = 0.1
_MAX_TRANSLATION = 0.06  # as a fraction of half the side
_MAX_LOG_GAIN = 0.12  # of the whole image, which preserves local contrast
_MAX_SYSTEMATIC_ASYMMETRY = 0.04  # as a fraction of all asymmetry


def apply_random_affine(
    images: torch.Tensor, flip_horizontally: bool, flip_vertically: bool, max_log_gain: float = _MAX_LOG_GAIN
) -> torch.Tensor:
    """Randomly rotate, scale, translate, flip and change the gain of each of the (B, C, S, S) images."""
    draws = torch.rand(7, len(images), device=images.device) * 2 - 1
    rotation, log_scale, shift_x, shift_y, log_gain, flip_x, flip_y = draws
    sign_x = flip_x.sign() if flip_horizontally else torch.ones_like(flip_x)
    sign_y = flip_y.sign() if flip_vertically else torch.ones_like(flip_y)
    scale = (_MAX_LOG_SCALE * log_scale).exp()
    cos = scale * (_MAX_ROTATION * rotation).cos()
    sin = scale * (_MAX_ROTATION * rotation).sin()
    x_row = [cos * sign_x, -sin * sign_y, _MAX_TRANSLATION * shift_x]
    y_row = [sin * sign_x, cos * sign_y, _MAX_TRANSLATION * shift_y]
    matrices = torch.stack([*x_row, *y_row], 1).view(-1, 2, 3)
    with torch.autocast(images.device.type, enabled=False):  # bf16 cannot resolve adjacent pixel coordinates
        grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
        transformed = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return transformed * (max_log_gain * log_gain).exp()[:, None, None, None]


def find_invariant_flips(context: TrainingContext, preprocessing: Preprocessing) -> tuple[bool, bool]:
    """Return whether horizontal and vertical flips preserve the labels of a sample of the training rows."""
    indices = context.sample_indices(context.train_indices, _SYMMETRY_SAMPLE_COUNT)
    thumbnail_batches = [
        functional.adaptive_avg_pool2d(context.load_batch(batch_indices, preprocessing), SYMMETRY_GRID_SIZE)
        for batch_indices in split_into_batches(indices, _SYMMETRY_BATCH_SIZE)
    ]
    thumbnails = torch.cat(thumbnail_batches)
    class_indices = get_class_indices(context)[indices]
    return is_flip_invariant(thumbnails, class_indices, axis=3), is_flip_invariant(thumbnails, class_indices, axis=2)


def is_flip_invariant(images: torch.Tensor, class_indices: np.ndarray, axis: int) -> bool:
    """Return whether every class's mean image is symmetric, up to sampling noise.

    Args:
        images: (N, C, S, S).
        class_indices: (N,) class of each image.
        axis: 3 for a horizontal flip, or 2 for a vertical one.
    """
    thumbnails = functional.adaptive_avg_pool2d(images.mean(1, keepdim=True), SYMMETRY_GRID_SIZE)
    thumbnails = thumbnails / thumbnails.std((2, 3), keepdim=True).clamp(min=1e-4)
    asymmetries = (thumbnails - thumbnails.flip(axis)).flatten(1).cpu().numpy()
    systematic_asymmetry = 0.0
    for class_index in np.unique(class_indices):
        class_asymmetries = asymmetries[class_indices == class_index]
        if len(class_asymmetries) > 1:
            between_class = len(class_asymmetries) * class_asymmetries.mean(axis=0) ** 2
            systematic_asymmetry += (between_class - class_asymmetries.var(axis=0, ddof=1)).sum()
    return bool(systematic_asymmetry <= _MAX_SYSTEMATIC_ASYMMETRY * (asymmetries**2).sum())
