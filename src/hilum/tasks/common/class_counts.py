"""Row and patient counts by split and class, and the warnings and refusals that follow from them."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from hilum.data.audit import AuditedCohort
from hilum.data.splits import SPLITS
from hilum.data.targets import Targets
from hilum.tasks.base import TargetsT
from hilum.utils.errors import Refusal, format_names

MIN_SCORED_PATIENTS = 10  # with fewer positives or negatives, an AUC's interval spans most of its range
MIN_PATIENTS_BY_SPLIT = {"train": 5, "val": 1}
MAX_LISTED_CLASSES = 20


class SplitWarning(str):
    """A warning about one train/val/test split, which cross-validation does not use."""


def count_by_split(data: AuditedCohort, targets: Targets) -> pd.DataFrame:
    """Return one column per split: its images, its patients, and the positive images of each class."""
    counts = {}
    for split in SPLITS:
        in_split = data.splits == split
        positive_counts = (targets.values[in_split] == 1).sum(axis=0)
        counts[split] = [in_split.sum(), len(set(data.patients[in_split])), *positive_counts]
    return pd.DataFrame(counts, index=["images", "patients", *targets.names])


def count_patients_by_label(labels: np.ndarray, patients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the patients who have a positive row of each class, and those who have a negative one.

    Args:
        labels: (N, K) with 1, 0, or -1 for unknown.
        patients: (N,) patient of each row.

    Returns:
        The (K,) positive counts and the (K,) negative counts.
    """

    def count_patients(label: int) -> np.ndarray:
        return pd.DataFrame(labels == label).groupby(patients).any().sum().to_numpy()

    return count_patients(1), count_patients(0)


def _count_split_patients(data: AuditedCohort, targets: Targets, split: str) -> tuple[np.ndarray, np.ndarray]:
    in_split = data.splits == split
    return count_patients_by_label(targets.values[in_split], data.patients[in_split])


def count_minority_patients(data: AuditedCohort, targets: Targets, split: str) -> np.ndarray:
    """Return, for each of the K classes, the smaller of its positive and negative patient counts in `split`."""
    positive_counts, negative_counts = _count_split_patients(data, targets, split)
    return np.minimum(positive_counts, negative_counts)


def describe_minority(class_name: str, positive_count: int, negative_count: int) -> str:
    """Format a class with the smaller of its two patient counts, such as `Mass (with it: 3)`."""
    if positive_count <= negative_count:
        return f"{class_name} (with it: {positive_count})"
    return f"{class_name} (without it: {negative_count})"


def get_class_warnings(data: AuditedCohort, targets: Targets) -> list[str]:
    """Warn about the classes that have too few patients to train on, to validate on or to score."""
    warnings = []
    names = np.array(targets.names)
    untrainable_names = names[count_minority_patients(data, targets, "train") == 0]
    if len(untrainable_names):
        warnings.append(
            "Cannot be learnt, as the training rows lack cases with or without them: "
            f"{format_names(untrainable_names, MAX_LISTED_CLASSES)}."
        )
    if "val" in data.splits and not count_minority_patients(data, targets, "val").any():
        warnings.append("No class is both present and absent in the val rows, so they cannot choose the best epoch.")

    scored_split = "test" if "test" in data.splits else "val"
    positive_counts, negative_counts = _count_split_patients(data, targets, scored_split)
    rare_classes = [
        describe_minority(name, positive_count, negative_count)
        for name, positive_count, negative_count in zip(names, positive_counts, negative_counts, strict=True)
        if min(positive_count, negative_count) < MIN_SCORED_PATIENTS and name not in untrainable_names
    ]
    if rare_classes:
        warnings.append(
            f"Too rare to score well, with under {MIN_SCORED_PATIENTS} {scored_split} patients: "
            f"{format_names(rare_classes, MAX_LISTED_CLASSES)}."
        )
    return [SplitWarning(warning) for warning in warnings]


def validate_patient_counts(data: AuditedCohort, min_patients: Mapping[str, int] = MIN_PATIENTS_BY_SPLIT) -> None:
    """Raise `Refusal` if a split has fewer patients than `min_patients` requires of it."""
    for split, min_count in min_patients.items():
        patient_count = len(set(data.groups[data.splits == split]))
        if patient_count < min_count:
            raise Refusal(
                f"{data.cohort.path}: it has {patient_count} patients in its {split} rows, and training needs at "
                f"least {min_count} there. Add patients, or move some with a `split` column."
            )


def select_trainable_classes(data: AuditedCohort, targets: TargetsT) -> tuple[AuditedCohort, TargetsT]:
    """Drop the classes that lack positive or negative training rows.

    Raises:
        Refusal: No class remains, or a split has too few patients.
    """
    validate_patient_counts(data)
    is_trainable = count_minority_patients(data, targets, "train") > 0
    if not is_trainable.any():
        raise Refusal(
            f"{data.cohort.path}: no class is both present and absent among the training rows. Add rows of both kinds."
        )
    return data, targets.select_classes(is_trainable)
