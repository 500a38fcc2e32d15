"""Whether a sentence that states no abnormality is understood as normal or neutral.

Each word is encoded as one character, and every clause of the encoded sentence must match a known pattern:

    n  a normal predicate, or a negated finding      t  the examination or its communication
    a  anatomy, a function word or a number          v  a verb          p  a preposition          s  a laterality
    u  "stable"       ?  an unknown word             !  a negation that governs no finding
    ,  a boundary between list items                 ;  a boundary between clauses
"""

import re
from functools import lru_cache

from hilum.labeler.assertion.clauses import MAX_LIST_LENGTH, get_words_after, get_words_before
from hilum.labeler.cues import (
    CONDITIONALS,
    HYPOTHETICAL,
    NEGATED,
    NORMALITY_WORDS,
    PRESENT,
    REPORTING_VERBS,
    UNANSWERED,
)
from hilum.labeler.lexicon import PhraseMatch
from hilum.labeler.tokenizer import stem_token
from hilum.labeler.vocabulary import Vocabulary

_WORD_CLASS_CODES = {
    "function": "a",
    "procedural": "t",
    "laterality": "s",
    "preposition": "p",
    "verb": "v",
    "normal": "n",
    "unchanged": "u",
}
_LIST_BOUNDARIES = (",", "and", "or", "/", ":", "-", "nor", *REPORTING_VERBS - {"demonstrated"})
_CLAUSE_BOUNDARIES = (";", "with", "but", "however", "although", "though", "while", "which", "period")
_COMPARATIVE_WORDS = NORMALITY_WORDS["comparative"]
_SIGNATURE_WORDS = frozenset(
    {"signed", "dictated", "transcribed", "reported", "verified", "approved", "dr"}
    | {"authenticated", "interpreted", "radiologist", "radiographer", "read"}
)
_NAME_INTRODUCERS = ("dr", "by", "radiologist", "radiographer", "signed")
_GENERAL_ADJECTIVES = frozenset(
    {"acute", "active", "significant", "focal", "relevant", "remarkable", "suspicious", "else"}
    | {"concerning", "worrisome", "notable"}
)
_FOLLOW_UP_WORDS = frozenset({"follow", "followup", "imaging", "action"})
_FREE_TEXT_FIELDS = ("other", "incidental", "additional", "miscellaneous")
_DISCLAIMER_CUES = CONDITIONALS | {"sensitive", "sensitivity", "may"}  # hypothetical cues that imply no suspicion
_MAX_NAME_LENGTH = 5  # words

# Without a predicate, a list item may only name anatomy: "Heart, lungs and bones are normal".
_BARE_SUBJECT = re.compile(r"a*|a*s")
_SUBJECT_AND_VERB = re.compile(r"a*v+")
_NORMAL_PREDICATE = re.compile(r"[vp]*n")
_NEGATION_WITH_SITE = re.compile(r"n+[ap]+")
_UNLISTED_SUBJECT = re.compile(r"(?<![^,;])[as?]+(?=v[av]*n[^?]*(?:[,;]|$))")
_UNLISTED_NEGATION = re.compile(r"![as]*\?[as?]*")


class NormalityChecker:
    """Checks sentences against the shared English word lists and a vocabulary's `neutral` words.

    A vocabulary without `neutral` words does not list all its anatomy, so any subject of a normal predicate and any
    object of a negation is then accepted.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._is_strict = bool(vocabulary.neutral)
        anatomy = vocabulary.neutral or vocabulary.anatomy
        self._codes = _WordCodes.fromkeys(map(stem_token, anatomy), "a")
        for name, code in _WORD_CLASS_CODES.items():
            self._codes.update(dict.fromkeys(NORMALITY_WORDS[name], code))
        self._codes.update(dict.fromkeys(map(stem_token, vocabulary.healthy), "n"))
        self._codes.update(dict.fromkeys(_LIST_BOUNDARIES, ","))
        self._codes.update(dict.fromkeys(_CLAUSE_BOUNDARIES, ";"))

    @property
    def known_words(self) -> set[str]:
        """The stems of all listed words."""
        return set(self._codes)

    def is_understood(self, words: list[str], matches: list[PhraseMatch], tokens: list[str]) -> bool:
        """Return whether every clause is normal or neutral. No match may be a present or uncertain finding."""
        codes = list(map(self._codes.__getitem__, words))
        for match in matches:
            if match.findings:
                if not _encode_finding(words, codes, match):
                    return False
            elif match.status == NEGATED:
                _encode_negation(words, codes, match)
            elif match.entry.is_anatomy:
                _fill_codes(codes, match.start, match.end, "a")
            elif match.status == PRESENT and words[match.start] == "no" and codes[match.end - 1] == "t":
                codes[match.start] = "t"  # "no prior study"
        if _is_known_pattern("".join(codes), self._is_strict):
            return True
        if "if" not in words and _SIGNATURE_WORDS.isdisjoint(words):
            return False
        _encode_conditions(words, codes, matches)
        _encode_signature(words, codes, tokens)
        return _is_known_pattern("".join(codes), self._is_strict)


class _WordCodes(dict[str, str]):
    def __missing__(self, word: str) -> str:
        if not word or word[0].isdigit():
            return "a"
        is_known_adverb = word.endswith("ly") and (word[:-2] in self or word.removesuffix("ally") in self)
        return "a" if is_known_adverb else "?"


def _fill_codes(codes: list[str], start: int, end: int, code: str) -> None:
    codes[start:end] = code * (end - start)


def _encode_negation(words: list[str], codes: list[str], cue: PhraseMatch) -> None:
    if cue.role == "forward":
        following = words[cue.end : cue.end + 3]
        is_general = not _GENERAL_ADJECTIVES.isdisjoint(following)  # "no acute findings"
        _fill_codes(codes, cue.start, cue.end, "n" if is_general else "!")
        if not _FOLLOW_UP_WORDS.isdisjoint(following[:2]):
            codes[cue.start] = "t"  # "no follow-up is required"
    elif words[cue.start] == "none" and cue.start == 2 and words[0] in _FREE_TEXT_FIELDS:
        codes[cue.start] = "n"  # "Other: none"


def _encode_finding(words: list[str], codes: list[str], finding: PhraseMatch) -> bool:
    """Encode a finding and the scope of its cue. Return False if an abnormality remains possible."""
    cue = finding.cue
    if cue is None or cue.status not in (NEGATED, HYPOTHETICAL, UNANSWERED):
        return False
    if cue.status == HYPOTHETICAL and words[cue.start] not in _DISCLAIMER_CUES:
        return False
    if cue.end <= finding.start:
        start = _find_negated_start(words, codes, cue, finding)
        if start is None:
            return False
        _fill_codes(codes, start, finding.end, "n")
    elif cue.start >= finding.end:
        if not _COMPARATIVE_WORDS.isdisjoint(get_words_before(words, finding.start, 3) + words[cue.start : cue.end]):
            return False
        _fill_codes(codes, cue.start, cue.end, "a")
        _fill_codes(codes, finding.start, finding.end, "n")
    elif finding.site:
        codes[finding.start] = "n"  # the other words keep their codes, so that "not normal" and "less clear" fail
    else:
        _fill_codes(codes, finding.start, finding.end, "n")
    return True


def _find_negated_start(words: list[str], codes: list[str], cue: PhraseMatch, finding: PhraseMatch) -> int | None:
    """Return the index of the first word that a forward `cue` negates with `finding`, or None if it is ambiguous."""
    start = max(cue.start, finding.start - MAX_LIST_LENGTH)
    scope = words[start : finding.start]
    if not _COMPARATIVE_WORDS.isdisjoint(scope):
        return None
    if "of" in scope:
        # "No migration of the coin or pneumothorax" presupposes the coin.
        index = start + scope.index("of")
        if codes[index - 1] == "?" and (codes[index + 1] == "?" or words[index + 1] == "the"):
            return None
    is_list = "and" in scope or ("," in scope and scope[scope.index(",") - 1] not in _GENERAL_ADJECTIVES)
    if not is_list or "or" in scope or "or" in get_words_after(words, finding, MAX_LIST_LENGTH):
        return start
    # "No effusion, dislocated shoulder" may be a list or two statements.
    if words[cue.end : finding.end + MAX_LIST_LENGTH].count(",") == 1 and "and" not in words[cue.end :]:
        return None
    item_start = finding.start
    while words[item_start - 1] not in (",", "and"):
        item_start -= 1
    return item_start


def _encode_conditions(words: list[str], codes: list[str], matches: list[PhraseMatch]) -> None:
    """Accept unknown words in a condition: "if pain persists,"."""
    for cue in matches:
        is_condition = words[cue.start] == "if" and cue.status == HYPOTHETICAL
        if is_condition and "," in get_words_after(words, cue, MAX_LIST_LENGTH):
            for index, word in enumerate(words[cue.start : cue.start + MAX_LIST_LENGTH], cue.start):
                if word in (",", ";"):
                    break
                codes[index] = "t"


def _encode_signature(words: list[str], codes: list[str], tokens: list[str]) -> None:
    """Accept unknown capitalized words in the name of a signature."""
    if _SIGNATURE_WORDS.isdisjoint(words):
        return
    for introducer_index, introducer in enumerate(words):
        if introducer not in _NAME_INTRODUCERS:
            continue
        start = introducer_index if introducer == "dr" else introducer_index + 1
        for index, word in enumerate(words[start : start + _MAX_NAME_LENGTH], start):
            is_name = not tokens[index].islower() and word not in ("a", "an", "the", "of")
            if codes[index] == "v" or (codes[index] == "?" and not is_name):
                break
            codes[index] = "t"


@lru_cache(maxsize=50_000)
def _is_known_pattern(pattern: str, is_strict: bool) -> bool:
    if not is_strict:
        pattern = _UNLISTED_NEGATION.sub("n", _UNLISTED_SUBJECT.sub("a", pattern))
    if "?" in pattern or "!" in pattern:
        return False
    for clause in pattern.split(";"):
        items = clause.split(",")
        if not all(_is_known_item(items, index) for index in range(len(items))):
            return False
    return True


def _is_known_item(items: list[str], index: int) -> bool:
    """Return whether an encoded list item is normal or neutral, by itself or with an adjacent item."""
    item = items[index]
    if "n" in item or ("t" in item and "u" not in item and "s" not in item) or _BARE_SUBJECT.fullmatch(item):
        return True
    previous_item = items[index - 1] if index else ""
    next_item = items[index + 1] if index + 1 < len(items) else ""
    if "u" in item:
        # "The heart is stable and normal", "the heart is normal and stable".
        return bool(_NORMAL_PREDICATE.match(next_item)) or ("n" in previous_item and "a" not in item)
    # "There is: no effusion", "no abnormality of the heart or lungs is seen".
    if _SUBJECT_AND_VERB.fullmatch(item) and (
        next_item.startswith("n") or _NEGATION_WITH_SITE.fullmatch(previous_item)
    ):
        return True
    return index > 0 and not item.strip("v")
