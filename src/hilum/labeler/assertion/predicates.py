"""Predicates that affirm a finding although its sentence contains a negation."""

import re
from itertools import pairwise

from hilum.labeler.assertion.clauses import (
    CONJUNCTIONS,
    MAX_DISTANCE,
    RESOLUTION_WORDS,
    get_words_after,
    get_words_before,
    select_findings,
)
from hilum.labeler.cues import (
    CHANGE_PREDICATES,
    MODIFIERS,
    NEGATED,
    PAST_ADJECTIVES,
    PRESENT,
    RESOLUTION_NOUNS,
    UNCERTAIN,
)
from hilum.labeler.lexicon import PhraseMatch, create_cue

_NEGATIVE_DETERMINERS = ("no", "neither", "nor", "none")
_PREDICATE_VERBS = ("has", "have", "is", "are", "appear", "show", "can")
_PREDICATE_MODIFIERS = {"be", "been", "any", "much", "significant", "interval", "yet", "shown"}
_SUBJECT_ENDS = CONJUNCTIONS | {"or", "that", "which", "no", ":", "-"}
_LATERALITIES = frozenset({"left", "right"})
_ELLIPSIS_MARKERS = {"one", "persist", "remain", "small", "tiny", "trace", "moderate", "large", "present", "unchanged"}
_ELLIPSIS_WORDS = (
    _ELLIPSIS_MARKERS | MODIFIERS | {"on", "at", "is", "there", "side", "base", "apex", "in", "today", "now", "lingula"}
)
_ELLIPSIS_INTRODUCERS = CONJUNCTIONS | {"beside", "than", "except", "from"}
_PAST_TIME = re.compile(
    r"(?:in|on) (?:the (?:\w+ ){1,2}(?:of|from|dated) )?(?:\d|(?:jan|febr)uary|march|april|may|june|july"
    r"|august|\w+[mo]ber)"
    r"|last |then\b|at that time|(?:\w+ ){2,3}(?:ago|earlier)"
)
_PARTIAL_QUALIFIER = re.compile(
    r"(?:only )?(?:in part|to (?:some|a large)|partially|partly|"
    r"somewhat|slightly|incompletely|considerably|significantly)"
    r"|(?:on|at) the \w+ (?:only|but not)"
)
_VISIBILITY_PREFIX_WORDS = ("is", "are", "it", "remain", "still", "clearly")
_VISIBILITY_PREDICATES = {"seen", "visible", "present", "evident", "confirmed", "shown", "demonstrated"}
_VISIBILITY_PREDICATES |= {"persist", "apparent"}


def apply_negated_change(words: list[str], matches: list[PhraseMatch]) -> None:
    """Affirm a negated subject whose predicate is a change: "neither the effusion nor the edema has changed"."""
    subjects: list[PhraseMatch] = []
    for finding in select_findings(matches):
        cue = finding.cue
        if not cue or cue.status != NEGATED or cue.start >= finding.start:
            continue
        determiner = words[cue.start]
        if determiner not in _NEGATIVE_DETERMINERS:
            continue
        if subjects and determiner != "nor" and subjects[-1].cue is not cue:
            subjects = []
        subjects.append(finding)
        predicate = _find_presupposing_predicate(words, finding)
        if not predicate:
            continue
        first_cue = subjects[0].cue or cue
        is_one_subject = CONJUNCTIONS.isdisjoint(words[first_cue.end : finding.start][-MAX_DISTANCE:])
        is_existential = "there" in get_words_before(words, first_cue.start, 2)
        if (is_one_subject or determiner == "nor") and not is_existential:
            for subject in subjects:
                subject.cue = predicate
        subjects = []


def _find_presupposing_predicate(words: list[str], subject: PhraseMatch) -> PhraseMatch | None:
    verb_index = -1
    for index, word in enumerate(get_words_after(words, subject, MAX_DISTANCE), subject.end):
        if verb_index < 0:
            if word in _PREDICATE_VERBS:
                verb_index = index
            elif word in _SUBJECT_ENDS:
                break
        elif word in CHANGE_PREDICATES and (word != "new" or index + 1 == len(words)):
            return create_cue(verb_index, index + 1, PRESENT)
        elif word in ("excluded", "ruled") and words[verb_index] == "can":
            return create_cue(verb_index, index + 1, UNCERTAIN)
        elif not (word in _PREDICATE_MODIFIERS or word.endswith("ly")):
            break
    return None


def apply_negated_resolution(words: list[str], matches: list[PhraseMatch]) -> None:
    """Affirm a finding whose resolution is negated or hedged: "no evidence of clearing of the edema"."""
    for outer, inner in pairwise(matches):
        if words[inner.start] not in RESOLUTION_NOUNS or inner.status != NEGATED:
            continue
        if outer.role == "forward" and outer.status in (NEGATED, UNCERTAIN) and inner.start - outer.end <= 4:
            inner.status = PRESENT if outer.status == NEGATED else UNCERTAIN
        elif get_words_before(words, inner.start, 2) == ["failure", "of"]:
            inner.status = PRESENT


def apply_contrasting_view(words: list[str], matches: list[PhraseMatch]) -> None:
    """Affirm a finding that another view shows: "not seen on the frontal view but is visible on the lateral"."""
    for finding in select_findings(matches):
        cue = finding.cue
        if not cue or cue.role != "backward" or cue.status not in (NEGATED, UNCERTAIN):
            continue
        following = get_words_after(words, cue, MAX_DISTANCE)
        if "but" not in following:
            continue
        clause = [word for word in following[following.index("but") + 1 :] if word not in _VISIBILITY_PREFIX_WORDS]
        if clause and clause[0] in _VISIBILITY_PREDICATES and PAST_ADJECTIVES.isdisjoint(clause):
            finding.cue = None


def apply_past_absence(words: list[str], matches: list[PhraseMatch]) -> None:
    """Affirm a finding whose absence is dated in the past: "small effusions, not present in June"."""
    for finding in select_findings(matches):
        cue = finding.cue
        if not cue or not _is_negated_predicate(cue) or words[cue.start] not in ("not", "absent"):
            continue
        is_present_tense = words[cue.start - 1] in ("is", "are")
        if not is_present_tense and _PAST_TIME.match(" ".join(get_words_after(words, cue, 5))):
            finding.cue = None


def apply_partial_resolution(words: list[str], matches: list[PhraseMatch]) -> None:
    """Affirm a finding whose resolution is qualified afterwards: "the edema has cleared only in part"."""
    for finding in select_findings(matches):
        cue = finding.cue
        if not cue or not _is_negated_predicate(cue) or words[cue.end - 1] not in RESOLUTION_WORDS:
            continue
        if _PARTIAL_QUALIFIER.match(" ".join(get_words_after(words, cue, 6))):
            finding.cue = None


def _is_negated_predicate(cue: PhraseMatch) -> bool:
    return cue.role == "backward" and cue.status == NEGATED


def apply_ellipsis(words: list[str], matches: list[PhraseMatch]) -> None:
    """Affirm a negated finding that the last clause implies: "no effusion on the right; small on the left"."""
    has_both_lateralities = "left" in words and "right" in words
    if not has_both_lateralities and "one" not in words:
        return
    finding = select_findings(matches)[-1]
    if not finding.cue or finding.cue.status != NEGATED or finding.site:
        return
    start = len(words)
    while start > finding.end and words[start - 1] not in _ELLIPSIS_INTRODUCERS:
        start -= 1
    if start == finding.end:
        return
    clause = set(words[start:])
    is_contralateral = has_both_lateralities and clause & _LATERALITIES and clause & _ELLIPSIS_MARKERS
    if ("one" in clause or is_contralateral) and clause <= _ELLIPSIS_WORDS:
        finding.cue = create_cue(start, len(words), PRESENT)
