"""The Normal label: 1 only if every sentence is understood as normal or neutral."""

import pytest
from support.report_labels import CHEST_VOCABULARY, compute_labels

from hilum.labeler.pipeline import ReportLabeler


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The lungs are clear. No effusion.", 1),
        ("No acute cardiopulmonary abnormality.", 1),
        ("INDICATION: Pneumonia.\nFINDINGS: Normal chest.", 1),
        ("Clear lungs. Old rib fracture.", 0),
        ("No effusion. A pacemaker is in place.", 0),
        ("No effusion. Lung volumes are low.", 0),
        ("No effusion. Possible pneumonia.", 0),
        ("The chest is as before.", None),
    ],
)
def test_normal_is_0_with_any_abnormality(text, expected):
    assert compute_labels(text)["Normal"] == expected


@pytest.mark.parametrize(
    "sentence",
    [
        "A battery lies in the stomach.",
        "The left humeral head is out of joint.",
        "White-out of the right lung.",
        "Tiny pleurl effusoin.",
        "No new nodules.",
        "Stable chest.",
        "The trachea is not central.",
        "The heart is on the right.",
        "No pneumothorax, bullet in the axilla.",
        "No movement of swallowed coin or pneumothorax.",
        "Dr Smith notes a coin.",
        "\nRECOMMENDATION: CT for the hilar mass.",
        "\nADDENDUM: Bullet in the axilla.",
    ],
)
def test_normal_is_not_1_with_a_sentence_that_is_abnormal_or_not_understood(sentence):
    assert compute_labels(f"The lungs are clear. {sentence}")["Normal"] != 1


@pytest.mark.parametrize(
    "sentence",
    [
        "Heart, mediastinum and pleura are unremarkable for age.",
        "No focal consolidation, effusion or pneumothorax.",
        "PA and lateral views were obtained.",
        "No abnormality of the heart or mediastinum is identified.",
        "Discussed with the ward team.",
        "Signed: M. Rossi",
    ],
)
def test_normal_is_1_with_a_normal_or_neutral_sentence(sentence):
    assert compute_labels(f"The lungs are clear. {sentence}")["Normal"] == 1


@pytest.mark.parametrize(
    "text",
    ["Normal abdomen.", "The shoulder is unremarkable. No fracture.", "Normal cervical spine."],
)
def test_normal_is_blank_for_a_report_about_another_body_part(text):
    assert compute_labels(text)["Normal"] is None


def test_normal_does_not_depend_on_the_sentence_cache():
    labeler = ReportLabeler(CHEST_VOCABULARY)
    for text, expected in [
        ("Left effusion. Normal heart. Swallowed coin.", 0),
        ("Clear lungs. Normal heart. Swallowed coin.", None),
        ("Clear lungs. Normal heart. ", 1),
    ]:
        flags, _ = labeler.analyze_report(text)
        assert labeler.compute_labels(flags)[-1] == expected, text
