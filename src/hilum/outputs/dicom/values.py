"""Reading attribute values tolerantly, and converting text to values that are valid for their VR."""

import hashlib
import re
from datetime import date

from highdicom.sr import CodedConcept
from pydicom import Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.multival import MultiValue
from pydicom.valuerep import TM, validate_value

from hilum.outputs.dicom.character_set import find_single_byte_set
from hilum.utils.read_errors import is_program_error

_PRIVATE_CODING_SCHEME = "99HILUM"  # the prefix 99 marks a private scheme
_MAX_LO_LENGTH = 64
_MAX_SH_LENGTH = 16
_MAX_LENGTHS = {"SH": _MAX_SH_LENGTH, "PN": 194}  # a PN has up to three groups of 64 characters
_MAX_NAME_SEPARATOR_COUNT = 4
_SEX_SPELLINGS = ("M", "F", "O", "MALE", "FEMALE", "OTHER")


def read_text(dataset: Dataset, keyword: str) -> str:
    """Return an attribute as text, with backslashes between its values, or "" if it is absent or undecodable."""
    try:
        value = dataset.get(keyword) if keyword in dataset else None
    except Exception as error:
        if is_program_error(error):
            raise
        return ""
    if value is None:
        return ""
    values = value if isinstance(value, MultiValue | list) else [value]
    return "\\".join(map(str, values)).strip(" \0")


def sanitize_text(text: str, max_length: int = _MAX_LO_LENGTH) -> str:
    """Replace backslashes and control characters, and truncate to `max_length` characters, not bytes (PS3.5 6.2)."""
    text = re.sub(r"[\\\x00-\x1f\x7f-\x9f]", " ", text)
    return text.encode(errors="replace").decode()[:max_length].strip()


def create_private_code(name: str) -> CodedConcept:
    """Create a code for a name that no standard defines: a user's finding or class, or one of hilum's terms."""
    if re.fullmatch(r"[!-\[\]-~]{1,16}", name):
        code_value = name
    else:
        code_value = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_MAX_SH_LENGTH]
    meaning = sanitize_text(name)
    if not find_single_byte_set(meaning):  # unlike a patient's name, it may be truncated for archives that count bytes
        meaning = meaning.encode()[:_MAX_LO_LENGTH].decode(errors="ignore").strip()
    return CodedConcept(code_value, _PRIVATE_CODING_SCHEME, meaning or code_value)


def normalize_value(keyword: str, text: str) -> str:
    """Return a patient or study attribute in its standard format, or "" if `text` is invalid or ambiguous."""
    vr = dictionary_VR(keyword)
    try:
        if vr == "DA":
            return date.fromisoformat(re.sub(r"[./]", "-", text)).strftime("%Y%m%d").zfill(8)
        if vr == "TM":
            text = str(TM(text.replace(":", "")) or "")
        elif vr == "AS":
            text = _normalize_age(text)
        elif keyword == "PatientSex":
            text = text[0].upper() if text.upper() in _SEX_SPELLINGS else ""
        elif keyword == "StudyDescription":
            text = sanitize_text(text)
        if text != sanitize_text(text, _MAX_LENGTHS.get(vr, _MAX_LO_LENGTH)):
            return ""
        if vr == "PN" and any(group.count("^") > _MAX_NAME_SEPARATOR_COUNT for group in text.split("=")):
            return ""
        validate_value(vr, text, config.RAISE)
    except ValueError:
        return ""
    return text


def _normalize_age(text: str) -> str:
    match = re.fullmatch(r"(?P<number>\d+)(?P<unit>[DWMY]?)", text.upper())
    return f"{int(match['number']):03}{match['unit'] or 'Y'}" if match else ""
