"""The selection of the id, text and metadata columns of a table of reports."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from hilum.io.tables import normalize_name
from hilum.utils.errors import Refusal, Unreadable, format_names, unknown_name_error
from hilum.utils.logging import logger

ReportRow = tuple[int, list[str] | Unreadable]  # the line that it starts on, and its cells

_ACCESSION_NAMES = [
    "accession",
    "accessionnumber",
    "accessionno",
    "accessionnum",
    "accessionnr",
    "accessionid",
    "acc",
    "accno",
    "accnum",
]
_STUDY_NAMES = ["studyinstanceuid", "studyuid", "studyiuid"]
# Each list takes precedence over those after it. Two columns from one list are ambiguous.
ID_NAMES = (
    ["reportid", "reportnumber", "reportno", "reportuid", "noteid", "documentid", "docid"],
    ["id", "uid"],
    _ACCESSION_NAMES,
    _STUDY_NAMES,
    ["studyid", "examid", "examinationid", "caseid", "orderid"],
)
TEXT_NAMES = (
    [
        "text",
        "report",
        "reports",
        "reporttext",
        "reportbody",
        "reportcontent",
        "fullreport",
        "fulltext",
        "freetext",
        "radiologyreport",
        "radreport",
        "resulttext",
        "notetext",
        "narrative",
    ],
    ["body", "content", "note", "notes", "result", "sentence"],
)
SECTION_NAMES = ["findings", "finding", "findingstext", "impression", "impressions", "impressiontext", "conclusion"]
_BODY_NAMES = ["body", "content", "result", "description"]
_SECTION_COLUMN = re.compile(
    r"""
    (?:report|rad|radiology|radiologists?|final)?
    (?: (?P<FINDINGS> findings? )
      | (?P<IMPRESSION> impressions? | conclusions? | opinion | interpretation | assessment )
      | (?P<COMMENT> summary | comment | remark )
      | (?P<ADDENDUM> addend(?:um|a) | amendment | correction | supplementary )
    )s?\d*(?:text|txt|section|notes?|report)?\d*
    """,
    re.VERBOSE,
)
_SECTION_WORD = re.compile(
    r"(?P<FINDINGS>findings)|(?P<IMPRESSION>impression|conclusion)|(?P<ADDENDUM>addend(?:um|a)|amendment)"
)
_CONTINUATION_COLUMN = re.compile(r"(?:text|report|reporttext|narrative)(?:part)?(?:\d+|cont|continued)")
# Columns that hold sentences but assert nothing about the image.
_CONTEXT_COLUMN = re.compile(
    r"history|indication|clinical|reason|question|referr|request|order|compar|prior|technique|recommend|"
    r"exam|procedure|protocol|name|radiologist$|physician|doctor|author|by$"
)
# Columns whose values can have several words, but are names, codes or labels unless they are sentences.
_METADATA_COLUMN = re.compile(
    r"image|study|series|modality|view|description|title|type|status|class|priority|code|mesh|problem|label|tag|"
    r"location|ward|department|unit|site|hospital|institution|facility|clinic|service|provider|address|race|ethnic|"
    r"scanner|device|manufacturer|file|path$|date|time|flag|count$"
)
_SENTENCE = re.compile(r"[a-z]{2} [a-z]{3,}\.(?:\s|$)", re.IGNORECASE)
_TWO_WORDS = re.compile(r"[a-z]{2} [a-z]{2}", re.IGNORECASE)
_THREE_WORDS = re.compile(r"[a-z] (?:\w+ )+[a-z]{2}", re.IGNORECASE)
PLACEHOLDERS = {"", "-", "n/a", "na", "nan", "null", "none", "nil", "y", "n", "yes", "no", "0", "1", "true", "false"}
_PATIENT_NAMES = ["patientid", "patient", "mrn", "subjectid", "patid"]
_STATUS_NAMES = ["reportstatus", "resultstatus", "status", "reporttype", "notetype", "documenttype", "type"]
_HEADING_NAMES = ["section", "sectionname", "sectiontype", "heading"]
_LINE_COLUMN = re.compile(r"(?:report|note|text)?(?:line|seq|sequence)(?:number|num|nbr|no|nr|id|index)?|(?:obx)?setid")
_VERSION_COLUMN = re.compile(r"(?:report)?(?:version|revision)(?:number|no)?")
_TIME_COLUMN = re.compile(
    r"(?:report(?:ed)?|result|signed|verified|created|store)?(?:date|time|datetime|dttm|timestamp|at|on)"
)
_STUDY_NOUNS = "(?:study|exam|examination|procedure|acquisition|scan|image|imaging|xray|service|visit|performed)"
_STUDY_DATE_COLUMN = re.compile(rf"{_STUDY_NOUNS}(?:date|datetime|dt|dttm|timestamp|at|on)|date(?:of)?{_STUDY_NOUNS}")


@dataclass(frozen=True)
class ReportColumns:
    """The index of each column that has a role, or None where the table has no such column."""

    report_id: int | None
    texts: list[tuple[str, int]]  # the heading, which is empty for the whole report, and the index
    accession: int | None
    study_uid: int | None
    patient_id: int | None
    status: int | None
    heading: int | None
    line_number: int | None
    version: int | None
    timestamp: int | None
    study_date: int | None


def find_column(
    path: Path, columns: Sequence[str], name_groups: Sequence[Collection[str]], role: str, hint: str
) -> int | None:
    """Return the index of the column whose normalized name is in the earliest of `name_groups`, or None.

    Raises:
        Refusal: If that group matches several columns. The message names `path` and `role`, and ends with `hint`.
    """
    for names in name_groups:
        candidates = [column for column in columns if normalize_name(column) in names]
        if len(candidates) > 1:
            raise Refusal(f"{path}: it is ambiguous which column holds the {role}: {format_names(candidates)}. {hint}")
        if candidates:
            return columns.index(candidates[0])
    return None


def select_columns(
    path: Path, columns: list[str], id_column: str | None, text_columns: Sequence[str], sample_rows: Sequence[ReportRow]
) -> ReportColumns:
    """Assign roles to the `columns` of the table at `path`, by their names unless the options name them.

    Raises:
        Refusal: If the id or text column is missing or ambiguous, or another column holds prose in `sample_rows`.
    """
    names = [normalize_name(column) for column in columns]

    def get_index(name: str) -> int:
        if normalize_name(name) not in names:
            raise Refusal(f"{path}: {unknown_name_error('column', name, columns)}")
        return columns.index(name) if name in columns else names.index(normalize_name(name))

    def find_by_name(candidates: Sequence[str]) -> int | None:
        return next((names.index(name) for name in candidates if name in names), None)

    def find_by_pattern(pattern: re.Pattern[str]) -> int | None:
        return find_by_name([name for name in names if pattern.fullmatch(name)])

    def create_refusal(role: str, option: str) -> Refusal:
        listing = format_names([column[:40] for column in columns], 20)
        return Refusal(f"{path}: no column has a standard name for the {role}. Choose one with {option}: {listing}.")

    if text_columns:
        texts = [(_get_heading(names[index]) or columns[index], index) for index in map(get_index, text_columns)]
    else:
        texts = _find_text_columns(path, columns, sample_rows)
    if not texts:
        raise create_refusal("report text", "--text-column")
    if id_column:
        id_index: int | None = get_index(id_column)
    else:
        id_index = find_column(path, columns, ID_NAMES, "report id", "Choose one with --id-column.")
    if id_index is None and len(columns) > len(texts):
        raise create_refusal("report id", "--id-column")
    if not text_columns:
        _validate_unread_columns(path, columns, [index for _, index in texts], sample_rows)
    line_index = find_by_pattern(_LINE_COLUMN)
    return ReportColumns(
        report_id=id_index,
        texts=texts,
        accession=find_by_name(_ACCESSION_NAMES),
        study_uid=find_by_name(_STUDY_NAMES),
        patient_id=find_by_name(_PATIENT_NAMES),
        status=find_by_name(_STATUS_NAMES),
        heading=find_by_name(_HEADING_NAMES),
        line_number=None if line_index == id_index else line_index,
        version=find_by_pattern(_VERSION_COLUMN),
        timestamp=find_by_pattern(_TIME_COLUMN),
        study_date=find_by_pattern(_STUDY_DATE_COLUMN),
    )


def _find_text_columns(path: Path, columns: list[str], sample_rows: Sequence[ReportRow]) -> list[tuple[str, int]]:
    """Return the heading and index of each text column, in the order in which they are concatenated."""
    names = [normalize_name(column) for column in columns]
    hint = "Choose one with --text-column."
    standard_headings = set(map(_get_heading, names))
    body_index = find_column(path, columns, TEXT_NAMES[:1], "report text", hint)
    has_whole_report = body_index is not None
    if not has_whole_report and "FINDINGS" not in standard_headings:
        body_names = _BODY_NAMES if "IMPRESSION" in standard_headings else TEXT_NAMES[1]
        body_index = find_column(path, columns, [body_names], "report text", hint)
    body = [] if body_index is None else [("", body_index)]
    continuations = [("", index) for index, name in enumerate(names) if _CONTINUATION_COLUMN.fullmatch(name)]
    sections = []
    for index, name in enumerate(names):
        heading = _select_heading(name, _get_values(sample_rows, index), has_whole_report)
        if heading:
            sections.append((heading, index))
    return [*body, *continuations, *sorted(sections, key=lambda section: section[0] == "ADDENDUM")]


def _select_heading(name: str, values: list[str], has_whole_report: bool) -> str | None:
    """Return the section that a column with the sample `values` holds, or None if it is not report text."""
    heading = _get_heading(name)
    has_standard_name = heading is not None
    if not has_standard_name and not _CONTEXT_COLUMN.search(name) and not _METADATA_COLUMN.search(name):
        match = _SECTION_WORD.search(name)
        heading = match.lastgroup if match else None
    if not values:  # the first text may follow the sample
        return heading
    if heading == "COMMENT":  # it may hold only notes such as "checked"
        return heading if any(map(_TWO_WORDS.search, values)) else None
    if heading == "FINDINGS" and (has_whole_report or not has_standard_name):  # it may hold labels
        return heading if _is_mostly_prose(values) else None
    return heading


def _validate_unread_columns(
    path: Path, columns: list[str], text_indices: list[int], sample_rows: Sequence[ReportRow]
) -> None:
    """Refuse a table with prose outside the selected text columns, and log which columns are selected."""
    prose_names = []
    label_names = []
    for index, column in enumerate(columns):
        name = normalize_name(column)
        if index in text_indices or _CONTEXT_COLUMN.search(name):
            continue
        values = _get_values(sample_rows, index)
        if any(map(_SENTENCE.search, values)) or (_is_mostly_prose(values) and not _METADATA_COLUMN.search(name)):
            prose_names.append(column)
        elif values and (_get_heading(name) or _SECTION_WORD.search(name)) and not _METADATA_COLUMN.search(name):
            label_names.append(column)
    text_names = format_names([columns[index] for index in text_indices], 10)
    if prose_names:
        raise Refusal(
            f"{path}: it is ambiguous whether the text in {format_names(prose_names)} is part of the report in "
            f"{text_names}. Pass --text-column once for each column to read."
        )
    if label_names:
        logger.warning(
            f"{path}: the report text is read from {text_names}, and not from {format_names(label_names)}, which "
            "holds no sentences. If that is part of the report, pass --text-column once for each column to read."
        )
    elif len(text_indices) > 1:
        logger.info(f"{path}: the report text is read from {text_names}. --text-column selects other columns.")


def _get_values(rows: Sequence[ReportRow], column_index: int) -> list[str]:
    """Return the cells of a column that are not blank or placeholders."""
    values = [cells[column_index] for _, cells in rows if isinstance(cells, list)]
    return [value for value in values if value.lower() not in PLACEHOLDERS]


def _is_mostly_prose(values: list[str]) -> bool:
    prose_values = [value for value in values if _SENTENCE.search(value) or _THREE_WORDS.search(value)]
    return 2 * len(prose_values) > len(values)


def _get_heading(name: str) -> str | None:
    match = _SECTION_COLUMN.fullmatch(name)
    return match.lastgroup if match else None
