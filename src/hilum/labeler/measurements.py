"""Findings that a measurement defines: a 4 cm rounded opacity is a mass, and a 9 mm one is a nodule."""

import re
from dataclasses import replace

from hilum.labeler.cues import NEGATED
from hilum.labeler.lexicon import PhraseMatch, create_cue

_NUMBER = r"(\d{1,3}(?:\.\d{1,2})?)"
# A length with up to three dimensions, a percentage or a ratio.
_MEASUREMENT = re.compile(
    rf"(?<![\d.])(?:{_NUMBER}(?: ?(?:[cm]m)? ?[x\u00d7] ?{_NUMBER}){{0,2}}[ -]?(mm|cm|%)"
    r"|(0?\.\d{1,2})(?![\d ]*[cm]m))",
    re.IGNORECASE,
)
# Two widths in centimeters, directly after the name of their ratio: "CTR 17/30".
_FRACTION = re.compile(r"(?: is| of| measures)?[ :=]{1,3}(\d\d(?:\.\d)?) ?[/:] ?([1-9]\d(?:\.\d)?)(?![\d/])")
_UNIT_SCALES = {"mm": 1.0, "cm": 10.0, "%": 0.01}
_MAX_DISTANCE = 90  # characters between a phrase and its measurement
_DISTANCE_PHRASE = re.compile(r" (?:above|below|from|beyond|proximal|distal|lateral to|medial to)\b", re.IGNORECASE)


def apply_measurement(text: str, start: int, end: int, match: PhraseMatch) -> None:
    """Assign `match` the findings whose range contains the nearest measurement, or else negate them.

    Args:
        text: The sentence.
        start: The character offset at which the phrase of `match` starts.
        end: The character offset at which it ends.
        match: A phrase with `entry.ranges`, in millimeters or as a ratio.
    """
    measurement = _find_measurement(text, start, end)
    if measurement is None:
        return
    value, is_length = measurement
    ranges = {name: bounds for name, bounds in match.entry.ranges.items() if (max(bounds) > 1) == is_length}
    findings = tuple(name for name, (minimum, maximum) in ranges.items() if minimum <= value < maximum)
    if findings:
        match.findings = findings
        match.entry = replace(match.entry, hinted_findings=())
    elif ranges and not match.findings:
        match.findings = tuple(ranges)
        match.cue = create_cue(match.start, match.end, NEGATED)


def _find_measurement(text: str, start: int, end: int) -> tuple[float, bool] | None:
    """Return the value nearest to `text[start:end]`, and whether it is a length in millimeters and not a ratio."""
    fraction = _FRACTION.match(text, end)
    if fraction:
        return float(fraction[1]) / float(fraction[2]), False
    candidates = [
        candidate
        for candidate in _MEASUREMENT.finditer(text, max(start - _MAX_DISTANCE, 0), end + _MAX_DISTANCE)
        if not _DISTANCE_PHRASE.match(text, candidate.end())
    ]
    if not candidates:
        return None
    nearest = min(candidates, key=lambda candidate: max(candidate.start() - end, start - candidate.end()))
    first_dimension, last_dimension, unit, ratio = nearest.groups()
    if ratio:
        return float(ratio), False
    size = max(float(first_dimension), float(last_dimension or 0))
    return size * _UNIT_SCALES[unit.lower()], unit != "%"
