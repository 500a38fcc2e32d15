"""The `scope` method: as in NegEx, a cue applies to the adjacent words up to the end of its clause or list."""

from hilum.labeler.assertion.boundaries import (
    SCOPE_LIMITS,
    continues_history,
    has_main_verb,
    has_scope_ended,
    is_independent_item,
    is_location,
    is_presupposed,
    is_subject_modifier,
    precedes_other_subject,
)
from hilum.labeler.assertion.clauses import MAX_LIST_LENGTH, has_only_stop_words
from hilum.labeler.cues import (
    CONDITIONALS,
    FAMILY,
    HISTORICAL,
    HYPOTHETICAL,
    LINKING_VERBS,
    NEGATED,
    PRESENT,
    SINGULAR_VERBS,
    STRONG_MODIFIERS,
    UNCERTAIN,
    VERBS,
    WEAK_MODIFIERS,
)
from hilum.labeler.lexicon import PhraseMatch

_LOOKBEHIND_LENGTH = 8  # words before the end of the previous finding that are searched for a scope limit
_CLAUSE_END_ROLES = frozenset({"terminator", "colon", "clause_opener"})
_LIST_END_ROLES = _CLAUSE_END_ROLES | {"adjunct", "forward"}
_LIST_INTRODUCERS = ("of", "for", "following", "include", "diagnosis")  # a colon after these continues the scope
_DIFFERENTIAL_CUES = ("differential", "ddx", "consideration", "possibility")
_PREDICATE_PREFIX_WORDS = LINKING_VERBS | {"therefore", "so", "thus"}


def assign_cues_by_scope(words: list[str], matches: list[PhraseMatch]) -> None:
    """Assign each finding of `matches` the cue in whose scope it lies."""
    cue: PhraseMatch | None = None  # the forward cue whose scope is open
    is_in_adjunct = False  # within "with ..." or "after ...", which the cue skips
    item_start = 0
    finding_end = 0
    for index, match in enumerate(matches):
        role = match.role
        if match.findings:
            if cue:
                gap = words[max(cue.end, finding_end - _LOOKBEHIND_LENGTH) : match.start]
                has_limit = not SCOPE_LIMITS.isdisjoint(gap)
                if has_limit and has_scope_ended(words, cue, max(cue.end, finding_end), match):
                    cue = None
                elif not (is_in_adjunct or match.cue or (has_limit and _is_exempt(words, match, cue))):
                    match.cue = cue
            finding_end = match.end
        elif role == "forward" or role == "weak_forward":
            if not cue or is_in_adjunct or not _continues_through(words, cue, match, match.start == item_start):
                cue = match
                is_in_adjunct = False
        elif role == "separator":
            item_start = match.end
            if cue and _starts_new_statement(words, matches, index, cue):
                cue = None
        elif role == "backward":
            _assign_to_subjects(words, matches, index)
            if cue and cue.status == PRESENT:
                cue = None
        elif role == "between":
            if not cue or cue.status == PRESENT or is_in_adjunct:
                _assign_to_subjects(words, matches, index)
                cue = match
                is_in_adjunct = False
        elif not cue or not role:
            continue
        elif role == "disjunction":
            is_in_adjunct = False
        elif role == "adjunct":
            is_in_adjunct = (
                cue.status != FAMILY and match.start > cue.end and not continues_history(words, cue, match.start)
            )
        elif _terminates_scope(words, cue, match):
            cue = None


def _is_exempt(words: list[str], finding: PhraseMatch, cue: PhraseMatch) -> bool:
    return is_presupposed(words, finding, cue) or is_location(words, finding, cue)


def _terminates_scope(words: list[str], cue: PhraseMatch, match: PhraseMatch) -> bool:
    if match.role == "colon":
        return match.start > cue.end and words[match.start - 1] not in _LIST_INTRODUCERS
    if match.role == "clause_opener":
        return cue.status in (NEGATED, HISTORICAL)
    if match.role == "closing_parenthesis":
        return words[cue.start - 1] == "("
    return match.role == "terminator"


def _continues_through(words: list[str], cue: PhraseMatch, later_cue: PhraseMatch, starts_item: bool) -> bool:
    """Return whether the scope of `cue` includes `later_cue`: "no opacity to suggest pneumonia"."""
    if words[cue.start] in CONDITIONALS or cue.status == FAMILY:
        return True
    if starts_item:
        return False
    is_weak = later_cue.role == "weak_forward"
    if cue.status == HYPOTHETICAL:
        return is_weak or later_cue.status == UNCERTAIN
    return cue.status == NEGATED and is_weak and not has_main_verb(words, cue, later_cue.start, later_cue.end)


def _starts_new_statement(words: list[str], matches: list[PhraseMatch], index: int, cue: PhraseMatch) -> bool:
    """Return whether the comma or "and" at `matches[index]` ends the clause of `cue`, and not only a list item."""
    separator = matches[index]
    cue_word = words[cue.start]
    if cue.status == PRESENT or (cue_word in CONDITIONALS and words[separator.start] == ","):
        return True
    if cue_word in _DIFFERENTIAL_CUES:
        return False
    item_end, has_disjunction = _scan_list(words, matches[index + 1 : index + MAX_LIST_LENGTH])
    item = words[separator.end : min(item_end, separator.end + MAX_LIST_LENGTH)]
    if not item or item[0] == "or":
        return False
    is_negated = cue.status == NEGATED
    preceding = words[max(cue.end, separator.start - MAX_LIST_LENGTH) : separator.start]
    if is_negated and not VERBS.isdisjoint(preceding[-2:]):  # "no mass is seen, ..."
        return True
    if has_disjunction:
        return is_negated and item[0] in STRONG_MODIFIERS
    if item[0] == "the" and words[cue.end] == "the" and VERBS.isdisjoint(item):  # "resolution of the A and the B"
        return False
    if is_negated and is_independent_item(words, cue, separator.end - 1):
        return True
    if index + 2 < len(matches):
        state = matches[index + 2]
        if state.site and separator.start < state.site.start < state.start:  # "no effusion, heart enlarged"
            return True
    if not VERBS.isdisjoint(item[1:]) and "," not in preceding:
        return True
    return not (STRONG_MODIFIERS.isdisjoint(item[:2] + item[-1:]) and WEAK_MODIFIERS.isdisjoint(item[:2]))


def _scan_list(words: list[str], later_matches: list[PhraseMatch]) -> tuple[int, bool]:
    """Return the word index at which the current list item ends, and whether the list continues to an "or"."""
    item_end = 0
    for match in later_matches:
        role = match.role
        if role == "separator":
            item_end = item_end or match.start
        elif role == "disjunction" or role == "between":
            if words[match.start] != "/":
                return item_end or len(words), True
        elif role in _LIST_END_ROLES:
            return item_end or match.start, False
    return item_end or len(words), False


def _assign_to_subjects(words: list[str], matches: list[PhraseMatch], index: int) -> None:
    """Assign the backward cue at `matches[index]` to its subjects."""
    cue = matches[index]
    earlier_matches = matches[max(index - MAX_LIST_LENGTH, 0) : index]
    subjects = _find_shared_subjects(words, earlier_matches, cue)
    if not subjects:
        subjects = [subject for subject in _find_subjects(words, earlier_matches, cue) if not _is_conditional(subject)]
    for subject in subjects:
        subject.cue = cue


def _is_conditional(finding: PhraseMatch) -> bool:
    return finding.cue is not None and finding.cue.status == HYPOTHETICAL and finding.cue.start < finding.start


def _find_shared_subjects(words: list[str], earlier_matches: list[PhraseMatch], cue: PhraseMatch) -> list[PhraseMatch]:
    """Return the subjects of a second predicate: "pneumothorax cannot be assessed and is not excluded"."""
    start = cue.start
    while start > 1 and words[start - 1] in _PREDICATE_PREFIX_WORDS:
        start -= 1
    if cue.role != "backward" or words[start - 1] not in ("and", "but"):
        return []
    first_predicate = next((match.cue for match in reversed(earlier_matches) if match.findings), None)
    if not first_predicate or first_predicate.role != "backward":
        return []
    return [match for match in earlier_matches if match.cue is first_predicate]


def _find_subjects(words: list[str], earlier_matches: list[PhraseMatch], cue: PhraseMatch) -> list[PhraseMatch]:
    """Return the subjects of `cue`, last first: "mass, nodule and effusion are not seen"."""
    subjects: list[PhraseMatch] = []
    is_list = False
    is_in_modifier = False
    gap_end = cue.start  # the words from here on have been examined
    for match in reversed(earlier_matches):
        role = match.role
        if match.findings:
            if is_list and not VERBS.isdisjoint(words[match.end : gap_end][:MAX_LIST_LENGTH]):
                break  # "A is stable and B has cleared"
            if precedes_other_subject(words, match):
                break
            if cue.role == "backward" and is_subject_modifier(words, match):
                is_in_modifier = True
                gap_end = match.start
                continue
            subjects.append(match)
            if cue.role == "between":
                break
        elif role == "separator" and _is_inside_date(words, match):
            continue
        elif role in ("separator", "clause_opener", "colon") and not subjects:
            if not has_only_stop_words(words[match.end : gap_end]):  # the subject is not a finding
                break
            gap_end = match.start
        elif role == "separator":
            is_list = is_list or (words[match.start] == "and" and _allows_plural_subject(words, cue))
            if not is_list:
                break
            gap_end = match.start
        elif (is_in_modifier and words[match.start] == "superimposed") or (
            not subjects and _is_reduced_relative(words, match)
        ):
            continue
        elif role == "disjunction":
            is_list = True
            gap_end = match.start
        elif role in _CLAUSE_END_ROLES or role == "backward" or (role == "adjunct" and words[match.start] != "since"):
            break
        elif role == "forward" and match.status not in (UNCERTAIN, PRESENT):
            is_purpose = match.status == HYPOTHETICAL and words[match.start] in ("until", "to")
            if subjects and (subjects[-1].cue or is_purpose):
                return []  # the forward cue takes precedence: "no pneumonia is suspected"
            break
    return subjects


def _allows_plural_subject(words: list[str], cue: PhraseMatch) -> bool:
    is_singular = not SINGULAR_VERBS.isdisjoint(words[max(cue.start - 1, 0) : cue.start + 1])
    return not is_singular and words[cue.start - 1] != "and"


def _is_inside_date(words: list[str], separator: PhraseMatch) -> bool:
    """Return whether numbers surround `separator`. XXXX is a redacted number."""
    return all(word.isdigit() or word == "xxxx" for word in (words[separator.start - 1], words[separator.end]))


def _is_reduced_relative(words: list[str], match: PhraseMatch) -> bool:
    """Return whether a cue only modifies the subject: "the nodule suspected on the last film is not seen"."""
    return match.role == "backward" and words[match.start].endswith("ed") and words[match.start - 1] not in VERBS
