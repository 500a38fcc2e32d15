"""`hilum.label`: convert radiology reports to a table of findings."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from io import StringIO
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hilum.io.frames import TableSource, hash_source, is_dataframe
from hilum.io.tables import (
    format_csv_cell,
    format_csv_line,
    normalize_name,
    open_line_writer,
    unescape_formula,
    write_table,
)
from hilum.labeler.batching import get_labeler, label_batches
from hilum.labeler.evidence import LabelValues, Mention
from hilum.labeler.metrics import GoldScorer, Score
from hilum.labeler.readers.inputs import DEFAULT_ID_COLUMN, ReportSource, open_frame, open_reports, wrap_texts
from hilum.labeler.readers.merging import RelatedRecordsError, SkippedReports, merge_reports, stream_reports
from hilum.labeler.readers.records import Report
from hilum.labeler.summary import LabelSummary
from hilum.labeler.vocabulary import Vocabulary, load_vocabulary
from hilum.utils.errors import Refusal, Unreadable, format_count
from hilum.utils.hashing import compute_hash, hash_file
from hilum.utils.logging import create_progress_bar, logger
from hilum.utils.output_directory import OutputDirectory, open_output_directory
from hilum.utils.source_records import get_label_record_name, write_source_record

if TYPE_CHECKING:
    import pandas as pd

    from hilum.labeler.image_matching import ImageMatcher

AnyPath = str | PathLike[str]
_TableStorage = Path | StringIO

_format_labels = lru_cache(maxsize=10_000)(format_csv_line)  # most combinations of labels occur many times


class LabelFiles(NamedTuple):
    """The paths of the output files. The last three exist only if they have rows."""

    labels: Path
    mentions: Path
    page: Path
    failures: Path
    unmatched: Path
    scores: Path

    @classmethod
    def from_table_path(cls, path: Path) -> LabelFiles:
        """Name the other files after the table of labels at `path`.

        Raises:
            Refusal: If `path` is not the path of a CSV file.
        """
        if path.suffix.lower() != ".csv" or path.is_dir():
            raise Refusal(f"{path}: the labels are one CSV file. Set --out to a name such as labels.csv.")
        suffixes = [".mentions.csv", ".html", ".failures.csv", ".unmatched.csv", ".scores.csv"]
        return cls(path, *(path.with_name(path.stem + suffix) for suffix in suffixes))


@dataclass(frozen=True)
class Labels:
    """The result of `label`.

    Attributes:
        reports: The number of labeled reports.
        images: The number of images that were matched to them, or None without `images`.
        counts: For each finding, and for Normal, the number of reports with the label 1.
        failures: The id of each failed report or the path of each failed image, and the reason.
        unmatched: For each other input without a row: "report" or "image", its name, and the reason.
        scores: With `gold`, the scores of each column, and then the micro average of the findings.
        files: The output paths, or None without `out`.
    """

    reports: int
    images: int | None
    counts: dict[str, int]
    failures: list[tuple[str, str]] = field(repr=False)
    unmatched: list[tuple[str, str, str]] = field(repr=False)
    scores: list[Score] = field(repr=False)
    files: LabelFiles | None = field(repr=False)
    _label_table: _TableStorage = field(repr=False)
    _mention_table: _TableStorage = field(repr=False)

    def to_frame(self) -> pd.DataFrame:
        """Return the table of labels: 1 present, 0 negated, -1 uncertain, NaN not mentioned."""
        return _read_frame(self._label_table, dict.fromkeys(self.counts, float))

    def mentions(self) -> pd.DataFrame:
        """Return every mention, with its offsets in the report, its concept and the cue that decided its status."""
        return _read_frame(self._mention_table, {"start": int, "end": int})

    def _repr_html_(self) -> str:
        from hilum.outputs.notebook import list_failure_notes, render_summary

        title = f"The labels of {format_count(self.reports, 'report')}: 1 present, 0 negated, -1 uncertain"
        return render_summary(title, self.to_frame(), list_failure_notes(self.failures))


def label(
    reports: TableSource | Iterable[str] | Mapping[str, str],
    out: AnyPath | None = None,
    *,
    images: AnyPath | None = None,
    vocabulary: TableSource | None = None,
    method: str = "scope",
    gold: TableSource | None = None,
    id_column: str | None = None,
    text_column: str | Sequence[str] = (),
    all_views: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> Labels:
    """Label each finding of each report as present, negated or uncertain.

    Args:
        reports: The path of a table, a directory, an archive or one report; a DataFrame; a list of texts; or a
            mapping from id to text.
        out: The CSV file to write. The other output files are named after it. By default nothing is written.
        images: A directory of DICOM files. The table then has a row for each frontal image, and can be trained on.
        vocabulary: A TOML file, or a table or DataFrame of findings and terms. The default is the chest vocabulary.
        method: "scope" (word order) or "syntax" (dependency graph; needs spaCy).
        gold: A table or DataFrame of true labels to score against.
        id_column: The table's column of report ids, if its name is not a standard one.
        text_column: The table's column or columns of text, if their names are not standard ones.
        all_views: Match every view and body part, and not only frontal radiographs.
        sheet: The worksheet to read from an xlsx file.
        encoding: The encoding of text files, if it is not UTF-8.
        overwrite: Replace the output of other reports or options at `out`.

    Returns:
        The labels, mentions and counts, and the inputs that failed or got no row.

    Raises:
        Refusal: If an input or option is invalid, or the vocabulary does not match the reports.
    """
    files = None if out is None else LabelFiles.from_table_path(Path(out))
    if isinstance(reports, str) and not os.path.exists(reports):  # noqa: PTH110 (Path raises on a long text)
        raise Refusal(f"{reports[:200]}: no such file or directory. Check the path, or pass texts as a list.")
    loaded_vocabulary = load_vocabulary() if vocabulary is None else load_vocabulary(vocabulary, encoding)
    get_labeler(loaded_vocabulary, method)  # refuses an unavailable method before any report is read
    text_columns = [text_column] if isinstance(text_column, str) else text_column
    input_path = None
    if isinstance(reports, str | PathLike):
        input_path = Path(reports)
        source = open_reports(
            input_path,
            id_column=id_column,
            text_columns=text_columns,
            encoding=encoding,
            sheet=sheet,
            excluded_paths=files or (),
        )
    elif is_dataframe(reports):
        source = open_frame(reports, id_column, text_columns)
    else:
        source = wrap_texts(reports)
    matcher = None
    if images:
        from hilum.labeler.image_matching import ImageMatcher  # imports pydicom

        table_directory = files.labels.parent if files else Path()
        matcher = ImageMatcher(Path(images), table_directory, all_views, loaded_vocabulary.anatomy, input_path)
    job = _LabelJob(
        source=source,
        input_path=input_path,
        vocabulary=loaded_vocabulary,
        method=method,
        gold=gold,
        encoding=encoding,
        matcher=matcher,
        files=files,
    )
    if not files:
        return job.label_source(None)

    input_paths = [Path(path) for path in (input_path, vocabulary, gold) if isinstance(path, str | PathLike)]
    options = [images and Path(images).resolve(), method, id_column, text_columns, all_views]
    if sheet:
        options.append(sheet)
    options += [hash_source(table) for table in (reports, vocabulary, gold) if is_dataframe(table)]
    texts = None if input_path else [record.to_report() for record in source.read_records()]
    with _open_output(files, input_paths, [options, texts], overwrite) as output:
        result = job.label_source(LabelFiles(*(output.staging / path.name for path in files)))
        if input_path:
            reader_options = {
                "id_column": id_column,
                "text_columns": text_columns,
                "encoding": encoding,
                "sheet": sheet,
            }
            record = {"reports": input_path.resolve(), "options": reader_options}
            write_source_record(output.staging / get_label_record_name(files.labels), record)
    return replace(result, _label_table=files.labels, _mention_table=files.mentions)


@dataclass(frozen=True, kw_only=True)
class _LabelJob:
    """The validated inputs of one call of `label`."""

    source: ReportSource
    input_path: Path | None
    vocabulary: Vocabulary
    method: str
    gold: TableSource | None
    encoding: str | None
    matcher: ImageMatcher | None
    files: LabelFiles | None

    def label_source(self, staged_files: LabelFiles | None) -> Labels:
        """Label all reports, and write to `staged_files` what the caller then moves to `files`."""
        if not self.matcher:
            with suppress(RelatedRecordsError):
                return self._label_reports(stream_reports(self.source.read_records()), [], staged_files)
        skipped: SkippedReports = []
        find_study = self.matcher.find_study if self.matcher else None
        reports = merge_reports(self.source.read_records(), skipped, find_study)
        return self._label_reports(reports, skipped, staged_files)

    def _label_reports(
        self, reports: Iterable[Report], skipped: SkippedReports, staged_files: LabelFiles | None
    ) -> Labels:
        matcher = self.matcher
        label_names = self.vocabulary.label_names
        id_column = self.source.id_column
        scorer = None if self.gold is None else GoldScorer(self.gold, id_column, label_names, self.encoding)
        columns = matcher.get_columns(label_names) if matcher else label_names
        if normalize_name(id_column) in {normalize_name(name) for name in (*columns, *Mention._fields)}:
            id_column = DEFAULT_ID_COLUMN
        summary = LabelSummary(self.vocabulary)
        label_table = staged_files.labels if staged_files else StringIO()
        mention_table = staged_files.mentions if staged_files else StringIO()
        with (
            _open_writer(label_table, [id_column, *columns]) as write_labels,
            _open_writer(mention_table, [id_column, *Mention._fields]) as write_mentions,
            create_progress_bar("Labelling", unit=" reports") as progress_bar,
        ):
            for batch, batch_result in label_batches(reports, self.vocabulary, self.method):
                summary.add_batch(batch, batch_result)
                if scorer:
                    scorer.add_batch(batch, batch_result.outcomes)
                write_labels(_format_rows(batch, batch_result.outcomes, matcher))
                write_mentions(batch_result.mentions_csv)
                progress_bar.update(len(batch))
        self._validate_summary(summary, skipped)

        unmatched = [("report", report_id, reason) for report_id, reason in skipped]
        result = Labels(
            reports=summary.labeled_count,
            images=matcher.matched_count if matcher else None,
            counts={name: value_counts[1] for name, value_counts in summary.count_labels().items()},
            failures=summary.failures + (matcher.failures if matcher else []),
            unmatched=unmatched + (matcher.list_unmatched() if matcher else []),
            scores=scorer.compute_scores() if scorer else [],
            files=self.files,
            _label_table=label_table,
            _mention_table=mention_table,
        )
        if staged_files:
            _write_optional_tables(staged_files, result, id_column)
            source_name = self.input_path.name if self.input_path else "Python"
            summary.write_page(staged_files.page, result=result, source=source_name, method=self.method)
        return result

    def _validate_summary(self, summary: LabelSummary, skipped: SkippedReports) -> None:
        if self.input_path:
            if skipped and not summary.labeled_count and not summary.failures:
                report_id, reason = skipped[0]
                raise Refusal(
                    f"{self.input_path}: all its reports are skipped ({report_id}: {reason}). Check the path."
                )
            summary.validate_coverage(self.input_path)
        if self.files and summary.labeled_count == summary.uninformative_count:
            reason = "the texts name nothing in the vocabulary" if summary.labeled_count else "there are no texts"
            if summary.failures:
                _, reason = summary.failures[0]
            raise Refusal(
                f"No report could be labelled ({reason}), so {self.files.labels} is not written. Check the texts."
            )
        if summary.uninformative_count:
            count = format_count(summary.uninformative_count, "report")
            logger.warning(f"All labels are blank for {count} with no term or anatomy of the vocabulary.")


def _open_output(
    files: LabelFiles, input_paths: list[Path], settings: object, overwrite: bool
) -> AbstractContextManager[OutputDirectory]:
    conflicts = {path.resolve() for path in input_paths} & {path.resolve() for path in files}
    if conflicts:
        raise Refusal(f"{conflicts.pop()} is an input, and would be overwritten. Choose another --out.")
    job_id = compute_hash([hash_file(path) if path.is_file() else path.resolve() for path in input_paths], settings)
    directory = files.labels.parent.absolute()
    names = [path.name for path in files]
    return open_output_directory(directory, f"label-{files.labels.stem}", job_id, names, overwrite, incremental=False)


def _open_writer(table: _TableStorage, columns: Sequence[str]) -> AbstractContextManager[Callable[[str], object]]:
    if isinstance(table, Path):
        return open_line_writer(table, columns)
    table.write(format_csv_line(columns))
    return nullcontext(table.write)


def _format_rows(reports: list[Report], outcomes: list[LabelValues | Unreadable], matcher: ImageMatcher | None) -> str:
    """Return the CSV rows of the labels table: one for each labeled report, or for each of its images."""
    lines: list[str] = []
    for report, labels in zip(reports, outcomes, strict=True):
        if isinstance(labels, Unreadable):
            continue
        if matcher:
            lines += map(format_csv_line, matcher.assign_images(report, labels))
        else:
            report_id, _, _, _ = report
            lines.append(f"{format_csv_cell(report_id)},{_format_labels(labels)}")
    return "".join(lines)


def _write_optional_tables(files: LabelFiles, result: Labels, id_column: str) -> None:
    if result.failures:
        write_table(files.failures, [id_column, "reason"], result.failures)
    if result.unmatched:
        write_table(files.unmatched, ["side", "name", "reason"], result.unmatched)
    if result.scores:
        write_table(files.scores, Score._fields, result.scores)


def _read_frame(table: _TableStorage, numeric_dtypes: Mapping[str, type]) -> pd.DataFrame:
    import pandas as pd

    source = table if isinstance(table, Path) else StringIO(table.getvalue())
    frame = pd.read_csv(source, dtype=str, na_filter=False).map(unescape_formula).rename(columns=unescape_formula)
    for name, dtype in numeric_dtypes.items():
        frame[name] = pd.to_numeric(frame[name]).astype(dtype)
    return frame
