"""Which images of a study its report describes, from their DICOM headers."""

import re
from collections.abc import Collection

from hilum.io.dicom.headers import DicomHeader

_FRONTAL = re.compile(r"\b(PA|AP|FRONTAL|POSTERO.?ANTERIOR|ANTERO.?POSTERIOR)\b")
_NON_FRONTAL = re.compile(r"\b(LAT|LATERAL|LL|RL|[LR][LAP]O|OBL|OBLIQUE|DECUB|DECUBITUS)\b")
_NON_RADIOGRAPH_MODALITIES = {"CT", "MR", "US", "NM", "PT", "XA", "XC", "ES", "ECG"}
_PAPERWORK = re.compile(
    r"\b(SCREEN ?(SAVE|SHOT|CAPTURE)|DOSE (REPORT|INFO\w*|SUMMARY|SHEET|SCREEN|RECORD)|EXAM PROTOCOL|PATIENT PROTOCOL|"
    r"FORMS?|DOCUMENTS?|PAPERWORK|REQUEST|REQUISITION|REFERRAL|CONSENT|QUESTIONNAIRE|WORKSHEET|REPORT)\b"
)
_PAPERWORK_CONVERSION_TYPES = {"SD", "DRW"}  # scanned document, drawing
_ARM = r"\bARM\b|EXTREMITY"
_LEG = r"\bLEG\b|EXTREMITY"
# Body Part Examined joins its words (CHESTABDOMEN, CSPINE), so only the short words need boundaries.
_BODY_REGIONS = {
    "chest": r"CHEST|THORAX|TORAX|LUNG|HEART|\bCXR\b|\bRIBS?\b|BABYGRAM",
    "abdomen": r"ABDOM|\bABDO?\b|\bKUB\b|\bAXR\b",
    "pelvis": r"PELVI|\bHIPS?\b",
    "hip": r"PELVI|\bHIPS?\b",
    "spine": r"SPINE|LUMBAR|CERVICAL|SACRUM|COCCYX",
    "skull": r"SKULL|\bHEAD\b|SINUS|MANDIBLE",
    "neck": r"NECK",
    "shoulder": r"SHOULDER|CLAVICLE|SCAPULA",
    "breast": r"BREAST",
    "humerus": rf"HUMERUS|{_ARM}",
    "elbow": rf"ELBOW|{_ARM}",
    "forearm": rf"FOREARM|{_ARM}",
    "wrist": rf"WRIST|{_ARM}",
    "hand": rf"\bHANDS?\b|FINGER|THUMB|{_ARM}",
    "femur": rf"FEMUR|{_LEG}",
    "knee": rf"KNEE|PATELLA|{_LEG}",
    "tibia": rf"TIBIA|{_LEG}",
    "ankle": rf"ANKLE|{_LEG}",
    "foot": rf"\bFOOT\b|\bTOES?\b|CALCANEUS|{_LEG}",
}
_ANY_BODY_REGION = re.compile("|".join(_BODY_REGIONS.values()))


class ImageSelector:
    """Selects the frontal radiographs of the body region that a vocabulary is about.

    Args:
        anatomy: The vocabulary's anatomical terms. If they name no body region, every region is selected.
        all_views: Whether to select every image that is not paperwork.
    """

    def __init__(self, anatomy: Collection[str], all_views: bool) -> None:
        terms = {term.lower() for term in anatomy}
        self._region_pattern = re.compile("|".join(_BODY_REGIONS[name] for name in terms & _BODY_REGIONS.keys()))
        self._all_views = all_views

    def get_exclusion_reason(self, header: DicomHeader, study_has_original: bool) -> str | None:
        """Return why an image gets no label, or None if it gets one.

        Args:
            header: The image's header.
            study_has_original: Whether any image of its study is not a secondary capture, or states its view.
        """
        if header.modality == "DOC" or header.conversion_type in _PAPERWORK_CONVERSION_TYPES:
            return "not a medical image: a scanned document"
        for text in (header.series, header.image_type):
            if _PAPERWORK.search(_normalize_words(text)):
                return f"not a medical image: {text}"
        if self._all_views:
            return None
        view = _get_view(header)
        if view not in ("frontal", ""):
            return f"not a frontal view: {view}"
        if study_has_original and not is_original(header):
            return "a secondary capture with no view, in a study that has the original image"
        for text in (header.series, header.body_part, header.protocol):
            words = _normalize_words(text)
            if _ANY_BODY_REGION.search(words):
                return None if self._region_pattern.search(words) else f"another body part: {text}"
        return None


def is_original(header: DicomHeader) -> bool:
    """Return whether the image is an acquisition. Some archives store those as secondary captures, with a view."""
    return not header.is_secondary_capture or _get_view(header) == "frontal"


def _get_view(header: DicomHeader) -> str:
    """Return "frontal", or what else the image is, or "" if the header does not state it."""
    if header.modality in _NON_RADIOGRAPH_MODALITIES:
        return header.modality
    stated_view = _parse_view(header.view)
    if header.view and not stated_view and not _FRONTAL.search(_normalize_words(header.view)):
        return header.view
    # A protocol's name can cover the whole study, so the image's own orientation comes first.
    orientation = "lateral" if header.orientation in ("A", "P") else ""
    return stated_view or _parse_view(header.series) or orientation or _parse_view(header.protocol)


def _parse_view(text: str) -> str:
    words = _normalize_words(text)
    is_frontal = bool(_FRONTAL.search(words))
    if is_frontal == bool(_NON_FRONTAL.search(words)):  # neither view, or both
        return ""
    return "frontal" if is_frontal else text


def _normalize_words(text: str) -> str:
    return text.upper().replace("_", " ")
