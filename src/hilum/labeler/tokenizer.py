"""Tokenization, stemming and the expansion of phrase patterns."""

import re
import sys
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

Phrase = tuple[str, ...]  # the stems of consecutive tokens

# A token is a word, a number, a punctuation mark that structures a clause, or a dash outside a word. A hyphen inside
# a word is a separator, except in the suffix of "effusion-free". The group makes `split` return the tokens too.
TOKEN_PATTERN = re.compile(
    r"(\w++(?:['\u2019]\w++)?+|[,:;?()/=|*\u2022]|-(?i:free\b(?![- ]?(?:flowing|air|gas|fluid|of|from)))"
    r"|[-\u2013\u2014](?:(?<!\w.)|(?= ?(?i:no)\b))|\u2014)"
)
ASCII_TOKEN_PATTERN = re.compile(TOKEN_PATTERN.pattern, re.ASCII)  # faster, and equivalent on ASCII text

_ALTERNATION = re.compile(r"\(([^()]*\|[^()]*)\)")
_EQUIVALENT_PUNCTUATION = {"\u2013": "-", "\u2014": "-", "=": ":", "|": ";", "*": ";", "\u2022": ";"}
_MIN_SUBSTITUTED_LENGTH = 5  # characters
# Applied in order: British to US spelling, then plural to singular. Each runs only on words with its substring.
_SUBSTITUTIONS = (
    ("e", re.compile(r"[ao]e(?=.)"), "e"),
    ("is", re.compile(r"(?<=...)is(?=e[ds]?$|ing$|ation)"), "iz"),
    ("our", re.compile(r"(?<=..)our(?=s?$|ed$|ing$)"), "or"),
    ("ies", re.compile(r"ies$"), "y"),
    ("s", re.compile(r"(?<=ss)es$|(?<![siu])s$"), ""),
)


@lru_cache(maxsize=100_000)
def stem_token(token: str) -> str:
    """Normalize a token's case, grammatical number and British spelling: "OEDEMAS" becomes "edema"."""
    word = unicodedata.normalize("NFKC", token).casefold().replace("\u2019", "'").replace("\u0153", "oe").strip("_")
    if word.endswith("n't"):
        return "cannot" if word == "can't" else "not"
    word = word.removesuffix("'s")
    if len(word) >= _MIN_SUBSTITUTED_LENGTH:
        for substring, pattern, replacement in _SUBSTITUTIONS:
            if substring in word:
                word = pattern.sub(replacement, word)
    elif word[3:] == "s" and word[2] not in "seiu":
        word = word[:-1]
    else:
        word = _EQUIVALENT_PUNCTUATION.get(word, word)
    return sys.intern(word)  # equal stems then compare by identity


def expand_pattern(pattern: str) -> Iterator[Phrase]:
    """Yield each phrase that `pattern` matches: "(hiatal|hiatus|) hernia" matches three."""
    segments = _ALTERNATION.split(pattern)  # literal text at even indices, alternations at odd ones
    alternatives = [segment.split("|") if index % 2 else [segment] for index, segment in enumerate(segments)]
    for combination in product(*alternatives):
        text = "".join(combination)
        has_only_words = text.replace(" ", "").isalnum()  # true of most phrases, and `split` is faster
        tokens = text.split() if has_only_words else TOKEN_PATTERN.findall(text)
        if tokens:
            yield tuple(map(stem_token, tokens))
