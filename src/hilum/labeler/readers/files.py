"""Radiology reports that are one file each: text, PDF, Open-i XML or DICOM, in a directory or an archive."""

import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO, Any

from hilum.io.directories import walk_directory
from hilum.io.file_format import SIGNATURE_LENGTH, FileFormat, detect_file_format
from hilum.io.xml_parser import parse_xml
from hilum.labeler.readers.records import ReportRecord, Status
from hilum.labeler.readers.text_decoding import decode_escapes, describe_decoding_error, detect_status, join_sections
from hilum.utils.errors import Refusal, Unreadable, summarize_exception
from hilum.utils.read_errors import convert_read_errors

ARCHIVE_SUFFIXES = (".tgz", ".tar", ".tar.gz", ".zip")

# A file's relative POSIX path, and a function that opens it in binary mode.
FileEntry = tuple[str, Callable[[], IO[Any] | None]]

_MAX_FILE_SIZE = 10_000_000  # bytes
_REPORT_SUFFIXES = {".txt", ".xml", ".dcm", ".pdf"}  # these are not part of a report's id
_WORD_PROCESSOR_SUFFIXES = {".doc", ".docx", ".rtf", ".odt"}
_IGNORED_SUFFIXES = {".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".md", ".toml", ".png", ".jpg", ".jpeg", ".tif"}
_ADDENDUM_SUFFIX = re.compile(r"(?<=[^/])[ _.-]+addend(?:um|a)[ _.-]*\d*$", re.IGNORECASE)


def list_files(path: Path, excluded_paths: Collection[Path] = ()) -> Iterator[FileEntry]:
    """Yield the files of a directory or an archive, or else `path` itself. An archive is never extracted to disk.

    Raises:
        Refusal: If the archive is damaged.
    """
    if path.is_dir():
        for file_path in walk_directory(path):
            if file_path not in excluded_paths:
                yield file_path.relative_to(path).as_posix(), partial(file_path.open, "rb")
    elif path.name.lower().endswith(ARCHIVE_SUFFIXES):
        try:
            yield from _list_archive_members(path)
        except (tarfile.TarError, zipfile.BadZipFile, EOFError, OSError, zlib.error) as error:
            raise Refusal(
                f"{path}: the archive is damaged ({summarize_exception(error)}). Copy or download it again."
            ) from None
    else:
        yield path.name, partial(path.open, "rb")


def _list_archive_members(path: Path) -> Iterator[FileEntry]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zip_file:
            for zip_member in zip_file.infolist():
                if not zip_member.is_dir():
                    yield zip_member.filename, partial(zip_file.open, zip_member)
    else:
        with tarfile.open(path) as tar_file:
            for tar_member in tar_file:
                if tar_member.isfile():
                    yield tar_member.name, partial(tar_file.extractfile, tar_member)


def read_report_files(files: Iterable[FileEntry], encoding: str | None) -> Iterator[ReportRecord]:
    """Yield a record for each report among `files`. The text of an unreadable file's record is its error."""
    for name, open_file in files:
        path = PurePosixPath(name)
        suffix = path.suffix.lower()
        if path.name.startswith(".") or suffix in _IGNORED_SUFFIXES:
            continue
        report_id = path.with_suffix("").as_posix() if suffix in _REPORT_SUFFIXES else name
        if suffix == ".html":  # not a failure, because an export often holds a viewer's pages
            yield ReportRecord(name, "hilum does not read .html files: save a report as text", status=Status.EXCLUDED)
            continue
        try:
            if suffix in _WORD_PROCESSOR_SUFFIXES:
                raise Unreadable(f"hilum does not read {suffix} files: save it as plain text")
            with convert_read_errors("cannot parse the file"), open_file() or BytesIO() as file:
                record = _read_file(file, report_id, suffix, encoding)
        except Unreadable as error:
            record = ReportRecord(report_id, error)
        if record:
            yield record


def _read_file(file: IO[bytes], report_id: str, suffix: str, encoding: str | None) -> ReportRecord | None:
    signature = file.read(SIGNATURE_LENGTH)
    file_format = detect_file_format(signature)
    if file_format is FileFormat.DICOM or suffix == ".dcm":
        from hilum.labeler.readers.dicom import read_dicom_report

        file.seek(0)
        return read_dicom_report(file, report_id)
    content = signature + file.read(_MAX_FILE_SIZE)
    if len(content) > _MAX_FILE_SIZE:
        raise Unreadable(f"the file is larger than {_MAX_FILE_SIZE // 10**6} MB")
    if suffix == ".xml":
        return _parse_open_i_xml(content, report_id)
    if file_format is FileFormat.PDF or suffix == ".pdf":
        from hilum.labeler.readers.pdf import extract_pdf_text

        text = extract_pdf_text(content)
    else:
        text = _decode_text(content, encoding)
    study_id, suffix_count = _ADDENDUM_SUFFIX.subn("", report_id)
    return ReportRecord(study_id, text, status=Status.ADDENDUM if suffix_count else detect_status(text))


def _decode_text(content: bytes, encoding: str | None) -> str:
    try:
        text = content.decode(encoding or "utf-8-sig")
    except (UnicodeError, LookupError) as error:
        raise Unreadable(describe_decoding_error(error)) from None
    if text.lstrip("\x0b").startswith(("MSH|", "FHS|")):
        raise Unreadable("hilum does not read whole HL7 messages: export their OBX-5 text to a table")
    return decode_escapes(text)


def _parse_open_i_xml(content: bytes, default_id: str) -> ReportRecord:
    """Return the abstract as the report. The MeSH terms beside it are gold labels, and are not read."""
    root = parse_xml(content)
    sections = [
        (element.get("Label", "FINDINGS"), "".join(element.itertext()).strip()) for element in root.iter("AbstractText")
    ]
    if not sections:
        raise Unreadable("this XML is not an Open-i report: it has no AbstractText")
    id_element = root.find("uId")
    report_id = default_id if id_element is None else id_element.get("id", default_id)
    return ReportRecord(report_id, join_sections(sections))
