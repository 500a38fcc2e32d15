"""A radiology report from a DICOM Structured Report or Encapsulated PDF."""

from typing import IO

from pydicom import Dataset, uid

from hilum.io.dicom.documents import get_exclusion_reason, is_document
from hilum.io.dicom.headers import extract_report_text, is_own_result, parse_header, read_dataset
from hilum.labeler.readers.records import ReportRecord, Status
from hilum.labeler.readers.text_decoding import decode_escapes, detect_status
from hilum.utils.errors import Unreadable


def read_dicom_report(file: IO[bytes], report_id: str) -> ReportRecord | None:
    """Return the record of a document, or None for an image or one of hilum's results, which exports also hold."""
    dataset = read_dataset(file)
    if dataset is None or "SOPClassUID" not in dataset:
        raise Unreadable("not a DICOM file, or cut short")
    if is_own_result(dataset):
        return None
    if not is_document(dataset):
        if dataset.get("Modality") == "DOC" or dataset.get("ConversionType") == "SD":
            return ReportRecord(report_id, "a scanned document, which has no text", status=Status.EXCLUDED)
        return None
    exclusion_reason = get_exclusion_reason(dataset)
    if exclusion_reason:
        return ReportRecord(report_id, exclusion_reason, status=Status.EXCLUDED)
    header = parse_header(dataset)
    text = _read_text(dataset)
    predecessor_uids = [
        str(element.value)
        for item in dataset.get("PredecessorDocumentsSequence") or []
        for element in item.iterall()
        if element.keyword == "ReferencedSOPInstanceUID"
    ]
    return ReportRecord(
        report_id,
        text,
        header.accession,
        header.study,
        status=_get_status(dataset, text),
        timestamp=_get_timestamp(dataset),
        instance_uid=header.instance or report_id,
        predecessor_uids=tuple(predecessor_uids),
        equipment=f"{dataset.get('Manufacturer') or ''} {dataset.get('ManufacturerModelName') or ''}".strip(),
        has_author=_has_author(dataset),
    )


def _read_text(dataset: Dataset) -> str:
    if dataset.SOPClassUID == uid.EncapsulatedPDFStorage:
        from hilum.labeler.readers.pdf import extract_pdf_text

        return extract_pdf_text(dataset.get("EncapsulatedDocument") or b"")
    if "EncapsulatedDocument" in dataset:
        raise Unreadable("hilum reads only PDF among encapsulated documents: export the report as plain text")
    return decode_escapes(extract_report_text(dataset))


def _get_status(dataset: Dataset, text: str) -> Status:
    """Interpret the flags of PS3.3 C.17.2. The standard has none for an addendum, which its title must state."""
    if dataset.get("PreliminaryFlag") == "PRELIMINARY" or dataset.get("CompletionFlag") == "PARTIAL":
        return Status.PRELIMINARY
    title_code = (dataset.get("ConceptNameCodeSequence") or [Dataset()])[0]
    titles = [title_code.get("CodeMeaning"), dataset.get("DocumentTitle"), dataset.get("SeriesDescription")]
    stated_statuses = {detect_status(str(title or "")) for title in [*titles, text]}
    if Status.ADDENDUM in stated_statuses:
        return Status.ADDENDUM
    if dataset.get("VerificationFlag") == "VERIFIED":
        return Status.CORRECTED if Status.CORRECTED in stated_statuses else Status.FINAL
    if Status.PRELIMINARY in stated_statuses:
        return Status.PRELIMINARY
    return Status.UNVERIFIED_FINAL if dataset.get("PreliminaryFlag") == "FINAL" else Status.UNVERIFIED


def _has_author(dataset: Dataset) -> bool:
    """Return whether an author, a participant or the observation context of a document is a person."""
    observers = [*(dataset.get("AuthorObserverSequence") or []), *(dataset.get("ParticipantSequence") or [])]
    context = [
        item for item in dataset.get("ContentSequence") or [] if item.get("RelationshipType") == "HAS OBS CONTEXT"
    ]
    return any(item.get("ObserverType") == "PSN" or item.get("PersonName") for item in observers + context)


def _get_timestamp(dataset: Dataset) -> str:
    timestamps = [
        str(item.get("VerificationDateTime") or "") for item in dataset.get("VerifyingObserverSequence") or []
    ]
    if dataset.get("ContentDate"):
        timestamps.append(f"{dataset.ContentDate}{dataset.get('ContentTime') or ''}")
    return max(timestamps, default="")
