"""Synthetic, model-labelled sentences for each grammatical construction that the labeler's rules cover."""

import pytest
from support.report_labels import compute_labels, find_mentions, requires_spacy

from hilum.labeler.spelling import is_contraction, is_one_edit_apart

# For each construction: a text, a finding and its expected label.
CONSTRUCTIONS = {
    "negation ends at the main verb": [
        ("Supine view without a lateral shows bibasal consolidation.", "Consolidation", 1),
        ("A man with no cardiac disease now has edema.", "Edema", 1),
        ("Chest film without old studies identifies a nodule.", "Nodule", 1),
        ("Radiograph without a grid suggests pneumonia.", "Pneumonia", -1),
        ("Removal of the tube has been followed by a small pneumothorax.", "Pneumothorax", 1),
        ("No air bronchogram within a dense consolidation.", "Consolidation", 1),
        ("No view shows a pneumothorax.", "Pneumothorax", 0),
        ("Lungs without opacity to suggest pneumonia.", "Pneumonia", 0),
        ("There is not identified consolidation.", "Consolidation", 0),
        ("The patient has not developed a pneumothorax.", "Pneumothorax", 0),
        ("Not documented parenchymal consolidation.", "Consolidation", 0),
    ],
    "negated change": [
        ("Neither the edema nor the pneumothorax has improved.", "Edema", 1),
        ("None of the nodules has grown.", "Nodule", 1),
        ("No evidence of clearing of the consolidation.", "Consolidation", 1),
        ("The edema has cleared only in part.", "Edema", 1),
        ("Small effusions, not present in March.", "Effusion", 1),
        ("Neither edema nor pneumothorax is seen.", "Edema", 0),
        ("The heart was enlarged but is now normal.", "Cardiomegaly", 0),
    ],
    "ellipsis and pronouns": [
        ("No effusion on the right; small on the left.", "Effusion", 1),
        ("No effusion on the right, and none on the left.", "Effusion", 0),
        ("Regarding the left effusion. It has resolved.", "Effusion", 0),
        ("Possible nodule. This is a nipple shadow.", "Nodule", 0),
        ("Left effusion and an apical line. This is a skin fold.", "Effusion", 1),
    ],
    "mimics": [
        ("The scapular border simulates a pneumothorax.", "Pneumothorax", 0),
        ("The apparent nodule is a nipple shadow.", "Nodule", 0),
        ("The presumed pneumothorax is a bulla.", "Pneumothorax", 0),
        ("The apparent mass is the tortuous aorta.", "Mass", 0),
        ("The suspected mass is the same size.", "Mass", -1),
        ("Pneumonia mimicking a mass.", "Pneumonia", 1),
        ("The pneumothorax is partly obscured by a skin fold.", "Pneumothorax", 1),
        ("Lungs are clear. Mass in the left breast.", "Mass", None),
    ],
    "history": [
        ("Pneumonectomy for a large tumour.", "Mass", None),
        ("Changes of fundoplication for hiatal hernia.", "Hernia", None),
        ("Clips from a diaphragmatic hernia repair.", "Hernia", None),
        ("Opacity compatible with the clinical diagnosis of pneumonia.", "Pneumonia", 1),
        ("Scarring from previous pneumonia.", "Pneumonia", None),
        ("Status post lobectomy with a new hilar mass.", "Mass", 1),
        ("Lobectomy is planned for the mass.", "Mass", 1),
        ("Recurrent hiatal hernia after repair.", "Hernia", 1),
    ],
    "poor visibility": [
        ("The known nodule is not well visualised today.", "Nodule", -1),
        ("The pneumothorax is not as well seen.", "Pneumothorax", -1),
        ("The nodule is not seen on the frontal view but is visible on the lateral.", "Nodule", 1),
        ("The medial border of the mass is not well seen.", "Mass", 1),
        ("The heart border is not well seen owing to consolidation.", "Consolidation", 1),
    ],
    "hedges": [
        ("The pattern favours atelectasis over consolidation.", "Consolidation", -1),
        ("Trace pneumothorax, if any.", "Pneumothorax", -1),
        ("Atelectasis or pneumonia at the left base.", "Pneumonia", -1),
        ("The opacity may partly reflect atelectasis.", "Atelectasis", -1),
        ("No hint of consolidation.", "Consolidation", 0),
        ("The effusion may be loculated.", "Effusion", 1),
    ],
    "abbreviations and typing errors": [
        ("Left lower zone haziness s/o consolidation.", "Consolidation", -1),
        ("Basal opacity, f/s/o left effusion.", "Effusion", -1),
        ("K/c/o emphysema. Lungs are clear.", "Emphysema", None),
        ("Cardia appears mildly enlarged.", "Cardiomegaly", 1),
        ("Sm L pl eff, decr.", "Effusion", 1),
        ("no effusion period cardio megaly period", "Cardiomegaly", 1),
        ("Heart enlgd.", "Cardiomegaly", 1),
        ("Right pnuemothorax.", "Pneumothorax", 1),
    ],
    "measurements": [
        ("A 45 mm spiculated lesion in the left upper lobe.", "Mass", 1),
        ("A 9 mm spiculated lesion in the left upper lobe.", "Nodule", 1),
        ("A 9 mm spiculated lesion in the left upper lobe.", "Mass", None),
        ("Lungs are clear. CTR 17/30.", "Cardiomegaly", 1),
        ("Cardiothoracic ratio is 0.45.", "Cardiomegaly", 0),
    ],
    "sites and states": [
        ("Heart with increased transverse diameter.", "Cardiomegaly", 1),
        ("Stable heart with increased size of the effusion.", "Cardiomegaly", None),
        ("The pleural sinuses contain no fluid.", "Effusion", 0),
    ],
    "addenda": [
        ("IMPRESSION: Left nodule.\nADDENDUM: There is no nodule.", "Nodule", 0),
        ("IMPRESSION: Left nodule.\nADDENDUM: This is a nipple shadow.", "Nodule", 0),
        ("IMPRESSION: Left nodule.\nADDENDUM: No other nodule.", "Nodule", 1),
        ("IMPRESSION: Left effusion.\nADDENDUM: No right effusion.", "Effusion", 1),
        ("IMPRESSION: No pneumothorax.\nCORRECTION: Small pneumothorax.", "Pneumothorax", 1),
        ("ADDENDUM: No effusion.\nORIGINAL REPORT\nIMPRESSION: Effusion.", "Effusion", 0),
        ("Prelim: edema.\nFinal report: No edema.", "Edema", 0),
    ],
    "damaged headings": [
        ("ISTORY: effusion\nFINDINGS: Clear lungs.", "Effusion", None),
        ("H I S T O R Y: effusion\nFINDINGS: Clear lungs.", "Effusion", None),
        ("[INDICATION] effusion [FINDINGS] Clear lungs.", "Effusion", None),
        ("Indication / effusion\nFindings / Clear lungs.", "Effusion", None),
        ("INDICATION fall FINDINGS there is an effusion IMPRESSION as above", "Effusion", 1),
        ("Hx: fever. Lungs clear.", "Normal", 1),
        ("HISTORY... edema\nFINDINGS... clear lungs", "Edema", None),
        ("CLINICAL DETAILS fall REPORT bilateral effusions", "Effusion", 1),
        ("Comparison:CT 2020Findings:Basal fibrosis.", "Fibrosis", 1),
        ("INDICATION, effusion. FINDINGS, no effusion.", "Effusion", 0),
        ("Why ordered: effusion\nFINDINGS: Clear lungs.", "Effusion", None),
        ("CHEST: Left effusion.\nFINDINGS: Normal heart.", "Effusion", 1),
        ("HISTORY: Fall FINDINGS Left effusion", "Effusion", 1),
    ],
}
SCOPE_ONLY = {"ellipsis and pronouns", "negation ends at the main verb"}


def label_cases(cases, method):
    return [(text, finding, compute_labels(text, method)[finding]) for text, finding, _ in cases]


@pytest.mark.parametrize("construction", CONSTRUCTIONS)
def test_scope_method_labels_construction(construction):
    assert label_cases(CONSTRUCTIONS[construction], "scope") == CONSTRUCTIONS[construction]


@requires_spacy
@pytest.mark.parametrize("construction", [name for name in CONSTRUCTIONS if name not in SCOPE_ONLY])
def test_syntax_method_labels_construction(construction):
    assert label_cases(CONSTRUCTIONS[construction], "syntax") == CONSTRUCTIONS[construction]


def test_superseded_mention_keeps_its_offsets():
    text = "FINDINGS: Left effusion.\nADDENDUM: No effusion."
    assert [
        (text[mention.start : mention.end], mention.status, mention.section) for mention in find_mentions(text)
    ] == [
        ("effusion", "superseded", "findings"),
        ("effusion", "negated", "addendum"),
    ]


@pytest.mark.parametrize(
    ("token", "expected"),
    [("efusion", True), ("effusoin", True), ("effusiom", True), ("effusionn", True), ("infusion", False)],
)
def test_is_one_edit_apart(token, expected):
    assert is_one_edit_apart(token, "effusion") is expected


@pytest.mark.parametrize(("token", "expected"), [("enlgd", True), ("nlrgd", False), ("englrd", False)])
def test_contraction_keeps_the_first_letter_and_the_order(token, expected):
    assert is_contraction(token, "enlarged") is expected
