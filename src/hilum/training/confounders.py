"""Keeping an image's resolution from predicting its label.

Archives mix sources, and a source's resolution often correlates with its case mix: one scanner serves intensive care,
or one finding was exported separately. A network learns that shortcut before the finding, and it does not generalize.
"""

import numpy as np

_PRIOR_IMAGE_COUNT = 20  # shrinks the prevalence at a rare resolution toward the cohort's


def find_common_resolution(shapes: np.ndarray) -> int:
    """Return the longer side that 90% of the (N, 2) `shapes` reach. Reduced to it, those images are equally sharp."""
    return int(np.quantile(shapes.max(axis=1), 0.1, method="lower"))


def compute_resolution_offsets(shapes: np.ndarray, labels: np.ndarray, train_indices: np.ndarray) -> np.ndarray:
    """Compute the log odds that each row's resolution alone adds to each class.

    The offsets are added to the logits in training only. The network then gains nothing from traces of the
    resolution that survive resizing, such as compression artifacts.

    Args:
        shapes: (N, 2) height and width of each image.
        labels: (N, K) with 1, 0, or -1 for unknown.
        train_indices: The rows on which the odds are measured.

    Returns:
        (N, K) float32 offsets.
    """
    octaves = np.rint(np.log2(shapes.max(axis=1)))
    train_labels, train_octaves = labels[train_indices], octaves[train_indices]
    prevalence = (train_labels == 1).sum(axis=0).clip(0.5) / ((train_labels >= 0).sum(axis=0) + 1)
    offsets = np.zeros(labels.shape, np.float32)
    for octave in np.unique(octaves):
        octave_labels = train_labels[train_octaves == octave]
        positive_counts = (octave_labels == 1).sum(axis=0) + _PRIOR_IMAGE_COUNT * prevalence
        negative_counts = (octave_labels == 0).sum(axis=0) + _PRIOR_IMAGE_COUNT * (1 - prevalence)
        offsets[octaves == octave] = np.log(positive_counts / negative_counts * (1 - prevalence) / prevalence)
    return offsets
