"""Parsers for a PACS's responses: the STOW-RS result (PS3.18 annex I) and the Retry-After header."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple
from xml.etree import ElementTree

from hilum.io.xml_parser import parse_xml
from hilum.utils.errors import Unreadable

_REFERENCED_SOP_SEQUENCE = "00081199"
_FAILURE_SEQUENCES = ("00081198", "0008119A")  # FailedSOPSequence, OtherFailuresSequence
_FAILURE_REASON = "00081197"
_FAILURE_DESCRIPTIONS = {  # by a pattern of the code in hexadecimal
    "0110": "processing failure",
    "0111": "duplicate SOP instance",
    "0122": "SOP class not supported",
    "0124": "not authorized",
    "A7..": "out of resources",
    "A9..": "the data set does not match its SOP class",
    "C122": "transfer syntax not supported",
    "C...": "the PACS cannot parse the object",
}


class StoreResult(NamedTuple):
    """What a STOW-RS response states about the one instance that was sent."""

    is_referenced: bool  # whether it is listed as stored
    failure_codes: list[int]  # 0 for a failure without a reason


def parse_store_response(body: bytes) -> StoreResult | None:
    """Parse a DICOM JSON or XML body by its content, since servers spell the media type in many ways.

    Returns:
        The result, or None if `body` is neither.
    """
    with suppress(ValueError, TypeError, AttributeError, RecursionError, ElementTree.ParseError, Unreadable):
        if body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            return _parse_xml_result(body)
        return _parse_json_result(body)
    return None


def describe_failure_code(code: int) -> str:
    """Return a Failure Reason in hexadecimal, with its meaning if it is a standard one."""
    if not code:
        return "no failure reason given"
    hex_code = f"{code:04X}"
    meanings = [meaning for pattern, meaning in _FAILURE_DESCRIPTIONS.items() if re.fullmatch(pattern, hex_code)]
    return ": ".join([f"failure reason {hex_code}", *meanings[:1]])


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds that Retry-After requests, as a number or an HTTP date, or 0 if there is none."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    retry_time = _parse_http_date(value)
    if retry_time is None:
        return 0
    now = _parse_http_date(headers.get("Date", "")) or time.time()  # the server's clock may differ from ours
    return max(retry_time - now, 0)


def _parse_http_date(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if fields := parsedate_tz(text):
            return mktime_tz(fields)
    return None


def _parse_json_result(body: bytes) -> StoreResult:
    content = json.loads(body)
    [dataset] = content if isinstance(content, list) else [content]
    values = {tag.upper(): element.get("Value") or [] for tag, element in dataset.items()}
    failures = [item for tag in _FAILURE_SEQUENCES for item in values.get(tag, [])]
    failure_codes = [int((item.get(_FAILURE_REASON, {}).get("Value") or [0])[0]) for item in failures]
    return StoreResult(bool(values.get(_REFERENCED_SOP_SEQUENCE)), failure_codes)


def _parse_xml_result(body: bytes) -> StoreResult | None:
    root = parse_xml(body.lstrip())
    if not root.tag.endswith("NativeDicomModel"):
        return None
    items = {attribute.get("tag", "").upper(): list(attribute) for attribute in root}
    failures = [item for tag in _FAILURE_SEQUENCES for item in items.get(tag, [])]
    failure_codes = [int(item.findtext(f"*[@tag='{_FAILURE_REASON}']/*") or 0) for item in failures]
    return StoreResult(bool(items.get(_REFERENCED_SOP_SEQUENCE)), failure_codes)
