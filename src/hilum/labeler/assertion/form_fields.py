"""The fields of a structured template, whose name is a finding and whose value is a cue: "Mass or nodule: none"."""

from hilum.labeler.assertion.clauses import MAX_NOUN_PHRASE_LENGTH, get_words_after
from hilum.labeler.cues import CHANGE_PREDICATES, NEGATED, NOUN_PHRASE_BOUNDARIES, UNANSWERED
from hilum.labeler.lexicon import PhraseMatch, create_cue

FIELD_DELIMITERS = frozenset({":", "-", "?"})

_MAX_DELIMITER_DISTANCE = 2  # words between a field's last finding and its delimiter
_EMPTY_VALUES: tuple[list[str], ...] = ([], ["n", "/", "a"], ["not", "assessed"])
_NORMAL_PREDICATES = ("normal", "unremarkable", "clear", "sharp")


def apply_form_fields(words: list[str], matches: list[PhraseMatch]) -> None:
    """Assign the findings in each field's name the cue that its value states."""
    for index, delimiter in enumerate(matches):
        if words[delimiter.start] not in FIELD_DELIMITERS:
            continue
        findings = _find_field_findings(words, matches[max(index - MAX_NOUN_PHRASE_LENGTH, 0) : index])
        if not findings or delimiter.start - findings[0].end > _MAX_DELIMITER_DISTANCE:
            continue
        cue = _parse_value(words, findings[0], delimiter, matches[index + 1 : index + MAX_NOUN_PHRASE_LENGTH])
        if cue:
            for finding in findings:
                finding.cue = cue


def _find_field_findings(words: list[str], earlier_matches: list[PhraseMatch]) -> list[PhraseMatch]:
    """Return the findings in the name of a field, last first."""
    findings = []
    for match in reversed(earlier_matches):
        if match.findings:
            findings.append(match)
        elif match.role not in ("disjunction", "") and words[match.start] != "and":
            break
    return findings


def _parse_value(
    words: list[str], finding: PhraseMatch, delimiter: PhraseMatch, later_matches: list[PhraseMatch]
) -> PhraseMatch | None:
    """Return the cue that the value after `delimiter` states for `finding`, or None if it states none."""
    has_colon = words[delimiter.start] == ":"
    value = get_words_after(words, delimiter, MAX_NOUN_PHRASE_LENGTH + 1)
    if has_colon and value[:3] in _EMPTY_VALUES:
        delimiter.status = UNANSWERED
        return delimiter
    if has_colon and _is_normal_value(value):
        return create_cue(delimiter.end, delimiter.end + len(value), NEGATED)
    if value[:1] == ["not"] and not CHANGE_PREDICATES.isdisjoint(value[1:3]) and not finding.site:
        return None  # "Pneumothorax: not increased"

    start = delimiter.end
    if later_matches and later_matches[0].start == start and words[start] == "there":
        start = later_matches[0].end
        later_matches = later_matches[1:]
    if not later_matches or later_matches[0].start != start or not later_matches[0].status:
        return None
    cue = later_matches[0]
    cue_object = None if cue.role == "backward" else _find_object(words, later_matches[1:])
    if not cue_object or cue_object.findings == finding.findings:
        return cue
    # The cue is about another finding: "Cardiomegaly - no effusion", "Nodules: no lesion".
    is_unanswered = has_colon and cue.status == NEGATED
    delimiter.status = UNANSWERED if is_unanswered else ""
    return delimiter if is_unanswered else None


def _is_normal_value(value: list[str]) -> bool:
    """Return whether `value` is like "N", "normal" or "the costophrenic angles are sharp"."""
    if value in (["n"], ["0"]):
        return True
    is_one_clause = len(value) <= MAX_NOUN_PHRASE_LENGTH and NOUN_PHRASE_BOUNDARIES.isdisjoint(value)
    return is_one_clause and "otherwise" not in value and value[-1] in _NORMAL_PREDICATES


def _find_object(words: list[str], matches: list[PhraseMatch]) -> PhraseMatch | None:
    """Return the first finding of `matches` before the end of the clause or the name of the next field."""
    for index, match in enumerate(matches):
        is_field_name = index + 1 < len(matches) and words[matches[index + 1].start] == ":"
        if is_field_name or match.role in ("separator", "terminator", "colon"):
            break
        if match.findings:
            return match
    return None
