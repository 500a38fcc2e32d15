"""The normalization of markup and hard line wrapping. Every character keeps its offset."""

import re
from functools import partial
from math import inf

from hilum.labeler.layout.checkboxes import rewrite_checkboxes
from hilum.labeler.layout.headings import BARE_LABEL, MAX_HEADING_LENGTH, get_section_name, match_damaged_heading

_MAX_WRAP_WIDTH = 48  # characters; a longer line without a period is assumed to be wrapped
_MIN_WRAPPED_FRACTION = 0.8  # of the longest line
_MAX_WORD_LENGTH = 80  # characters

_BRACKETED_LABEL = re.compile(r"(?:\[|<<)([A-Z][A-Za-z ]{3,30})(?:\]|>>)(?!:)")
# A heading in capitals without a colon, within a line of other text: "cough FINDINGS the lungs".
_INLINE_HEADING = re.compile(
    r"(FINDINGS|IMPRESSION|CONCLUSION|REPORT(?<=[a-z] REPORT)) "
    r"(?=[A-Z][a-z]|(?!(?:of|in|on|to|for|with|and|is|are|was|were)\b)[a-z]{2})"
)
# Markup from an HL7 feed, a terminal or a web export. Group 1 is a line break.
_MARKUP = re.compile(
    r"(\\\.br\\|(?:\\r)?\\n|<br ?/?>|</?(?:p|li|div|tr|h\d)>)|</?(?:[biu]|ul|ol|em|strong)>|&nbsp;"
    r"|\x1b\[[\d;]{0,20}m",
    re.IGNORECASE,
)
_BULLET = r"(?:[-*\u2022\u2013\u2014\u00b7>]|\(?\d{1,2}[.)](?!\d)|\(?[a-z]\)|o(?=[ \t]))"
_LABEL = r"[A-Za-z][\w /&()-]{0,40}:"
# A line break that follows no period, and precedes no blank line, bullet or field name.
_AMBIGUOUS_BREAK = re.compile(rf"\n(?<![.!\n]\n)(?<![.!\n]\r\n)(?![ \t]*+(?:[\r\n]|$|{_BULLET}|{_LABEL}))")
# "No evidence of:", with the bullets that it governs.
_GOVERNED_LIST = re.compile(
    rf":(?:(?<=\bof:)|(?<=\bfor:)|(?<=following:))(?:[ \t\r]*+\n[ \t]*+{_BULLET}[^\n.:]*+)+", re.IGNORECASE
)
_INCOMPLETE_LINE_END = re.compile(
    r"(?:[,/:]|\w-|\b(?:no|not|or|and|of|for|to|the|a|an|is|are|be|has|have|with|without|in|may|cannot|versus|focal|pleural|any))$",
    re.IGNORECASE,
)
_CONTINUATION_WORDS = {"or", "and", "nor", "of", "is", "are", "has", "have", "to", "cannot", "versus"}
_BULLET_START = re.compile(rf"\n[ \t]*{_BULLET}")
_DOT_LEADER = re.compile(r"\.{4,}")  # "Pneumothorax......none"


def unwrap_text(text: str) -> str:
    """Remove markup, and replace the line breaks within sentences by spaces. The length does not change.

    Raises:
        Unreadable: If the text has checkboxes that cannot be assigned to their items.
    """
    # The substring tests are much faster than the regular expressions.
    if "<" in text or "\\" in text or "&" in text or "\x1b" in text:
        text = _MARKUP.sub(_replace_markup, text)
    if "]" in text or ">" in text:
        text = _BRACKETED_LABEL.sub(_replace_bracketed_heading, text)
    if "[" in text or "( )" in text or "\u2610" in text:
        text = rewrite_checkboxes(text)
    if "NGS " in text or "SION " in text or "REPORT " in text:
        text = _INLINE_HEADING.sub(r"\1:", text)
    if "...." in text:
        text = _DOT_LEADER.sub(partial(_replace_with_padding, " -"), text)
    if "\n" not in text:
        return text.replace("\r", "\n")
    text = _GOVERNED_LIST.sub(_join_bullets, text)
    if not _AMBIGUOUS_BREAK.search(text):
        return text
    wrap_width = _estimate_wrap_width(text)
    return _AMBIGUOUS_BREAK.sub(lambda match: " " if _is_soft_break(text, match.start(), wrap_width) else "\n", text)


def _replace_with_padding(replacement: str, match: re.Match[str]) -> str:
    return replacement.ljust(len(match[0]))


def _replace_markup(match: re.Match[str]) -> str:
    return _replace_with_padding("\n" if match[1] else "", match)


def _replace_bracketed_heading(match: re.Match[str]) -> str:
    """Return "FINDINGS:" for "[FINDINGS]", padded to the same length."""
    return f"{match[1]}:".rjust(len(match[0])) if get_section_name(match[1]) else match[0]


def _join_bullets(match: re.Match[str]) -> str:
    return _BULLET_START.sub(partial(_replace_with_padding, ","), match[0])


def _estimate_wrap_width(text: str) -> float:
    """Return the minimum length of a wrapped line. In a text without periods, each line is a statement."""
    if "." not in text:
        return inf
    max_line_length = max(map(len, text.split("\n")))
    return min(_MIN_WRAPPED_FRACTION * max_line_length, _MAX_WRAP_WIDTH)


def _is_soft_break(text: str, offset: int, wrap_width: float) -> bool:
    """Return whether the line break at `offset` lies within a sentence."""
    line = text[text.rfind("\n", 0, offset) + 1 : offset].strip()
    if not line or line[-1] in ".!" or get_section_name(line.strip("*#_[ ")[:MAX_HEADING_LENGTH]):
        return False
    next_text = text[offset + 1 : offset + 1 + _MAX_WORD_LENGTH]
    next_word = next_text.split(maxsplit=1)[0] if next_text.strip() else ""
    if _starts_with_heading(next_text[:MAX_HEADING_LENGTH], next_word):
        return False
    joined_length = len(line) + len(next_word)
    is_complete_field = line.lower().endswith(": no") and joined_length < wrap_width
    if next_word.lower() in _CONTINUATION_WORDS or (_INCOMPLETE_LINE_END.search(line[-12:]) and not is_complete_field):
        return True
    if next_word.istitle() or (is_complete_field and not get_section_name(line[: -len(": no")])):
        return False
    has_capital = not line.rpartition(":")[2].islower()
    if has_capital and next_word[:1].islower():
        return True
    return joined_length >= (min(wrap_width, _MAX_WRAP_WIDTH) if "," in line else wrap_width)


def _starts_with_heading(text: str, first_word: str) -> bool:
    label = BARE_LABEL.match(text)
    if label and get_section_name(label[1]):
        return True
    ends_sentence = first_word.endswith(".") and not first_word.endswith("..")  # "findings." but not "FINDINGS..."
    return not ends_sentence and match_damaged_heading(text) is not None
