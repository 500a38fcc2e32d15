"""The segmentation of a report into sentences, and of each sentence into sections."""

import re

from hilum.labeler.layout.headings import (
    ADDENDUM,
    BARE_LABEL,
    COMPARISON,
    CONTEXT_SECTIONS,
    FINDINGS,
    HISTORY,
    IMPRESSION,
    MAX_HEADING_LENGTH,
    TECHNIQUE,
    UNHEADED,
    get_section_name,
    match_damaged_heading,
    match_trailing_heading,
)

Segment = tuple[str, int, int]  # a section's name, and the start and end offsets of its text in a sentence

_ABBREVIATIONS = (
    *("approx", "poss", "prob", "neg", "rt", "lt", "bilat", "hx"),
    *("pl", "eff", "atel", "consol", "pulm", "mod", "sm", "lg", "bil"),
    *("incr", "decr", "prev", "susp", "sugg", "r", "l"),
)
# A period in a number or an abbreviation. Those of `_ABBREVIATIONS` end a sentence unless a lowercase letter follows.
_INTERNAL_PERIOD = (
    r"(?<=\d\.)(?=\d)|(?i:(?<=\b(?:vs|dr)\.)|(?<=\b(?:def|sig|e\.g|i\.e)\.)|(?<=\bevid\.)|(?=[ge]\.))"
    r"|(?<=\bNo [RL]t\.)|(?<=\bNO [RL]T\.)|(?<=\bby [A-Z]\.)|(?<=\bby: [A-Z]\.)"
    r"|(?<=igned: [A-Z]\.)|(?<=(?:ologist|grapher): [A-Z]\.)"
    r"|(?<=\bDr\. [A-Z]\.)|(?<=\bDr [A-Z]\.)|(?=\s?[a-z])(?i:"
    + "|".join(rf"(?<=\b{word}\.)" for word in _ABBREVIATIONS)
    + ")"
)
# Each match includes a sentence's final punctuation and the whitespace after it, so the matches partition the text.
_SENTENCE = re.compile(
    rf"(?=[\s\S])[^.?!\n]*+(?:(?:\.(?<![a-z]{{7}}\.)(?:{_INTERNAL_PERIOD})"
    r"|\?(?:(?<!\w\?)|(?=\s*+(?i:no|none|yes) *+(?:[.!\r\n]|$))))[^.?!\n]*+)*+[.?!]*+\s*+"
)
_RESULT_SECTIONS = frozenset({FINDINGS, IMPRESSION, ADDENDUM})
_DIAGNOSIS = re.compile(r"\W*+diagnos[ie]s *+:", re.IGNORECASE)
# The start of a description of the image, in a report that has no heading for it.
_OBSERVATION = re.compile(
    r"\W*(?:there (?:is|are)\b|the (?!patient)(?:\w+ ){1,4}(?:is|are|appears?)\b|no (?:acute|focal|pleural)\b"
    r"|(?:lungs?|heart(?: size)?|pleura|mediastinum|bones)(?: ?:| is| are| clear| normal| unremarkable)"
    r"|[^:]{0,30}\b(?:chest|views?):)",
    re.IGNORECASE,
)
# The most frequent starts of a sentence, for which the search for a heading without a colon is skipped.
_COMMON_PREFIXES = (
    *("The ", "No ", "There ", "FINDINGS:", "IMPRESSION:", "INDICATION:", "COMPARISON:", "This ", "Normal ", "Stable "),
    *("Mild", "Small ", "Left ", "Right ", "Negative ", "Visualized ", "Heart ", "Cardi", "Lung", "Pulmonary ", "Bon"),
)


def split_sentences(text: str) -> list[str]:
    """Split the result of `unwrap_text` into sentences, whose concatenation is `text`."""
    return _SENTENCE.findall(text)


def split_sections(sentence: str, section: str = UNHEADED, context_terminator: str = "") -> list[Segment]:
    """Split a sentence at its headings. The last segment's section is the one in which the next sentence starts.

    Args:
        sentence: A result of `split_sentences`.
        section: The section in which the sentence starts.
        context_terminator: For a report without a findings heading, the line breaks that end a context section.
            A description of the image then ends it too.
    """
    if context_terminator:
        if section in CONTEXT_SECTIONS and _OBSERVATION.match(sentence):
            section = UNHEADED
    elif section not in _RESULT_SECTIONS and _DIAGNOSIS.match(sentence):
        section = HISTORY  # before the findings, a diagnosis is the referrer's
    has_findings = section == FINDINGS
    start = 0
    if not sentence.startswith(_COMMON_PREFIXES):
        section, start = _match_leading_heading(sentence) or (section, 0)
    if ":" not in sentence and section not in CONTEXT_SECTIONS:
        return [(section, start, len(sentence))]

    segments = []
    colon_offset = sentence.find(":", start)
    while colon_offset >= 0:
        heading = match_trailing_heading(sentence[max(start, colon_offset - MAX_HEADING_LENGTH) : colon_offset])
        if heading:
            has_findings = has_findings or section == FINDINGS
            next_section, heading_length = heading
            segments.append((section, start, colon_offset - heading_length))
            section = next_section
            start = colon_offset + 1
        colon_offset = sentence.find(":", colon_offset + 1)
    end = len(sentence)
    segments.append((section, start, end))

    if section in CONTEXT_SECTIONS and (has_findings or context_terminator) and sentence[start:].strip():
        is_one_sentence = section in (COMPARISON, TECHNIQUE)
        if is_one_sentence and has_findings:  # a remark within the findings
            segments.append((FINDINGS, end, end))
        elif context_terminator:
            line_break_count = sentence.count("\n", len(sentence.rstrip()))
            if line_break_count >= len(context_terminator) or (is_one_sentence and context_terminator == "\n"):
                segments.append((UNHEADED, end, end))
    return segments


def locate_sections(sentences: list[str], context_terminator: str) -> list[tuple[int, str]]:
    """Return the character offset and name of each section. An unheaded start counts only if it has text."""
    sections = [(0, "")]
    offset = 0
    section = UNHEADED
    for sentence in sentences:
        segments = split_sections(sentence, section, context_terminator)
        for index, (section, start, end) in enumerate(segments):
            has_heading = index > 0 or start > 0
            if has_heading or (section != sections[-1][1] and any(map(str.isalpha, sentence[start:end]))):
                sections.append((offset + start, section))
        offset += len(sentence)
    return sections


def _match_leading_heading(sentence: str) -> tuple[str, int] | None:
    """Return the section and the end offset of a heading without a colon at the start of `sentence`."""
    label = BARE_LABEL.match(sentence)
    section = get_section_name(label[1]) if label else None
    if label and section:
        return section, label.end()
    return match_damaged_heading(sentence)
