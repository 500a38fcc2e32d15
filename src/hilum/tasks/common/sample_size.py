"""The warning that too few of the scored patients have, or lack, a class."""

import numpy as np

from hilum.data.targets import Targets
from hilum.tasks.common.class_counts import (
    MAX_LISTED_CLASSES,
    MIN_SCORED_PATIENTS,
    count_patients_by_label,
    describe_minority,
)
from hilum.utils.errors import format_names


def get_sample_size_warnings(
    targets: Targets,
    patient_groups: np.ndarray,
    *,
    min_patients: int = MIN_SCORED_PATIENTS,
    needs_negatives: bool = True,
) -> list[str]:
    """List the classes whose metrics rest on few patients.

    Args:
        targets: The labels of the N scored rows. A class with no known label is not listed.
        patient_groups: (N,) patient of each row.
        min_patients: A class with fewer positive or negative patients is listed.
        needs_negatives: False if only positive patients count, as when every slide has pixels of other classes.

    Returns:
        One warning, or none.
    """
    positive_counts, negative_counts = count_patients_by_label(targets.values, patient_groups)
    rare_classes = []
    for name, positive_count, negative_count in zip(targets.names, positive_counts, negative_counts, strict=True):
        if positive_count + negative_count == 0:
            continue
        required_negative_count = negative_count if needs_negatives else min_patients
        if min(positive_count, required_negative_count) < min_patients:
            rare_classes.append(describe_minority(name, positive_count, required_negative_count))
    if not rare_classes:
        return []
    class_list = format_names(rare_classes, MAX_LISTED_CLASSES)
    return [f"Too rare to score well, with under {min_patients} patients: {class_list}."]
