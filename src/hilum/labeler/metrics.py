"""Precision, recall and F1 of the labels against a gold standard."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hilum.io.frames import TableSource, get_source_path, read_source
from hilum.io.tables import BINARY_VALUES, normalize_name
from hilum.labeler.evidence import LabelValues
from hilum.labeler.readers.columns import ID_NAMES, find_column
from hilum.labeler.readers.records import Report
from hilum.labeler.vocabulary import NORMAL_COLUMN
from hilum.utils.errors import Refusal, Unreadable, format_names
from hilum.utils.logging import logger

MICRO_AVERAGE_NAME = "All findings"


class Score(NamedTuple):
    """A row of the scores table. A ratio is None if its denominator is 0."""

    finding: str
    true_positives: int
    false_positives: int
    false_negatives: int
    precision: float | None
    recall: float | None
    f1: float | None

    @classmethod
    def from_counts(cls, finding: str, true_positives: int, false_positives: int, false_negatives: int) -> Score:
        """Compute the ratios, rounded to four decimals."""
        return cls(
            finding,
            true_positives,
            false_positives,
            false_negatives,
            precision=_compute_ratio(true_positives, true_positives + false_positives),
            recall=_compute_ratio(true_positives, true_positives + false_negatives),
            f1=_compute_ratio(2 * true_positives, 2 * true_positives + false_positives + false_negatives),
        )


class GoldScorer:
    """Compares labels with a table of gold labels, batch by batch.

    Only a 1 is positive, as in Wang et al. (2017). A gold -1 is not scored, and a failed report is negative.

    Args:
        source: The table of gold labels.
        id_column: The name of the reports' id column.
        label_names: The name of each predicted label.
        encoding: The table's encoding, if it is not UTF-8.

    Raises:
        Refusal: If the table has no id column or no label column, an invalid label or conflicting rows.
    """

    def __init__(
        self, source: TableSource, id_column: str, label_names: Sequence[str], encoding: str | None = None
    ) -> None:
        self._path = path = get_source_path(source)
        self._label_names = label_names
        table = read_source(source, [id_column, *label_names], encoding)
        id_names = [[normalize_name(id_column)], *ID_NAMES]
        id_index = find_column(path, table.columns, id_names, "report id", f"Name one {id_column}.")
        self._column_indices = _find_label_columns(table.columns, label_names)
        if id_index is None or not self._column_indices:
            raise Refusal(
                f"{path}: gold labels need the column {id_column}, and one for a finding: {format_names(label_names)}."
            )
        missing_names = [name for name in label_names if name not in self._column_indices and name != NORMAL_COLUMN]
        if missing_names:
            logger.warning(f"{path} has no column for {format_names(missing_names)}, so these are not scored.")

        self._targets: dict[str, list[int]] = {}  # by report id, in the order of `_column_indices`
        for line, cells in table.rows:
            try:
                targets = [BINARY_VALUES[cells[index].casefold()] for index in self._column_indices.values()]
            except KeyError as error:
                raise Refusal(f"{path}, line {line}: {error} is not a label. Write 1, 0, -1 or nothing.") from None
            report_id = cells[id_index]
            if self._targets.setdefault(report_id, targets) != targets:
                raise Refusal(f"{path}, line {line}: report {report_id} has other labels above. Keep one row.")
        self._counts: Counter[tuple[str, bool, int]] = Counter()  # by name, predicted presence and target

    def add_batch(self, reports: list[Report], outcomes: list[LabelValues | Unreadable]) -> None:
        """Count the `outcomes` of those `reports` that have gold labels."""
        label_indices = {name: self._label_names.index(name) for name in self._column_indices}
        for (report_id, _, _, _), outcome in zip(reports, outcomes, strict=True):
            if report_id not in self._targets:
                continue
            for (name, index), target in zip(label_indices.items(), self._targets.pop(report_id), strict=True):
                is_positive = not isinstance(outcome, Unreadable) and outcome[index] == 1
                self._counts[name, is_positive, target] += 1

    def compute_scores(self) -> list[Score]:
        """Return a score for each label column, and then the micro average of the findings.

        Raises:
            Refusal: If no report has gold labels.
        """
        counts = self._counts
        if not counts:
            examples = format_names(self._targets, 3)
            raise Refusal(f"{self._path}: none of its ids ({examples}) is the id of a report. Check the id column.")
        scores = [
            Score.from_counts(name, counts[name, True, 1], counts[name, True, 0], counts[name, False, 1])
            for name in self._column_indices
        ]
        finding_scores = [score for score in scores if score.finding != NORMAL_COLUMN]
        micro_average = Score.from_counts(
            MICRO_AVERAGE_NAME,
            sum(score.true_positives for score in finding_scores),
            sum(score.false_positives for score in finding_scores),
            sum(score.false_negatives for score in finding_scores),
        )
        return [*scores, micro_average]


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return round(numerator / denominator, 4) if denominator else None


def _find_label_columns(columns: Sequence[str], label_names: Sequence[str]) -> dict[str, int]:
    """Return the column index of each label that has a column. "No Finding" is the column of Normal."""
    indices = {normalize_name(column).replace("nofinding", "normal"): index for index, column in enumerate(columns)}
    return {name: indices[normalize_name(name)] for name in label_names if normalize_name(name) in indices}
