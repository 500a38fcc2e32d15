"""The `syntax` method: the rules of Wang et al. (2017), on each sentence's dependency graph.

A cue depends on a governor: "no" on "evidence", "cannot" on "exclude", "clear of" on "clear". It applies to each
finding that is reachable from the governor through objects, modifiers and conjuncts, so "clear of A and B"
negates both.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from hilum.labeler.assertion.boundaries import (
    STATEMENT_MODIFIERS,
    continues_history,
    has_scope_ended,
    is_independent_item,
    is_location,
    is_presupposed,
    is_subject_modifier,
    precedes_other_subject,
)
from hilum.labeler.assertion.clauses import has_only_stop_words
from hilum.labeler.cues import (
    CONDITIONALS,
    FAMILY,
    NEGATED,
    PRESENT,
    SINGULAR_VERBS,
    STRONG_MODIFIERS,
    UNCERTAIN,
    VERBS,
)
from hilum.labeler.lexicon import PhraseMatch
from hilum.utils.errors import Refusal, Unreadable, summarize_exception

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc, Token

SPACY_MODEL_NAME = "en_core_web_sm"
MAX_SENTENCE_LENGTH = 300  # words

_MODIFIER_RELATIONS = {"det", "amod", "advmod", "neg", "aux", "auxpass", "compound", "nmod", "prt", "mark"}
_MODIFIER_RELATIONS |= {"cc", "preconj", "punct"}
_CLAUSE_RELATIONS = {"conj", "ccomp", "advcl", "parataxis", "dep"}
_COMPLEMENT_RELATIONS = {"acomp", "attr", "xcomp", "oprd", "prep"}
_ADJUNCT_WORDS = {"with", "despite", "after", "following", "since", "given", "superimposed"}
_WORDS_WITH_COMPLEMENT = {"consistent", "compatible", "associated", "keeping", "seen"}  # "with" is no adjunct here


@cache
def load_parser() -> Language:
    """Load spaCy's dependency parser, once for all vocabularies.

    Raises:
        Refusal: If spaCy or its English model is not installed.
    """
    try:
        import spacy

        return spacy.load(SPACY_MODEL_NAME, exclude=["ner", "lemmatizer", "attribute_ruler", "tagger"])
    except (ImportError, OSError) as error:
        raise Refusal(
            f"--method syntax needs spaCy and its English model ({summarize_exception(error)[:60]}). Run "
            '`pip install ".[syntax]"` in hilum\'s source directory and '
            f"`python -m spacy download {SPACY_MODEL_NAME}`, or use --method scope."
        ) from None


def assign_cues_by_syntax(parser: Language, words: list[str], matches: list[PhraseMatch], tokens: list[str]) -> None:
    """Assign each finding of `matches` the cue that governs it.

    Raises:
        Unreadable: If the sentence has a cue, and more than `MAX_SENTENCE_LENGTH` words.
    """
    cues = [match for match in matches if match.role in ("forward", "weak_forward", "backward", "between")]
    if not cues:
        return
    if len(words) > MAX_SENTENCE_LENGTH:
        raise Unreadable(f"a sentence of over {MAX_SENTENCE_LENGTH} words cannot be parsed")
    graph = _parse_sentence(parser, tokens)
    findings = [match for match in matches if match.findings and not match.cue]
    boundaries = [match for match in matches if _is_clause_boundary(match)]
    for cue in cues:
        governor = _find_governor(graph, cue)
        scope_indices: set[int] = set()
        if cue.role != "backward":
            scope_indices.update(index for index in _find_dependents(words, governor, cue) if index >= cue.end)
            # A finding directly after the cue is in its scope, whatever the parse.
            scope_indices.update(finding.end - 1 for finding in findings if finding.start == cue.end)
        if cue.role in ("backward", "between"):
            scope_indices |= _find_subjects(words, graph, governor, cue, findings)
        for finding in findings:
            if finding.end - 1 not in scope_indices or _is_exempt(words, finding, cue):
                continue
            if not any(_is_separated_by(words, boundary, cue, finding) for boundary in boundaries):
                finding.cue = _select_cue(words, finding.cue, cue)


def _parse_sentence(parser: Language, tokens: list[str]) -> Doc:
    from spacy.tokens import Doc

    # The model was trained on lowercase prose with periods, in which "cannot" is never one token.
    parser_tokens = ["could" if token.lower() == "cannot" else token.lower() for token in tokens] + ["."]
    return parser(Doc(parser.vocab, parser_tokens, sent_starts=[True, *[False] * len(tokens)]))


def _is_clause_boundary(match: PhraseMatch) -> bool:
    return match.role in ("terminator", "colon") or (match.role == "clause_opener" and match.end > match.start + 1)


def _is_exempt(words: list[str], finding: PhraseMatch, cue: PhraseMatch) -> bool:
    """Return whether the word order puts `finding` outside the scope of `cue`, whatever the parse."""
    if finding.start < cue.start:
        return False
    return (
        is_presupposed(words, finding, cue)
        or is_location(words, finding, cue)
        or has_scope_ended(words, cue, cue.end, finding)
    )


def _find_governor(graph: Doc, cue: PhraseMatch) -> Token:
    token = graph[cue.start : cue.end].root
    while token.dep_ in _MODIFIER_RELATIONS and token.head != token:
        token = token.head
    return token


def _find_dependents(words: list[str], governor: Token, cue: PhraseMatch) -> set[int]:
    """Return the indices of the words in the subtree of `governor`, within its clause."""
    # In a verbless list the parser often makes the items siblings, or attaches the first to the last.
    root = governor
    while root.head != root and not _is_clause_head(root):
        if root.head.i > root.i and _heads_new_statement(words, root.head, cue):
            break
        root = root.head
    indices = set()
    stack = [root]
    while stack:
        token = stack.pop()
        indices.add(token.i)
        stack.extend(child for child in token.children if not _is_outside_clause(words, child, cue))
    return indices


def _is_clause_head(token: Token) -> bool:
    has_subject = any(child.dep_.startswith(("nsubj", "expl")) for child in token.children)
    return has_subject and token.dep_ in _CLAUSE_RELATIONS


def _is_outside_clause(words: list[str], token: Token, cue: PhraseMatch) -> bool:
    if token.i < cue.end or cue.status == FAMILY:
        return False
    is_adjunct = (
        token.text in _ADJUNCT_WORDS
        and token.i > cue.end
        and words[token.i - 1] not in _WORDS_WITH_COMPLEMENT
        and not continues_history(words, cue, token.i)
    )
    return is_adjunct or _heads_new_statement(words, token, cue)


def _heads_new_statement(words: list[str], token: Token, cue: PhraseMatch) -> bool:
    """Return whether `token` is the head of another statement, and not of an item in the list of `cue`."""
    separator_indices = [index for index, word in enumerate(words[: token.i]) if word in (",", "and", "or")]
    separator_indices = [index for index in separator_indices if index >= cue.end]
    if not separator_indices or token.dep_ in _MODIFIER_RELATIONS:
        return False
    separator_index = separator_indices[-1]
    if words[separator_index] == "or":
        return False
    if words[cue.start] in CONDITIONALS:
        return words[separator_index] == ","
    modifiers = words[separator_index + 1 : token.i + 1]
    if "or" in words[token.i :]:
        return cue.status == NEGATED and not STRONG_MODIFIERS.isdisjoint(modifiers)
    if cue.status == NEGATED and is_independent_item(words, cue, separator_index):
        return True
    has_verb = len(separator_indices) == 1 and not VERBS.isdisjoint(words[cue.end : token.i + 3])
    return has_verb or not STATEMENT_MODIFIERS.isdisjoint(modifiers)


def _find_subjects(
    words: list[str], graph: Doc, governor: Token, cue: PhraseMatch, findings: list[PhraseMatch]
) -> set[int]:
    """Return the word indices of the subjects of `cue`: the last finding before it, and its conjuncts."""
    candidates = [match for match in findings if match.end <= cue.start and not is_subject_modifier(words, match)]
    if not candidates or precedes_other_subject(words, candidates[-1]):
        return set()
    subject = graph[candidates[-1].end - 1]
    gap = [word for word in words[subject.i + 1 : cue.start] if word not in ("", ",", ":", "-")]
    if not has_only_stop_words(gap):
        has_conjunction = not {",", "with", "and"}.isdisjoint(words[subject.i : cue.start])
        if has_conjunction or not _is_in_subject(subject, governor):
            return set()
    indices = {subject.i}
    if cue.role == "backward":
        is_singular = not SINGULAR_VERBS.isdisjoint(words[cue.start - 1 : cue.start + 1])
        coordinators = {"or"} if is_singular else {"or", "and"}
        for token in (*subject.conjuncts, subject.head, *subject.head.lefts):
            between = set(words[token.i : subject.i])
            if between & coordinators and between.isdisjoint(VERBS | _ADJUNCT_WORDS):
                indices.add(token.i)
    return indices


def _is_in_subject(token: Token, governor: Token) -> bool:
    """Return whether `token` is in the subject of the predicate that `governor` belongs to."""
    predicate = governor.head if governor.dep_ in _COMPLEMENT_RELATIONS else governor
    subjects = [child for child in predicate.lefts if child.dep_.startswith("nsubj")] or [predicate]
    return subjects[-1] == token or subjects[-1].is_ancestor(token)


def _is_separated_by(words: list[str], boundary: PhraseMatch, cue: PhraseMatch, finding: PhraseMatch) -> bool:
    """Return whether a word such as "but" ends the scope between `cue` and `finding`, whatever the parse."""
    if boundary.role == "terminator":
        return min(cue.start, finding.start) < boundary.start <= max(cue.start, finding.start)
    return (
        cue.end < boundary.start < finding.start
        and (boundary.role == "colon" or cue.status == NEGATED)
        and words[boundary.start - 1] != "of"
    )


def _select_cue(words: list[str], earlier_cue: PhraseMatch | None, cue: PhraseMatch) -> PhraseMatch:
    """Return the later `cue`, unless it is in the phrase of `earlier_cue`: "no opacity to suggest pneumonia"."""
    if not earlier_cue or earlier_cue.status in (PRESENT, UNCERTAIN) or "," in words[earlier_cue.end : cue.start][-3:]:
        return cue
    return cue if earlier_cue.status == NEGATED and cue.role == "forward" else earlier_cue
