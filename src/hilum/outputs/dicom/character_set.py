"""The character set of a DICOM result."""

from pydicom import Dataset
from pydicom.charset import python_encoding

_MAX_LENGTHS = {"SH": 16, "LO": 64, "PN": 64}  # characters
_TEXT_VRS = {*_MAX_LENGTHS, "ST", "LT", "UT", "UC"}
_UTF_8 = "ISO_IR 192"
_SINGLE_BYTE_SETS = [f"ISO_IR {number}" for number in (100, 101, 148, 144, 126, 127, 138, 166)]


def set_character_set(dataset: Dataset) -> None:
    """Set the Specific Character Set that `dataset` will be written in.

    It is UTF-8, unless a value would then have more bytes than its limit in characters and a single-byte set can
    encode all the text. The standard allows such a value, but `dciodvfy` and some archives count bytes.
    """
    elements = [element for element in dataset.iterall() if element.VR in _TEXT_VRS and element.value]
    exceeds_limit = any(
        len(str(element.value).encode(errors="replace")) > _MAX_LENGTHS[element.VR]
        for element in elements
        if element.VR in _MAX_LENGTHS
    )
    all_text = "".join(str(element.value) for element in elements)
    single_byte_set = find_single_byte_set(all_text) if exceeds_limit else None
    dataset.SpecificCharacterSet = single_byte_set or _UTF_8
    for element in elements:
        if element.VR == "PN":
            element.value = str(element.value)  # a PersonName caches its bytes, in the encoding that it last had


def find_single_byte_set(text: str) -> str | None:
    """Return a single-byte Specific Character Set that can encode `text`, or None if there is none."""
    for character_set in _SINGLE_BYTE_SETS:
        encoding = python_encoding[character_set]
        if text.encode(encoding, errors="replace").decode(encoding) == text:
            return character_set
    return None
