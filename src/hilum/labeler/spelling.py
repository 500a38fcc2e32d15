"""The expansion of abbreviations and the correction of typing errors."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from hilum.labeler.tokenizer import stem_token

_MIN_CORRECTED_LENGTH = 6  # characters; a shorter token is too often another word
_MIN_CONTRACTION_LENGTH = 5
_MAX_CACHE_SIZE = 100_000
_VOWELS = frozenset("aeiou")


def is_one_edit_apart(first: str, second: str) -> bool:
    """Return whether the Damerau-Levenshtein distance between two strings is at most 1."""
    if abs(len(first) - len(second)) > 1:
        return False
    prefix_length = 0
    for first_letter, second_letter in zip(first, second, strict=False):
        if first_letter != second_letter:
            break
        prefix_length += 1
    first, second = first[prefix_length:], second[prefix_length:]
    is_transposed = first[:2] == second[1::-1] and first[2:] == second[2:]
    return is_transposed or first[1:] in (second, second[1:]) or first == second[1:]


def is_contraction(token: str, word: str) -> bool:
    """Return whether `token` is `word` with some letters after the first omitted: "enlgd" for "enlarged"."""
    remaining_letters = iter(word)
    return token[0] == word[0] and all(letter in remaining_letters for letter in token)


class TokenNormalizer(dict[str, str]):
    """Maps a token to its corrected stem, on demand. A cache hit costs half as much as with `lru_cache`.

    Args:
        abbreviations: The stem that replaces each abbreviation.
        spellcheck: Words that replace any unknown token that is one edit away, their prefix or their contraction.
        known_words: Stems that are never corrected.
    """

    def __init__(
        self, abbreviations: Mapping[str, str], spellcheck: Iterable[str], known_words: Container[str]
    ) -> None:
        self._abbreviations = abbreviations
        self._known_words = known_words
        self._targets = list(map(stem_token, spellcheck))
        # One edit preserves either the first two or the last two letters.
        self._targets_by_prefix: defaultdict[str, list[str]] = defaultdict(list)
        self._targets_by_suffix: defaultdict[str, list[str]] = defaultdict(list)
        for target in self._targets:
            self._targets_by_prefix[target[:2]].append(target)
            self._targets_by_suffix[target[-2:]].append(target)

    def __missing__(self, token: str) -> str:
        if token.isdigit() and token.isascii():  # dates and ids would only fill the cache
            return token
        if len(self) >= _MAX_CACHE_SIZE:
            self.clear()
        word = self[token] = self._normalize_token(token)
        return word

    def _normalize_token(self, token: str) -> str:
        word = stem_token(token)
        if word in self._abbreviations:
            return self._abbreviations[word]
        if word in self._known_words or not word.isalpha():
            return word
        if len(word) >= _MIN_CONTRACTION_LENGTH and _VOWELS.isdisjoint(word[1:]):
            return next((target for target in self._targets if is_contraction(word, target)), word)
        if len(word) < _MIN_CORRECTED_LENGTH:
            return word
        # A misspelling may keep or lose the final -s that stemming removes: "atelectasys".
        for spelling in dict.fromkeys([word, token.lower()]):
            for target in self._targets_by_prefix[spelling[:2]] + self._targets_by_suffix[spelling[-2:]]:
                if target.startswith(spelling) or is_one_edit_apart(spelling, target):
                    return target
        return word
