"""The analysis of one sentence, from its text to its flags and mentions."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import accumulate

from hilum.labeler.assertion.clauses import select_findings
from hilum.labeler.assertion.cue_roles import insert_missing_terminators, resolve_cue_roles
from hilum.labeler.assertion.mimics import negate_mimicked_findings
from hilum.labeler.assertion.pronouns import get_antecedent_status, has_anaphoric_subject
from hilum.labeler.assertion.rule_set import RuleSet
from hilum.labeler.assertion.scope_rules import assign_cues_by_scope
from hilum.labeler.cues import ABBREVIATIONS, ADVERBS, AUXILIARIES, FOREIGN_WORDS, NORMAL_WORDS, PRESENT, UNCERTAIN
from hilum.labeler.evidence import (
    HAS_ABNORMALITY,
    HAS_ANAPHORA,
    HAS_ANATOMY,
    HAS_CONTEXT_SECTION,
    HAS_FINDINGS_SECTION,
    HAS_FOREIGN_WORD,
    HAS_IMPRESSION_SECTION,
    HAS_NORMAL_STATEMENT,
    HAS_OTHER_ORGAN,
    HAS_OUTSIDE_SITE,
    HAS_UNCHECKED_STATEMENT,
    HAS_UNKNOWN_STATEMENT,
    HAS_VERSIONS,
    HAS_WORDS,
    NOT_NORMAL_FLAGS,
    MentionEncoder,
    MentionSpan,
)
from hilum.labeler.layout.headings import (
    ADDENDUM,
    CONTEXT_SECTIONS,
    FINDINGS,
    IMPRESSION,
    ORIGINAL,
    PRELIMINARY,
    RECOMMENDATION,
    UNHEADED,
)
from hilum.labeler.layout.sections import split_sections
from hilum.labeler.lexicon import PhraseMatch, PhraseTrie, build_lexicon
from hilum.labeler.measurements import apply_measurement
from hilum.labeler.normality import NormalityChecker
from hilum.labeler.site_states import link_states_to_sites
from hilum.labeler.spelling import TokenNormalizer
from hilum.labeler.tokenizer import ASCII_TOKEN_PATTERN, TOKEN_PATTERN, stem_token
from hilum.labeler.vocabulary import Vocabulary
from hilum.utils.errors import unknown_name_error

METHODS = ("scope", "syntax")

# The section in which the next sentence starts, the flags and the mentions.
SentenceAnalysis = tuple[str, int, tuple[MentionSpan, ...]]
# Takes a sentence's stems, matches and tokens, and assigns cues to the findings among the matches.
_CueAssigner = Callable[[list[str], list[PhraseMatch], list[str]], None]

_DIGIT = re.compile(r"\d")
_SECTION_FLAGS = {
    UNHEADED: 0,
    ORIGINAL: 0,
    FINDINGS: HAS_FINDINGS_SECTION,
    IMPRESSION: HAS_IMPRESSION_SECTION,
    PRELIMINARY: HAS_FINDINGS_SECTION | HAS_VERSIONS,
    ADDENDUM: HAS_IMPRESSION_SECTION | HAS_VERSIONS,
    **dict.fromkeys(CONTEXT_SECTIONS, HAS_CONTEXT_SECTION),
}


class SentenceAnalyzer:
    """Finds the mentions in a sentence and decides their statuses.

    Args:
        vocabulary: The findings and their terms.
        method: One of `METHODS`.
        encoder: The encoder for `vocabulary`.

    Raises:
        Refusal: If `method` is unknown, or its dependencies are not installed.
    """

    def __init__(self, vocabulary: Vocabulary, method: str, encoder: MentionEncoder) -> None:
        self._assign_cues = _create_cue_assigner(method)
        self._encode_mention = encoder.encode_mention
        lexicon = build_lexicon(vocabulary)
        self._trie = PhraseTrie(lexicon, AUXILIARIES, ADVERBS)
        self._rule_set = RuleSet(lexicon, vocabulary)
        self._normality_checker = NormalityChecker(vocabulary)
        known_words = self._normality_checker.known_words.union(*lexicon)
        abbreviations = {name: word for name, word in ABBREVIATIONS.items() if name not in known_words}
        self._normalize_token = TokenNormalizer(abbreviations, vocabulary.spellcheck, known_words).__getitem__

        self._measured_words = {phrase[-1] for phrase, entry in lexicon.items() if entry.ranges}
        word_flags = _build_word_flags(vocabulary)
        trigger_masks = self._rule_set.trigger_masks
        # One set intersection finds every word that sets a flag, triggers a rule or can have a measurement.
        self._keywords = frozenset({*word_flags, *trigger_masks, *self._measured_words})
        self._keyword_bits = {word: (word_flags.get(word, 0), trigger_masks.get(word, 0)) for word in self._keywords}

    def analyze_sentence(
        self, sentence: str, section: str, context_terminator: str, check_normality: bool
    ) -> SentenceAnalysis:
        """Analyze each segment of `sentence` that is outside the context sections.

        Args:
            sentence: A result of `split_sentences`.
            section: The section in which it starts.
            context_terminator: See `split_sections`.
            check_normality: Whether to run the `NormalityChecker`, or only set `HAS_UNCHECKED_STATEMENT`.
        """
        flags = 0
        spans: list[MentionSpan] = []
        for name, start, end in split_sections(sentence, section, context_terminator):
            flags |= _SECTION_FLAGS[name]
            if start == end:
                continue
            if name not in CONTEXT_SECTIONS:
                flags |= self._analyze_segment(sentence[start:end], start, name, spans, check_normality)
            elif name == RECOMMENDATION and self.compute_flags(sentence[start:end]) & NOT_NORMAL_FLAGS:
                flags |= HAS_UNKNOWN_STATEMENT
        return name, flags, tuple(spans)

    def compute_flags(self, text: str) -> int:
        """Return the flags of a text that has no heading."""
        return self._analyze_segment(text, 0, UNHEADED, [], True)

    def resolve_anaphora(self, sentence: str, finding_name: str) -> str:
        """Return the status that `sentence` gives to a mention of `finding_name` in the previous sentence, or ""."""
        _, start, end = split_sections(sentence)[-1]
        words = list(map(self._normalize_token, TOKEN_PATTERN.findall(sentence[start:end])))
        matches = self._trie.find_matches(words)
        if not has_anaphoric_subject(words) or select_findings(matches):
            return ""
        return get_antecedent_status(words, matches, finding_name)

    def _analyze_segment(
        self, text: str, offset: int, section: str, spans: list[MentionSpan], check_normality: bool
    ) -> int:
        """Return the flags of `text`, which starts at `offset` in its sentence, and append its mentions to `spans`."""
        parts = (ASCII_TOKEN_PATTERN if text.isascii() else TOKEN_PATTERN).split(text)  # separators and tokens
        tokens = parts[1::2]
        words = list(map(self._normalize_token, tokens))
        flags = HAS_WORDS if any(map(str.isalpha, words)) else 0
        rule_mask = 0
        keywords = self._keywords.intersection(words)
        for word in keywords:
            word_flags, trigger_mask = self._keyword_bits[word]
            flags |= word_flags
            rule_mask |= trigger_mask

        matches = self._trie.find_matches(words)
        if len(matches) > 1:
            link_states_to_sites(words, matches)
        if not self._measured_words.isdisjoint(keywords):
            _apply_measurements(text, parts, matches)
        if section == ADDENDUM:
            negate_mimicked_findings(words, matches)
        findings = [match for match in matches if match.findings]
        if findings:
            if flags & HAS_OTHER_ORGAN and _has_mimic(matches, findings[0]):
                flags |= HAS_ANATOMY  # "a breast shadow mimics an effusion" is about the chest
            if len(findings) < len(matches) and resolve_cue_roles(words, matches):
                has_capitals = not text[2:].islower()
                self._assign_cues(
                    words, insert_missing_terminators(tokens, matches) if has_capitals else matches, tokens
                )
            if rule_mask:
                self._rule_set.apply_rules(rule_mask, words, matches, findings)
            flags |= self._append_spans(text, offset, parts, findings, section, spans)
        elif has_anaphoric_subject(words) and get_antecedent_status(words, matches):
            flags |= HAS_ANAPHORA

        if flags & HAS_ABNORMALITY:
            return flags
        if not check_normality:
            return flags | HAS_UNCHECKED_STATEMENT
        return flags if self._normality_checker.is_understood(words, matches, tokens) else flags | HAS_UNKNOWN_STATEMENT

    def _append_spans(
        self,
        text: str,
        offset: int,
        parts: list[str],
        findings: list[PhraseMatch],
        section: str,
        spans: list[MentionSpan],
    ) -> int:
        """Append a span to `spans` for each name of each of `findings`, and return their flags."""
        flags = 0
        boundaries = list(accumulate(map(len, parts)))  # word i extends from boundary 2i to boundary 2i + 1
        for finding in findings:
            start_index, end_index = finding.start, finding.end
            site = finding.site
            if site and site.start < start_index:
                start_index = site.start
            elif site:
                end_index = site.end
            start, end = boundaries[2 * start_index], boundaries[2 * end_index - 1]
            mention_text = text[start:end]
            cue = finding.cue
            status = cue.status if cue else PRESENT
            cue_text = text[boundaries[2 * cue.start] : boundaries[2 * cue.end - 1]] if cue else ""
            for name in finding.findings:
                if status == PRESENT and name in finding.entry.hinted_findings:
                    mention = self._encode_mention(name, UNCERTAIN, mention_text, mention_text, section)
                else:
                    mention = self._encode_mention(name, status, mention_text, cue_text, section)
                spans.append((offset + start, offset + end, mention))
                mention_flags, _, _ = mention
                flags |= mention_flags
        return flags


def _create_cue_assigner(method: str) -> _CueAssigner:
    if method not in METHODS:
        raise unknown_name_error("method", method, METHODS)
    if method == "scope":
        return lambda words, matches, _: assign_cues_by_scope(words, matches)
    from hilum.labeler.assertion.dependency_rules import assign_cues_by_syntax, load_parser

    return partial(assign_cues_by_syntax, load_parser())


def _build_word_flags(vocabulary: Vocabulary) -> dict[str, int]:
    word_flags: defaultdict[str, int] = defaultdict(int)
    for flag, words in (
        (HAS_ANATOMY, vocabulary.anatomy),
        (HAS_OTHER_ORGAN, vocabulary.elsewhere),
        (HAS_OUTSIDE_SITE, vocabulary.outside),
        (HAS_FOREIGN_WORD, FOREIGN_WORDS),
        (HAS_NORMAL_STATEMENT, NORMAL_WORDS),
    ):
        for word in words:
            word_flags[stem_token(word)] |= flag
    return word_flags


def _has_mimic(matches: list[PhraseMatch], finding: PhraseMatch) -> bool:
    return any(match.entry.mimicked_findings.intersection(finding.findings) for match in matches)


def _apply_measurements(text: str, parts: list[str], matches: list[PhraseMatch]) -> None:
    if not _DIGIT.search(text):
        return
    boundaries = list(accumulate(map(len, parts)))
    for match in matches:
        if match.entry.ranges:
            apply_measurement(text, boundaries[2 * match.start], boundaries[2 * match.end - 1], match)
