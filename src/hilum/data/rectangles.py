"""Detecting label leakage through crops: lesion boxes that a table presents as regions to crop to."""

import numpy as np

from hilum.data.cohort import Cohort
from hilum.data.targets import Targets
from hilum.utils.errors import Refusal

_MAX_P_VALUE = 0.001
_MIN_CORRELATION = 0.2
_MIN_SEPARATED_ROWS = 3
_MAX_PLACEHOLDER_ORIGIN = 1  # the whole image starts at 1 in one-based coordinates
_MIN_ENCLOSING_AREA_RATIO = 4
# Real crops also differ in size between classes, so rectangle size must separate the labels almost perfectly.
_MIN_ENCLOSING_CORRELATION = 0.9


def validate_rectangles(cohort: Cohort, targets: Targets) -> None:
    """Raise `Refusal` if a row's label can be predicted from whether it has a lesion-sized rectangle.

    A model could then tell the classes apart by the crop alone.
    """
    rectangles = np.array([source.crop or (0, 0, 0, 0) for source in cohort.sources]).reshape(-1, 4)
    origins, sizes = np.hsplit(rectangles, 2)
    has_rectangle = _find_rectangle_rows(origins, sizes)
    if not has_rectangle.any():
        return
    _validate_independence(cohort, targets, has_rectangle, _MIN_CORRELATION)
    is_enclosing = _find_enclosing_rows(origins, sizes, has_rectangle)
    if is_enclosing.any():
        _validate_independence(cohort, targets, has_rectangle & ~is_enclosing, _MIN_ENCLOSING_CORRELATION)


def _validate_independence(cohort: Cohort, targets: Targets, has_rectangle: np.ndarray, min_correlation: float) -> None:
    if has_rectangle.all():
        return
    columns = [(f"the label {name!r}", labels) for name, labels in zip(targets.names, targets.values.T, strict=True)]
    for description, labels in [*columns, ("a finding", targets.values.max(axis=1))]:
        counts = np.array([_count_labels(labels[has_rectangle]), _count_labels(labels[~has_rectangle])])
        if _is_associated(counts, len(columns), min_correlation):
            positive_count, negative_count = counts.sum(axis=0)
            raise Refusal(
                f"{cohort.path}: {counts[0, 0]:,} of the {positive_count:,} rows with {description} have a rectangle "
                f"much smaller than the image, and {counts[0, 1]:,} of the {negative_count:,} without. x, y, width "
                "and height crop the image, so the crop alone would reveal the label. If they are lesion boxes, use "
                f"the task `findings` with --boxes {cohort.path}, which scores them and crops nothing. Otherwise "
                "give every row a comparable rectangle, or remove those columns."
            )


def _count_labels(labels: np.ndarray) -> tuple[int, int]:
    """Return the numbers of positive and of negative labels."""
    return int((labels == 1).sum()), int((labels == 0).sum())


def _find_rectangle_rows(origins: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return (N,) whether each row has a rectangle other than a placeholder: an empty one, or the whole image."""
    has_area = np.asarray((sizes > 1).all(axis=1))
    is_offset = has_area & (origins > _MAX_PLACEHOLDER_ORIGIN).any(axis=1)
    if not is_offset.any():
        return has_area
    # Image sizes are not known yet. A rectangle at the origin that contains the others is taken for the whole image.
    contains_others = (origins + sizes >= np.median((origins + sizes)[is_offset], axis=0)).all(axis=1)
    return np.asarray(is_offset | (has_area & ~contains_others))


def _find_enclosing_rows(origins: np.ndarray, sizes: np.ndarray, has_rectangle: np.ndarray) -> np.ndarray:
    """Return (N,) whether each rectangle contains most of the much smaller ones, as a box around the organ does."""
    areas = sizes.prod(axis=1)
    is_small = has_rectangle & (areas * _MIN_ENCLOSING_AREA_RATIO <= areas[has_rectangle].max())
    if not is_small.any():
        return np.zeros(len(areas), bool)
    ends = origins + sizes
    starts_before = (origins <= np.quantile(origins[is_small], 0.25, axis=0)).all(axis=1)
    ends_after = (ends >= np.quantile(ends[is_small], 0.75, axis=0)).all(axis=1)
    return np.asarray(has_rectangle & ~is_small & starts_before & ends_after)


def _is_associated(counts: np.ndarray, test_count: int, min_correlation: float) -> bool:
    """Return whether the rows and columns of the (2, 2) contingency table `counts` are clearly dependent."""
    from scipy.stats import fisher_exact

    margins = np.r_[counts.sum(axis=0), counts.sum(axis=1)].astype(float)
    if margins.min() < _MIN_SEPARATED_ROWS:
        return False
    correlation = abs(np.linalg.det(counts)) / np.sqrt(margins.prod())
    if np.isclose(correlation, 1):
        return True
    return bool(correlation >= min_correlation and fisher_exact(counts).pvalue < _MAX_P_VALUE / test_count)
