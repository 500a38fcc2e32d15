"""Word classes, search limits and functions that several rules share."""

from hilum.labeler.cues import MODIFIERS, NOUN_PHRASE_BOUNDARIES, STOP_WORDS, VERBS
from hilum.labeler.lexicon import PhraseMatch

# Every search is bounded by one of these limits, which keeps the time linear in the length of a sentence.
MAX_NOUN_PHRASE_LENGTH = 6  # words
MAX_DISTANCE = 16  # words or matches
MAX_LIST_LENGTH = 40  # words or matches

CLAUSE_BREAKS = frozenset({";", "but", "however", "although", "though", "while", "whereas"})
CONJUNCTIONS = CLAUSE_BREAKS | {",", "and", "with"}
RESOLUTION_WORDS = frozenset({"resolved", "cleared", "gone", "disappeared", "longer", "resolution"})
# Between a finding and a mimic, these show that both exist.
COEXISTENCE_WORDS = frozenset(
    {"not", "no", "than", "from", "partly", "partially", "part", "accentuated", "exaggerated", "also"}
    | {"obscured", "despite", "allowing", "there", "near", "adjacent", "above", "below", "and"}
)
PURPOSE_WORDS = frozenset({"for", "remove", "resect", "excize", "treat"})
PHRASE_BOUNDARIES = NOUN_PHRASE_BOUNDARIES | VERBS | PURPOSE_WORDS


def select_findings(matches: list[PhraseMatch]) -> list[PhraseMatch]:
    """Return the matches that name a finding."""
    return [match for match in matches if match.findings]


def get_words_before(words: list[str], index: int, count: int) -> list[str]:
    """Return up to `count` words that precede the word at `index`."""
    return words[max(index - count, 0) : index]


def get_words_after(words: list[str], match: PhraseMatch, count: int) -> list[str]:
    """Return up to `count` words that follow `match`."""
    return words[match.end : match.end + count]


def has_only_stop_words(words: list[str]) -> bool:
    """Return whether `words` are few, and all are stop words or adverbs."""
    return len(words) <= MAX_NOUN_PHRASE_LENGTH and all(word in STOP_WORDS or word.endswith("ly") for word in words)


def find_governing_word(words: list[str], finding: PhraseMatch, after_index: int) -> int:
    """Return the index of the word before the noun phrase of `finding`, or -1 if it does not exceed `after_index`."""
    for index in range(finding.start - 1, max(after_index, finding.start - MAX_NOUN_PHRASE_LENGTH - 1), -1):
        if words[index] not in MODIFIERS and not words[index].isdigit():
            return index
    return -1
