"""The DICOM instance that results refer to, and the identifiers that they derive from it."""

import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from pydicom import Dataset, uid

from hilum.io.dicom.headers import MANUFACTURER, read_dataset
from hilum.io.slides.multi_file import find_base_level_file
from hilum.outputs.dicom.character_set import set_character_set
from hilum.outputs.dicom.values import normalize_value, read_text
from hilum.utils.errors import Unreadable
from hilum.utils.hashing import compute_hash, hash_file

RESEARCH_NOTICE = "Research output, not for diagnosis"
SOFTWARE_VERSION = version("hilum")

_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
# Type 2 attributes, which are written even if empty.
_REQUIRED_KEYWORDS = (
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "PatientAge", "StudyDescription")
_COPIED_KEYWORDS = ("PatientID", *_REQUIRED_KEYWORDS, *_OPTIONAL_KEYWORDS)


class ResultSeries(NamedTuple):
    """A type of result series. Each source series gets one series of each type."""

    uid_role: str  # hashed into the UIDs, so it must never change
    number: int
    description: str
    instance_number_stride: int = 1  # the Instance Numbers that are reserved for each source instance


REPORT_SERIES = ResultSeries("SR", 9001, "results")
OVERLAY_SERIES = ResultSeries("SC", 9002, "overlay", instance_number_stride=10)
SEGMENTATION_SERIES = ResultSeries("SEG", 9003, "segmentation")


@dataclass(frozen=True)
class SourceInstance:
    """The image that a model was run on.

    Attributes:
        header: Valid copies of the patient, study and identifying attributes, in a form that highdicom accepts.
        dataset: The header as it was read.
        sop_class_uid: The true SOP class, for which `header` has a placeholder.
        model_id: The model's hash.
        input_hash: A hash of the file and of the options that select its pixels.
        warnings: The attributes that had to be omitted or generated.
    """

    header: Dataset
    dataset: Dataset
    sop_class_uid: str
    model_id: str
    input_hash: str
    warnings: list[str]

    def derive_uid(self, *role: object) -> str:
        """Return a UID that depends only on the model, the input and `role`, so a PACS never stores a result twice."""
        return _hash_to_uid(self.model_id, self.input_hash, *role)

    def get_instance_arguments(self, series: ResultSeries, number: int = 1) -> dict[str, Any]:
        """Return highdicom's arguments that identify this source's `number`th (1-based) object in `series`."""
        source_number = read_text(self.dataset, "InstanceNumber")
        source_index = int(source_number) - 1 if re.fullmatch(r"[1-9]\d{0,5}", source_number) else 0
        series_uid = _hash_to_uid(
            self.model_id, self.header.StudyInstanceUID, self.header.SeriesInstanceUID, series.uid_role
        )
        return {
            "series_instance_uid": series_uid,
            "series_number": series.number,
            "series_description": f"RESEARCH ONLY: {MANUFACTURER} {series.description}",
            "sop_instance_uid": self.derive_uid(series.uid_role, number),
            "instance_number": source_index * series.instance_number_stride + number,
            "manufacturer": MANUFACTURER,
            "manufacturer_model_name": MANUFACTURER,
            "software_versions": SOFTWARE_VERSION,
            "device_serial_number": self.model_id,
            "content_qualification": "RESEARCH",
            "specific_character_set": "ISO_IR 192",
        }

    def create_reference(self, frame: int | None = None) -> Dataset:
        """Create a sequence item that references this instance, or its 1-based `frame`."""
        item = Dataset()
        item.ReferencedSOPClassUID = self.header.SOPClassUID
        item.ReferencedSOPInstanceUID = self.header.SOPInstanceUID
        if frame:
            item.ReferencedFrameNumber = frame
        return item

    def finalize_result(self, result: Dataset) -> None:
        """Copy the patient and study attributes to `result`, and put the true SOP class in its references."""
        result.update(Dataset({element.tag: element for element in self.header if element.keyword in _COPIED_KEYWORDS}))
        for element in result.iterall():
            if element.keyword == "ReferencedSOPClassUID":
                element.value = self.sop_class_uid
            elif element.keyword == "DimensionOrganizationUID":  # highdicom generates a random one
                element.value = self.derive_uid("dimensions")
        set_character_set(result)


def read_source_instance(path: Path, model_id: str, *read_options: object) -> SourceInstance:
    """Read the header of a source image.

    Args:
        path: A DICOM file. For a slide, any of its files.
        model_id: The model's hash.
        *read_options: Whatever else determines the pixels that the model was run on. They are hashed into the UIDs.

    Raises:
        Unreadable: The file has no usable DICOM header.
    """
    path = find_base_level_file(path)
    dataset = read_dataset(path)
    if dataset is None:
        raise Unreadable("its DICOM header names no SOP class")
    file_hash = hash_file(path)
    header = Dataset()
    warnings = _copy_identifiers(dataset, header, file_hash) + _copy_patient_and_study(dataset, header)
    header.Modality = read_text(dataset, "Modality") or "OT"
    header.Rows = dataset.Rows
    header.Columns = dataset.Columns
    # highdicom rejects private SOP classes and CT images without a position, so it gets the least demanding class.
    sop_class_uid = header.SOPClassUID
    header.SOPClassUID = uid.SecondaryCaptureImageStorage
    return SourceInstance(header, dataset, sop_class_uid, model_id, compute_hash(file_hash, *read_options), warnings)


def _copy_identifiers(dataset: Dataset, header: Dataset, file_hash: str) -> list[str]:
    """Copy identifiers even if they are invalid, since any change would misfile the result. Return the warnings."""
    warnings = []
    header.PatientID = read_text(dataset, "PatientID")
    for keyword in _UID_KEYWORDS:
        value = read_text(dataset, keyword) or read_text(dataset.file_meta, f"MediaStorage{keyword}")
        if not value:
            warnings.append(f"the source has no {keyword}, so one was generated")
            value = uid.SecondaryCaptureImageStorage if keyword == "SOPClassUID" else _hash_to_uid(file_hash, keyword)
        setattr(header, keyword, value)
    return warnings


def _copy_patient_and_study(dataset: Dataset, header: Dataset) -> list[str]:
    """Copy the valid descriptive attributes, and return a warning for each invalid one."""
    warnings = []
    for keyword in (*_REQUIRED_KEYWORDS, *_OPTIONAL_KEYWORDS):
        text = read_text(dataset, keyword)
        value = normalize_value(keyword, text)
        if text and not value:
            warnings.append(f"the source's {keyword} is not valid, and was omitted")
        if value or keyword in _REQUIRED_KEYWORDS:
            setattr(header, keyword, value)
    return warnings


def _hash_to_uid(*parts: object) -> str:
    return f"2.25.{int(compute_hash(*parts), 16)}"
