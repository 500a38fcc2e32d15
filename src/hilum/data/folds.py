"""Stratified, patient-grouped folds for cross-validation."""

from collections.abc import Iterable, Mapping

import numpy as np

from hilum.data.audit import AuditedCohort
from hilum.data.splits import TRAIN_VAL_FRACTIONS
from hilum.data.targets import Targets
from hilum.utils.errors import Refusal, format_names


class Folds:
    """The assignment of a cohort's N rows to folds.

    Attributes:
        count: The number of folds.
        fold_indices: (N,) the fold of each row.

    Raises:
        Refusal: `count` is below 2 or above the number of patients.
    """

    def __init__(self, data: AuditedCohort, targets: Targets, count: int) -> None:
        if count < 2:
            raise Refusal("--folds must be at least 2.")
        patient_count = len(set(data.groups))
        if patient_count < count:
            patient_names = format_names(dict.fromkeys(data.cohort.rows["patient"]))
            raise Refusal(
                f"{data.cohort.path}: outside its test rows it has {patient_count} patients ({patient_names}), "
                f"too few for {count} folds. Lower --folds."
            )
        self.count = count
        self._groups = data.groups
        self._class_names = targets.names
        self._positives = targets.values == 1
        equal_weights = dict.fromkeys(map(str, range(count)), 1)
        self.fold_indices = assign_folds(self._groups, self._positives, equal_weights).astype(int)

    @property
    def warnings(self) -> list[str]:
        """A warning about the classes that have fewer patients than there are folds, if there are any."""
        rare_classes = []
        for name, is_positive in zip(self._class_names, self._positives.T, strict=True):
            patient_count = len(set(self._groups[is_positive]))
            if 0 < patient_count < self.count:
                rare_classes.append(f"{name} ({patient_count})")
        if not rare_classes:
            return []
        return [f"Fewer patients than folds have {format_names(rare_classes, 20)}, so some folds lack them."]

    def get_splits(self, fold: int, fraction: float, all_fractions: Iterable[float]) -> np.ndarray:
        """Return (N,) `held` for the rows of `fold`, and `train`, `val` or `unused` for the others.

        Args:
            fold: The index of the held-out fold.
            fraction: The fraction of the other folds' patients to use.
            all_fractions: Every `fraction` in the comparison. Each one's patients include those of the smaller ones.
        """
        splits = np.where(self.fold_indices == fold, "held", "train").astype(object)
        indices = np.flatnonzero(splits == "train")
        # Partition the rows into increments, each named by the smallest fraction that includes it.
        upper_bounds = sorted({*all_fractions, 1.0})
        increments = dict(zip(map(str, upper_bounds), np.diff([0, *upper_bounds]), strict=True))
        min_fractions = assign_folds(self._groups[indices], self._positives[indices], increments).astype(float)
        splits[indices[min_fractions > fraction]] = "unused"
        is_used = splits == "train"
        if is_used.any():
            splits[is_used] = assign_folds(self._groups[is_used], self._positives[is_used], TRAIN_VAL_FRACTIONS)
        return splits


def assign_folds(groups: np.ndarray, positives: np.ndarray, fold_weights: Mapping[str, float]) -> np.ndarray:
    """Assign whole groups to folds by iterative stratification, rarest class first.

    The result depends neither on the order of the rows nor on a run's seed, so that runs on one cohort are scored
    on the same patients.

    Args:
        groups: (N,) ids. Rows with the same id stay in one fold.
        positives: (N, K) bool, whether each row has each class.
        fold_weights: The relative size of each fold, by name.

    Returns:
        (N,) the name of each row's fold.
    """
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    # Row counts by group and stratum. The last stratum holds every row.
    group_counts = np.zeros((len(unique_groups), positives.shape[1] + 1))
    np.add.at(group_counts, group_indices, np.column_stack([positives, np.ones(len(groups))]))
    totals = group_counts.sum(axis=0)
    rarest_strata = np.where(group_counts > 0, totals, np.inf).argmin(axis=1)

    weights = np.array(list(fold_weights.values()))
    fold_counts = np.zeros((len(weights), len(totals)))
    group_folds = np.empty(len(group_counts), int)
    tie_breakers = np.random.default_rng(0).random(len(group_counts))
    for group in np.lexsort((tie_breakers, totals[rarest_strata])):
        stratum = rarest_strata[group]
        fold = np.argmin((fold_counts[:, stratum] + group_counts[group, stratum] / 2) / weights)
        group_folds[group] = fold
        fold_counts[fold] += group_counts[group]

    _rebalance_folds(group_folds, fold_counts, group_counts, rarest_strata, weights)
    return np.array(list(fold_weights), dtype=object)[group_folds[group_indices]]


def _rebalance_folds(
    group_folds: np.ndarray,
    fold_counts: np.ndarray,
    group_counts: np.ndarray,
    rarest_strata: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Move groups into folds that have under half their rows, updating `group_folds` and `fold_counts` in place.

    If every class is rare, the largest fold gets the first group of each, which leaves too few for the others.
    """
    min_load = group_counts[:, -1].sum() / weights.sum() / 2
    while True:
        loads = fold_counts[:, -1] / weights
        if loads.min() >= min_load:
            return
        has_several_groups = np.bincount(group_folds, minlength=len(weights)) > 1
        source = np.where(has_several_groups, loads, 0).argmax()
        target = loads.argmin()
        candidates = np.flatnonzero(group_folds == source)
        if len(candidates) < 2:
            return
        group = candidates[fold_counts[source, rarest_strata[candidates]].argmax()]
        new_target_load = loads[target] + group_counts[group, -1] / weights[target]
        if target in group_folds and new_target_load >= loads[source]:
            return
        fold_counts[source] -= group_counts[group]
        fold_counts[target] += group_counts[group]
        group_folds[group] = target
