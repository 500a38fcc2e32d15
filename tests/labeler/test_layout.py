"""Sections, line wrapping, markup and checkboxes."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.report_labels import compute_finding_labels, find_mentions

import hilum
from hilum.labeler.layout.sections import split_sentences
from hilum.labeler.layout.unwrapping import unwrap_text
from hilum.labeler.pipeline import MAX_REPORT_LENGTH, ReportLabeler


@pytest.mark.parametrize(
    "text",
    [
        "HISTORY: Pneumonia.\nCOMPARISON: CT showing a mass.\nFINDINGS: Small effusion.",
        "Clinical indication: pneumonia Comparison: mass on CT Findings: small effusion",
        "INDICATION\nPneumonia\n\nFINDINGS\nSmall effusion",
        "Indication - pneumonia\nFindings - small effusion",
        "**Clinical details:** pneumonia\n**Report:** small effusion",
        "## History\nPneumonia\n## Findings\nSmall effusion",
        "REASON FOR EXAM: Pneumonia.\n\nKnown mass.\n\nFINDINGS: Small effusion.",
        "History: pneumonia.\nKnown mass.\n\nSmall effusion.",
        "History: pneumonia\nSmall effusion.",
        "History: pneumonia. There is a small effusion.",
        "FINDINGS:\nComparison: CT of a mass.\nPleura: Small effusion.\nIMPRESSION: As above.",
        "Comparison: none. Small effusion.",
        "INDICATION: Cough.\nKnown pneumonia.\nIMPRESSION: Small effusion.",
        "FINDINGS: Small effusion.\nRECOMMENDATION: CT of the mass.\nHISTORY: Pneumonia.",
        "history: pneumonia\rfindings: small effusion",
        "history: pneumonia findings: small effusion",
        "Small effusion is seen on this exam: it is new.",
        "RECOMMENDATION: CT of the mass.\nFINDINGS: Clear.\nIMPRESSION AND RECOMMENDATION: Small effusion.",
        "FINDINGS: Clear.\nRECOMMENDATION: None.\nADDENDUM 1 (2 March): Small effusion.",
        "Study reason: pneumonia.\nOrdering diagnosis: mass\nFINDINGS: Small effusion.",
        "INDICATION FOR THE STUDY: pneumonia\nFINDINGS: Small effusion.",
    ],
)
def test_context_sections_give_no_labels(text):
    assert compute_finding_labels(text) == {"Effusion": 1}


@pytest.mark.parametrize(
    "text",
    [
        "- No pneumothorax\n- Effusion",
        "* no pneumothorax\r\n* effusion",
        "1. No pneumothorax\n2. Effusion",
        "1.No pneumothorax 2.Effusion",
        "a) no pneumothorax\nb) effusion",
        "No pneumothorax\nEffusion on the left.",
        "no pneumothorax\neffusion",
        "NO PNEUMOTHORAX\nEFFUSION",
        "NO PNEUMOTHORAX\nEFFUSION ON THE LEFT SIDE IS UNCHANGED FROM THE EARLIER STUDY.",
        "No pneumothorax\n\neffusion",
        "Pneumothorax: No\nEffusion: Yes\nEdema:\nMass: n/a",
        "Pneumothorax:\n  None\nEffusion:\n  Moderate",
        "Pneumothorax: no\neffusion on the left",
        "No evidence of:\n- fracture\n- pneumothorax\n\nEffusion is present.",
        "<p><b>No</b>&nbsp;pneumothorax<br>Effusion</p>",
        r"FINDINGS:\nNo pneumothorax\.br\Effusion",
        "o No pneumothorax\no Effusion.",
        "No sign of a pneumo-\nthorax. Effusion.",
        "No pneumothorax Small effusion",
        "No right-\nsided pneumothorax. Effusion.",
        "NO FOCAL AIRSPACE OPACITY, DISPLACED FRACTURE, OR SIZEABLE\nPNEUMOTHORAX\nEFFUSION",
        "No pneumothorax.Effusion of 1.5 cm.",
        "No\u00a0pneumothorax. E\ufb00usion.",
    ],
)
def test_scope_ends_with_its_line_or_bullet(text):
    assert compute_finding_labels(text) == {"Pneumothorax": 0, "Effusion": 1}


REPORT = (
    "INDICATION: Cough and a history of pneumonia last year.\n"
    "FINDINGS: There is no focal airspace consolidation, sizeable pleural effusion, suspicious pulmonary nodule or "
    "visible pneumothorax. The cardiac silhouette is again moderately enlarged. The previously described edema has "
    "completely resolved. An underlying mass at the right hilum cannot be excluded. Mild pleural thickening."
)


@pytest.mark.parametrize("convert_case", [str, str.upper, str.lower])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n    "])
def test_labels_do_not_depend_on_the_wrap_width(convert_case, newline):
    expected = dict.fromkeys(["Consolidation", "Effusion", "Nodule", "Pneumothorax", "Edema"], 0)
    expected |= {"Cardiomegaly": 1, "Pleural_Thickening": 1, "Mass": -1}
    for width in range(25, 121):
        lines = [line for paragraph in convert_case(REPORT).split("\n") for line in textwrap.wrap(paragraph, width)]
        assert compute_finding_labels(newline.join(lines)) == expected, width


TOKENS = [
    *("no", "not", "effusion", "heart", "enlarged", "normal", "mass", "or", "and", "with", "possible", "resolved"),
    *("versus", "change", "FINDINGS:", "HISTORY:", "of", "the", "if", "none", ",", ".", ":", "?", "-", "(", ")", "/"),
    *("1.", "İ", "ﬁ", "😀", "[ ]", "[x]", "☐", "yes", "\x1b[1m", "_", "\n", "\r\n", "\t"),
]
TEXTS = st.lists(st.sampled_from(TOKENS) | st.text(max_size=3), max_size=30).map(" ".join)


@given(st.lists(TEXTS, min_size=3, max_size=4))
def test_sentences_partition_any_text_and_mention_offsets_match_it(texts):
    for text in texts:
        try:
            unwrapped_text = unwrap_text(text)
        except hilum.Unreadable:  # its checkboxes are ambiguous
            continue
        assert len(unwrapped_text) == len(text)
        assert "".join(split_sentences(unwrapped_text)) == unwrapped_text
        assert all(unwrapped_text[mention.start : mention.end] == mention.text for mention in find_mentions(text))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "empty"),
        (" \n.\n", "empty"),
        ("INDICATION: Cough. Pneumonia.\nFINDINGS:\nIMPRESSION:", "no findings or impression"),
        ("HISTORY: Pneumonia. Effusion.", "no findings or impression"),
        ("Kein Pneumothorax.", "not in English"),
        ("Intact menisci. No effusion in the knee.", "another organ"),
        ("No mass. " * (MAX_REPORT_LENGTH // 8), "longer than"),
        (None, "not text"),
        ("Pneumothorax [ ] Effusion [x] right", "which item each checkbox"),
    ],
    ids=range(9),
)
def test_unusable_report_fails_with_a_reason(text, reason):
    result = hilum.label({"bad": text, "good": "No effusion."})
    assert list(result.to_frame().report_id) == ["good"]
    assert reason in dict(result.failures)["bad"]


def test_exception_in_one_report_fails_only_that_report(monkeypatch):
    analyze_report = ReportLabeler.analyze_report

    def raise_unless_mass(labeler, text):
        return analyze_report(labeler, text) if "mass" in text else 1 / 0

    monkeypatch.setattr(ReportLabeler, "analyze_report", raise_unless_mass)
    result = hilum.label(["No effusion.", "No mass."])
    assert list(result.to_frame().report_id) == ["1"]
    assert result.failures == [("0", "cannot parse the report (division by zero)")]


@pytest.mark.parametrize(
    ("text", "mass_label"),
    [
        ("[ ] Mass\n[x] Effusion\n[ ] Pneumothorax", None),
        ("☐ Mass ☒ Effusion ☐ Pneumothorax", None),
        ("Mass ( )\r\nEffusion (X)", None),
        ("Mass: [ ]\nEffusion: [x]", None),
        ("[ ] Mass\n[ ] Pneumothorax\nSmall effusion.", None),
        ("Mass: [ ] yes [ ] no\nEffusion: [x] yes [ ] no", None),
        ("Findings: [ ] normal [x] effusion [x] mass", 1),
        ("[x] No mass [x] effusion [ ] pneumothorax", 0),
        ("Mass: [ ] yes [x] no\nEffusion: [x] yes [ ] no", 0),
        ("Mass [ ] yes [x] no\nEffusion [x] yes [ ] no", 0),
        ("Mass: yes [ ] no [x]\r\nEffusion: yes [x] no [ ]", 0),
        ("Mass Present [ ] Absent [x]\nEffusion Present [x] Absent [ ]", 0),
        ("Comparison: [ ]\nFindings: [] There is an effusion.", None),  # a template's unfilled fields
        ("Lungs: Right mass. [ ]\nPleura: Small effusion. [ ]", 1),
        ("INDICATION: [ ]\nCOMPARISON: [ ]\nFINDINGS: There is a [ ] cm mass. Small effusion.", 1),
        ("Patient [X]. Comparison: [ ]. Findings: Large mass. Impression: Effusion.", 1),
        ("Findings:\n[x] Effusion\nHistory: [ ]\nMass last year.", None),
        ("Mass [ ]\nPneumothorax [ ]\nSmall effusion.", None),
        ("[ ] Mass.\n[x] Effusion.", None),
        ("Mass\n[ ] Yes\n[x] No\nEffusion:\r\n[x] Yes\r\n[ ] No", 0),
        ("[x] Effusion\n[ ] Pneumothorax, or any sign of a\n    mass", None),
        ("The lungs are not effusion-free.", None),
        ("\x1b[1mNo\x1b[0m mass. Effusion.", 0),
        ("Mass-free lungs. Effusion in a pain-free patient.", 0),
        ("Effusion-free flowing. Lungs:\n-free of mass", 0),
        ("Diagnosis: mass\nFindings: Effusion.", None),
        ("Findings: Effusion.\nDiagnosis: mass", 1),
        ("Effusion.\nDiagnosis: mass", 1),
    ],
)
def test_checkboxes_escape_codes_and_referral_diagnoses_are_interpreted(text, mass_label):
    expected = {"Effusion": 1} if mass_label is None else {"Effusion": 1, "Mass": mass_label}
    assert compute_finding_labels(text) == expected
