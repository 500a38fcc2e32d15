"""One report from the several records of a study: its lines, its versions and its addenda.

Most inputs have one record per study, and `stream_reports` passes them on in a single pass. When it meets related
records, the caller starts again with `merge_reports`, which groups them on disk so that memory does not grow.
"""

import pickle
import re
import sqlite3
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter

from hilum.io.patient_ids import normalize_patient_id
from hilum.labeler.readers.records import Report, ReportRecord, Status
from hilum.labeler.readers.text_decoding import append_addendum
from hilum.labeler.readers.versions import sort_versions
from hilum.utils.errors import Unreadable

SkippedReports = list[tuple[str, str]]  # the id of each report that gets no row of its own, and the reason

_FIRST_CHECK_COUNT = 1024  # records before the first check for repeated ids; each later check doubles it
_MAIN_HEADING = re.compile(r"\b(findings|impression|conclusion)\s*:", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"[T ]*\d\d?:\d\d.*|(?<=^\d{8}).*")
_PRECEDENCES = {Status.PRELIMINARY: 0, Status.UNVERIFIED: 1, Status.UNVERIFIED_FINAL: 2}
_MAX_PRECEDENCE = 3  # of every other status
_MAIN_STATUSES = (Status.UNSTATED, Status.FINAL)


class RelatedRecordsError(Exception):
    """Some records may belong together, so the input must be read again with `merge_reports`."""


def stream_reports(records: Iterable[ReportRecord]) -> Iterator[Report]:
    """Yield each record as a report, at a cost of eight bytes of memory each.

    Raises:
        RelatedRecordsError: If an id repeats, or a record can amend or replace another. The reports that were
            yielded until then must be discarded.
    """
    id_hashes = array("q")
    check_count = _FIRST_CHECK_COUNT
    for record in records:
        if record.instance_uid:
            raise RelatedRecordsError
        if record.status not in _MAIN_STATUSES and (
            record.accession or record.study_uid or record.status is Status.EXCLUDED
        ):
            raise RelatedRecordsError
        id_hashes.append(hash(record.report_id))
        if len(id_hashes) == check_count:
            _validate_unique_ids(id_hashes)
            check_count *= 2
        yield record.to_report()
    _validate_unique_ids(id_hashes)


def merge_reports(
    records: Iterable[ReportRecord], skipped: SkippedReports, find_study: Callable[[Report], str] | None = None
) -> Iterator[Report]:
    """Yield the merged reports, in the order of their first records.

    Args:
        records: The records of one input.
        skipped: Receives each report that is excluded, superseded or joined to another.
        find_study: Returns a key for the images of a report, or "" if it has none. All reports of the same images
            become one. Without it, a study's reports are merged only if their statuses relate them.
    """

    def exclude_records() -> Iterator[ReportRecord]:
        for record in records:
            if record.status is Status.EXCLUDED:
                skipped.append((record.report_id, str(record.text)))
            else:
                yield record

    def get_study_key(record: ReportRecord) -> str:
        if isinstance(record.text, Unreadable) or not record.text:
            return ""
        image_key = find_study(record.to_report()) if find_study else ""
        if image_key:
            return f"image {image_key}"
        study_key = record.study_uid or record.accession.casefold()
        return f"study {study_key} {normalize_patient_id(record.patient_id)}" if study_key else ""

    id_groups = _group_records(exclude_records(), lambda record: record.report_id)
    reports = (report for group in id_groups for report in _merge_same_id(group))
    for indexed_records in _group_records(reports, get_study_key):
        group = [record for _, record in indexed_records]
        if len(group) > 1:
            group = _merge_study(group, skipped, joins_all=find_study is not None)
        yield from (record.to_report() for record in group)


def _merge_study(records: list[ReportRecord], skipped: SkippedReports, joins_all: bool) -> list[ReportRecord]:
    """Return the reports that remain of the `records` of one study. With `joins_all`, they become one."""
    documents = [record for record in records if record.status is not Status.ADDENDUM]
    if all(record.instance_uid and record.status in _PRECEDENCES for record in documents):
        # No DICOM document is verified, so the flags do not distinguish a radiologist's report from software output.
        if any(record.has_author for record in documents):
            anonymous = [record for record in documents if not record.has_author and not record.predecessor_uids]
            reason = "it is not verified and names no author, and another report of its study names one"
            skipped.extend((record.report_id, reason) for record in anonymous)
            records = [record for record in records if record not in anonymous]
        elif len({record.equipment for record in documents}) > 1:
            error = Unreadable(
                "its study has unverified reports from different systems, and none names an author: "
                "keep only the radiologist's"
            )
            return [record._replace(text=error) for record in records]
    records = _remove_superseded(records, skipped)
    main_records = [record for record in records if record.status is not Status.ADDENDUM]
    return [_join_versions(records, skipped)] if joins_all or len(main_records) == 1 else records


def _validate_unique_ids(hashes: "array[int]") -> None:
    if len(hashes) <= _FIRST_CHECK_COUNT:
        has_duplicates = len(set(hashes)) < len(hashes)
    else:
        import numpy as np  # a set of a million integers would take ten times the memory

        has_duplicates = not np.diff(np.sort(hashes)).all()
    if has_duplicates:
        raise RelatedRecordsError


def _group_records(
    records: Iterable[ReportRecord], get_key: Callable[[ReportRecord], str]
) -> Iterator[list[tuple[int, ReportRecord]]]:
    """Yield the (index, record) pairs of each key, in order of first appearance. An empty key equals no other."""
    rows = (
        (get_key(record).encode(errors="surrogatepass") or index, pickle.dumps(tuple(record)))
        for index, record in enumerate(records)
    )
    # An empty file name gives a private temporary database, which SQLite deletes even if the process is killed.
    with closing(sqlite3.connect("")) as connection:
        connection.execute("CREATE TABLE records (key, record)")
        connection.executemany("INSERT INTO records VALUES (?, ?)", rows)
        connection.execute("CREATE INDEX records_by_key ON records (key)")
        cursor = connection.execute(
            "SELECT first.rowid, member.rowid, member.record FROM records AS first "
            "CROSS JOIN records AS member ON member.key = first.key "
            "WHERE first.rowid = (SELECT min(rowid) FROM records WHERE key = first.key) "
            "ORDER BY first.rowid, member.rowid"
        )
        for _, group in groupby(cursor, itemgetter(0)):
            yield [(index, ReportRecord._make(pickle.loads(content))) for _, index, content in group]


def _merge_same_id(indexed_records: list[tuple[int, ReportRecord]]) -> Iterator[ReportRecord]:
    """Yield one report for an id, and a failure for each record that only happens to have the same id."""
    if len(indexed_records) == 1:
        yield indexed_records[0][1]
        return
    versions: list[list[ReportRecord]] = []
    failures = []
    previous_index = 0
    for index, record in indexed_records:
        is_adjacent = index == previous_index + 1
        if isinstance(record.text, Unreadable):
            failures.append(record)
            continue
        if versions and not _is_same_study(versions[0][0], record, is_adjacent):
            failures.append(ReportRecord(record.report_id, Unreadable("an earlier report has the same id")))
            continue
        lines = _find_version(versions, record, is_adjacent) if versions else None
        if lines:
            lines.append(record)
        else:
            versions.append([record])
        previous_index = index
    if versions:
        reports = [_join_lines(lines) for lines in versions]
        reports = [report for report in reports if report.text] or reports
        yield _join_versions(_remove_superseded(reports, []), [])
    yield from failures


def _is_same_study(first: ReportRecord, record: ReportRecord, is_adjacent: bool) -> bool:
    """Return whether two records with equal ids belong together. In two exports numbered from 1, they do not."""
    patient_ids = normalize_patient_id(first.patient_id), normalize_patient_id(record.patient_id)
    study_keys = [(first.accession.casefold(), record.accession.casefold()), (first.study_uid, record.study_uid)]
    if any(_are_conflicting(*values) for values in [patient_ids, *study_keys]):
        return False
    if any(map(all, study_keys)):
        return True
    if _are_conflicting(first.study_date, record.study_date):
        return False
    if record.text == first.text or not {first.status, record.status}.issubset(_MAIN_STATUSES):
        return True
    if record.line_number is not None:
        return first.version != record.version or not _are_conflicting(_get_date(first), _get_date(record))
    if record.report_id == record.patient_id:  # a patient's id, which all their studies share
        return False
    # Another timestamp alone may be that of another examination.
    return first.version != record.version or (is_adjacent and not _are_conflicting(first.timestamp, record.timestamp))


def _are_conflicting(first_value: str, second_value: str) -> bool:
    return bool(first_value and second_value) and first_value != second_value


def _get_date(record: ReportRecord) -> str:
    return _TIME_OF_DAY.sub("", record.timestamp)


def _find_version(
    versions: list[list[ReportRecord]], record: ReportRecord, is_adjacent: bool
) -> list[ReportRecord] | None:
    """Return the lines that `record` continues, or None if it starts another version of the report."""
    if record.line_number is None:
        return versions[-1] if is_adjacent and _is_next_line(versions[-1], record) else None
    # In a table that is sorted by line number, the lines of several versions alternate.
    matching_versions = (
        lines
        for lines in reversed(versions)
        if lines[0].version_key == record.version_key and record.status in (Status.UNSTATED, lines[0].status)
    )
    lines = next(matching_versions, versions[-1])
    if any(line.line_number == record.line_number for line in lines):
        return None
    return lines if record.line_number > 1 or lines[0].version_key == record.version_key else None


def _is_next_line(lines: list[ReportRecord], record: ReportRecord) -> bool:
    first = lines[0]
    is_inner_heading = first.status is Status.UNSTATED and record.status is Status.PRELIMINARY
    if record.text == first.text or not (is_inner_heading or record.status in (Status.UNSTATED, first.status)):
        return False
    if record.version_key and record.version_key != first.version_key:
        return False
    headings = _find_main_headings(record)
    return not headings or all(headings.isdisjoint(_find_main_headings(line)) for line in lines)


def _find_main_headings(record: ReportRecord) -> set[str]:
    return {heading.lower() for heading in _MAIN_HEADING.findall(str(record.text))}


def _join_lines(lines: list[ReportRecord]) -> ReportRecord:
    lines = sorted(lines, key=lambda line: line.line_number or 0)
    return lines[0]._replace(
        text="\n".join(str(line.text) for line in lines).strip(),
        accession=next(filter(None, (line.accession for line in lines)), ""),
        study_uid=next(filter(None, (line.study_uid for line in lines)), ""),
    )


def _remove_superseded(records: list[ReportRecord], skipped: SkippedReports) -> list[ReportRecord]:
    """Return the reports of one study that are current, oldest first and with addenda last (PS3.3 C.17.2)."""
    records = [records[index] for index in sort_versions([record.version_key for record in records])]
    addenda = [record for record in records if record.status is Status.ADDENDUM]
    reports = [record for record in records if record.status is not Status.ADDENDUM]
    if not reports:
        return addenda
    max_precedence = max(map(_get_precedence, reports))
    current = [record for record in reports if _get_precedence(record) == max_precedence]
    replaced_uids = {uid for record in current for uid in record.predecessor_uids}
    current = [record for record in current if record.instance_uid not in replaced_uids] or current
    corrected = [record for record in current if record.status is Status.CORRECTED]
    if corrected:
        current = corrected[-1:]
    current_ids = {record.report_id for record in current}
    reason = f"superseded by report {current[-1].report_id}"
    skipped.extend((record.report_id, reason) for record in reports if record.report_id not in current_ids)
    return current + addenda


def _get_precedence(record: ReportRecord) -> int:
    return _PRECEDENCES.get(record.status, _MAX_PRECEDENCE)


def _join_versions(records: list[ReportRecord], skipped: SkippedReports) -> ReportRecord:
    first = records[0]
    text, *later_texts = dict.fromkeys(str(record.text) for record in records)
    for later_text in later_texts:
        text = append_addendum(text, later_text)
    skipped.extend((record.report_id, f"joined to report {first.report_id}") for record in records[1:])
    return first._replace(text=text)
