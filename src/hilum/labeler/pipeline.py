"""The analysis of one report, from its text to its mentions and labels."""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import accumulate

from hilum.labeler.addenda import revise_statuses
from hilum.labeler.cues import NEGATED
from hilum.labeler.evidence import (
    FLAG_COUNT,
    HAS_ABNORMALITY,
    HAS_ANAPHORA,
    HAS_ANATOMY,
    HAS_CONTEXT_SECTION,
    HAS_FINDINGS_SECTION,
    HAS_FOREIGN_WORD,
    HAS_IMPRESSION_SECTION,
    HAS_MENTION,
    HAS_NORMAL_STATEMENT,
    HAS_OTHER_ORGAN,
    HAS_OUTSIDE_SITE,
    HAS_UNCHECKED_STATEMENT,
    HAS_UNHEADED_MENTION,
    HAS_UNKNOWN_STATEMENT,
    HAS_VERSIONS,
    HAS_WORDS,
    NOT_NORMAL_FLAGS,
    Evidence,
    LabelValues,
    MentionEncoder,
    list_mentions,
)
from hilum.labeler.layout.headings import HISTORY, UNHEADED
from hilum.labeler.layout.sections import locate_sections, split_sections, split_sentences
from hilum.labeler.layout.unwrapping import unwrap_text
from hilum.labeler.sentence_analysis import SentenceAnalysis, SentenceAnalyzer
from hilum.labeler.vocabulary import Vocabulary
from hilum.utils.errors import Unreadable

MAX_REPORT_LENGTH = 1_000_000  # characters

_MAX_CACHED_LENGTH = 4_000_000  # characters of all cached sentences
_FIRST_LABEL = re.compile(r"\W{0,20}(\w[\w .#/-]{0,30}):")
_BLANK_LINE = re.compile(r"\n[ \t\r]*\n")


class VocabularyMismatchError(Unreadable):
    """A report that the vocabulary does not apply to."""


class ReportLabeler:
    """Labels reports: `analyze_report` returns a report's flags, and `compute_labels` converts them to labels.

    Args:
        vocabulary: The findings and their terms.
        method: "scope" or "syntax".

    Raises:
        Refusal: If `method` is unknown, or its dependencies are not installed.
    """

    def __init__(self, vocabulary: Vocabulary, method: str = "scope") -> None:
        self._encoder = MentionEncoder(vocabulary)
        self._analyzer = SentenceAnalyzer(vocabulary, method, self._encoder)
        # Most sentences of an archive are repeats. The outer key is the section plus the context terminator.
        self._sentence_caches: defaultdict[str, dict[str, SentenceAnalysis]] = defaultdict(dict)
        self._cached_length = 0
        self.compute_labels = lru_cache(maxsize=20_000)(self._compute_labels)

    def analyze_report(self, text: str) -> tuple[int, Evidence]:
        """Return the flags and the mentions of a report.

        Raises:
            Unreadable: If the report is too long, or has checkboxes or a sentence that cannot be parsed.
        """
        if len(text) > MAX_REPORT_LENGTH:
            raise Unreadable(f"the report is longer than {MAX_REPORT_LENGTH:,} characters")
        if self._cached_length > _MAX_CACHED_LENGTH:
            self._sentence_caches.clear()
            self._cached_length = 0
        unwrapped_text = unwrap_text(text)
        sentences = split_sentences(unwrapped_text)
        context_terminator = ""
        flags, evidence = self._analyze_sentences(sentences, UNHEADED, context_terminator)
        if not flags & HAS_FINDINGS_SECTION:
            if flags & HAS_CONTEXT_SECTION:  # the findings may follow it without a heading
                has_paragraphs = flags & HAS_IMPRESSION_SECTION or _BLANK_LINE.search(text.strip())
                context_terminator = "\n\n" if has_paragraphs else "\n"
                flags, evidence = self._analyze_sentences(sentences, UNHEADED, context_terminator)
        elif flags & HAS_UNHEADED_MENTION and self._has_unknown_first_heading(unwrapped_text):
            # Before the findings, such a section is most often a history whose heading is damaged or abbreviated.
            flags, evidence = self._analyze_sentences(sentences, HISTORY, context_terminator)
            flags |= HAS_UNKNOWN_STATEMENT
        if flags & HAS_ANAPHORA:
            statuses = self._resolve_anaphora(sentences, evidence)
            flags, evidence = self._replace_statuses(flags, evidence, statuses)
        if flags & HAS_VERSIONS:
            sections = locate_sections(sentences, context_terminator)
            statuses = revise_statuses(unwrapped_text, list_mentions(evidence), sections)
            flags, evidence = self._replace_statuses(flags, evidence, statuses)
        return flags, evidence

    def _compute_labels(self, flags: int) -> LabelValues:
        """Return a label for each of `Vocabulary.label_names`, or raise `Unreadable` if the report gets none."""
        if not flags & HAS_WORDS:
            raise Unreadable("the report has no findings or impression" if flags else "the report is empty")
        if flags & HAS_FOREIGN_WORD:
            raise VocabularyMismatchError("the report is not in English")
        if flags & HAS_OTHER_ORGAN and not flags & HAS_ANATOMY:
            raise VocabularyMismatchError("the report is about another organ")
        normal_label = None
        if flags & HAS_ABNORMALITY:
            normal_label = 0
        elif flags & HAS_NORMAL_STATEMENT and not flags & HAS_UNKNOWN_STATEMENT and not _is_about_outside_site(flags):
            normal_label = 1
        return *self._encoder.decode_labels(flags), normal_label

    def _analyze_sentences(self, sentences: list[str], section: str, context_terminator: str) -> tuple[int, Evidence]:
        flags = 0
        offset = 0
        evidence = []
        cache = self._sentence_caches[section + context_terminator]
        for sentence in sentences:
            # Whitespace after a period matters only as a context terminator. Without it, more sentences are equal.
            key = sentence.rstrip()
            if context_terminator or not key.endswith("."):
                key = sentence
            analysis = cache.get(key)
            # Once the report cannot be normal, the normality check of its other sentences is skipped.
            if analysis is None or (analysis[1] & HAS_UNCHECKED_STATEMENT and not flags & NOT_NORMAL_FLAGS):
                check_normality = not flags & NOT_NORMAL_FLAGS
                analysis = self._analyzer.analyze_sentence(key, section, context_terminator, check_normality)
                cache[key] = analysis
                self._cached_length += len(sentence)
            next_section, sentence_flags, spans = analysis
            flags |= sentence_flags
            if spans:
                evidence.append((offset, spans))
            if next_section != section:
                section = next_section
                cache = self._sentence_caches[section + context_terminator]
            offset += len(sentence)
        return flags, evidence

    def _has_unknown_first_heading(self, text: str) -> bool:
        """Return whether `text` starts with a label that names no section, anatomy or finding."""
        label = _FIRST_LABEL.match(text)
        if not label:
            return False
        section, _, _ = split_sections(label[0])[-1]
        return section == UNHEADED and not uses_vocabulary(self._analyzer.compute_flags(label[1]))

    def _resolve_anaphora(self, sentences: list[str], evidence: Evidence) -> list[str]:
        """Return each mention's status, with the last one before a sentence such as "It has resolved" updated."""
        offsets = accumulate(map(len, sentences), initial=0)
        next_sentences = dict(zip(offsets, sentences[1:], strict=False))
        statuses = []
        for offset, spans in evidence:
            mentions = list_mentions([(offset, spans)])
            statuses += [mention.status for mention in mentions]
            antecedent = mentions[-1]
            if antecedent.status != NEGATED:
                status = self._analyzer.resolve_anaphora(next_sentences.get(offset, ""), antecedent.finding)
                statuses[-1] = status or antecedent.status
        return statuses

    def _replace_statuses(self, flags: int, evidence: Evidence, statuses: list[str]) -> tuple[int, Evidence]:
        """Return `flags` and `evidence` with one of `statuses` for each mention."""
        if flags & HAS_ABNORMALITY:  # the sentences with an abnormality were not checked for other content
            flags |= HAS_UNKNOWN_STATEMENT
        flags &= ((1 << FLAG_COUNT) - 1) & ~HAS_ABNORMALITY
        spans = []
        for mention, status in zip(list_mentions(evidence), statuses, strict=True):
            encoded = self._encoder.encode_mention(mention.finding, status, mention.text, mention.cue, mention.section)
            spans.append((mention.start, mention.end, encoded))
            mention_flags, _, _ = encoded
            flags |= mention_flags
        return flags, [(0, tuple(spans))]


def _is_about_outside_site(flags: int) -> bool:
    """Return whether a report names a body part outside the organ, and not the organ: "Normal abdomen"."""
    return bool(flags & HAS_OUTSIDE_SITE) and not flags & HAS_ANATOMY


def uses_vocabulary(flags: int) -> bool:
    """Return whether a text with `flags` contains a word of the vocabulary, and not only cues."""
    return bool(flags & (HAS_ANATOMY | HAS_MENTION))
