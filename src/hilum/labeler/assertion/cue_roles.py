"""The disambiguation of cues from their context, which precedes both methods."""

from hilum.labeler.assertion.clauses import MAX_NOUN_PHRASE_LENGTH, has_only_stop_words
from hilum.labeler.assertion.form_fields import FIELD_DELIMITERS, apply_form_fields
from hilum.labeler.cues import CHANGE_PREDICATES, NEGATED, NOUN_PHRASE_BOUNDARIES, PRESENT
from hilum.labeler.lexicon import PhraseMatch

_CONTEXT_DEPENDENT_ROLES = frozenset({"backward", "either", "next", "previous", "enumerator", "change"})
# After a cue, these show that it is a predicate. "Effusion, possibly from heart failure" hedges only the cause.
_PREDICATE_ENDS = (NOUN_PHRASE_BOUNDARIES - {"from", "to", "of"}) | {"following", "today"}
_NON_EXISTENTIAL_PARTICIPLES = CHANGE_PREDICATES | {"excluded", "calcified"}
_CHANGE_MODIFIERS = ("interval", "significant")


def resolve_cue_roles(words: list[str], matches: list[PhraseMatch]) -> bool:
    """Make each cue forward, backward or inactive, and apply the cues that need no scope.

    Returns:
        Whether any match asserts a status.
    """
    has_cue = False
    for index, match in enumerate(matches):
        if match.status:
            has_cue = True
        if match.role in _CONTEXT_DEPENDENT_ROLES:
            _resolve_role(words, matches, index)
    if not FIELD_DELIMITERS.isdisjoint(words):
        apply_form_fields(words, matches)
    return has_cue


def insert_missing_terminators(tokens: list[str], matches: list[PhraseMatch]) -> list[PhraseMatch]:
    """Add a terminator where a capital letter shows that an export dropped a line break: "No mass Small effusion"."""
    result = []
    for match in matches:
        result.append(match)
        end = match.end
        if match.findings and end < len(tokens) and tokens[end].istitle() and tokens[end - 1].islower():
            result.append(PhraseMatch(end, end, match.entry, "terminator", (), ""))
    return result


def _resolve_role(words: list[str], matches: list[PhraseMatch], index: int) -> None:
    cue = matches[index]
    if cue.role == "backward":
        if _is_inverted_predicate(words, cue):
            cue.role = "forward"
    elif cue.role == "either":
        is_predicate = cue.end == len(words) or words[cue.end] in _PREDICATE_ENDS
        cue.role = "backward" if is_predicate else "forward"
    elif cue.role == "next" and cue.start == 0 and _starts_with_negated_participle(words):
        cue.role = "forward"
        cue.end = 2
    elif cue.role == "next":
        _apply_to_next_finding(words, cue, matches[index + 1 : index + 3])
        cue.role = ""
    elif cue.role == "previous":
        if index and matches[index - 1].end == cue.start:
            target = matches[index - 1]
            target.cue = None if target.cue else cue  # "not effusion-free" is a double negation
        cue.role = ""
    elif cue.role == "enumerator":
        # "2)" starts a list item, unless it closes "(image 2)".
        is_parenthesized = "(" in words[max(cue.start - MAX_NOUN_PHRASE_LENGTH, 0) : cue.start - 1]
        cue.role = "" if is_parenthesized else "terminator"
    elif index and _is_object_of_negation(words, cue):
        _cancel_negation(matches[max(index - 4, 0) : index], cue)


def _is_inverted_predicate(words: list[str], cue: PhraseMatch) -> bool:
    """Return whether `cue` starts the sentence and its subject follows: "not evident pleural effusion"."""
    is_first = cue.start <= 2 and all(word in ("is", "are", "there") for word in words[: cue.start])
    return is_first and cue.end < len(words) and words[cue.end] not in NOUN_PHRASE_BOUNDARIES


def _starts_with_negated_participle(words: list[str]) -> bool:
    """Return whether a sentence starts like "not documented consolidation"."""
    if len(words) < 3 or words[0] != "not" or words[2] in NOUN_PHRASE_BOUNDARIES or words[2] == "out":
        return False
    return words[1].endswith(("ed", "ble")) and words[1] not in _NON_EXISTENTIAL_PARTICIPLES


def _apply_to_next_finding(words: list[str], cue: PhraseMatch, later_matches: list[PhraseMatch]) -> None:
    """Apply `cue` in "not enlarged", but not in "does not cross the pneumothorax"."""
    finding = next((match for match in later_matches if match.findings), None)
    if finding and not finding.cue:
        gap = words[cue.end : finding.start]
        if has_only_stop_words(gap) and "the" not in gap:
            finding.cue = cue


def _is_object_of_negation(words: list[str], change: PhraseMatch) -> bool:
    """Return True for "no change in the edema", and False for the list "no bony changes, edema or mass"."""
    following = words[change.end : change.end + MAX_NOUN_PHRASE_LENGTH]
    next_word = following[0] if following else ""
    if words[change.start] == "change":
        previous_word = words[change.start - 1]
        if next_word == "of":  # "no changes of edema" negates the edema
            return "the" in following[:2] or previous_word in _CHANGE_MODIFIERS
        if next_word in (",", "and"):  # "no change, edema and effusion"
            return previous_word in ("no", *_CHANGE_MODIFIERS) and "or" not in following
    return next_word not in (",", "or", "and")


def _cancel_negation(earlier_matches: list[PhraseMatch], change: PhraseMatch) -> None:
    """Extend the negation before `change` into an affirming cue: "no increase or decrease in"."""
    for match in reversed(earlier_matches):
        if match.status == NEGATED and match.role == "forward":
            match.status = PRESENT
            match.end = change.end
        if match.findings or match.role not in ("disjunction", "change"):
            break
