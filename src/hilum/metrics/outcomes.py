"""A model's results as binary decisions or a confusion matrix, and the statistics and curves that derive from them."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from hilum.metrics.bootstrap import Bootstrap
from hilum.metrics.classification import compute_ranking_statistics, compute_rates, compute_roc_curve
from hilum.metrics.statistic import Statistic

OUTCOME_COUNT_NAMES = (
    "positives",
    "negatives",
    "true_positives",
    "false_positives",
    "false_negatives",
    "true_negatives",
)


class BinaryOutcome(NamedTuple):
    """One class of N rows, against its absence.

    Attributes:
        scores: (N,) higher for a positive.
        labels: (N,) 1, 0, or -1 for a row that does not count.
        is_flagged: (N,) the model's decisions.
        is_probability: Whether `scores` are probabilities, which calibration and decision curves require.
    """

    scores: np.ndarray
    labels: np.ndarray
    is_flagged: np.ndarray
    is_probability: bool = True

    def select_rows(self, mask: np.ndarray) -> "BinaryOutcome":
        """Return the rows where the (N,) `mask` is true."""
        return BinaryOutcome(self.scores[mask], self.labels[mask], self.is_flagged[mask], self.is_probability)

    def count_outcomes(self) -> dict[str, int]:
        """Return the count for each of OUTCOME_COUNT_NAMES."""
        is_positive, is_negative = self.labels == 1, self.labels == 0
        masks = (
            is_positive,
            is_negative,
            is_positive & self.is_flagged,
            is_negative & self.is_flagged,
            is_positive & ~self.is_flagged,
            is_negative & ~self.is_flagged,
        )
        return {name: int(mask.sum()) for name, mask in zip(OUTCOME_COUNT_NAMES, masks, strict=True)}


class ConfusionMatrix(NamedTuple):
    """Counts or areas, with one row per true class and one column per predicted class.

    Attributes:
        true_names: The T row names.
        predicted_names: The P column names.
        values: (T, P) integer counts, or areas.
        unit: What `values` measure, if they are not counts.
    """

    true_names: list[str]
    predicted_names: list[str]
    values: np.ndarray
    unit: str = ""


def compute_outcome_statistics(
    bootstrap: Bootstrap, outcome: BinaryOutcome, known_names: Collection[str] = ()
) -> dict[str, Statistic]:
    """Compute AUC, average precision, the four rates and the Brier score. Those in `known_names` may be skipped."""
    statistics: dict[str, Statistic] = {}
    if "auc" not in known_names:
        statistics |= compute_ranking_statistics(bootstrap, outcome.scores, outcome.labels)
    if "npv" not in known_names:
        statistics |= compute_rates(bootstrap, outcome.is_flagged, outcome.labels)
    if outcome.is_probability:
        is_labeled = outcome.labels >= 0
        squared_errors = (outcome.scores - outcome.labels) ** 2 * is_labeled
        statistics["brier"] = bootstrap.compute_proportion(squared_errors, is_labeled)
    return statistics


def compute_precision_recall_curve(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall and the precision at each distinct value of the (N,) `scores`, from the highest."""
    curve = compute_roc_curve(scores, is_positive)
    true_positives = curve.true_positive_rates * is_positive.sum()
    false_positives = curve.false_positive_rates * (~is_positive).sum()
    return curve.true_positive_rates, true_positives / (true_positives + false_positives)


def compute_net_benefit(probabilities: np.ndarray, is_positive: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the (T,) net benefit per row of treating those whose probability reaches each of `thresholds`.

    A false positive costs the odds of the threshold, in units of one true positive (Vickers and Elkin 2006).
    """

    def count_treated(mask: np.ndarray) -> np.ndarray:
        return mask.sum() - np.searchsorted(np.sort(probabilities[mask]), thresholds)

    odds = thresholds / (1 - thresholds)
    return (count_treated(is_positive) - count_treated(~is_positive) * odds) / len(probabilities)
