"""The conversion of a table's rows to report records."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from hilum.io.tables import normalize_name
from hilum.labeler.readers.columns import PLACEHOLDERS, ReportColumns, ReportRow
from hilum.labeler.readers.records import ReportRecord, Status
from hilum.labeler.readers.text_decoding import decode_escapes, detect_status, join_sections
from hilum.utils.errors import Unreadable

_HEADING_VALUE = re.compile(
    r"(?:clinical)?(?:history|indications?|information|details)|reasonforexam|comparisons?|technique|findings?|"
    r"impressions?|conclusions?|recommendations?|addendum"
)
_STATUSES = {  # words, and the codes of HL7 v2 table 0123
    **dict.fromkeys(["p", "prelim", "preliminary", "provisional", "draft", "partial", "wetread"], Status.PRELIMINARY),
    **dict.fromkeys(["r", "unverified", "unsigned", "dictated", "transcribed"], Status.UNVERIFIED),
    **dict.fromkeys(["f", "final", "finalized", "finalised", "verified", "signed", "authorised"], Status.FINAL),
    **dict.fromkeys(["c", "corrected"], Status.CORRECTED),
    **dict.fromkeys(["addendum", "addended", "amended", "amendment", "appended", "correction"], Status.ADDENDUM),
    **dict.fromkeys(["cancelled", "canceled", "deleted", "retracted", "enteredinerror"], Status.EXCLUDED),
}


def parse_rows(rows: Iterable[ReportRow], columns: ReportColumns) -> Iterator[ReportRecord]:
    """Yield a record for each row. A row that is invalid or has no id gives a record whose text is the error."""
    report_id = ""
    for row_number, (file_line, cells) in enumerate(rows, 1):
        if isinstance(cells, Unreadable):
            yield ReportRecord(f"line {file_line}", cells)
            continue
        line_number = None if columns.line_number is None else _parse_integer(cells[columns.line_number])
        previous_id = report_id if line_number and line_number > 1 else ""  # some exports state the id only once
        report_id = str(row_number) if columns.report_id is None else cells[columns.report_id] or previous_id
        if not report_id:
            yield ReportRecord(f"line {file_line}", Unreadable("the report has no id"))
            continue
        text = _read_text(cells, columns)
        status = detect_status(text)
        if columns.status is not None:
            column_status = _parse_status(cells[columns.status])
            if column_status is Status.EXCLUDED:
                text = f"its status is {cells[columns.status]}"
                status = column_status
            elif status is not Status.ADDENDUM and column_status is not Status.UNSTATED:
                status = column_status
        yield ReportRecord(
            report_id,
            text,
            "" if columns.accession is None else cells[columns.accession],
            "" if columns.study_uid is None else cells[columns.study_uid],
            "" if columns.patient_id is None else cells[columns.patient_id],
            status,
            "" if columns.version is None else cells[columns.version],
            "" if columns.timestamp is None else cells[columns.timestamp],
            "" if columns.study_date is None else cells[columns.study_date],
            line_number,
        )


@lru_cache(maxsize=1_000)
def _parse_status(value: str) -> Status:
    return _STATUSES.get(normalize_name(value).removesuffix("report"), Status.UNSTATED)


def _read_text(cells: list[str], columns: ReportColumns) -> str:
    first_heading, first_index = columns.texts[0]
    if len(columns.texts) == 1:
        text = decode_escapes(cells[first_index])
    else:
        whole_report = "" if first_heading else cells[first_index]
        text = join_sections(
            (heading, decode_escapes(cells[index]))
            for heading, index in columns.texts
            # An export often repeats a section of the whole report in a column of its own.
            if cells[index].lower() not in PLACEHOLDERS and not (heading and _has_section(whole_report, cells[index]))
        )
    if columns.heading is not None and _HEADING_VALUE.fullmatch(normalize_name(cells[columns.heading])):
        return join_sections([(cells[columns.heading].rstrip(": "), text)])
    return text


def _has_section(report: str, section: str) -> bool:
    """Return whether `report` ends with `section` as whole sentences: "No effusion." does not end with "effusion."."""
    return report.endswith(section) and report.removesuffix(section).rstrip()[-1:] in ("", ".", ":")


def _parse_integer(text: str) -> int | None:
    digits = text.removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else None
