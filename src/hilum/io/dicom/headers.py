"""The textual content of DICOM files: image headers, and the text of Structured Reports."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import pydicom
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage

from hilum.utils.errors import Unreadable, summarize_exception
from hilum.utils.read_errors import is_program_error

MANUFACTURER = "hilum"  # the Manufacturer of the objects that `predict --dicom` writes
_GENERIC_CONCEPT_NAME = re.compile(
    r"findings?|description|(report )?text|comment|observation|impression|summary", re.IGNORECASE
)
_AGE_STRING = re.compile(r"(\d+)([YMWD]?)")
_AGE_UNITS_PER_YEAR = {"M": 12, "W": 52, "D": 365}


class DicomHeader(NamedTuple):
    """The attributes that match an image to a report and identify its view. An absent attribute is empty."""

    instance: str  # SOPInstanceUID
    accession: str
    study: str  # StudyInstanceUID
    patient: str  # PatientID
    sex: str
    age: str  # in years
    modality: str
    view: str
    series: str  # SeriesDescription
    orientation: str  # the patient's direction along a row of pixels
    is_image: bool  # false for the images that hilum wrote
    body_part: str
    protocol: str
    image_type: str
    conversion_type: str
    is_secondary_capture: bool


def read_dataset(source: Path | IO[bytes]) -> Dataset | None:
    """Read all attributes before the pixel data, or return None if the file is not DICOM."""
    with warnings.catch_warnings(action="ignore"):
        dataset = pydicom.dcmread(source, stop_before_pixels=True, force=True)
    return dataset if dataset.preamble is not None or "SOPClassUID" in dataset else None


def read_headers(paths: list[Path]) -> list[DicomHeader | Unreadable | None]:
    """Return each file's header or read error; None for a file that is not DICOM and is not named `.dcm`."""
    return [_read_header(path) for path in paths]


def _read_header(path: Path) -> DicomHeader | Unreadable | None:
    try:
        dataset = read_dataset(path)
        if dataset is None and path.suffix.lower() != ".dcm":
            return None
        if dataset is None or "SOPClassUID" not in dataset:
            return Unreadable("not a DICOM file, or truncated")
        return parse_header(dataset)
    except Exception as error:
        if is_program_error(error):
            raise
        return Unreadable(f"cannot read its DICOM header ({summarize_exception(error)})")


def is_own_result(dataset: Dataset) -> bool:
    """Return whether hilum wrote `dataset`. PACS exports include pushed results, which must never be inputs."""
    return dataset.get("Manufacturer") == MANUFACTURER


def parse_header(dataset: Dataset) -> DicomHeader:
    """Extract the attributes of `DicomHeader` as text."""

    def get_text(keyword: str) -> str:
        return str(dataset.get(keyword) or "").strip()

    return DicomHeader(
        instance=get_text("SOPInstanceUID"),
        accession=get_text("AccessionNumber"),
        study=get_text("StudyInstanceUID"),
        patient=get_text("PatientID"),
        sex=get_text("PatientSex"),
        age=_convert_age_to_years(get_text("PatientAge")),
        modality=get_text("Modality"),
        view=get_text("ViewPosition") or _get_code_meaning(dataset, "ViewCodeSequence"),
        series=get_text("SeriesDescription"),
        orientation="".join(dataset.get("PatientOrientation") or [])[:1],
        is_image="Rows" in dataset and not is_own_result(dataset),
        body_part=get_text("BodyPartExamined") or _get_code_meaning(dataset, "AnatomicRegionSequence"),
        protocol=get_text("ProtocolName") or get_text("AcquisitionDeviceProcessingDescription"),
        image_type=" ".join(re.findall(r"\w+", get_text("ImageType"))),
        conversion_type=get_text("ConversionType"),
        is_secondary_capture=f"{get_text('SOPClassUID')}.".startswith(f"{SecondaryCaptureImageStorage}."),
    )


def _convert_age_to_years(age_string: str) -> str:
    match = _AGE_STRING.fullmatch(age_string)
    if not match:
        return ""
    count, unit = match.groups()
    return str(int(count) // _AGE_UNITS_PER_YEAR.get(unit, 1))


def extract_report_text(dataset: Dataset) -> str:
    """Render a Structured Report's content tree as text with section headings."""
    sections = ["\n".join(_render_content_item(item, depth=0)) for item in _list_content_items(dataset)]
    return "\n\n".join(sections)


def _list_content_items(item: Dataset) -> list[Dataset]:
    """Return an item's children, except its observation context and acquisition context."""
    return [child for child in item.get("ContentSequence") or [] if "CONTEXT" not in child.get("RelationshipType", "")]


def _render_content_item(item: Dataset, depth: int) -> Iterator[str]:
    """Yield the lines of an item and its descendants."""
    name = _get_code_meaning(item, "ConceptNameCodeSequence")
    value = str(item.get("TextValue") or "").strip() or _get_code_meaning(item, "ConceptCodeSequence")
    children = _list_content_items(item)
    if depth and _GENERIC_CONCEPT_NAME.fullmatch(name):
        name = ""  # a "Finding" within the history section must not start a findings section
    if item.get("ValueType") == "CONTAINER":
        yield f"{name}:" if name else ""
    elif value and not item.get("RelationshipType", "").endswith("MOD"):
        # A modifier gives a coded finding's certainty: "Pneumothorax: Absent".
        modifier_items = [child for child in children if child.get("RelationshipType") != "CONTAINS"]
        modifiers = [_get_code_meaning(child, "ConceptCodeSequence") for child in modifier_items]
        modifier_text = ", ".join(filter(None, modifiers))
        yield ": ".join(filter(None, [name, value, modifier_text])) + "\n"
    for child in children:
        if child.get("RelationshipType") == "CONTAINS" or "TextValue" in child:
            yield from _render_content_item(child, depth + 1)


def _get_code_meaning(item: Dataset, keyword: str) -> str:
    codes = item.get(keyword)
    return str(codes[0].get("CodeMeaning") or "").strip() if codes else ""
