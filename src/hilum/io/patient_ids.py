"""Normalization of patient ids, whose formatting differs between people, spreadsheets and scanners."""

import re
import unicodedata
from decimal import Decimal

_IGNORED_CHARACTERS = re.compile("[\\s\0\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]+")
_DASHES = re.compile("[\u2010-\u2015\u2212]")
_TEXT_FORMULA = re.compile(r'="(.*)"')  # keeps leading zeros in a spreadsheet
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}((,\d{3})+|('\d{3})+|(\.\d{3}){2,})(\.0{1,2})?")
_INTEGER = re.compile(r"(\d+)(?:[.,]0*)?")
_SCIENTIFIC = re.compile(r"(\d)(?:[.,](\d+))?([eE])\+(\d\d)")
_SPREADSHEET_EXPONENT = 11  # spreadsheets round numbers from 1E+11 on
_PLACEHOLDER = re.compile(r"anon(ym(ous|i[sz]ed|e|isiert)?)?(patient)?(id)?|deid(entified)?|removed|redacted|noid|0|x+")


def normalize_patient_id(patient_id: str) -> str:
    """Return a key that is equal for all spellings of one id.

    Letter case, spaces, full-width characters and a leading apostrophe are ignored. So is the formatting of a whole
    number: `00007`, `7`, `7.0` and `7e+00` are equal. Other punctuation is kept, so `1-23` is not `12-3`.
    """
    text = _IGNORED_CHARACTERS.sub("", unicodedata.normalize("NFKC", patient_id)).casefold()
    if formula := _TEXT_FORMULA.fullmatch(text):
        text = formula[1]
    text = _DASHES.sub("-", text).lstrip("'\u2018\u2019`")
    if _GROUPED_INTEGER.fullmatch(text):
        text = re.sub(r"\.0{1,2}$|\D", "", text)
    elif _SCIENTIFIC.fullmatch(text):
        text = format(Decimal(text.replace(",", ".")), "f")
    if integer := _INTEGER.fullmatch(text):
        return format(Decimal(integer[1]), "f")
    return text


def is_rounded_id(patient_id: str) -> bool:
    """Return whether a spreadsheet replaced the id's last digits by an exponent, as in `1.23457E+11`."""
    match = _SCIENTIFIC.fullmatch(patient_id.strip())
    if not match:
        return False
    _, decimals, symbol, exponent = match.groups("")
    # R writes round numbers exactly, with a lower-case e: 100000 is 1e+05.
    return len(decimals) < int(exponent) and (symbol == "E" or int(exponent) >= _SPREADSHEET_EXPONENT)


def is_placeholder_id(patient_id: str) -> bool:
    """Return whether the id is one that anonymizers give to every patient, such as `ANON`."""
    return bool(_PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", normalize_patient_id(patient_id))))
