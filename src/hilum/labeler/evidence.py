"""The result of analyzing a text: bit flags that determine its labels, and the mentions that support them."""

from functools import lru_cache
from typing import NamedTuple

from hilum.io.tables import format_csv_cell
from hilum.labeler.cues import NEGATED, PRESENT, UNCERTAIN
from hilum.labeler.layout.headings import UNHEADED
from hilum.labeler.vocabulary import Vocabulary

# A report's flags are the bitwise OR of its sentences' flags. They are plain integers, since `IntFlag` is slow.
HAS_WORDS = 1 << 0  # outside the context sections
HAS_ANATOMY = 1 << 1
HAS_OTHER_ORGAN = 1 << 2
HAS_FOREIGN_WORD = 1 << 3
HAS_MENTION = 1 << 4
HAS_NORMAL_STATEMENT = 1 << 5
HAS_ABNORMALITY = 1 << 6
HAS_FINDINGS_SECTION = 1 << 7
HAS_IMPRESSION_SECTION = 1 << 8
HAS_CONTEXT_SECTION = 1 << 9
HAS_UNKNOWN_STATEMENT = 1 << 10  # one that is not understood as normal or neutral
HAS_UNCHECKED_STATEMENT = 1 << 11  # one for which that check was skipped
HAS_VERSIONS = 1 << 12  # an addendum or a preliminary report
HAS_ANAPHORA = 1 << 13  # a sentence that changes the status of the previous mention
HAS_UNHEADED_MENTION = 1 << 14  # one that is not negated
HAS_OUTSIDE_SITE = 1 << 15  # a word of the vocabulary's `outside`
FLAG_COUNT = 16
NOT_NORMAL_FLAGS = HAS_ABNORMALITY | HAS_UNKNOWN_STATEMENT

# Above these flags, each finding that has a column has one bit for each of three statuses.
_STATUS_BITS = {PRESENT: 0b100, UNCERTAIN: 0b010, NEGATED: 0b001}
_STATUS_MASK = 0b111
# The label for each combination of these bits: present takes precedence over uncertain, and both over negated.
_LABELS_BY_STATUS_BITS = (None, 0, -1, -1, 1, 1, 1, 1)

_CSV_LINE_END = "\r\n"

LabelValues = tuple[int | None, ...]  # 1, 0, -1 or None for each of `Vocabulary.label_names`


class Mention(NamedTuple):
    """An occurrence of a finding: `text` is the report from `start` up to `end`, and `cue` decided its `status`."""

    start: int
    end: int
    finding: str
    concept: str
    status: str
    text: str
    cue: str
    section: str


# These are plain tuples, which are the cheapest to create and which the garbage collector stops tracking.
# An encoded mention is the flags that it contributes, a CSV line of its fields from `finding` on, and those fields.
EncodedMention = tuple[int, str, tuple[str, str, str, str, str, str]]
MentionSpan = tuple[int, int, EncodedMention]  # with the start and end offsets in its sentence
Evidence = list[tuple[int, tuple[MentionSpan, ...]]]  # the offset and spans of each sentence that has mentions


class MentionEncoder:
    """Converts mentions to flags, and flags to the labels of the findings of `vocabulary`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._concepts = {finding.name: finding.concept for finding in vocabulary.findings + vocabulary.others}
        self._name_cells = {
            name: f"{format_csv_cell(name)},{format_csv_cell(concept)}" for name, concept in self._concepts.items()
        }
        self._bit_offsets = {
            name: FLAG_COUNT + len(_STATUS_BITS) * index for index, name in enumerate(vocabulary.finding_names)
        }
        self.encode_mention = lru_cache(maxsize=20_000)(self._encode_mention)

    def decode_labels(self, flags: int) -> list[int | None]:
        """Return the label of each finding that has a column."""
        return [_LABELS_BY_STATUS_BITS[flags >> offset & _STATUS_MASK] for offset in self._bit_offsets.values()]

    def _encode_mention(self, finding: str, status: str, text: str, cue: str, section: str) -> EncodedMention:
        flags = HAS_MENTION
        if section == UNHEADED and status != NEGATED:
            flags |= HAS_UNHEADED_MENTION
        if status in _STATUS_BITS:
            flags |= HAS_NORMAL_STATEMENT if status == NEGATED else HAS_ABNORMALITY
            if finding in self._bit_offsets:
                flags |= _STATUS_BITS[status] << self._bit_offsets[finding]
        # `status` and `section` are identifiers, which need no quoting.
        cells = f"{self._name_cells[finding]},{status},{format_csv_cell(text)},{format_csv_cell(cue)},{section}"
        return flags, cells + _CSV_LINE_END, (finding, self._concepts[finding], status, text, cue, section)


def list_mentions(evidence: Evidence) -> list[Mention]:
    """Return the mentions of `evidence`, with their offsets in the whole report."""
    return [
        Mention(offset + start, offset + end, *fields)
        for offset, spans in evidence
        for start, end, (_, _, fields) in spans
    ]
