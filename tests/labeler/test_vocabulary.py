"""Custom vocabularies, and the concept ids of the chest vocabulary."""

import re

import pytest

import hilum
from hilum.labeler.vocabulary import load_vocabulary

KNEE_VOCABULARY = """
[findings.Meniscal_Tear]
concept = "local-1"
terms = ["(meniscal|meniscus) tear"]
sites = ["meniscus", "menisci"]
abnormal = ["torn"]
normal = ["intact"]

[findings."Baker's cyst"]
terms = ["(baker's|popliteal) cyst"]

[others.Oedema]
terms = ["oedema"]
"""


def test_toml_vocabulary_labels_another_organ(tmp_path):
    (tmp_path / "knee.toml").write_text(KNEE_VOCABULARY)
    texts = [
        "The medial meniscus is torn. No Baker cyst.",
        "Menisci are intact.",
        "No meniscal tears. Edema.",
        "Lipoma.",
    ]
    result = hilum.label(texts, vocabulary=tmp_path / "knee.toml")
    assert result.to_frame().fillna(9).to_dict("list") == {
        "report_id": ["0", "1", "2", "3"],
        "Meniscal_Tear": [1, 0, 0, 9],
        "Baker's cyst": [0, 9, 9, 9],
        "Normal": [0, 1, 0, 9],
    }
    assert result.mentions().concept[0] == "local-1"


def test_table_vocabulary_is_refused_for_reports_that_never_use_it(tmp_path):
    (tmp_path / "terms.csv").write_text("Finding,Term\nBleed,haemorrhage\nBleed,haematoma\n")
    assert hilum.label(["Possible hematoma"], vocabulary=tmp_path / "terms.csv").to_frame().Bleed.item() == -1
    (tmp_path / "a.csv").write_text("text\nNo effusion.\nNormal chest.")
    with pytest.raises(hilum.Refusal, match="matches only 0 of 2"):
        hilum.label(tmp_path / "a.csv", vocabulary=tmp_path / "terms.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("findings = [", "cannot read the vocabulary"),
        ("", "no findings"),
        ('findings = ["tear"]', "as a table"),
        ('[findings.Tear]\nterm = ["tear"]', "Did you mean 'terms'"),
        ('[findings.Tear]\nterms = "tear"', "must be a list"),
        ('[findings.Tear]\nterms = [""]', "none empty"),
        ('[findings.Tear]\nsites = ["meniscus"]', "incomplete"),
        ('[findings.normal]\nterms = ["tear"]', "is taken"),
        (f'[findings.Tear]\nterms = ["{"(a|b) " * 40}"]', "fewer alternatives"),
    ],
)
def test_invalid_vocabulary_is_refused(tmp_path, content, message):
    (tmp_path / "custom.toml").write_text(content)
    with pytest.raises(hilum.Refusal, match=rf"custom\.toml.*{message}"):
        hilum.label(["Tear."], vocabulary=tmp_path / "custom.toml")


def test_the_chest_vocabulary_has_14_findings_with_concept_ids():
    concepts = {finding.concept for finding in load_vocabulary().findings}
    assert len(concepts) == 14
    assert all(re.fullmatch(r"C\d{7}", concept) for concept in concepts)


def test_chest_concept_ids_are_the_published_ones(shared):
    published_ids = (shared / "reports" / "umls-cuis.txt").read_text().split()
    assert {finding.concept for finding in load_vocabulary().findings} <= set(published_ids)


def test_custom_vocabulary_has_mimics_measurements_and_neutral_words(tmp_path):
    path = tmp_path / "knee.toml"
    path.write_text(
        'neutral = "meniscus patella"\nspellcheck = "fracture"\noutside = "hip"\n'
        '[findings.Fracture]\nterms = ["fracture"]\nmimics = ["growth plate"]\n'
        '[findings.Cyst]\nterms = ["cyst"]\nmeasured = ["collection"]\nrange = [10, 100]\n'
    )
    expected = {
        "The fracture is a growth plate.": {"Fracture": 0, "Normal": 1},
        "Patella fractuer.": {"Fracture": 1, "Normal": 0},
        "A 2 cm collection.": {"Cyst": 1, "Normal": 0},
        "Cyst in the hip.": {},
        "The meniscus is normal.": {"Normal": 1},
        "The meniscus is normal. Loose body.": {},
    }
    frame = hilum.label(list(expected), vocabulary=path).to_frame().drop(columns="report_id")
    assert [row.dropna().to_dict() for _, row in frame.iterrows()] == list(expected.values())


def test_measured_terms_need_a_range(tmp_path):
    path = tmp_path / "knee.toml"
    path.write_text('[findings.Cyst]\nterms = ["cyst"]\nmeasured = ["collection"]\n')
    with pytest.raises(hilum.Refusal, match="`range`"):
        load_vocabulary(path)
