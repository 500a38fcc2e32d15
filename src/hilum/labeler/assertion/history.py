"""Findings that are in the past: the indications of operations, and earlier episodes."""

import re

from hilum.labeler.assertion.clauses import (
    CLAUSE_BREAKS,
    CONJUNCTIONS,
    MAX_DISTANCE,
    PHRASE_BOUNDARIES,
    PURPOSE_WORDS,
    RESOLUTION_WORDS,
    find_governing_word,
    get_words_after,
    get_words_before,
    select_findings,
)
from hilum.labeler.cues import (
    CHANGE_PREDICATES,
    HISTORICAL,
    LINKING_VERBS,
    NOUN_PHRASE_BOUNDARIES,
    PAST_ADJECTIVES,
    PERSISTENCE_WORDS,
    PLANNING_WORDS,
    PRESENT,
    PROCEDURE_NOUNS,
    STRONG_MODIFIERS,
    TREATMENT_PARTICIPLES,
    UNCERTAIN,
)
from hilum.labeler.lexicon import PhraseMatch, create_cue

PAST_TIME_WORDS = PAST_ADJECTIVES | {"ago", "last", "previously", "yesterday"}

_MAX_PROCEDURE_DISTANCE = 8  # words
_PROCEDURE_SEARCH_LIMITS = PHRASE_BOUNDARIES | TREATMENT_PARTICIPLES | {"("}
_PURPOSE_SEARCH_LIMITS = CONJUNCTIONS | {"suspicious", "concerning", "worrisome"}
_CURATIVE_PROCEDURES = ("repair", "resection", "excision")
_RECURRENCE_WORDS = frozenset({"recurrent", "residual", "new", "persistent"})
_CURRENT_PREDICATES = (CHANGE_PREDICATES | STRONG_MODIFIERS | {"persist"}) - {"the"}
_COMPARISON_WORDS = frozenset({"compared", "comparison", "since", "than", "unchanged", "change", "new"})
_PAST_REPORTING_VERBS = frozenset({"showed", "demonstrated", "revealed"})
_CURRENT_STUDY_WORDS = PERSISTENCE_WORDS | CLAUSE_BREAKS | {"today", "current", "no", "without"}
_YEAR = re.compile(r"(?:19|20)\d\d")
# For the word before a finding, the words before that one which put the finding in the past.
_PAST_EPISODE_MARKERS = {
    "of": ("sequela", "sequelae", "residua"),
    "after": ("condition", "state", "status", "scarring", "scar", "change"),
    "had": ("he", "she", "patient"),
}
_TIME_UNITS = frozenset({"year", "month", "week", "winter", "summer", "spring", "autumn"})


def apply_surgical_history(words: list[str], matches: list[PhraseMatch]) -> None:
    """Mark the indication of a past operation as history: "lobectomy for a mass", "hernia repair"."""
    if not PLANNING_WORDS.isdisjoint(words):
        return
    previous_cue = None
    for finding in select_findings(matches):
        if finding.cue and finding.cue.status != PRESENT:
            continue
        index = _find_procedure(words, finding)
        if index >= 0 and not _is_procedure(words[finding.end - 1]) and not _is_still_present(words, finding):
            finding.cue = previous_cue = create_cue(index, index + 1, HISTORICAL)
        elif previous_cue and words[finding.start - 1] in ("and", "or") and finding.end == len(words):
            # The last conjunct of the indication: "surgery for empyema and pneumothorax".
            finding.cue = previous_cue if get_words_after(words, previous_cue, 1) == ["for"] else None
        else:
            previous_cue = None


def _is_still_present(words: list[str], finding: PhraseMatch) -> bool:
    """Return whether a relative clause describes `finding` today: "radiation for the mass, which has shrunk"."""
    following = get_words_after(words, finding, 6)
    is_described = "which" in following[:2] and not _CURRENT_PREDICATES.isdisjoint(following)
    return is_described and RESOLUTION_WORDS.isdisjoint(following)


def _is_procedure(word: str) -> bool:
    return word in PROCEDURE_NOUNS or word.endswith("ectomy")


def _find_procedure(words: list[str], finding: PhraseMatch) -> int:
    """Return the word index of the operation that treated `finding`, or -1."""
    following = get_words_after(words, finding, 6)
    if following and following[0] in (*_CURATIVE_PROCEDURES, "surgery", "ablation"):
        return finding.end
    index = find_governing_word(words, finding, -1)
    while index > max(finding.start - _MAX_PROCEDURE_DISTANCE, 0) and words[index] not in _PROCEDURE_SEARCH_LIMITS:
        index -= 1  # skip the adjectives that are not listed
    is_recurrent = not _RECURRENCE_WORDS.isdisjoint(words[index + 1 : finding.start])
    if index >= 0 and words[index] in TREATMENT_PARTICIPLES and not is_recurrent:
        return -1 if words[index - 1] in ("partially", "incompletely") else index
    procedure_index = _find_governing_procedure(words, index)
    if procedure_index >= 0:
        return procedure_index
    if not is_recurrent and ("post" in following[:3] or "p" in following[2:4]):  # "hernia, status post repair"
        for index, word in enumerate(following, finding.end):
            if word in _CURATIVE_PROCEDURES:
                return index
    return -1


def _find_governing_procedure(words: list[str], index: int) -> int:
    """Return the word index of the operation whose object or purpose the word at `index` introduces, or -1."""
    if index > 2 and words[index] == "of" and words[index - 2] == "for":
        index -= 2  # "thoracotomy for drainage of an effusion"
    if index <= 0:
        return -1
    if words[index] == "of" and _is_procedure(words[index - 1]):
        return index - 1
    if words[index] in PURPOSE_WORDS or words[index - 1] == "because" or words[index] == "(":
        for candidate_index in range(index - 1, max(index - 7, -1), -1):
            if _is_procedure(words[candidate_index]):
                return candidate_index
            if words[candidate_index] in _PURPOSE_SEARCH_LIMITS:
                break
    return -1


def apply_past_episodes(words: list[str], matches: list[PhraseMatch]) -> None:
    """Mark a transient finding that is dated in the past as history: "scarring from previous pneumonia"."""
    for finding in matches:
        if not finding.entry.is_transient or (finding.cue and finding.cue.status not in (PRESENT, UNCERTAIN)):
            continue
        finding.cue = _find_past_time_cue(words, finding) or finding.cue


def _find_past_time_cue(words: list[str], finding: PhraseMatch) -> PhraseMatch | None:
    preceding = get_words_before(words, finding.start, MAX_DISTANCE)
    following = get_words_after(words, finding, MAX_DISTANCE)
    has_year = len(following) > 1 and following[0] == "in" and _YEAR.fullmatch(following[1])
    continuation_words = LINKING_VERBS if has_year else PERSISTENCE_WORDS
    if not continuation_words.isdisjoint(following) or not _COMPARISON_WORDS.isdisjoint(preceding):
        return None
    index = find_governing_word(words, finding, -1)
    if index >= 0 and words[index] in PAST_ADJECTIVES:
        is_current = not PERSISTENCE_WORDS.isdisjoint(preceding[-4:]) or words[index - 1] in ("on", "as")
        return None if is_current else create_cue(index, index + 1, HISTORICAL)
    if index >= 0 and _introduces_past_episode(words, index, finding):
        return create_cue(index, index + 1, HISTORICAL)
    if following[2:3] == ["ago"] or (following[:1] == ["last"] and not _TIME_UNITS.isdisjoint(following[1:2])):
        cue_length = 2 if following[0] == "last" else 3
        return create_cue(finding.end, finding.end + cue_length, HISTORICAL)
    if _describes_earlier_study(preceding):
        return create_cue(finding.start, finding.end, HISTORICAL)
    return None


def _introduces_past_episode(words: list[str], index: int, finding: PhraseMatch) -> bool:
    """Return whether the word at `index` dates `finding`: "sequelae of", "status post", "the patient had"."""
    if words[index] == "post":
        ends_phrase = finding.end == len(words) or words[finding.end] in NOUN_PHRASE_BOUNDARIES
        return ends_phrase or words[finding.end - 1].endswith("ic")
    return index > 0 and words[index - 1] in _PAST_EPISODE_MARKERS.get(words[index], ())


def _describes_earlier_study(words: list[str]) -> bool:
    """Return whether `words` end in a past-tense clause about an earlier study: "the prior CT showed a"."""
    has_past_verb = not _PAST_REPORTING_VERBS.isdisjoint(words) or ("there" in words and "was" in words)
    is_participle = "previously" in words and "demonstrated" in words
    is_earlier = not PAST_TIME_WORDS.isdisjoint(words) and _CURRENT_STUDY_WORDS.isdisjoint(words)
    return has_past_verb and is_earlier and not is_participle
