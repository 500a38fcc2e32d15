"""Addenda and corrections, which override the text before them."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from hilum.labeler.cues import NEGATED, PRESENT, SUPERSEDED, UNCERTAIN
from hilum.labeler.evidence import Mention
from hilum.labeler.layout.headings import ADDENDUM, FINDINGS, IMPRESSION, ORIGINAL, PRELIMINARY, UNHEADED

_LATERALITY = re.compile(
    r"\b(?:(?P<right>right|rt|r[uml]l|(?-i:R))|(?P<left>left|lt|l[ul]l|lingula|(?-i:L))|bi(?:lat|bas)\w*)\b",
    re.IGNORECASE,
)
_CLAUSE_BREAK = re.compile(r"[;:,]|\.(?!\d)|\n\n|\b(?:and|but|with)\b", re.IGNORECASE)
_MAX_CLAUSE_LENGTH = 120  # characters on each side of a mention
# A negation that does not contradict the earlier finding: "no other nodule".
_PARTIAL_NEGATION = re.compile(
    r"\b(?:new|other|additional|further|second|larger?|tension|contralateral)\b", re.IGNORECASE
)
# A sentence that only records a conversation repeats the finding, and does not assess it again.
_COMMUNICATION = re.compile(
    r"\b(?:discussed|communicated|notified|telephoned|phoned|called to|relayed|conveyed)\b", re.IGNORECASE
)
_QUOTATION = re.compile(
    r"\b(?:report|impression|findings|sentence|statement|dictation|read|line)\b(?:(?!should|not|fail)[^.;]){0,30}?"
    r"\b(?:stat(?:e[sd]|ing)|says|said|reads|described|mentioned|reported)\b"
    r"(?:(?!\b(?:should|but|however|is correct)\b)[^.;])*$"
    r"|\b(?:incorrectly|erroneously|mistakenly|wrongly) \w+ (?:(?!\b(?:should|but|however)\b)[^.;])*$",
    re.IGNORECASE,
)
_REPLACEMENT = re.compile(r"[^.;]{0,30}?[\"'\u201d] should (?:read|say|state|be|have)\b", re.IGNORECASE)
_RETRACTION = re.compile(
    r"\b(?:in error|an error|erroneous(?:ly)?|incorrect(?:ly)?|mistakenly|wrongly|retracted|withdrawn|disregard(?:ed)?"
    r"|(?:typographical|transcription|dictation|recognition) error|overcall(?:ed)?|deleted?)\b",
    re.IGNORECASE,
)
# With these, the error was an omission or a misnaming, and the finding exists.
_OMISSION = re.compile(r"omitted|missed|left out|\bas\b", re.IGNORECASE)
_MAX_MENTION_DISTANCE = 10  # mentions; bounds each search, which keeps the time linear


class _MentionContext(NamedTuple):
    """The text around a mention."""

    before: str
    after: str
    clause_before: str
    clause_after: str
    sentence: str


def revise_statuses(text: str, mentions: Sequence[Mention], sections: Sequence[tuple[int, str]]) -> list[str]:
    """Return the status of each mention once later versions of the report have overridden earlier ones.

    Args:
        text: The report.
        mentions: Its mentions, in text order.
        sections: The character offset and name of each section, in text order.
    """
    offsets = [offset for offset, _ in sections]
    section_versions = _number_versions([name for _, name in sections])
    versions = [section_versions[bisect_right(offsets, mention.start) - 1] for mention in mentions]
    statuses = [mention.status for mention in mentions]
    # For each finding and laterality, the indices of the mentions that are not superseded yet.
    current_indices: dict[str, dict[str, list[int]]] = {}
    for index in sorted(range(len(mentions)), key=versions.__getitem__):
        mention = mentions[index]
        if mention.status not in (PRESENT, UNCERTAIN, NEGATED):
            continue
        context = _get_context(text, mention)
        indices_by_laterality = current_indices.setdefault(mention.finding, {})
        is_addendum = versions[index] > 0
        if is_addendum and _refers_to_earlier_version(context):
            statuses[index] = SUPERSEDED
            if not _RETRACTION.search(context.sentence):
                continue
            if not _is_replaced(mentions, index, context) and mention.status != NEGATED:
                statuses[index] = NEGATED
        elif is_addendum and mention.status == PRESENT and _COMMUNICATION.search(context.sentence):
            earlier_indices = [
                other for indices in indices_by_laterality.values() for other in indices[-_MAX_MENTION_DISTANCE:]
            ]
            if any(statuses[other] != NEGATED for other in earlier_indices):
                statuses[index] = SUPERSEDED
                continue
        laterality = _get_laterality(context.clause_before + text[mention.start : mention.end] + context.clause_after)
        is_partial = mention.status == NEGATED and _PARTIAL_NEGATION.search(context.clause_before)
        for earlier_laterality, indices in indices_by_laterality.items():
            if not is_partial and _covers_laterality(laterality, earlier_laterality):
                while indices and versions[indices[0]] < versions[index]:
                    statuses[indices.pop(0)] = SUPERSEDED
        indices_by_laterality.setdefault(laterality, []).append(index)
    return statuses


def _get_context(text: str, mention: Mention) -> _MentionContext:
    before = text[max(mention.start - _MAX_CLAUSE_LENGTH, 0) : mention.start]
    after = text[mention.end : mention.end + _MAX_CLAUSE_LENGTH]
    return _MentionContext(
        before=before,
        after=after,
        clause_before=_CLAUSE_BREAK.split(before)[-1],
        clause_after=_CLAUSE_BREAK.split(after)[0],
        sentence=before.rpartition(". ")[2] + text[mention.start : mention.end] + after.partition(". ")[0],
    )


def _refers_to_earlier_version(context: _MentionContext) -> bool:
    """Return whether a mention is quoted or retracted: "the pneumothorax was reported in error"."""
    if _QUOTATION.search(context.before) or _REPLACEMENT.match(context.after):
        return True
    clause = context.clause_before + context.clause_after
    return bool(_RETRACTION.search(clause)) and not _OMISSION.search(clause)


def _is_replaced(mentions: Sequence[Mention], index: int, context: _MentionContext) -> bool:
    """Return whether the addendum goes on to restate the finding of `mentions[index]`, or to correct its laterality."""
    later_mentions = mentions[index + 1 : index + _MAX_MENTION_DISTANCE]
    if any(mention.finding == mentions[index].finding for mention in later_mentions):
        return True
    return bool(_get_laterality(context.sentence.partition("should")[2]))


def _get_laterality(clause: str) -> str:
    """Return "left", "right", "both", or "" if `clause` states none."""
    lateralities = {match.lastgroup or "both" for match in _LATERALITY.finditer(clause)}
    return "both" if len(lateralities) > 1 else "".join(lateralities)


def _covers_laterality(laterality: str, earlier_laterality: str) -> bool:
    return not laterality or not earlier_laterality or laterality in (earlier_laterality, "both")


def _number_versions(section_names: Sequence[str]) -> list[int]:
    """Return a version for each section: -1 for a preliminary report, 0 for the report, and from 1 for its addenda.

    An addendum includes the sections after it. If it precedes the report, it ends at a heading such as
    "Original report", or else at the next heading.
    """
    versions = []
    version = 0
    addendum_count = 0
    has_report = False
    last_original_index = max((index for index, name in enumerate(section_names) if name == ORIGINAL), default=-1)
    for index, name in enumerate(section_names):
        if name == ADDENDUM:
            addendum_count += 1
            version = addendum_count
        elif name in (PRELIMINARY, ORIGINAL):
            version = -1 if name == PRELIMINARY else 0
            has_report = True
        elif not has_report and index > last_original_index:
            version = 0
            has_report = name in (FINDINGS, IMPRESSION, UNHEADED)
        versions.append(version)
    return versions
