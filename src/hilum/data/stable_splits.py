"""Splits that hardly change when a cohort grows or a label is corrected.

A hash of its id puts each patient in a split, whatever the other rows are. Patients are then moved only where
chance has left a split too far from its fraction of the rows or of a class, starting with those whose hash is nearest
to that split. Exact fractions would instead move some patients with every change.
"""

import hashlib
from collections.abc import Mapping

import numpy as np

# A split's size may differ from its target by this fraction of the total, plus this many patients.
_SIZE_TOLERANCE = (0.025, 4.5)
_CLASS_TOLERANCE = (0.07, 3)
# In a small cohort those tolerances exceed the targets. A split keeps at least this fraction of its target.
_MIN_TRAINING_FRACTION = 6 / 7
_MIN_HELD_OUT_FRACTION = 0.5
# A class must occur in a split if it is expected to have this many patients there.
_MIN_EXPECTED_PATIENTS = 0.6
# Offsetting one patient with many images would move many others.
_MAX_ROWS_PER_GROUP = 2
_EPSILON = 1e-9


def assign_splits(groups: np.ndarray, positives: np.ndarray, fractions: Mapping[str, float]) -> np.ndarray:
    """Return (N,) the name of each row's split. It depends neither on the order of the rows nor on a seed.

    Args:
        groups: (N,) ids. Rows with the same id stay together.
        positives: (N, K) bool, whether each row has each class.
        fractions: Each split's fraction of the rows, in the order in which they divide the hashes. They sum to 1.
    """
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    # Having no class is a stratum too. The last column counts all rows.
    strata = np.column_stack([positives, ~positives.any(axis=1), np.ones(len(groups), bool)])
    counts = np.zeros((len(group_ids), strata.shape[1]))
    np.add.at(counts, group_indices, strata)
    counts = counts.clip(max=_MAX_ROWS_PER_GROUP)
    assignment = _Assignment(_hash_ids(group_ids), counts[:, counts.any(axis=0)], np.array(list(fractions.values())))
    assignment.balance_splits()
    return np.array(list(fractions), dtype=object)[assignment.splits[group_indices]]


def _hash_ids(ids: np.ndarray) -> np.ndarray:
    """Return (G,) numbers that are uniform in [0, 1)."""
    digests = (hashlib.sha256(str(group_id).encode(errors="surrogatepass")).digest() for group_id in ids)
    return np.array([int.from_bytes(digest[:6]) for digest in digests]) / 2**48


class _Assignment:
    """The split of each of G groups, and the rows that each of S splits holds of each of C strata."""

    def __init__(self, hashes: np.ndarray, counts: np.ndarray, fractions: np.ndarray) -> None:
        self._group_row_counts = counts  # (G, C)
        self._training_split = int(fractions.argmax())
        upper_bounds = np.cumsum(fractions)
        self.splits = np.searchsorted(upper_bounds[:-1], hashes, side="right")
        distances = np.abs(hashes - (upper_bounds - fractions / 2)[:, None])
        self._distances = np.minimum(distances, 1 - distances)  # (S, G), on a circle so that all splits are adjacent
        self._split_counts = np.stack([counts[self.splits == split].sum(axis=0) for split in range(len(fractions))])

        totals = counts.sum(axis=0)
        self._groups_per_stratum = (counts > 0).sum(axis=0)
        self._rows_per_group = totals / self._groups_per_stratum
        relative_tolerances, patient_tolerances = np.array([_CLASS_TOLERANCE] * (len(totals) - 1) + [_SIZE_TOLERANCE]).T
        tolerances = relative_tolerances * totals + patient_tolerances * self._rows_per_group
        self._expected = fractions[:, None] * totals
        self._is_required = fractions[:, None] * self._groups_per_stratum >= _MIN_EXPECTED_PATIENTS - _EPSILON
        self._is_required[:, -1] = self._groups_per_stratum[-1] >= len(fractions)
        self._is_required[self._training_split] = True

        min_fractions = np.zeros_like(self._expected)
        min_fractions[:, -1] = _MIN_HELD_OUT_FRACTION
        min_fractions[self._training_split] = _MIN_HELD_OUT_FRACTION
        min_fractions[self._training_split, -1] = _MIN_TRAINING_FRACTION
        self._lower = np.maximum(self._expected - tolerances, min_fractions * self._expected)
        self._upper = self._expected + tolerances

    def balance_splits(self) -> None:
        """Move groups until each stratum is within its bounds, as far as those of rarer strata allow."""
        order = np.argsort(self._groups_per_stratum[:-1], kind="stable")
        for rank, stratum in enumerate(order):
            while self._move_group(stratum, order[:rank]):
                pass
        # Usable sizes matter more than an even spread of the classes.
        while self._move_group(-1, order) or self._move_group(-1, order[:0]):
            pass

    def _measure_violation(self, row_counts: np.ndarray, split: int, strata: np.ndarray) -> np.ndarray:
        """Return how many patients the (..., len(strata)) `row_counts` are outside the bounds of `split`."""
        excess = np.maximum(self._lower[split, strata] - row_counts, row_counts - self._upper[split, strata]).clip(0)
        is_lacking = self._is_required[split, strata] & (row_counts == 0)
        absence_penalty = self._groups_per_stratum[-1] * (2 if split == self._training_split else 1)
        return np.asarray(excess / self._rows_per_group[strata] + np.where(is_lacking, absence_penalty, 0))

    def _move_group(self, stratum: int, protected_strata: np.ndarray) -> bool:
        """Make one move that improves `stratum` and worsens none of `protected_strata`, if there is such a move."""
        strata = np.r_[stratum, protected_strata]
        split_indices = range(len(self._split_counts))
        violations = [
            self._measure_violation(self._split_counts[split, strata], split, strata) for split in split_indices
        ]
        if max(violation[0] for violation in violations) < _EPSILON:
            return False
        surplus = self._split_counts[:, stratum] - self._expected[:, stratum]
        pairs = [(source, target) for source in split_indices for target in split_indices if source != target]
        for source, target in sorted(pairs, key=lambda pair: surplus[pair[1]] - surplus[pair[0]]):
            candidates = np.flatnonzero((self.splits == source) & (self._group_row_counts[:, stratum] > 0))
            moved = self._group_row_counts[np.ix_(candidates, strata)]
            changes = (
                self._measure_violation(self._split_counts[source, strata] - moved, source, strata)
                + self._measure_violation(self._split_counts[target, strata] + moved, target, strata)
                - (violations[source] + violations[target])
            )
            candidates = candidates[(changes[:, 0] < -_EPSILON) & (changes[:, 1:] < _EPSILON).all(axis=1)]
            if len(candidates):
                self._transfer_group(self._choose_group(candidates, source, target), source, target)
                return True
        return False

    def _choose_group(self, candidates: np.ndarray, source: int, target: int) -> int:
        counts = self._group_row_counts[candidates]
        empties_class = ((counts > 0) & (counts == self._split_counts[source])).any(axis=1)
        return int(candidates[np.lexsort((self._distances[target, candidates], empties_class))[0]])

    def _transfer_group(self, group: int, source: int, target: int) -> None:
        self.splits[group] = target
        self._split_counts[source] -= self._group_row_counts[group]
        self._split_counts[target] += self._group_row_counts[group]
