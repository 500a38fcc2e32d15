"""The ground-truth labels of a cohort's rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hilum.data.cohort import Cohort
from hilum.data.series_rows import validate_labeled_eyes
from hilum.utils.errors import format_count, format_names
from hilum.utils.hashing import compute_hash


@dataclass(frozen=True)
class Targets:
    """The labels of N rows. A task may add fields; each array field must have one entry per row.

    Attributes:
        names: The K class names.
        values: (N, K) int8: 1 for positive, 0 for negative, -1 for unknown.
    """

    names: list[str]
    values: np.ndarray

    def _get_array_fields(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return the rows at `indices`, which may also be an (N,) mask."""
        changes: dict[str, Any] = {name: array[indices] for name, array in self._get_array_fields().items()}
        return replace(self, **changes)

    def concatenate_with(self, other: Self) -> Self:
        """Return these rows followed by those of `other`, which must have the same classes."""
        other_arrays = other._get_array_fields()
        changes: dict[str, Any] = {
            name: np.concatenate([array, other_arrays[name]]) for name, array in self._get_array_fields().items()
        }
        return replace(self, **changes)

    def select_classes(self, mask: np.ndarray) -> Self:
        """Return the classes where the (K,) `mask` is true."""
        return replace(self, names=[self.names[index] for index in np.flatnonzero(mask)], values=self.values[:, mask])

    def find_unlabeled_rows(self) -> np.ndarray:
        """Return (N,) whether each row lacks a label, so that it can be neither learned from nor scored."""
        return np.zeros(len(self.values), bool)

    def compute_hash(self) -> str:
        """Return a digest of all fields."""
        lists = {name: array.tolist() for name, array in self._get_array_fields().items()}
        return compute_hash(vars(self) | lists)


def drop_unlabeled_rows(cohort: Cohort, targets: Targets) -> tuple[Cohort, Targets, list[str]]:
    """Return the labeled rows of `cohort` and `targets`, and a note that counts the others if there are any."""
    validate_labeled_eyes(cohort.path, cohort.sources, (targets.values == 1).any(axis=1))
    is_unlabeled = targets.find_unlabeled_rows()
    if not is_unlabeled.any():
        return cohort, targets, []
    note = (
        f"Left out {format_count(int(is_unlabeled.sum()), 'unlabelled row')}, with blank findings in a table that "
        f"marks its normal images: line {format_names(cohort.rows.index[is_unlabeled])}. "
        "Write No Finding if an image has none."
    )
    return cohort.select_rows(~is_unlabeled), targets.select_rows(~is_unlabeled), [note]
