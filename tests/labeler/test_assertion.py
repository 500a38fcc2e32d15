"""The assertion status of findings in synthetic, model-labelled sentences."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.report_labels import compute_finding_labels, requires_spacy

import hilum

# A text, then each finding that it names. Findings that are not listed must stay blank.
BOTH_METHODS = """
No focal mass => Mass 0
The drain does not cross the pneumothorax => Pneumothorax 1
No increase in the edema => Edema 1
No interval change in small left effusion => Effusion 1
No significant increase or decrease in the effusion => Effusion 1
Without significant interval change of basal atelectasis => Atelectasis 1
No cavitation within the mass => Mass 1
No improvement in pneumonia and no pneumothorax => Pneumonia 1, Pneumothorax 0
The effusion has not resolved => Effusion 1
The effusion has not changed => Effusion 1
The nodule is not calcified => Nodule 1
Partial resolution of pneumonia => Pneumonia 1
A nodule that was not seen on the prior study => Nodule 1
No pneumothorax following drainage of the effusion => Pneumothorax 0, Effusion 1
No degenerative changes, effusion or pneumothorax => Effusion 0, Pneumothorax 0
No right- or left-sided effusion => Effusion 0
No collapse or consolidation => Atelectasis 0, Consolidation 0
No enlargement of the nodule => Nodule 1
No mediastinal shift due to effusion => Effusion 1
CT without contrast shows a 2 cm mass => Mass 1
No prior films are available to compare the effusion => Effusion 1
Recommend CT to evaluate the nodule => Nodule 1
Should pneumonia develop, repeat the film =>
Nothing to suggest pneumonia => Pneumonia 0
A small effusion is difficult to exclude => Effusion -1
It is difficult to exclude a small effusion => Effusion -1
Linear atelectasis versus scarring => Atelectasis 1
No sign of edema sizeable effusion or consolidation => Edema 0, Effusion 0, Consolidation 0
No focal edema, large effusion, nodule, or mass is seen => Edema 0, Effusion 0, Nodule 0, Mass 0
No consolidation, effusion, pneumothorax => Consolidation 0, Effusion 0, Pneumothorax 0
No consolidation in the left base or effusion => Consolidation 0, Effusion 0
Lungs are clear of infiltrates and nodules => Infiltration 0, Nodule 0
Neither edema nor effusion is present => Edema 0, Effusion 0
No opacity in the lungs to suggest pneumonia => Pneumonia 0
No findings concerning for pneumonia => Pneumonia 0
No evidence of the previously described pneumothorax => Pneumothorax 0
Study is negative for effusion => Effusion 0
The infiltrate has cleared => Infiltration 0
The left effusion has completely resolved => Effusion 0
Interval resolution of the edema => Edema 0
Resolved pneumonia => Pneumonia 0
The pneumothorax is no longer visible => Pneumothorax 0
Effusion and pneumothorax are absent => Effusion 0, Pneumothorax 0
Pneumothorax has been ruled out => Pneumothorax 0
The film doesn't show a pneumothorax => Pneumothorax 0
Cardiomegaly w/o edema => Cardiomegaly 1, Edema 0
Atelectasis rather than pneumonia => Atelectasis 1, Pneumonia 0
Cannot rule out a nodule => Nodule -1
Can't exclude a small effusion => Effusion -1
Pneumonia cannot be entirely excluded => Pneumonia -1
A small pneumothorax is not excluded => Pneumothorax -1
Opacity may represent atelectasis or pneumonia => Atelectasis -1, Pneumonia -1
Atelectasis versus pneumonia => Atelectasis -1, Pneumonia -1
Atelectasis vs. pneumonia => Atelectasis -1, Pneumonia -1
Basal opacity, suspicious for pneumonia => Pneumonia -1
Consolidation concerning for pneumonia => Consolidation 1, Pneumonia -1
Pneumonia is suspected => Pneumonia -1
No pneumonia is suspected => Pneumonia 0
A small effusion may be present => Effusion -1
Effusion, possibly from heart failure => Effusion 1
Opacity consistent with pneumonia => Pneumonia 1
Probable pneumonia => Pneumonia 1
A 6 mm nodular opacity => Nodule -1
No pneumothorax but a small effusion => Pneumothorax 0, Effusion 1
No pneumothorax; effusion persists => Pneumothorax 0, Effusion 1
No pneumothorax, small left effusion => Pneumothorax 0, Effusion 1
No pneumothorax, mild atelectasis or scarring => Pneumothorax 0, Atelectasis 1
No pneumothorax and the effusion is stable => Pneumothorax 0, Effusion 1
No pneumothorax and there is atelectasis => Pneumothorax 0, Atelectasis 1
No effusion, possible pneumonia => Effusion 0, Pneumonia -1
No effusion, pneumonia cannot be excluded => Effusion 0, Pneumonia -1
Possible pneumonia with small effusion => Pneumonia -1, Effusion 1
Stable cardiomegaly, pneumothorax not seen => Cardiomegaly 1, Pneumothorax 0
Cardiomegaly is stable and the effusions have resolved => Cardiomegaly 1, Effusion 0
Edema has resolved with residual effusion => Edema 0, Effusion 1
No abnormality other than a hiatal hernia => Hernia 1
The effusion persists and the drain has been removed => Effusion 1
Her mother had emphysema =>
Her sister's emphysema was noted =>
Family history of pulmonary fibrosis =>
History of pneumonia =>
If pneumonia is suspected, obtain a CT =>
If there is concern for pneumothorax, repeat the film =>
CT is advised to exclude a mass =>
Overlying ribs could obscure a small nodule =>
The patient is at risk for pneumonia =>
The heart is mildly enlarged => Cardiomegaly 1
The heart is not enlarged => Cardiomegaly 0
Heart size is within normal limits => Cardiomegaly 0
No enlargement of the cardiac silhouette => Cardiomegaly 0
The heart may be enlarged => Cardiomegaly -1
The heart and mediastinum are enlarged => Cardiomegaly 1
The heart is stable and mildly enlarged => Cardiomegaly 1
The heart is stable and the hila are enlarged =>
Normal heart size with enlarged pulmonary arteries => Cardiomegaly 0
A large effusion obscures the heart => Effusion 1
Collapse of the left lower lobe => Atelectasis 1
The pleura is thickened => Pleural_Thickening 1
Pulmonary oedema and a hiatus hernia => Edema 1, Hernia 1
No PTX, small RLL PNA => Pneumothorax 0, Pneumonia 1
Small hydropneumothorax => Effusion 1, Pneumothorax 1
No pleural or pericardial effusion => Effusion 0
Pericardial effusion, subcutaneous emphysema and cystic fibrosis with mass effect =>
Pneumothorax: none => Pneumothorax 0
Pneumothorax - no => Pneumothorax 0
Pneumothorax? No => Pneumothorax 0
Mass or nodule: not seen => Mass 0, Nodule 0
Effusion: small, on the left => Effusion 1
Effusion: no change => Effusion 1
Effusion: no large effusion => Effusion 0
Pneumonia: possible => Pneumonia -1
Heart: enlarged => Cardiomegaly 1
Cardiomegaly - no effusion => Cardiomegaly 1, Effusion 0
No pneumothorax, large effusion => Pneumothorax 0, Effusion 1
No pneumothorax, residual effusion, mild edema => Pneumothorax 0, Effusion 1, Edema 1
No edema, dense consolidation at the left base => Edema 0, Consolidation 1
No consolidation, large effusion or pneumothorax => Consolidation 0, Effusion 0, Pneumothorax 0
No consolidation, large effusion, pneumothorax => Consolidation 0, Effusion 0, Pneumothorax 0
No consolidation, pneumothorax, large effusion => Consolidation 0, Effusion 0, Pneumothorax 0
No worsening edema or pneumothorax => Edema 1, Pneumothorax 0
No new or worsening consolidation => Consolidation 0
No loculation of right effusion => Effusion 1
No acute process superimposed on chronic fibrosis => Fibrosis 1
After removal of the drain a small pneumothorax is seen => Pneumothorax 1
Without a lateral view a small effusion cannot be excluded => Effusion -1
Without a fracture or a pneumothorax => Pneumothorax 0
Because of the large effusion the heart border is not seen => Effusion 1
Effusion obscures the heart, which cannot be assessed => Effusion 1
Cardiomegaly cannot be assessed on this projection =>
Absent lung markings at the apex consistent with pneumothorax => Pneumothorax 1
Pneumothorax resolved following drain insertion => Pneumothorax 0
Resolution of pneumothorax and increase in effusion => Pneumothorax 0, Effusion 1
The effusion has been drained completely => Effusion 0
The nodule has been resected => Nodule 0
The nodule is indeterminate => Nodule 1
I am not convinced there is a pneumothorax => Pneumothorax -1
I wonder about a nodule at the apex => Nodule -1
Underlying consolidation is not excludable => Consolidation -1
Pneumonia is less likely but not excluded => Pneumonia -1
In the right clinical setting this is compatible with pneumonia => Pneumonia -1
Atelectasis is favoured over pneumonia => Atelectasis 1, Pneumonia -1
Opacity c/f pneumonia => Pneumonia -1
Opacities most suggestive of edema => Edema 1
No opacity strongly suggestive of pneumonia => Pneumonia 0
No def. pneumothorax or sig. effusion => Pneumothorax 0, Effusion 0
No evid. of pneumonia => Pneumonia 0
Brother treated for pneumonia last week =>
Compared with the prior study, which showed a pneumothorax =>
Heart is stable but enlarged => Cardiomegaly 1
Heart is stable but the hila are enlarged =>
Low volumes accentuate the heart size, which is likely normal => Cardiomegaly 0
Heart size upper limit of normal to mildly enlarged => Cardiomegaly 1
Heart size has not increased =>
Collapse of most of the left lung => Atelectasis 1
No focal collapse or effusion => Atelectasis 0, Effusion 0
Emphysema in the soft tissues of the neck =>
Pleural effusion and peribronchial thickening => Effusion 1
Pneumothorax: There is no pneumothorax => Pneumothorax 0
Pneumothorax: There is no change => Pneumothorax 1
Effusion: the costophrenic angles are sharp => Effusion 0
Effusion: small, lungs clear => Effusion 1
Nodules: no suspicious lesion =>
Pneumothorax: N => Pneumothorax 0
Pneumothorax (-), effusion (+) => Pneumothorax 0, Effusion 1
Pneumothorax......none => Pneumothorax 0
"""

# Fragments and run-on lists, which differ from the prose that the parser was trained on.
SCOPE_ONLY = """
Effusion: none, Pneumothorax: small => Effusion 0, Pneumothorax 1
Pneumothorax: No Effusion: Yes => Pneumothorax 0, Effusion 1
- no effusion - basal atelectasis => Effusion 0, Atelectasis 1
1) No effusion 2) Cardiomegaly => Effusion 0, Cardiomegaly 1
No effusion \u2022 cardiomegaly => Effusion 0, Cardiomegaly 1
Cardiomegaly (no edema) and effusion => Cardiomegaly 1, Edema 0, Effusion 1
No consolidation (image 2) or effusion => Consolidation 0, Effusion 0
No pneumothorax, 5 mm nodule on the left => Pneumothorax 0, Nodule 1
Mother had pneumonia, and the patient has a small effusion => Effusion 1
No sign of failure, i.e., edema or effusion => Edema 0, Effusion 0
Mother: emphysema =>
Left effusion, now resolved => Effusion 0
?pneumonia => Pneumonia -1
Differential includes atelectasis, small infiltrate, edema => Atelectasis -1, Infiltration -1, Edema -1
No pneumothorax is seen, atelectasis or scarring persists => Pneumothorax 0, Atelectasis 1
Resolution of the edema and the effusion => Edema 0, Effusion 0
No evidence of: edema, effusion => Edema 0, Effusion 0
No pneumothorax, heart enlarged => Pneumothorax 0, Cardiomegaly 1
No pneumothorax post drainage of left effusion => Pneumothorax 0, Effusion 1
The nodule on the CT of May 3, 2019 is not seen => Nodule 0
"""


def parse_cases(table):
    cases = []
    for line in table.strip().splitlines():
        text, _, labels = line.partition(" =>")
        pairs = [label.split() for label in labels.split(",") if label]
        cases.append((text, {name: int(value) for name, value in pairs}))
    return cases


@pytest.mark.parametrize(("text", "expected"), parse_cases(BOTH_METHODS) + parse_cases(SCOPE_ONLY))
def test_scope_method_labels_sentence_in_any_case_and_punctuation(text, expected):
    for variant in (text, f"{text}.", f"{text} .", f"{text.upper()}.", text.lower(), f"FINDINGS:  {text}!\r\n"):
        assert compute_finding_labels(variant) == expected, variant


@requires_spacy
def test_syntax_method_labels_sentences():
    expected = dict(parse_cases(BOTH_METHODS))
    assert {text: compute_finding_labels(text, "syntax") for text in expected} == expected


@requires_spacy
def test_syntax_method_fails_only_the_report_with_an_overlong_sentence():
    result = hilum.label({"long": "No " + "mass, " * 400, "short": "No mass."}, method="syntax")
    assert list(result.to_frame().report_id) == ["short"]
    assert "cannot be parsed" in dict(result.failures)["long"]


TERMS = {"edema": "Edema", "pleural effusion": "Effusion", "nodules": "Nodule", "focal consolidation": "Consolidation"}


@given(
    st.lists(st.sampled_from([*TERMS, "rib fracture", "free air"]), min_size=1, max_size=30),
    st.sampled_from(["No", "There is no evidence of", "Negative for", "The lungs are free of", "Without"]),
    st.sampled_from([", ", " ", " or ", "/", " and "]),
)
def test_negation_covers_a_list_of_any_length(items, cue, separator):
    labels = compute_finding_labels(f"{cue} {separator.join(items)} or pneumothorax. Mild cardiomegaly.")
    assert labels == {TERMS[item]: 0 for item in items if item in TERMS} | {"Pneumothorax": 0, "Cardiomegaly": 1}


def test_present_takes_precedence_over_uncertain_and_uncertain_over_negated():
    text = "No left effusion. Small right effusion. Possible effusion. No pneumonia. Pneumonia is possible."
    assert compute_finding_labels(text) == {"Effusion": 1, "Pneumonia": -1}


def test_mention_has_offsets_concept_and_cue():
    text = "HISTORY: Edema.\nFINDINGS: No sign of\neffusion. The heart is enlarged. Her father had emphysema."
    mentions = hilum.label([text]).mentions()
    assert mentions[["finding", "concept", "status", "text", "cue", "section"]].values.tolist() == [
        ["Effusion", "C0032227", "negated", "effusion", "No", "findings"],
        ["Cardiomegaly", "C0018800", "present", "heart is enlarged", "", "findings"],
        ["Emphysema", "C0034067", "family", "emphysema", "father had", "findings"],
    ]
    assert [text[start:end] for start, end in zip(mentions.start, mentions.end, strict=True)] == list(mentions.text)
