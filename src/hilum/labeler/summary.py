"""The totals, failures and examples of a labeling job, and the HTML page that shows them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hilum.labeler.batching import INITIAL_EXAMPLE_COUNT, BatchResult, Example
from hilum.labeler.evidence import LabelValues, Mention
from hilum.labeler.pipeline import VocabularyMismatchError
from hilum.labeler.readers.records import Report
from hilum.labeler.vocabulary import Vocabulary
from hilum.utils.errors import Refusal, Unreadable

_EXAMPLES_PER_LABEL = 3
_MAX_EXAMPLE_LENGTH = 5_000  # characters
_MAX_PLOTTED_FINDINGS = 40
# The fraction of reports that must use the vocabulary. One that lists no anatomy may have only a rare finding.
_MIN_MATCH_FRACTION = 0.5
_MIN_MATCH_FRACTION_WITHOUT_ANATOMY = 0.02


class LabelSummary:
    """Accumulates the results of a job, batch by batch.

    Attributes:
        failures: The id of each report that got no labels, and the reason.
        uninformative_count: The number of reports such as "No interval change", which name nothing in the vocabulary
            and whose labels are all blank. It is 0 for a vocabulary that lists no anatomy.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.failures: list[tuple[str, str]] = []
        self.uninformative_count = 0
        self._label_names = vocabulary.label_names
        self._has_anatomy_list = bool(vocabulary.anatomy)
        self._combination_counts: Counter[LabelValues] = Counter()
        self._examples: list[Example] = []
        self._example_counts: Counter[tuple[str, int]] = Counter()
        self._match_count = 0
        self._mismatch_count = 0

    @property
    def labeled_count(self) -> int:
        """The number of reports that got labels."""
        return self._combination_counts.total()

    def add_batch(self, reports: list[Report], result: BatchResult) -> None:
        """Include the `result` of one batch of `reports`."""
        self._match_count += result.match_count
        if self._has_anatomy_list:
            self.uninformative_count += result.uninformative_count
        self._combination_counts.update([outcome for outcome in result.outcomes if isinstance(outcome, tuple)])
        for (report_id, _, _, _), outcome in zip(reports, result.outcomes, strict=True):
            if isinstance(outcome, Unreadable):
                self.failures.append((report_id, str(outcome)))
            if isinstance(outcome, VocabularyMismatchError):
                self._mismatch_count += 1
        for example in result.examples:
            labels = self._list_labels(example)
            has_rare_label = any(self._example_counts[label] < _EXAMPLES_PER_LABEL for label in labels)
            if has_rare_label or len(self._examples) < INITIAL_EXAMPLE_COUNT:
                self._example_counts.update(labels)
                self._examples.append(example)

    def validate_coverage(self, input_path: Path) -> None:
        """Refuse an input whose labels would be nearly all blank.

        Raises:
            Refusal: If no report is readable, or the vocabulary matches too few.
        """
        readable_count = self.labeled_count + self._mismatch_count
        if not readable_count:
            reason = "it holds no report"
            if self.failures:
                [(commonest_reason, _)] = Counter(reason for _, reason in self.failures).most_common(1)
                reason = f"none of its reports can be read (most often: {commonest_reason})"
            raise Refusal(f"{input_path}: {reason}. Check the path, and that --text-column names the report text.")
        match_count = self.labeled_count - self.uninformative_count if self._has_anatomy_list else self._match_count
        min_fraction = _MIN_MATCH_FRACTION if self._has_anatomy_list else _MIN_MATCH_FRACTION_WITHOUT_ANATOMY
        if match_count < min_fraction * readable_count:
            raise Refusal(
                f"{input_path}: the vocabulary matches only {match_count:,} of {readable_count:,} reports, so they are "
                "probably in another language or about another organ. Remove those reports, or pass a --vocabulary "
                "for their organ. The cues are English."
            )

    def count_labels(self) -> dict[str, Counter[int | None]]:
        """Return, for each label column, the number of reports with each value."""
        counts: dict[str, Counter[int | None]] = {name: Counter() for name in self._label_names}
        for labels, report_count in self._combination_counts.items():
            for name, value in zip(self._label_names, labels, strict=True):
                counts[name][value] += report_count
        return counts

    def write_page(self, path: Path, **template_values: Any) -> None:
        """Write the HTML page. `template_values` are the template's `result`, `source` and `method`."""
        from hilum.outputs.html import write_page

        examples = []
        first_example_indices: dict[tuple[str, int], int] = {}
        for index, example in enumerate(self._examples):
            labels = self._list_labels(example)
            examples.append({"id": example.report_id, "labels": labels, "pieces": list(_split_at_mentions(example))})
            for label in labels:
                first_example_indices.setdefault(label, index)
        write_page(
            path,
            "labels.html",
            counts=self.count_labels(),
            chart=self._plot_co_occurrence(),
            examples=examples,
            anchors=first_example_indices,
            **template_values,
        )

    def _list_labels(self, example: Example) -> list[tuple[str, int]]:
        """Return the name and value of each label that is not blank."""
        pairs = zip(self._label_names, example.labels, strict=True)
        return [(name, value) for name, value in pairs if value is not None]

    def _plot_co_occurrence(self) -> str | None:
        import numpy as np

        from hilum.outputs.plots import plot_co_occurrence

        finding_labels = np.array(list(self._combination_counts), object)[:, :-1]  # without Normal
        is_present = (finding_labels == 1).astype(np.int64)
        report_counts = np.array(list(self._combination_counts.values()))
        pair_counts = is_present.T @ (is_present * report_counts[:, None])
        finding_counts = np.diag(pair_counts)
        plotted_count = min(np.count_nonzero(finding_counts), _MAX_PLOTTED_FINDINGS)
        if not plotted_count:
            return None
        indices = np.argsort(-finding_counts, kind="stable")[:plotted_count]
        names = [self._label_names[index] for index in indices]
        return plot_co_occurrence(names, pair_counts[np.ix_(indices, indices)])


def _split_at_mentions(example: Example) -> Iterator[tuple[str, Mention | None]]:
    """Yield consecutive substrings of the report, each with the mention that it is, or None."""
    text = example.text
    offset = 0
    for mention in sorted(example.mentions):
        if mention.end > offset and mention.start < _MAX_EXAMPLE_LENGTH:
            yield text[offset : mention.start], None
            yield text[max(offset, mention.start) : mention.end], mention
            offset = mention.end
    ellipsis = " …" if len(text) > _MAX_EXAMPLE_LENGTH else ""
    yield text[offset:_MAX_EXAMPLE_LENGTH] + ellipsis, None
