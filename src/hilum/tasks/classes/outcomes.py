"""Classes and grades as binary outcomes, and merged over the images of a study or a patient."""

import numpy as np

from hilum.data.levels import Cases
from hilum.metrics.outcomes import BinaryOutcome
from hilum.tasks.base import Scores
from hilum.tasks.classes.inference import select_class_indices
from hilum.tasks.classes.targets import ClassTargets


def to_label_indices(class_indices: np.ndarray, targets: ClassTargets) -> np.ndarray:
    """Convert indices into the model's classes to indices into `targets.label_names`."""
    return np.array([targets.label_names.index(name) for name in targets.names])[class_indices]


def count_confusions(scores: Scores, targets: ClassTargets) -> np.ndarray:
    """Return the (L, L) counts of `targets.label_names`, with one row per true label."""
    label_count = len(targets.label_names)
    cell_indices = targets.label_indices * label_count + to_label_indices(scores["predicted"], targets)
    return np.bincount(cell_indices, minlength=label_count**2).reshape(label_count, label_count)


def get_class_outcomes(scores: Scores, targets: ClassTargets) -> dict[str, BinaryOutcome]:
    """Return each of the model's classes against all others and, for grades, each grade or higher against the rest."""
    class_labels = to_label_indices(np.arange(len(targets.names)), targets)
    predicted, actual = class_labels[scores["predicted"]], targets.label_indices
    probabilities = scores["probabilities"]
    outcomes = {}
    for index, (name, label) in enumerate(zip(targets.names, class_labels, strict=True)):
        outcomes[name] = BinaryOutcome(probabilities[:, index], (actual == label).astype(np.int8), predicted == label)
    if targets.is_ordered:
        for index, (name, label) in enumerate(zip(targets.names[1:], class_labels[1:], strict=True), 1):
            cumulative = probabilities[:, index:].sum(axis=1).round(6).clip(0, 1)
            labels = (actual >= label).astype(np.int8)
            outcomes[f"{name} or higher"] = BinaryOutcome(cumulative, labels, predicted >= label)
    return outcomes


def aggregate_class_targets(targets: ClassTargets, cases: Cases) -> tuple[ClassTargets, np.ndarray]:
    """Give each case its highest grade, or its one class. Also return (C,) whether it has such a label."""
    case_targets = targets.select_rows(cases.find_max_rows(targets.label_indices))
    has_one_label = case_targets.label_indices == -cases.compute_max(-targets.label_indices)
    return case_targets, has_one_label | targets.is_ordered


def aggregate_class_scores(scores: Scores, targets: ClassTargets, cases: Cases) -> Scores:
    """Give each case the scores of its row with the highest predicted grade, or its rows' mean class probabilities."""
    probabilities = scores["probabilities"]
    if targets.is_ordered:
        grade_count = probabilities.shape[1]
        tie_breakers = probabilities @ np.arange(grade_count) / grade_count  # below 1
        row_indices = cases.find_max_rows(scores["predicted"] + tie_breakers)
        return {name: values[row_indices] for name, values in scores.items()}
    means = (cases.compute_sum(probabilities) / cases.row_counts[:, None]).round(6)
    thresholds = scores["thresholds"][cases.first_rows]
    predicted = [select_class_indices(*row) for row in zip(means, thresholds.tolist(), strict=True)]
    return {"predicted": np.array(predicted), "probabilities": means, "thresholds": thresholds}
