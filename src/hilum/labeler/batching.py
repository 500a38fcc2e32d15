"""The labeling of a stream of reports in batches, in parallel."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain, islice
from typing import NamedTuple

from hilum.io.tables import format_csv_cell
from hilum.labeler.evidence import HAS_NORMAL_STATEMENT, LabelValues, Mention, list_mentions
from hilum.labeler.pipeline import ReportLabeler, uses_vocabulary
from hilum.labeler.readers.records import Report
from hilum.labeler.vocabulary import Vocabulary
from hilum.utils.errors import Unreadable, summarize_exception
from hilum.utils.process_tuning import get_cpu_count
from hilum.utils.worker_pool import WorkerPool

INITIAL_EXAMPLE_COUNT = 60  # the first reports are all examples; later ones only if they add a label

_BATCH_LENGTHS = {"scope": 500_000, "syntax": 100_000}  # characters, for each method
_MIN_PARALLEL_BATCH_COUNTS = {"scope": 4, "syntax": 2}  # with fewer, starting the workers takes longer than labeling
_MAX_BATCH_SIZE = 5_000  # reports
_MAX_WORKER_COUNT = 6  # one process reads and writes for all workers, so more would only use memory


class Example(NamedTuple):
    """A labeled report that the summary page can show."""

    report_id: str
    text: str
    labels: LabelValues
    mentions: list[Mention]


@dataclass
class BatchResult:
    """The results for one batch of reports.

    Attributes:
        outcomes: For each report, its labels or its error.
        mentions_csv: The rows of the mentions table.
        examples: The reports that the summary page can show.
        match_count: The number of labeled reports that use a word of the vocabulary.
        uninformative_count: The number of other labeled reports that do not state normality either.
    """

    outcomes: list[LabelValues | Unreadable] = field(default_factory=list)
    mentions_csv: str = ""
    examples: list[Example] = field(default_factory=list)
    match_count: int = 0
    uninformative_count: int = 0


@lru_cache(maxsize=2)
def get_labeler(vocabulary: Vocabulary, method: str) -> ReportLabeler:
    """Return this process's labeler for `vocabulary` and `method`."""
    return ReportLabeler(vocabulary, method)


def label_batches(
    reports: Iterable[Report], vocabulary: Vocabulary, method: str
) -> Iterator[tuple[list[Report], BatchResult]]:
    """Yield each batch of `reports` with its result, in order. Only a few batches are in memory at a time."""
    label_batch = partial(_label_batch, vocabulary, method)
    batches = _split_into_batches(reports, _BATCH_LENGTHS[method])
    first_batches = list(islice(batches, _MIN_PARALLEL_BATCH_COUNTS[method]))
    if len(first_batches) < _MIN_PARALLEL_BATCH_COUNTS[method]:
        for index, batch in enumerate(first_batches):
            yield batch, label_batch((index, batch))
        return
    pending_batches: deque[list[Report]] = deque()

    def submit_batches() -> Iterator[tuple[int, list[Report]]]:
        for index, batch in enumerate(chain(first_batches, batches)):
            pending_batches.append(batch)
            yield index, batch

    with WorkerPool(min(get_cpu_count(), _MAX_WORKER_COUNT)) as pool:
        for result in pool.map(label_batch, submit_batches()):
            batch = pending_batches.popleft()
            yield batch, BatchResult([result] * len(batch)) if isinstance(result, Unreadable) else result


def _split_into_batches(reports: Iterable[Report], max_length: int) -> Iterator[list[Report]]:
    batch: list[Report] = []
    length = 0
    for report in reports:
        _, text, _, _ = report
        if isinstance(text, str):
            length += len(text)
        batch.append(report)
        if length > max_length or len(batch) == _MAX_BATCH_SIZE:
            yield batch
            batch = []
            length = 0
    if batch:
        yield batch


def _label_batch(vocabulary: Vocabulary, method: str, indexed_batch: tuple[int, list[Report]]) -> BatchResult:
    batch_index, reports = indexed_batch
    labeler = get_labeler(vocabulary, method)
    result = BatchResult()
    mention_lines = []
    example_flags = 0
    for report_id, text, _, _ in reports:
        if isinstance(text, Unreadable):
            result.outcomes.append(text)
            continue
        try:
            flags, evidence = labeler.analyze_report(text)
            labels = labeler.compute_labels(flags)
        except Unreadable as error:
            result.outcomes.append(error)
            continue
        except Exception as error:  # a partly analyzed report gets no labels, and does not stop the others
            result.outcomes.append(Unreadable(f"cannot parse the report ({summarize_exception(error)})"))
            continue
        result.outcomes.append(labels)
        if uses_vocabulary(flags):
            result.match_count += 1
        elif not flags & HAS_NORMAL_STATEMENT:
            result.uninformative_count += 1
        id_cell = format_csv_cell(report_id)
        for offset, spans in evidence:
            for start, end, (_, csv_line, _) in spans:
                mention_lines.append(f"{id_cell},{offset + start},{offset + end},{csv_line}")
        if flags & ~example_flags or (batch_index == 0 and len(result.outcomes) <= INITIAL_EXAMPLE_COUNT):
            example_flags |= flags
            result.examples.append(Example(report_id, text, labels, list_mentions(evidence)))
    result.mentions_csv = "".join(mention_lines)
    return result
