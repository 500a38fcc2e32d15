"""Anaphora: clauses whose subject is a pronoun that refers to a finding, as in "it has resolved"."""

from hilum.labeler.assertion.clauses import (
    COEXISTENCE_WORDS,
    MAX_DISTANCE,
    RESOLUTION_WORDS,
    get_words_before,
    select_findings,
)
from hilum.labeler.assertion.mimics import get_mimic_status, is_identification
from hilum.labeler.cues import LINKING_VERBS, NEGATED
from hilum.labeler.lexicon import PhraseMatch

_PRONOUNS = frozenset({"it", "this", "these", "they"})
_ANAPHORIC_NOUNS = frozenset({"finding", "appearance", "above"})
_COEXISTENCE_WORDS = COEXISTENCE_WORDS - _ANAPHORIC_NOUNS


def has_anaphoric_subject(words: list[str]) -> bool:
    """Return whether a sentence starts with a subject that refers to the previous sentence."""
    return bool(words) and (words[0] in _PRONOUNS or (len(words) > 1 and words[1] in _ANAPHORIC_NOUNS))


def get_antecedent_status(words: list[str], matches: list[PhraseMatch], finding_name: str | None = None) -> str:
    """Return the status that a sentence such as "This is a skin fold" gives to the previous mention, or "".

    Args:
        words: The stems of a sentence that names no finding.
        matches: Its phrases.
        finding_name: The finding of the previous mention. None means any finding.
    """
    if _find_resolution_cue(words, matches):
        return NEGATED
    for match in matches[:MAX_DISTANCE]:
        mimicked_findings = match.entry.mimicked_findings
        is_mimic = bool(mimicked_findings) if finding_name is None else finding_name in mimicked_findings
        if is_mimic or match.role == "artifact":
            gap = words[1 : match.start]
            if is_identification(gap) and _COEXISTENCE_WORDS.isdisjoint(gap[-4:]):
                return get_mimic_status(gap)
    return ""


def apply_resolved_antecedent(words: list[str], matches: list[PhraseMatch]) -> None:
    """Negate the last finding before a clause such as "it has resolved"."""
    cue = _find_resolution_cue(words, matches)
    if cue:
        antecedents = [finding for finding in select_findings(matches) if finding.end <= cue.start]
        if antecedents:
            antecedents[-1].cue = cue


def _find_resolution_cue(words: list[str], matches: list[PhraseMatch]) -> PhraseMatch | None:
    """Return the cue of a clause such as "it has resolved", whose subject is a pronoun."""
    for cue in matches:
        if cue.role != "backward" or cue.status != NEGATED or RESOLUTION_WORDS.isdisjoint(words[cue.start : cue.end]):
            continue
        subject = [word for word in get_words_before(words, cue.start, 3) if word not in LINKING_VERBS]
        if subject[-1:] == ["finding"]:
            subject.pop()
        if subject and subject[-1] in _PRONOUNS:
            return cue
    return None
