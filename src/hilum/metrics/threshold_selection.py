"""Parsing `--operating-point`, and selecting the threshold that reaches it on labeled rows."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from hilum.metrics.classification import MIN_AUC_PATIENTS, compute_roc_curve, find_youden_threshold
from hilum.utils.errors import Refusal, format_count, unknown_name_error

_RULES_WITH_TARGET = ("sensitivity", "specificity", "ppv")
_RULES_WITHOUT_TARGET = ("youden", "prevalence")
_RATE_TOLERANCE = 1e-9
_SCORE_MARGIN = 1e-4  # above the highest score, for a threshold that flags nothing


class UnreachableOperatingPoint(Exception):
    """The rows cannot determine a threshold for one class. The message is the reason."""


@dataclass(frozen=True)
class OperatingPoint:
    """A rule for selecting a threshold.

    Attributes:
        rule: `sensitivity`, `specificity`, `ppv`, `youden` or `prevalence`.
        target: The lowest acceptable value of the rate, for the first three rules.
    """

    rule: str
    target: float = 0.0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse text such as `sensitivity=0.9` or `youden`.

        Raises:
            Refusal: The rule is unknown, or its value is missing, superfluous or outside 0..1.
        """
        rule, separator, value = (part.strip() for part in text.lower().partition("="))
        if rule in _RULES_WITHOUT_TARGET:
            if separator:
                raise Refusal(f"--operating-point {rule} takes no value. Write --operating-point {rule}.")
            return cls(rule)
        if rule not in _RULES_WITH_TARGET:
            raise unknown_name_error("operating point", rule, [*_RULES_WITH_TARGET, *_RULES_WITHOUT_TARGET])
        try:
            target = float(value)
        except ValueError:
            target = math.nan
        if not 0 < target < 1:
            raise Refusal(f"--operating-point {text}: the value must be above 0 and below 1, as in {rule}=0.9.")
        return cls(rule, target)

    def __str__(self) -> str:
        return f"{self.rule}={self.target:g}" if self.target else self.rule

    @property
    def min_patient_count(self) -> int:
        """The fewest patients among whom one error still meets `target`, and at least MIN_AUC_PATIENTS."""
        return max(math.ceil(1 / (1 - self.target) - _RATE_TOLERANCE), MIN_AUC_PATIENTS)

    def select_threshold(self, scores: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> float:
        """Return the lowest score that is flagged. It lies midway between two observed scores.

        Args:
            scores: (N,) higher for a positive.
            labels: (N,) 1, 0, or -1 for a row that does not count.
            patients: (N,) patient of each row.

        Raises:
            UnreachableOperatingPoint: There are too few patients, or no threshold reaches the PPV.
        """
        self._validate_patient_counts(labels, patients)
        is_labeled = labels >= 0
        scores, is_positive, patients = scores[is_labeled], labels[is_labeled] == 1, patients[is_labeled]
        if self.rule == "youden":
            return find_youden_threshold(scores, is_positive)
        curve = compute_roc_curve(scores, is_positive)
        true_positives = curve.true_positive_rates * is_positive.sum()
        flagged_counts = true_positives + curve.false_positive_rates * (~is_positive).sum()
        if self.rule == "sensitivity":
            index = int(np.argmax(curve.true_positive_rates >= self.target - _RATE_TOLERANCE))
        elif self.rule == "specificity":
            index = int((1 - curve.false_positive_rates >= self.target - _RATE_TOLERANCE).sum()) - 1
        elif self.rule == "prevalence":
            index = int(np.argmin(np.abs(flagged_counts - is_positive.sum())))
        else:
            index = self._select_ppv_index(true_positives / flagged_counts, curve.thresholds, scores, patients)
        if index < 0:
            return float(curve.thresholds[0] + _SCORE_MARGIN)
        return float(curve.thresholds[index : index + 2].mean())

    def _validate_patient_counts(self, labels: np.ndarray, patients: np.ndarray) -> None:
        required_counts = {
            "sensitivity": {1: self.min_patient_count},
            "specificity": {0: self.min_patient_count},
        }.get(self.rule, {1: MIN_AUC_PATIENTS, 0: MIN_AUC_PATIENTS})
        for label, required_count in required_counts.items():
            patient_count = len(np.unique(patients[labels == label]))
            if patient_count < required_count:
                count_text = format_count(patient_count, "positive patient" if label else "negative patient")
                raise UnreachableOperatingPoint(f"too few cases: {count_text}, and {self} needs {required_count}")

    def _select_ppv_index(
        self, ppvs: np.ndarray, thresholds: np.ndarray, scores: np.ndarray, patients: np.ndarray
    ) -> int:
        """Return the index of the lowest of (T,) descending `thresholds` that reaches the PPV on enough patients."""
        patient_ids, patient_indices = np.unique(patients, return_inverse=True)
        max_scores = np.full(len(patient_ids), -np.inf)
        np.maximum.at(max_scores, patient_indices, scores)
        flagged_patient_counts = len(patient_ids) - np.searchsorted(np.sort(max_scores), thresholds)
        is_eligible = flagged_patient_counts >= self.min_patient_count
        if not is_eligible.any():
            raise UnreachableOperatingPoint(
                f"too few cases: {format_count(len(patient_ids), 'patient')}, and {self} needs {self.min_patient_count}"
            )
        indices = np.flatnonzero(is_eligible & (ppvs >= self.target - _RATE_TOLERANCE))
        if not len(indices):
            raise UnreachableOperatingPoint(
                f"the highest PPV of a threshold that flags {self.min_patient_count} or more patients is "
                f"{ppvs[is_eligible].max():.2f}"
            )
        return int(indices[-1])
