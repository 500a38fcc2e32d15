"""Distinguishing radiology reports from dose records, CAD output and administrative DICOM documents."""

import re

from pydicom import Dataset, uid

REPORT_SOP_CLASSES = frozenset(
    {
        uid.BasicTextSRStorage,
        uid.EnhancedSRStorage,
        uid.ComprehensiveSRStorage,
        uid.Comprehensive3DSRStorage,
        uid.ExtensibleSRStorage,
        uid.EncapsulatedPDFStorage,
        uid.EncapsulatedCDAStorage,
    }
)
# Root templates and document titles of PS3.16: measurement, CAD and dose reports.
_MACHINE_TEMPLATES = {"1500", "4000", "4100", "4120", "10001", "10011", "10021", "10040"}
_MACHINE_TITLE_CODES = {"126000", "126001", "126002", "126003", "111036", "112000", "112220", "113500", "113701"}
_OTHER_DOCUMENT_TITLE = re.compile(
    r"\b(?:(?<!low )dose|measurements?|CAD[ext]?|AI|computer (?:aided|assisted)|artificial intelligence|"
    r"consent|request|requisition|referral|order form|questionnaire|worksheet|tech(?:nologist)? notes?)\b",
    re.IGNORECASE,
)
_DEVICE_OBSERVER_CODES = {"121007", "121012"}
_PERSON_OBSERVER_CODES = {"121006", "121008"}


def is_document(dataset: Dataset) -> bool:
    """Return whether `dataset` is a Structured Report or an encapsulated document of any kind."""
    return (
        dataset.get("Modality") == "SR"
        or "EncapsulatedDocument" in dataset
        or (dataset.get("SOPClassUID") in REPORT_SOP_CLASSES)
    )


def get_exclusion_reason(dataset: Dataset) -> str | None:
    """Return why a document is not a radiologist's report, or None if it can be one."""
    sop_class = uid.UID(str(dataset.get("SOPClassUID", "")))
    if sop_class not in REPORT_SOP_CLASSES and not sop_class.is_private:
        return f"not a radiology report: {sop_class.name}"
    title_code = (dataset.get("ConceptNameCodeSequence") or [Dataset()])[0]
    is_verified = dataset.get("VerificationFlag") == "VERIFIED"
    titles = [title_code.get("CodeMeaning"), dataset.get("DocumentTitle")]
    # A series description can repeat the order ("Chest, GP request"), so a verified document's title overrides it.
    if not is_verified or not any(titles):
        titles.append(dataset.get("SeriesDescription"))
    for title in filter(None, titles):
        if _OTHER_DOCUMENT_TITLE.search(re.sub("[_-]", " ", str(title))):
            return f"not a radiology report: {title}"
    templates = {str(item.get("TemplateIdentifier")) for item in dataset.get("ContentTemplateSequence") or []}
    if templates & _MACHINE_TEMPLATES or str(title_code.get("CodeValue")) in _MACHINE_TITLE_CODES:
        return "not a radiology report: a dose, CAD or measurement report"
    if not is_verified and _has_only_device_observer(dataset):
        return "not a radiology report: written by a device, and not verified"
    return None


def _has_only_device_observer(dataset: Dataset) -> bool:
    observer_types = {str(item.get("ObserverType")) for item in dataset.get("AuthorObserverSequence") or []}
    codes: set[str] = set()
    for item in dataset.get("ContentSequence") or []:
        if item.get("RelationshipType") == "HAS OBS CONTEXT":
            for keyword in ("ConceptNameCodeSequence", "ConceptCodeSequence"):
                codes.update(str(code.get("CodeValue")) for code in item.get(keyword) or [])
    has_device = "DEV" in observer_types or not codes.isdisjoint(_DEVICE_OBSERVER_CODES)
    has_person = "PSN" in observer_types or not codes.isdisjoint(_PERSON_OBSERVER_CODES)
    return has_device and not has_person
