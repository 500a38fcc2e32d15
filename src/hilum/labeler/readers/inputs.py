"""The selection of a reader for a path: a table, JSON Lines, a directory, an archive or one file."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from hilum.io.frames import DATAFRAME_PATH, convert_frame
from hilum.io.tables import normalize_name, read_bounded_lines, read_table
from hilum.labeler.readers.columns import ID_NAMES, SECTION_NAMES, TEXT_NAMES, ReportRow, select_columns
from hilum.labeler.readers.files import ARCHIVE_SUFFIXES, list_files, read_report_files
from hilum.labeler.readers.records import ReportRecord
from hilum.labeler.readers.tables import parse_rows
from hilum.labeler.readers.text_decoding import decode_escapes, describe_decoding_error
from hilum.utils.errors import Refusal, Unreadable

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_ID_COLUMN = "report_id"

_SAMPLE_ROW_COUNT = 200
_MAX_HEADER_SIZE = 2_000  # bytes
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", *_JSON_SUFFIXES)


@dataclass(frozen=True)
class ReportSource:
    """An input of reports that can be read more than once.

    Attributes:
        id_column: The name of the column of ids.
        read_records: Reads the input from its start, one record at a time.
    """

    id_column: str
    read_records: Callable[[], Iterable[ReportRecord]]


def open_reports(
    path: Path,
    *,
    id_column: str | None = None,
    text_columns: Sequence[str] = (),
    encoding: str | None = None,
    sheet: str | None = None,
    excluded_paths: Collection[Path] = (),
) -> ReportSource:
    """Open the reports at `path`.

    Args:
        path: A table, a directory, an archive or one report.
        id_column: A table's column of ids. By default it is selected by its name.
        text_columns: A table's columns of text. By default they are selected by their names.
        encoding: The encoding of text files, if it is not UTF-8.
        sheet: The worksheet of an xlsx file.
        excluded_paths: Files in a directory that are not reports.

    Raises:
        Refusal: If `path` does not exist, or a table's id or text column is missing or ambiguous.
    """
    name = path.name.lower()
    if not path.is_dir() and not path.is_file():
        raise Refusal(f"{path}: no such file or directory. Check the path.")
    if sheet is not None and not name.endswith(".xlsx"):
        raise Refusal(f"{path} is not an xlsx file, so it has no sheet {sheet!r}. Remove --sheet.")
    is_collection = path.is_dir() or name.endswith(ARCHIVE_SUFFIXES)
    if not is_collection and (name.endswith(_TABLE_SUFFIXES) or id_column or text_columns or _has_header(path)):
        return _open_table(path, id_column, text_columns, encoding, sheet)
    return ReportSource(DEFAULT_ID_COLUMN, lambda: read_report_files(list_files(path, excluded_paths), encoding))


def open_frame(frame: "pd.DataFrame", id_column: str | None, text_columns: Sequence[str]) -> ReportSource:
    """Open a DataFrame of reports, as `open_reports` opens a table."""

    def read_rows() -> tuple[list[str], Iterator[ReportRow]]:
        table = convert_frame(frame)
        return table.columns, table.rows

    return _open_rows(DATAFRAME_PATH, read_rows, id_column, text_columns)


def wrap_texts(texts: Iterable[object]) -> ReportSource:
    """Convert a mapping from id to text, or an iterable of texts whose ids are their indices, to a source.

    Raises:
        Refusal: If `texts` is a data frame of a library other than pandas.
    """
    if hasattr(texts, "columns"):
        raise Refusal("`reports` is not a pandas DataFrame. Convert it to one, or pass its column of texts.")
    items = texts.items() if hasattr(texts, "items") else enumerate(texts)
    records = []
    report_ids = set()
    for key, text in items:
        report_id = str(key)
        if report_id in report_ids:  # concatenated data frames repeat their index, so these are not one report
            records.append(ReportRecord(report_id, Unreadable("an earlier report has the same id")))
        elif isinstance(text, str):
            records.append(ReportRecord(report_id, decode_escapes(text)))
        else:
            records.append(ReportRecord(report_id, Unreadable("the report is not text")))
        report_ids.add(report_id)
    return ReportSource(DEFAULT_ID_COLUMN, lambda: records)


def _has_header(path: Path) -> bool:
    """Return whether a text file is a table of reports, such as a spreadsheet's "Text (tab delimited)" export."""
    with path.open("rb") as file:
        first_line = file.readline(_MAX_HEADER_SIZE).decode("ascii", "ignore")
    names = {normalize_name(name) for name in re.split(r"[\t,;|]", first_line)}
    return not names.isdisjoint([*TEXT_NAMES[0], *SECTION_NAMES]) and not names.isdisjoint(chain(*ID_NAMES))


def _open_table(
    path: Path, id_column: str | None, text_columns: Sequence[str], encoding: str | None, sheet: str | None
) -> ReportSource:
    def read_rows() -> tuple[list[str], Iterator[ReportRow]]:
        if path.name.lower().endswith(_JSON_SUFFIXES):
            return _read_json_lines(path, encoding)
        expected_names = [*chain(*ID_NAMES, *TEXT_NAMES), *SECTION_NAMES, *text_columns]
        if id_column:
            expected_names.append(id_column)
        table = read_table(path, expected_names, encoding, sheet=sheet)
        return table.columns, table.rows

    return _open_rows(path, read_rows, id_column, text_columns)


def _open_rows(
    path: Path,
    read_rows: Callable[[], tuple[list[str], Iterator[ReportRow]]],
    id_column: str | None,
    text_columns: Sequence[str],
) -> ReportSource:
    column_names, remaining_rows = read_rows()
    sample_rows = list(islice(remaining_rows, _SAMPLE_ROW_COUNT))
    columns = select_columns(path, column_names, id_column, text_columns, sample_rows)
    is_first_pass = True

    def read_records() -> Iterator[ReportRecord]:
        nonlocal is_first_pass
        if is_first_pass:  # opening a workbook is slow, so this pass continues the one that read the sample
            is_first_pass = False
            return parse_rows(chain(sample_rows, remaining_rows), columns)
        _, rows = read_rows()
        return parse_rows(rows, columns)

    id_name = DEFAULT_ID_COLUMN if columns.report_id is None else column_names[columns.report_id]
    return ReportSource(id_name, read_records)


def _read_json_lines(path: Path, encoding: str | None) -> tuple[list[str], Iterator[ReportRow]]:
    """Return the keys of all objects as column names, and a row for each line."""
    keys: dict[str, object] = {}
    for _, json_object in _read_json_objects(path, encoding):  # a key such as "addendum" can first occur on any line
        keys.update(json_object or {})
    if not keys:
        raise Refusal(f"{path}: this is not JSON Lines. Write one JSON object, with an id and a text, on each line.")

    def read_rows() -> Iterator[ReportRow]:
        for line_number, json_object in _read_json_objects(path, encoding):
            if json_object is None:
                yield line_number, Unreadable("the line is not a JSON object")
            else:
                yield line_number, [_format_json_value(json_object.get(key)) for key in keys]

    return list(keys), read_rows()


def _read_json_objects(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, object] | None]]:
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            for line_number, line in enumerate(read_bounded_lines(path, file), 1):
                if line.strip():
                    yield line_number, _parse_json_object(line)
    except (UnicodeError, LookupError) as error:
        raise Refusal(f"{path}: {describe_decoding_error(error)}.") from None


def _parse_json_object(line: str) -> dict[str, object] | None:
    try:
        value = json.loads(line, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _format_json_value(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(line for line in value if isinstance(line, str))
    return value if isinstance(value, str) else ""
