"""Selecting the classes that subgroups' macro averages cover, so that those averages can be compared."""

import numpy as np


def select_common_classes(is_scorable: np.ndarray) -> np.ndarray:
    """Choose one set of classes for the means of a column's subgroups.

    One tiny subgroup would empty the intersection of all, so subgroups are added from the best covered, as long as
    the number of metrics under comparison is greatest.

    Args:
        is_scorable: (G, K) whether each subgroup can score each class.

    Returns:
        (G, K) mask. Each row is the common set, or is empty if the subgroup cannot score part of that set.
    """
    order = np.argsort(-is_scorable.sum(axis=1), kind="stable")
    intersections = np.logical_and.accumulate(is_scorable[order], axis=0)
    comparison_counts = intersections.sum(axis=1) * np.arange(len(order))
    common = intersections[comparison_counts.argmax()]
    return common & is_scorable[:, common].all(axis=1, keepdims=True)
