"""Constructions that make a finding uncertain without a listed cue."""

import re
from itertools import pairwise

from hilum.labeler.assertion.clauses import (
    CONJUNCTIONS,
    MAX_DISTANCE,
    find_governing_word,
    get_words_after,
    get_words_before,
    select_findings,
)
from hilum.labeler.cues import (
    DEFINITE_DETERMINERS,
    HEDGE_WORDS,
    NEGATED,
    PREFERENCE_WORDS,
    PREPOSITIONS,
    PRESENT,
    UNCERTAIN,
)
from hilum.labeler.lexicon import PhraseMatch, create_cue

MODAL_VERBS = frozenset({"may", "might", "could"})

_MAX_MODAL_DISTANCE = 8  # words from a modal verb to its object
_MODAL_SCOPE_ENDS = CONJUNCTIONS | {"from", "by", "within", "obscure"}
_MODAL_PREDICATE = re.compile(
    r"(?:may|might|could|would) (?:account|explain|underlie|accompany|be (?:lurk|evolv|form)ing)"
)


def apply_alternatives(words: list[str], matches: list[PhraseMatch]) -> None:
    """Make two affirmed alternatives uncertain: "atelectasis or pneumonia"."""
    for left, right in pairwise(select_findings(matches)):
        if right.cue and right.cue is not left.cue:
            continue
        if left.cue and (left.cue.status != PRESENT or words[left.cue.start] not in HEDGE_WORDS):
            continue
        gap = words[left.end : right.start]
        if "or" not in gap[:3] or len(gap) > 5 or "not" in gap or "/" in gap or left.findings == right.findings:
            continue
        index = left.end + gap.index("or")
        for finding, alternative in ((left, right), (right, left)):
            if not finding.site and alternative.entry.equivalent_findings.isdisjoint(finding.findings):
                finding.cue = create_cue(index, index + 1, UNCERTAIN)


def apply_preference(words: list[str], matches: list[PhraseMatch]) -> None:
    """Make the less favored diagnosis uncertain: "appearances favor edema over pneumonia"."""
    cue = None
    for left, right in pairwise(select_findings(matches)):
        gap = words[left.end : right.start]
        preceding = get_words_before(words, right.start, MAX_DISTANCE)
        is_ranked = not PREFERENCE_WORDS.isdisjoint(preceding) or ("more" in preceding and "than" in gap)
        if is_ranked and gap[:2] == ["rather", "than"]:
            cue = right.cue = create_cue(left.end, left.end + 2, UNCERTAIN)
        elif is_ranked and gap[:1] in (["over"], ["than"]) and gap[1:2] != ["the"]:
            cue = create_cue(left.end, left.end + 1, UNCERTAIN)
        elif gap not in (["or"], ["and"]):
            cue = None
        if cue and not (right.cue and right.cue.status == NEGATED):
            right.cue = cue


def apply_modal_verbs(words: list[str], matches: list[PhraseMatch]) -> None:
    """Make an indefinite finding uncertain if it is the object or the subject of a modal verb.

    This covers the verbs that are not listed cues: "may partly reflect edema", "an effusion might explain it".
    """
    for finding in select_findings(matches):
        if finding.cue or finding.site:
            continue
        if not DEFINITE_DETERMINERS.isdisjoint(get_words_before(words, finding.start, 3)):
            continue
        if _MODAL_PREDICATE.match(" ".join(get_words_after(words, finding, 3))):
            finding.cue = create_cue(finding.end, finding.end + 1, UNCERTAIN)
        for index in range(finding.start - 2, max(finding.start - _MAX_MODAL_DISTANCE, -1), -1):
            if words[index + 1] in _MODAL_SCOPE_ENDS:
                break
            is_month = words[index - 1] in PREPOSITIONS or words[index + 1].isdigit()  # "since May", "May 3"
            if words[index] in MODAL_VERBS and not is_month:
                finding.cue = create_cue(index, index + 1, UNCERTAIN)
                break


def apply_too_construction(words: list[str], matches: list[PhraseMatch]) -> None:
    """Make a finding uncertain that the appearance argues against: "too linear for pneumonia"."""
    for finding in select_findings(matches):
        index = find_governing_word(words, finding, 0)
        if not finding.cue and index >= 2 and words[index] == "for" and words[index - 2] == "too":
            finding.cue = create_cue(index - 2, index + 1, UNCERTAIN)
