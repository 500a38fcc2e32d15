"""The rules that both methods apply after the cues are assigned, with their order and their trigger words."""

from collections.abc import Callable, Mapping
from functools import partial

from hilum.labeler.assertion import hedges, history, mimics, predicates, pronouns
from hilum.labeler.assertion.clauses import PURPOSE_WORDS, RESOLUTION_WORDS
from hilum.labeler.cues import CHANGE_PREDICATES, NEGATED, PROCEDURE_NOUNS, RESOLUTION_NOUNS, TREATMENT_PARTICIPLES
from hilum.labeler.lexicon import LexiconEntry, PhraseMatch
from hilum.labeler.tokenizer import Phrase, stem_token
from hilum.labeler.vocabulary import Vocabulary

# A rule takes a sentence's stems and matches, and updates the cues of its findings.
Rule = Callable[[list[str], list[PhraseMatch]], None]

_CONTRAST_ADVERBS = {"merely", "only", "just", "simply", "actually", "fact", "really"}
# Each rule runs, in this order, on the sentences that contain one of its trigger words.
_TRIGGER_WORDS: dict[Rule, frozenset[str]] = {
    predicates.apply_negated_change: CHANGE_PREDICATES | {"excluded", "ruled"},
    predicates.apply_negated_resolution: RESOLUTION_NOUNS,
    predicates.apply_contrasting_view: frozenset({"but"}),
    predicates.apply_past_absence: frozenset({"not", "absent"}),
    predicates.apply_partial_resolution: RESOLUTION_WORDS,
    mimics.apply_resemblance: frozenset({"like"}),
    pronouns.apply_resolved_antecedent: RESOLUTION_WORDS,
    history.apply_surgical_history: PROCEDURE_NOUNS | TREATMENT_PARTICIPLES | PURPOSE_WORDS | {"because"},
    history.apply_past_episodes: history.PAST_TIME_WORDS | {"post", "sequela", "sequelae", "residua", "after", "had"},
    predicates.apply_ellipsis: frozenset({"right", "one"}),
    hedges.apply_modal_verbs: hedges.MODAL_VERBS | {"would"},
    mimics.apply_reidentification: mimics.PROVISIONAL_WORDS | _CONTRAST_ADVERBS,
    hedges.apply_too_construction: frozenset({"too"}),
    hedges.apply_alternatives: frozenset({"or"}),
    hedges.apply_preference: frozenset({"over", "than"}),
}
# The only rules that can change a negated finding.
_NEGATION_RULES = frozenset(
    {
        predicates.apply_negated_change,
        predicates.apply_negated_resolution,
        predicates.apply_contrasting_view,
        predicates.apply_past_absence,
        predicates.apply_partial_resolution,
        predicates.apply_ellipsis,
        hedges.apply_preference,
    }
)


class RuleSet:
    """The rules, including those whose trigger words depend on the vocabulary.

    Args:
        lexicon: The lexicon of `vocabulary`.
        vocabulary: The findings, and the sites outside their organ.

    Attributes:
        trigger_masks: For each trigger word, a bit mask of the rules that it triggers.
    """

    def __init__(self, lexicon: Mapping[Phrase, LexiconEntry], vocabulary: Vocabulary) -> None:
        mimic_words = frozenset(
            phrase[-1] for phrase, entry in lexicon.items() if entry.mimicked_findings or entry.role == "artifact"
        )
        outside_sites = frozenset(map(stem_token, vocabulary.outside))
        apply_outside_sites = partial(mimics.apply_outside_sites, outside_sites, frozenset(vocabulary.finding_names))
        rules = dict(_TRIGGER_WORDS)
        rules[mimics.apply_mimics] = mimic_words
        rules[apply_outside_sites] = outside_sites
        self.trigger_masks: dict[str, int] = {}
        self._rules_by_bit: dict[int, Rule] = {}
        self._negation_mask = 0
        for index, (rule, trigger_words) in enumerate(rules.items()):
            bit = 1 << index
            self._rules_by_bit[bit] = rule
            if rule in _NEGATION_RULES:
                self._negation_mask |= bit
            for word in trigger_words:
                self.trigger_masks[word] = self.trigger_masks.get(word, 0) | bit

    def apply_rules(
        self, rule_mask: int, words: list[str], matches: list[PhraseMatch], findings: list[PhraseMatch]
    ) -> None:
        """Run the rules in `rule_mask` on a sentence. `findings` are the `matches` that name a finding."""
        for finding in findings:
            if not finding.cue or finding.cue.status != NEGATED:
                break
        else:
            rule_mask &= self._negation_mask
        while rule_mask:
            lowest_bit = rule_mask & -rule_mask
            self._rules_by_bit[lowest_bit](words, matches)
            rule_mask ^= lowest_bit
