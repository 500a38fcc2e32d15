"""The names of a report's sections, and the recognition of their headings."""

import re
from functools import lru_cache

from hilum.labeler.spelling import is_one_edit_apart

UNHEADED = "body"
FINDINGS = "findings"
IMPRESSION = "impression"
ADDENDUM = "addendum"
PRELIMINARY = "preliminary"
ORIGINAL = "original"
HISTORY = "history"
COMPARISON = "comparison"
TECHNIQUE = "technique"
RECOMMENDATION = "recommendation"
CONTEXT_SECTIONS = frozenset({HISTORY, COMPARISON, TECHNIQUE, RECOMMENDATION})  # these assert nothing about the image

MAX_HEADING_LENGTH = 60  # characters

_HEADING_PATTERNS = {
    ADDENDUM: r"(?:(?:report|attending|final) )?(?:addend(?:um|a)|amendment|correction|erratum|over-?read)"
    r"(?: (?:report|note|to (?:the )?report))?(?: (?:by|dated|on|at) [\w ,/-]{1,40})?[ #\d/-]*+(?:\([^()]*+\))?"
    r"|(?:amended|corrected|revised|addended|supplementary) (?:report|impression|findings)"
    r"|(?:attending|consultant|senior|specialist) (?:review|note|read)|second (?:read|opinion|review)"
    r"|(?:update|revision|revised|amended|add|post ?script(?:um)?)[ \d/-]*+",
    PRELIMINARY: r"(?:preliminary|provisional|prelim|resident|wet) (?:report|read|reading|interpretation)"
    r"|prelim(?:inary)?(?: impression| findings)?",
    ORIGINAL: r"(?:original|final) (?:report|read|interpretation)|final|end(?: of)? addendum|addendum ends",
    FINDINGS: r"findings?(?: and impressions?)?|report(?: text)?|results?|observations?|description|interpretation",
    IMPRESSION: r"(?:(?:final )?impressions?|conclusions?)(?:(?: and | ?[/&] ?)recommendations?)?"
    r"|opinion|summary|assessment|comments?|imp",
    HISTORY: r"(?:(?:clinical|patient|past|medical|family|social|surgical|relevant|pertinent|brief) ){0,3}"
    r"(?:history|hx|indications?)(?: for(?: the)? \w+| of present illness)?|pmh|hpi|dx|hist|ind"
    r"|(?:study |exam )?reason(?: for(?: \w+){1,2})?"
    r"|clinical(?: (?:details?|data|info|information|question|notes?|statement|context|concern|summary|findings|profile"
    r"|diagnosis|background|presentation))?|clin(?:ical)? hx|c/o|complaints?|presentation|background"
    r"|(?:admitting|ordering|referring|referral|clinical|working|provisional) (?:diagnosis|impression)|question|request"
    r"|(?:chief|presenting) complaint|(?:signs and )?symptoms|(?:underlying )?medical condition",
    COMPARISON: r"comparisons?(?: (?:study|studies|exams?|films?))?"
    r"|(?:prior|previous) (?:study|studies|exams?|imaging|reports?|findings?|procedure descriptions?)",
    TECHNIQUE: r"technique|exam|examination|(?:current )?procedure(?: descriptions?)?|protocol",
    RECOMMENDATION: r"recommendations?|notification|advice|advised?|adv",
}
_HEADING = re.compile(
    r"(?:\b|(?-i:(?<=[a-z])(?=[A-Z]{4})|(?<=\d)(?=[A-Z])))(?:"
    + "|".join(f"(?P<{name}>{pattern})" for name, pattern in _HEADING_PATTERNS.items())
    + r")(?:\(s\))?[\s*_\]]*+$",
    re.IGNORECASE,
)
# Headings that are recognized with a typing error, or with their first or last letters cut off.
_HEADING_WORDS = (
    *("findings", "impression", "conclusion", "addendum", "indication", "indications"),
    *("history", "comparison", "technique", "recommendation", "clinical"),
)
_MIN_FRAGMENT_LENGTH = 5
_LAST_CAPITALS = re.compile(r"\b(\w?[A-Z]{2}\w++)[\s*_\]]*+$")
_LAST_LABEL = re.compile(r"(?:^|(?<=[.\n]))[\W_]*+((?:\w  ?){4,}\w|\w++(?: \w++){0,3})[\s*_\]]*+$")
# A heading without a colon starts its line, and either fills the line or ends in a dash.
BARE_LABEL = re.compile(r"[\W_]*+((?:[A-Za-z]++ ?+){1,4}+)[ \t*_\]=#~>]*+(?:[-\u2013\u2014]+\s|[\r\n]|$)")
_DAMAGED_LABEL = re.compile(
    r"[\W_]*+(?=[A-Zac])(?:"
    # An addendum's heading often contains a date, a time or a name, or starts a sentence.
    rf"(?P<{ADDENDUM}>(?i:addendum\b(?! ends):?|correction(?= to\b| of (?:the )?report|\s*[-,])"
    r"|on (?:second|further|senior|attending) review\b,?))"
    # "INDICATION Cough", "FINDINGS. Clear", "FINDINGSThe lungs"
    r"|(?P<capitals>[A-Z]{5,}?(?: [A-Z]{3,}?){0,2})"
    r"(?: ?[;=>.]+\s*|, (?=[a-z])| +(?!(?:of|with|to|for|and|is|was|show)s?\b)(?=[A-Z]?[a-z\d])|(?=[A-Z][a-z]))"
    # "Clinical history; cough", "**History** cough"
    r"|(?P<title>[A-Z][A-Za-z]++(?: [A-Za-z]++){0,2}+) ?(?:[;\]\t)>=|]|/ |\*\*|__)"
    # "History pneumonia", "Indication, cough"
    r"|(?P<unmarked>History|HISTORY|Indication|INDICATION)(?:[,/] | (?!(?:of|for|is|was|and|\w+ly)\b)(?=[a-z]))"
    # "Indication.."
    r"|(?P<word>[A-Z][a-z]++)\.++\s*+$)"
)


@lru_cache(maxsize=10_000)
def get_section_name(label: str) -> str | None:
    """Return the section that `label` names, or None if it is not exactly a heading."""
    match = _HEADING.match(label) or _HEADING.match(_repair_heading(label))
    return match.lastgroup if match else None


def match_damaged_heading(text: str) -> tuple[str, int] | None:
    """Return the section and the end offset of a heading that starts `text` and has no colon."""
    match = _DAMAGED_LABEL.match(text)
    if not match:
        return None
    section = ADDENDUM if match.lastgroup == ADDENDUM else get_section_name(match[match.lastgroup or 0])
    return (section, match.end()) if section else None


@lru_cache(maxsize=10_000)
def match_trailing_heading(text: str) -> tuple[str, int] | None:
    """Return the section and the length of a heading that ends `text`, which precedes a colon."""
    match = _HEADING.search(text)
    if match and match.lastgroup:
        section = match.lastgroup
        is_in_prose = match[0].islower() and any(map(str.isalpha, text[: match.start()]))  # "seen on this exam: ..."
        is_common_word = section in CONTEXT_SECTIONS or (section == ADDENDUM and "addend" not in match[0])
        return None if is_in_prose and is_common_word else (section, len(match[0]))
    for pattern in (_LAST_LABEL, _LAST_CAPITALS):
        match = pattern.search(text)
        damaged_section = get_section_name(match[1]) if match else None
        if match and damaged_section:
            return damaged_section, len(text) - match.start(1)
    return None


def _repair_heading(label: str) -> str:
    """Return `label` with each damaged heading word restored: "NDICATION", "FINDNGS", "H I S T O R Y"."""
    words = label.lower().split()
    if all(len(word) == 1 for word in words):
        words = ["".join(words)]
    return " ".join(map(_repair_heading_word, words))


@lru_cache(maxsize=10_000)
def _repair_heading_word(word: str) -> str:
    if len(word) < _MIN_FRAGMENT_LENGTH or word in _HEADING_WORDS or word == "recommend":
        return word
    for heading in _HEADING_WORDS:
        if is_one_edit_apart(word, heading) or heading.endswith(word) or heading.startswith(word):
            return heading
        if word == f"clinical{heading}":
            return f"clinical {heading}"
    return word
