"""Helpers that return the labels of report texts, for the labeler's tests."""

from importlib.util import find_spec

import pytest

from hilum.labeler.batching import get_labeler
from hilum.labeler.evidence import list_mentions
from hilum.labeler.vocabulary import load_vocabulary

CHEST_VOCABULARY = load_vocabulary()

requires_spacy = pytest.mark.skipif(not find_spec("en_core_web_sm"), reason="spaCy's English model is not installed")


def compute_labels(text, method="scope"):
    """Return the value of each label column, including Normal."""
    labeler = get_labeler(CHEST_VOCABULARY, method)
    flags, _ = labeler.analyze_report(text)
    return dict(zip(CHEST_VOCABULARY.label_names, labeler.compute_labels(flags), strict=True))


def compute_finding_labels(text, method="scope"):
    """Return the label of each finding that is not blank."""
    labels = compute_labels(text, method)
    return {name: value for name, value in labels.items() if value is not None and name != "Normal"}


def find_mentions(text):
    _, evidence = get_labeler(CHEST_VOCABULARY, "scope").analyze_report(text)
    return list_mentions(evidence)


def get_labels_by_id(result):
    """Return, for each report of a `hilum.label` result, the label of each finding that is not blank."""
    frame = result.to_frame().drop(columns="Normal")
    return {report_id: row.dropna().to_dict() for report_id, row in frame.set_index(frame.columns[0]).iterrows()}
