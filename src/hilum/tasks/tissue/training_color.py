"""Recovering the image type that a model was trained on, for a model that was stored without that record.

The running mean of a backbone's first batch normalization is a linear function of the training patches' mean color,
whose coefficients are the spatial sums of the first convolution's kernels. Least squares inverts that function.
"""

import numpy as np
from safetensors import SafetensorError, safe_open

from hilum.inference.migrations import migrate_state_dict
from hilum.inference.model_directory import WEIGHTS_FILE, ModelDirectory

_STEM_KEYS = ("body.model.conv_stem.weight", "body.model.conv1.weight")  # in timm's EfficientNets and ResNets
_STEM_RUNNING_MEAN_KEY = "body.model.bn1.running_mean"
# On a scale of 0 to 255. Stains transmit part of every channel, so no brightfield cohort has a mean this low.
_MAX_DARKFIELD_DARKEST_CHANNEL = 25
_MAX_DARKFIELD_BRIGHTEST_CHANNEL = 60


def estimate_training_color(directory: ModelDirectory) -> np.ndarray | None:
    """Return the (3,) mean RGB of a model's training patches, from 0 to 255.

    Returns:
        None if no backbone starts with a convolution and batch normalization, or if the weights cannot be read.
    """
    try:
        weights = safe_open(directory.path / WEIGHTS_FILE, "numpy")
    except (OSError, SafetensorError):  # prediction with OpenVINO does not need this file
        return None
    with weights:
        keys = weights.keys()
        stored_keys = migrate_state_dict({key: key for key in keys}, directory.config.format)
        for key in stored_keys:
            prefix, _, suffix = key.partition(".backbone.")
            if suffix not in _STEM_KEYS or f"{prefix}.backbone.{_STEM_RUNNING_MEAN_KEY}" not in stored_keys:
                continue
            kernels, running_mean, input_mean, input_std = (
                weights.get_tensor(stored_keys[f"{prefix}.backbone.{name}"])
                for name in (suffix, _STEM_RUNNING_MEAN_KEY, "mean", "std")
            )
            normalized_color, *_ = np.linalg.lstsq(kernels.sum(axis=(2, 3)), running_mean, rcond=None)
            return 255 * (normalized_color * input_std.ravel() + input_mean.ravel())
    return None


def is_trained_on_darkfield(directory: ModelDirectory) -> bool:
    """Return whether a model's weights show that it was trained on dark images, such as fluorescence."""
    color = estimate_training_color(directory)
    if color is None:
        return False
    return bool(color.min() < _MAX_DARKFIELD_DARKEST_CHANNEL or color.max() <= _MAX_DARKFIELD_BRIGHTEST_CHANNEL)
