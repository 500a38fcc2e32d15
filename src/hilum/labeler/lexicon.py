"""The lexicon of cues and vocabulary terms, and the search for its phrases in a sentence."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hilum.labeler.cues import CUES
from hilum.labeler.tokenizer import Phrase, expand_pattern
from hilum.labeler.vocabulary import Vocabulary


@dataclass(slots=True, eq=False)
class LexiconEntry:
    """Every interpretation of one phrase.

    Attributes:
        role: Its direction as a cue, or its structural function: a key of data/cues.toml.
        status: The status that it asserts as a cue.
        findings: The findings that it names.
        hinted_findings: Those of `findings` that it makes uncertain at most.
        site_findings: The findings whose anatomical site it is: Cardiomegaly for "heart".
        states: For each finding whose site it can describe, whether that state is abnormal.
        mimicked_findings: The findings that it can imitate: Pneumothorax for "skin fold".
        equivalent_findings: The findings that it does not make uncertain as an alternative.
        ranges: For each finding that it names only with a measurement, the minimum and the exclusive maximum.
        is_anatomy: Whether it is a site, or is listed in the vocabulary's `ignore`.
        is_transient: Whether it names a finding for which "previous" means history.
    """

    role: str = ""
    status: str = ""
    findings: tuple[str, ...] = ()
    hinted_findings: tuple[str, ...] = ()
    site_findings: frozenset[str] = frozenset()
    states: dict[str, bool] = field(default_factory=dict)
    mimicked_findings: frozenset[str] = frozenset()
    equivalent_findings: frozenset[str] = frozenset()
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    is_anatomy: bool = False
    is_transient: bool = False


@dataclass(slots=True, eq=False)
class PhraseMatch:
    """An occurrence of a phrase. The rules update `role`, `findings` and `status`, which start as those of `entry`.

    Attributes:
        start: The index of its first word in the sentence.
        end: The index after its last word.
        cue: For a finding, the cue that decides its status. None means present.
        site: For a state such as "enlarged", the site that it describes.
    """

    start: int
    end: int
    entry: LexiconEntry
    role: str
    findings: tuple[str, ...]
    status: str
    cue: PhraseMatch | None = None
    site: PhraseMatch | None = None


_EMPTY_ENTRY = LexiconEntry()


def create_cue(start: int, end: int, status: str) -> PhraseMatch:
    """Create a cue with `status` for the words from `start` up to `end`, which are not in the lexicon."""
    return PhraseMatch(start, end, _EMPTY_ENTRY, "", (), status)


class PhraseTrie:
    """A trie of stems for leftmost-longest phrase matching.

    Args:
        lexicon: The entry of each phrase.
        auxiliaries: The words of a phrase after which any number of `adverbs` is skipped.
        adverbs: Words that do not change a phrase's interpretation.
    """

    def __init__(
        self, lexicon: Mapping[Phrase, LexiconEntry], auxiliaries: Container[str], adverbs: Collection[str]
    ) -> None:
        # A node maps each next word to its child, and None to the entry of the phrase that ends there.
        self._root: dict[str | None, Any] = {}
        auxiliary_nodes = []
        # Phrases with the same entry share a leaf. The longest are inserted first, so a leaf never gains a child.
        leaves = {entry: {None: entry} for entry in set(lexicon.values())}
        for phrase in sorted(lexicon, key=len, reverse=True):
            node = self._root
            for word in phrase[:-1]:
                if word not in node:
                    node[word] = {}
                    if word in auxiliaries:
                        auxiliary_nodes.append(node[word])
                node = node[word]
            if phrase[-1] in node:
                node[phrase[-1]][None] = lexicon[phrase]
            else:
                node[phrase[-1]] = leaves[lexicon[phrase]]
        for node in auxiliary_nodes:
            node.update(dict.fromkeys(adverbs, node) | node)

    def find_matches(self, words: list[str]) -> list[PhraseMatch]:
        """Return the non-overlapping phrases in `words`, from left to right."""
        matches = []
        word_count = len(words)
        end = 0
        for start, node in enumerate(map(self._root.get, words)):
            if node is None or start < end:
                continue
            entry = None
            index = start
            while True:
                index += 1
                if None in node:
                    entry = node[None]
                    end = index
                if index == word_count or words[index] not in node:
                    break
                node = node[words[index]]
            if entry is not None:
                matches.append(PhraseMatch(start, end, entry, entry.role, entry.findings, entry.status))
        return matches


def build_lexicon(vocabulary: Vocabulary) -> dict[Phrase, LexiconEntry]:
    """Combine the English cues with the terms of `vocabulary`. A term takes precedence over an equal cue."""
    entries: dict[Phrase, LexiconEntry] = {}

    def get_entries(patterns: Iterable[str]) -> list[LexiconEntry]:
        phrases = {phrase for pattern in patterns for phrase in expand_pattern(pattern)}
        for phrase in phrases:
            if phrase not in entries:
                entries[phrase] = LexiconEntry(*CUES.get(phrase, ("", "")))
        return [entries[phrase] for phrase in phrases]

    for entry in get_entries(vocabulary.ignore):
        entry.is_anatomy = True
    for finding in vocabulary.findings + vocabulary.others:
        for entry in get_entries(finding.terms + finding.hints):
            entry.findings += (finding.name,)
            entry.role = entry.status = ""
            entry.is_transient |= finding.name in vocabulary.transient
        for entry in get_entries(finding.hints):
            entry.hinted_findings += (finding.name,)
        for entry in get_entries(finding.mimics):
            entry.mimicked_findings |= {finding.name}
        for entry in get_entries(finding.equivalents):
            entry.equivalent_findings |= {finding.name}
        for entry in get_entries(finding.measured):
            entry.ranges[finding.name] = finding.range
        for entry in get_entries(finding.sites):
            entry.site_findings |= {finding.name}
            entry.is_anatomy = True
        for entry in get_entries(finding.abnormal):
            entry.states[finding.name] = True
        for entry in get_entries(finding.normal):
            entry.states[finding.name] = False
    # The thousands of phrases that are only cues share one entry for each role and status.
    cue_entries = {cue: LexiconEntry(*cue) for cue in set(CUES.values())}
    return {phrase: cue_entries[cue] for phrase, cue in CUES.items()} | entries
