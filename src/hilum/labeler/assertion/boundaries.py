"""Grammatical limits of a cue's scope. Both methods apply them."""

from hilum.labeler.assertion.clauses import MAX_LIST_LENGTH, MAX_NOUN_PHRASE_LENGTH, find_governing_word
from hilum.labeler.cues import (
    CONDITIONALS,
    DEFINITE_DETERMINERS,
    DEGREE_MODIFIERS,
    EVIDENCE_NOUNS,
    FAMILY,
    HISTORICAL,
    HYPOTHETICAL,
    LINKING_VERBS,
    LOCATIVE_PREPOSITIONS,
    MODIFIERS,
    NEGATED,
    NONFINITE_MARKERS,
    NOUN_PHRASE_BOUNDARIES,
    PREPOSITIONS,
    REPORTING_VERBS,
    STOP_WORDS,
    STRONG_MODIFIERS,
    UNCERTAIN,
    WEAK_MODIFIERS,
)
from hilum.labeler.lexicon import PhraseMatch

STATEMENT_MODIFIERS = STRONG_MODIFIERS | WEAK_MODIFIERS
_FINITE_VERBS = REPORTING_VERBS | LINKING_VERBS
_STATEMENT_STARTS = STATEMENT_MODIFIERS - {"the", "again", "still", "left", "right", "l", "r"}
# A finding is in the scope of a forward cue unless one of these words lies between them.
SCOPE_LIMITS = _FINITE_VERBS | _STATEMENT_STARTS | LOCATIVE_PREPOSITIONS | DEFINITE_DETERMINERS | {"from", "related"}

_ARTICLES = ("a", "an", "the")
_NEGATIVE_PREPOSITIONS = ("without", "w", "absence", "lack", "devoid", "free", "removal", "resection", "evacuation")
_PREPOSITIONAL_WORDS = PREPOSITIONS | {"having", "despite"}
_CLAUSAL_CUES = CONDITIONALS | {"whether", "until", "differential", "ddx"}
_OBJECT_INTRODUCERS = NOUN_PHRASE_BOUNDARIES | REPORTING_VERBS | {"is", "are", "represent"}
_PHRASE_CONTINUATIONS = NOUN_PHRASE_BOUNDARIES | REPORTING_VERBS | STOP_WORDS | {"nor"}
_PRESENT_TIME_MARKERS = (",", "now", "present", "presenting", "today", "currently", "and")
_ATTRIBUTE_NOUNS = ("cause", "etiology", "nature", "loculation", "cavitation", "component", "growth")
_PARTITIVE_NOUNS = ("half", "part", "portion", "margin", "border", "edge", "extent")
_LOCATION_NOUNS = ("lobe", "lung", "zone", "left", "right", "region", "area")


def has_scope_ended(words: list[str], cue: PhraseMatch, start: int, finding: PhraseMatch) -> bool:
    """Return whether the scope of a forward `cue` ends between the word index `start` and `finding`.

    It ends at the main verb if the cue only modifies the subject ("film without comparison shows edema"),
    and where an unpunctuated statement starts ("no pneumothorax small effusion").
    """
    gap = words[start : finding.start]
    if not gap:
        return False
    has_finite_verb = not _FINITE_VERBS.isdisjoint(gap)
    if has_finite_verb and has_main_verb(words, cue, start, finding.start):
        return True
    if start <= cue.end:  # no other finding lies between them
        return False
    if finding.site and finding.site.start <= start + 1 < finding.start and gap[0] != "or":
        return has_finite_verb  # "no infiltrate heart remains enlarged"
    return gap[0] in _STATEMENT_STARTS and cue.status == NEGATED and "or" not in words[start : start + MAX_LIST_LENGTH]


def has_main_verb(words: list[str], cue: PhraseMatch, start: int, end: int) -> bool:
    """Return whether a verb between the word indices `start` and `end` lies outside the phrase of `cue`."""
    first_word = words[cue.start]
    if cue.status == FAMILY or first_word in _CLAUSAL_CUES:
        return False
    if cue.status == NEGATED:
        is_prepositional = cue.start > 0 and words[cue.start - 1] in _PREPOSITIONAL_WORDS
        if first_word not in _NEGATIVE_PREPOSITIONS and not is_prepositional:
            return False  # a negated subject negates the object too: "no view shows a pneumothorax"
    verbs = REPORTING_VERBS if cue.status == UNCERTAIN else _FINITE_VERBS
    for index in range(max(start, cue.end + 1), end):
        previous_word = words[index - 1]
        if previous_word == "that":
            return False
        is_participle = words[index].endswith("ed") and previous_word.endswith("ly")
        if words[index] in verbs and previous_word not in NONFINITE_MARKERS and not is_participle:
            return True
    return False


def is_presupposed(words: list[str], finding: PhraseMatch, cue: PhraseMatch) -> bool:
    """Return whether `finding` is known to exist, so that `cue` is about something else: "no gas in the effusion"."""
    if cue.status == NEGATED and cue.end < finding.start and words[cue.end] in ("worsening", "increasing"):
        gap = words[cue.end : finding.start]
        return len(gap) <= MAX_NOUN_PHRASE_LENGTH and NOUN_PHRASE_BOUNDARIES.isdisjoint(gap)
    # A determiner directly after a cue belongs to its object ("does not show the mass"), unless the cue is
    # hypothetical ("to evaluate the mass").
    limit = cue.end - 1 if cue.status == HYPOTHETICAL else cue.end
    for index in range(finding.start - 1, max(limit, finding.start - MAX_NOUN_PHRASE_LENGTH), -1):
        word = words[index]
        previous_word = words[index - 1]
        if word in DEFINITE_DETERMINERS:
            return previous_word not in (",", "and", "or") and words[index - 2] not in EVIDENCE_NOUNS
        if word in _OBJECT_INTRODUCERS:
            break
        # A second article starts a new subject: "after removal of the drain a pneumothorax is seen".
        if word in _ARTICLES and index > cue.end and words[cue.end] in _ARTICLES:
            return previous_word not in _PHRASE_CONTINUATIONS and not previous_word.endswith("ing")
    return False


def is_location(words: list[str], finding: PhraseMatch, cue: PhraseMatch) -> bool:
    """Return whether `finding` only locates the object of a forward `cue`: "no cavitation within a large mass"."""
    index = find_governing_word(words, finding, cue.end)
    if index < 0:
        return False
    if words[index] == "of" and words[index - 1] in ("area", "region", "zone", "patch") and index - 3 > cue.end:
        return words[index - 3] in LOCATIVE_PREPOSITIONS and words[index - 2] in DEFINITE_DETERMINERS
    if words[index] in LOCATIVE_PREPOSITIONS:
        return words[index - 1] not in ("seen", "as", "or", "and", ",") or cue.status == NEGATED
    is_source = words[index] == "from" or words[index - 1 : index + 1] == ["related", "to"]
    return is_source and cue.status == NEGATED


def is_subject_modifier(words: list[str], finding: PhraseMatch) -> bool:
    """Return whether `finding` modifies the subject of a backward cue: "the drain in the effusion was removed"."""
    index = find_governing_word(words, finding, 0)
    if index < 0 or words[index - 1] in (",", ";", ":", "and", "but"):
        return False
    if words[index] == "of":
        return words[index + 1] in DEFINITE_DETERMINERS and words[index - 1] in _ATTRIBUTE_NOUNS + _PARTITIVE_NOUNS
    # "Opacity in the left lower lobe pneumonia is not excluded" lacks a comma, and has a new subject.
    if words[finding.start - 1] in _LOCATION_NOUNS:
        return False
    return words[index] in LOCATIVE_PREPOSITIONS or words[index] == "by" or words[index - 1] == "superimposed"


def precedes_other_subject(words: list[str], finding: PhraseMatch) -> bool:
    """Return whether another subject follows `finding`: "because of the effusion the heart border is not seen"."""
    return words[finding.end] in ("the", "so", "obscure", "obscuring", "limit", "limiting")


def continues_history(words: list[str], cue: PhraseMatch, index: int) -> bool:
    """Return whether the word at `index` is a "with" inside a history: "known case of COPD with emphysema"."""
    if cue.status != HISTORICAL or words[index] != "with" or words[index - 1] in _PRESENT_TIME_MARKERS:
        return False
    next_word = words[index + 1] if index + 1 < len(words) else ""
    return next_word not in MODIFIERS or next_word == "pulmonary"


def is_independent_item(words: list[str], cue: PhraseMatch, comma_index: int) -> bool:
    """Return whether the second and last item after a negation is a statement: "no pneumothorax, large effusion"."""
    window_length = 2 * MAX_NOUN_PHRASE_LENGTH
    following = words[comma_index + 1 : comma_index + window_length]
    if not following or following[0] not in DEGREE_MODIFIERS:
        return False
    if "," in words[max(cue.end, comma_index - window_length) : comma_index]:
        return False
    if "," not in following[:-1]:
        return True
    next_item_start = following[following.index(",") + 1]
    return next_item_start in STATEMENT_MODIFIERS or next_item_start == "no"
