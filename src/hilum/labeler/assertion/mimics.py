"""Findings that are identified as something else, or that lie outside the organ."""

import re
from itertools import pairwise

from hilum.labeler.assertion.clauses import (
    CLAUSE_BREAKS,
    COEXISTENCE_WORDS,
    MAX_DISTANCE,
    PHRASE_BOUNDARIES,
    get_words_after,
    get_words_before,
    select_findings,
)
from hilum.labeler.cues import (
    ELSEWHERE,
    HEDGE_WORDS,
    HISTORICAL,
    LINKING_VERBS,
    MODIFIERS,
    NEGATED,
    PRESENT,
    STOP_WORDS,
    UNCERTAIN,
)
from hilum.labeler.lexicon import PhraseMatch, create_cue

PROVISIONAL_WORDS = frozenset({"apparent", "questioned", "suspected", "presumed", "supposed", "queried"})

_IDENTITY_WORDS = frozenset(
    {"is", "are", "was", "were", "be", "represent", "representing", "represented", "reflect", "reflecting"}
    | {"due", "caused", "secondary", "attributable", "attributed", "related", "explained", "produced"}
    | {"correspond", "corresponding", "corresponded", "consistent", "keeping", "compatible"}
)
_EXPLANATION_WORDS = {"account", "accounting", "explain", "explaining", "responsible", "resemble", "resembling"}
_CAUSE_WORDS = _EXPLANATION_WORDS | {"cause", "causing", "produce", "producing", "create", "creating"}
_CAUSE_WORDS |= {"give", "giving", "make", "making"}
_APPEARANCE_WORDS = _EXPLANATION_WORDS | {"apparent", "impression", "appearance", "appear", "look"}
_APPEARANCE_WORDS |= {"questioned", "suspected", "possible"}
_IDENTIFYING_PREDICATE_WORDS = STOP_WORDS | HEDGE_WORDS | _IDENTITY_WORDS | {"most", "fact", "shown"}
_IDENTIFICATION = re.compile(
    r"(?:(?:seen |noted )?(?:on|in|at) (?:\w+ ){1,4}?)?(?:is|was|are|were) "
    r"(?P<contrast>(?:merely|only|just|simply|actually|in fact|really) )?(?:an?|the) "
    r"(?!trace|sliver|few|little|new|small|thin|tiny|true|real|finding|poss|consider|concern|\d"
    r"|same|most|only|cause|result|reason|dominant|main)"
)
_SITE_MODIFIERS = ("the", "left", "right", "upper", "lower", "soft", "tissue", "of", "both")


def apply_resemblance(words: list[str], matches: list[PhraseMatch]) -> None:
    """Make a finding uncertain that only describes an appearance: "nodule-like density"."""
    for match, next_match in pairwise(matches):
        if match.findings and not match.cue and words[match.end] == "like" and next_match.start == match.end + 1:
            match.cue = create_cue(match.end, match.end + 1, UNCERTAIN)


def apply_mimics(words: list[str], matches: list[PhraseMatch]) -> None:
    """Negate a finding that is identified as a mimic: "the apparent nodule is a nipple shadow"."""
    for index, mimic in enumerate(matches):
        is_artifact = mimic.role == "artifact"
        if not is_artifact and not mimic.entry.mimicked_findings:
            continue
        for finding in select_findings(matches[max(index - MAX_DISTANCE, 0) : index + MAX_DISTANCE]):
            if finding is mimic or (finding.cue and finding.cue.status not in (PRESENT, UNCERTAIN, HISTORICAL)):
                continue
            if not is_artifact and mimic.entry.mimicked_findings.isdisjoint(finding.findings):
                continue
            status = _get_identified_status(words, finding, mimic)
            if status:
                finding.cue = create_cue(mimic.start, mimic.end, status)


def negate_mimicked_findings(words: list[str], matches: list[PhraseMatch]) -> None:
    """Interpret "this is a skin fold", in an addendum, as a negated mention of the findings that it mimics."""
    named_findings = {name for match in matches for name in match.findings}
    for mimic in matches:
        mimicked_findings = mimic.entry.mimicked_findings
        if not mimicked_findings or mimic.findings or not named_findings.isdisjoint(mimicked_findings):
            continue
        gap = get_words_before(words, mimic.start, 4)
        if not _IDENTITY_WORDS.isdisjoint(gap) and COEXISTENCE_WORDS.isdisjoint(gap):
            mimic.findings = tuple(sorted(mimicked_findings))
            mimic.cue = create_cue(mimic.start, mimic.end, get_mimic_status(gap))


def get_mimic_status(predicate: list[str]) -> str:
    """Return the status of a finding that `predicate` identifies as a mimic: uncertain if it is hedged."""
    return NEGATED if HEDGE_WORDS.isdisjoint(predicate) else UNCERTAIN


def _get_identified_status(words: list[str], finding: PhraseMatch, mimic: PhraseMatch) -> str:
    """Return NEGATED or UNCERTAIN if the words between `finding` and `mimic` equate them, and otherwise ""."""
    is_mimic_first = mimic.start < finding.start
    gap = words[mimic.end : finding.start] if is_mimic_first else words[finding.end : mimic.start]
    if gap[:1] == ["or"] and MODIFIERS.issuperset(gap[1:]):
        return UNCERTAIN
    if is_mimic_first:
        # "Rotation causes atelectasis" would be a real finding, so the finding must be called apparent.
        is_apparent = not _APPEARANCE_WORDS.isdisjoint(gap + get_words_after(words, finding, 3))
        is_equated = is_apparent and not _CAUSE_WORDS.isdisjoint(gap)
    else:
        starts_clause = not LINKING_VERBS.isdisjoint(get_words_after(words, mimic, 2))
        is_equated = not starts_clause and is_identification(gap)
    if not is_equated or not COEXISTENCE_WORDS.isdisjoint(gap[-6:]) or not CLAUSE_BREAKS.isdisjoint(gap):
        return ""
    return get_mimic_status(gap)


def is_identification(gap: list[str]) -> bool:
    """Return whether `gap` ends in a predicate such as "is a" or "is likely due to the", and has no other predicate."""
    link_indices = [index for index, word in enumerate(gap) if word in _IDENTITY_WORDS or word in HEDGE_WORDS]
    if not link_indices:
        return False
    link_index = link_indices[-1]
    preceding, modifiers = gap[:link_index], gap[link_index + 1 :]
    if gap[link_index] not in LINKING_VERBS and modifiers[:1] in (["to"], ["by"], ["with"]):
        modifiers = modifiers[1:]
    if len(modifiers) > 4 or not PHRASE_BOUNDARIES.isdisjoint(modifiers) or "with" in preceding:
        return False
    verb_index = next((index for index, word in enumerate(preceding) if word in LINKING_VERBS), len(preceding))
    return all(word in _IDENTIFYING_PREDICATE_WORDS or word.endswith("ly") for word in preceding[verb_index:])


def apply_reidentification(words: list[str], matches: list[PhraseMatch]) -> None:
    """Negate a finding that is identified as something else: "the presumed pneumothorax is a bulla"."""
    findings = select_findings(matches)
    for finding, next_finding in zip(findings, [*findings[1:], None], strict=True):
        if finding.cue and finding.cue.status not in (PRESENT, UNCERTAIN):
            continue
        predicate = _IDENTIFICATION.match(" ".join(get_words_after(words, finding, MAX_DISTANCE)))
        if not predicate or (next_finding and next_finding.findings == finding.findings):
            continue
        if predicate["contrast"] or not PROVISIONAL_WORDS.isdisjoint(get_words_before(words, finding.start, 4)):
            end = finding.end + len(predicate[0].split())
            finding.cue = create_cue(end - 2, end, NEGATED)
            if next_finding and next_finding.cue and next_finding.cue.start < finding.start:
                next_finding.cue = None


def apply_outside_sites(
    sites: frozenset[str], finding_names: frozenset[str], words: list[str], matches: list[PhraseMatch]
) -> None:
    """Mark any of `finding_names` that lies in one of `sites` as elsewhere: "mass in the left breast"."""
    for finding in matches:
        if finding_names.isdisjoint(finding.findings) or finding.site:
            continue
        if finding.cue and finding.cue.status not in (PRESENT, UNCERTAIN):
            continue
        following = get_words_after(words, finding, 8)
        if not following or following[0] not in ("in", "of", "on", "within"):
            continue
        for offset, word in enumerate(following[1:], 1):
            if word in sites and following[offset + 1 : offset + 2] != ["and"]:
                finding.cue = create_cue(finding.end, finding.end + offset + 1, ELSEWHERE)
            if word not in _SITE_MODIFIERS:
                break
