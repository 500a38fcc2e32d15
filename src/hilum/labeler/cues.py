"""The assertion statuses, and the English cues and word classes of data/cues.toml. All words are stems."""

import sys
import tomllib
from pathlib import Path

from hilum.labeler.tokenizer import Phrase, expand_pattern, stem_token

# The statuses that give a label.
PRESENT = "present"
NEGATED = "negated"
UNCERTAIN = "uncertain"
# The statuses that give none.
HYPOTHETICAL = "hypothetical"
HISTORICAL = "historical"
FAMILY = "family"
ELSEWHERE = "elsewhere"
UNANSWERED = "unanswered"
SUPERSEDED = "superseded"

_TABLES = tomllib.loads((Path(__file__).parent / "data" / "cues.toml").read_text("utf-8"))


def _load_words(name: str, table_name: str = "words") -> frozenset[str]:
    return frozenset(map(stem_token, _TABLES[table_name][name].split()))


def _load_cues() -> dict[Phrase, tuple[str, str]]:
    cues: dict[Phrase, tuple[str, str]] = {}
    for table_name in (NEGATED, UNCERTAIN, HYPOTHETICAL, FAMILY, HISTORICAL, PRESENT, "structure"):
        status = "" if table_name == "structure" else table_name
        for role, patterns in _TABLES[table_name].items():
            cue = sys.intern(role), status
            for pattern in patterns:
                cues.update(dict.fromkeys(expand_pattern(pattern), cue))
    return cues


CUES = _load_cues()  # the role and the status of each phrase
ABBREVIATIONS = {abbreviation: stem_token(word) for abbreviation, word in _TABLES["abbreviations"].items()}
NORMALITY_WORDS = {name: _load_words(name, "normality") for name in _TABLES["normality"]}

VERBS = _load_words("verbs")
SINGULAR_VERBS = _load_words("singular_verbs")
AUXILIARIES = _load_words("auxiliaries")
REPORTING_VERBS = _load_words("reporting_verbs")
LINKING_VERBS = _load_words("linking_verbs")
NONFINITE_MARKERS = _load_words("nonfinite_markers")
ADVERBS = _load_words("adverbs")

STRONG_MODIFIERS = _load_words("strong_modifiers")
WEAK_MODIFIERS = _load_words("weak_modifiers")
DEGREE_MODIFIERS = _load_words("degree_modifiers")
MODIFIERS = STRONG_MODIFIERS | WEAK_MODIFIERS | DEGREE_MODIFIERS | _load_words("other_modifiers")
DEFINITE_DETERMINERS = _load_words("definite_determiners")
PREPOSITIONS = _load_words("prepositions")
LOCATIVE_PREPOSITIONS = _load_words("locative_prepositions")
STOP_WORDS = _load_words("stop_words")

EVIDENCE_NOUNS = _load_words("evidence_nouns")
CHANGE_PREDICATES = _load_words("change_predicates")
RESOLUTION_NOUNS = _load_words("resolution_nouns")
HEDGE_WORDS = _load_words("hedge_words")
PREFERENCE_WORDS = _load_words("preference_words")
PROCEDURE_NOUNS = _load_words("procedure_nouns")
TREATMENT_PARTICIPLES = _load_words("treatment_participles")
PLANNING_WORDS = _load_words("planning_words")
PAST_ADJECTIVES = _load_words("past_adjectives")
PERSISTENCE_WORDS = _load_words("persistence_words")
NORMAL_WORDS = _load_words("normal_words")
FOREIGN_WORDS = _load_words("foreign_words")

CONDITIONALS = frozenset({"if", "unless", "should"})  # their scope ends at the next comma
NOUN_PHRASE_BOUNDARIES = (
    PREPOSITIONS | {*",:;)?-/", "and", "or", "but"} | {"given", "present", "here", "seen", "compared", "identified"}
)
