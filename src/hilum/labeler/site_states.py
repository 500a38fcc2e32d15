"""Findings that are expressed as a site and its state: "the heart is mildly enlarged"."""

import re

from hilum.labeler.cues import (
    HISTORICAL,
    LINKING_VERBS,
    LOCATIVE_PREPOSITIONS,
    NEGATED,
    NOUN_PHRASE_BOUNDARIES,
    PREPOSITIONS,
    STOP_WORDS,
    VERBS,
)
from hilum.labeler.lexicon import PhraseMatch, create_cue

_MAX_DISTANCE = 10  # words or matches between a site and the state after it
_MAX_MODIFIER_COUNT = 4  # words between a state and the site after it
# The site may still be the subject after one of these.
_CONNECTIVES = frozenset({",", "and", "but", "although", "though", "which"})
_PREDICATE_WORDS = VERBS | {"not", "now", "still", "again"}
# The words between a state and its location: "fluid is seen in the fissure".
_LOCATIVE_PREDICATE = re.compile(
    r"(?:(?:is|has|present|seen|noted|lie|lying|\w+ly"
    r"|(?:track|layer|collect|accumulat|reaccumulat|extend|remain|persist)\w*) ){0,3}"
    r"(?:in|into|within|along|blunt|blunting)\b"
)
_ATTRIBUTE_PREFIXES = (["in", "size", "of"], ["size", "of", "the"], ["appearance", "of", "the"])
_PARTITIVES = frozenset({"part", "portion", "most", "much", "segment"})  # "collapse of most of the lung"
_LOCATIVE_PREPOSITIONS = LOCATIVE_PREPOSITIONS | {"under", "below", "over"}
_POSTMODIFIER_PREPOSITIONS = frozenset({"along", "over", "on", "above", "below", "behind", "near"})
# One of these between a site and a state introduces another noun, which the state describes.
_SEPARATING_WORDS = (PREPOSITIONS | {"obscured", "obscuring", "obscure"}) - {"within", "at", "of", "in", "to"}
_SIZE_NOUNS = frozenset({"size", "dimension", "diameter"})
_SIZE_MODIFIERS = ("transverse", "overall")
_PREDICATE_ENDS = NOUN_PHRASE_BOUNDARIES | _SIZE_NOUNS | {"limit", "transverse", "("}


def link_states_to_sites(words: list[str], matches: list[PhraseMatch]) -> None:
    """Turn each state that describes a site into the corresponding finding. A normal state negates it."""
    for index, state in enumerate(matches):
        states = state.entry.states
        if not states:
            continue
        site = _find_following_site(words, state, matches[index + 1 : index + 3])
        if not site and index:
            earlier_matches = matches[max(index - _MAX_DISTANCE, 0) : index]
            site = _supersede_earlier_state(words, state, earlier_matches)
            site = site or _find_preceding_site(words, state, earlier_matches)
        if site:
            state.site = site
            state.findings = tuple(filter(site.entry.site_findings.__contains__, states))
            if not states[state.findings[0]]:
                state.cue = create_cue(state.start, state.end, NEGATED)


def _can_describe(state: PhraseMatch, site: PhraseMatch) -> bool:
    return not site.entry.site_findings.isdisjoint(state.entry.states)


def _supersede_earlier_state(
    words: list[str], state: PhraseMatch, earlier_matches: list[PhraseMatch]
) -> PhraseMatch | None:
    """Mark the state that `state` replaces as history, and return their site: "heart was normal, is now enlarged"."""
    if "now" not in words[max(state.start - 2, 0) : state.start]:
        return None
    earlier_state = next((match for match in reversed(earlier_matches) if match.findings), None)
    if not earlier_state or not earlier_state.site or not _can_describe(state, earlier_state.site):
        return None
    gap = words[max(earlier_state.end, earlier_state.site.end) : state.start]
    if not all(word in STOP_WORDS or word in _CONNECTIVES or word.endswith("ly") for word in gap):
        return None
    earlier_state.cue = create_cue(earlier_state.start, earlier_state.end, HISTORICAL)
    return earlier_state.site


def _find_following_site(words: list[str], state: PhraseMatch, later_matches: list[PhraseMatch]) -> PhraseMatch | None:
    """Return the site in "enlarged heart" or "collapse of the left lower lobe"."""
    for site in later_matches:
        if site.findings:
            break
        if _can_describe(state, site):
            modifiers = _strip_preposition(words[state.end : site.start])
            is_one_phrase = NOUN_PHRASE_BOUNDARIES.isdisjoint(modifiers) and VERBS.isdisjoint(modifiers)
            return site if is_one_phrase and len(modifiers) <= _MAX_MODIFIER_COUNT else None
        if site.role:
            break
    return None


def _strip_preposition(gap: list[str]) -> list[str]:
    """Remove the words that link a state to the noun phrase of its site: "of", "is seen in"."""
    if not gap:
        return gap
    if gap[0] == "of" or gap[:3] in _ATTRIBUTE_PREFIXES:
        indices = [index for index, word in enumerate(gap) if word == "of"]
        preposition_index = indices[0] if _PARTITIVES.isdisjoint(gap) else indices[-1]
        return gap[preposition_index + 1 :]
    predicate = _LOCATIVE_PREDICATE.match(" ".join(gap))
    return gap[len(predicate[0].split()) :] if predicate else gap


def _find_preceding_site(
    words: list[str], state: PhraseMatch, earlier_matches: list[PhraseMatch]
) -> PhraseMatch | None:
    """Return the site in "the heart and the hila are enlarged"."""
    for match in reversed(earlier_matches):
        if _can_describe(state, match):
            return match if _is_subject_of_state(words, match, state) else None
        if match.findings:
            break
        if match.role in ("terminator", "adjunct", "clause_opener") and words[match.start] not in _CONNECTIVES:
            return _find_site_of_size(words, state, earlier_matches)
    return None


def _find_site_of_size(words: list[str], state: PhraseMatch, earlier_matches: list[PhraseMatch]) -> PhraseMatch | None:
    """Return the site in "heart with increased transverse diameter"."""
    attribute = [word for word in words[state.end : state.end + 3] if word not in _SIZE_MODIFIERS]
    if len(earlier_matches) < 2 or _SIZE_NOUNS.isdisjoint(attribute[:1]) or "of" in attribute:
        return None
    site = earlier_matches[-2]
    return site if _can_describe(state, site) and words[site.end] == "with" else None


def _is_subject_of_state(words: list[str], site: PhraseMatch, state: PhraseMatch) -> bool:
    gap = words[site.end : state.start]
    if len(gap) > _MAX_DISTANCE:
        return False
    if not _SEPARATING_WORDS.isdisjoint(gap):
        # A prepositional phrase may modify the subject: "the pleura along the chest wall is thickened".
        is_postmodified = site.start <= 2 and gap[0] in _POSTMODIFIER_PREPOSITIONS
        if not is_postmodified or LINKING_VERBS.isdisjoint(gap[-2:]) or not _SEPARATING_WORDS.isdisjoint(gap[1:]):
            return False
    next_word = words[state.end] if state.end < len(words) else ","
    if _CONNECTIVES.isdisjoint(gap):
        is_predicate = not gap or not VERBS.isdisjoint(gap)
        if is_predicate and words[state.start] != "large":
            return True
    elif _has_other_subject(gap):
        return False
    elif next_word in _LOCATIVE_PREPOSITIONS and words[state.end + 1 : state.end + 2] != ["size"]:
        return False  # "pleural spaces are clear, air under the diaphragm"
    # Before a noun, the state describes that noun: "heart stable, large effusion".
    return next_word in _PREDICATE_ENDS


def _has_other_subject(gap: list[str]) -> bool:
    """Return whether a new clause starts at the last connective: "the heart is stable and the hila are enlarged"."""
    index = len(gap) - 1
    while gap[index] not in _CONNECTIVES:
        index -= 1
    before, after = gap[:index], gap[index + 1 :]
    is_coordinated_subject = (
        gap[index] == "and" and VERBS.isdisjoint(before) and "stable" not in before and "is" not in after
    )
    if is_coordinated_subject:
        return False
    return not all(word in _PREDICATE_WORDS or word.endswith("ly") for word in after)
