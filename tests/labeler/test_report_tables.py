"""Tables whose reports span several columns, rows or worksheets."""

import json

import openpyxl
import pytest
from support.report_labels import get_labels_by_id

import hilum
from hilum.labeler.readers.inputs import open_reports
from hilum.labeler.readers.merging import RelatedRecordsError, merge_reports, stream_reports
from hilum.labeler.readers.records import ReportRecord
from hilum.labeler.readers.text_decoding import decode_escapes
from hilum.labeler.readers.versions import sort_versions


@pytest.fixture
def table_path(tmp_path):
    return tmp_path / "reports.csv"


def read_merged_texts(path):
    reports = merge_reports(open_reports(path).read_records(), [])
    return [(report_id, str(text)) for report_id, text, _, _ in reports]


@pytest.mark.parametrize(
    "header",
    [
        "Report,Impression,Addendum",
        "Findings,Conclusion,Amendment",
        "NARRATIVE,IMPRESSION_TEXT,ADDENDUM_TEXT_1",
        "Body,Opinion,Addendum 2",
        "Report Text,Summary,Comments",
        "text_1,text_2,text_3",
        "Note,Comment,Addendum",
    ],
)
def test_all_text_columns_are_read(header, table_path):
    table_path.write_text(f"id,Indication,{header}\n1,Known mass.,No effusion.,Basal pneumonia.,Small pneumothorax.\n")
    assert get_labels_by_id(hilum.label(table_path)) == {"1": {"Effusion": 0, "Pneumonia": 1, "Pneumothorax": 1}}


def test_placeholders_and_repeated_sections_add_no_text(table_path):
    table_path.write_text("id,report,impression,addendum\n1,No mass. IMPRESSION: Normal.,Normal.,N/A\n")
    assert read_merged_texts(table_path) == [("1", "No mass. IMPRESSION: Normal.")]


def test_comment_column_without_sentences_is_not_report_text(table_path):
    table_path.write_text("id,report,comment\n1,No mass.,checked\n")
    assert read_merged_texts(table_path) == [("1", "No mass.")]


def test_json_key_is_read_wherever_it_first_occurs(tmp_path):
    records = [{"id": number, "text": "No mass."} for number in range(300)]
    records[-1]["addendum"] = ["First", "Second"]
    (tmp_path / "reports.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read_merged_texts(tmp_path / "reports.jsonl")[-1] == ("299", "No mass.\nADDENDUM: First\nSecond")


@pytest.mark.parametrize("name", ["Final Report Addendum", "Additional findings", "Comments", "CXR conclusion"])
@pytest.mark.parametrize("text", ["There is a pneumothorax.", "Large right pneumothorax"])
def test_column_with_a_section_word_is_read(name, text, table_path):
    table_path.write_text(f"id,text,{name}\n1,The lungs are clear.,{text}\n")
    assert get_labels_by_id(hilum.label(table_path)) == {"1": {"Pneumothorax": 1}}


@pytest.mark.parametrize("name", ["second read", "Diagnosis", "Final report"])
@pytest.mark.parametrize("text", ["There is a pneumothorax.", "Large right pneumothorax"])
def test_unread_column_of_prose_is_refused(name, text, table_path):
    table_path.write_text(f"id,history,text,{name}\n1,Has a cough.,The lungs are clear.,{text}\n")
    with pytest.raises(hilum.Refusal, match=f"text in {name} is part of the report in text.*--text-column"):
        hilum.label(table_path)
    assert hilum.label(table_path, text_column=["text", name]).counts["Pneumothorax"] == 1


def test_label_and_metadata_columns_are_not_report_text(table_path, caplog):
    table_path.write_text(
        "id,report,findings,Study Description,Addendum Date,Clinical findings\n"
        "1,The lungs are clear.,Effusion|Mass,XR Chest PA and Lateral,3 May 2024,Dull at the base.\n"
        "2,The lungs are clear.,No Finding,XR Chest Portable AP,,\n"
    )
    assert read_merged_texts(table_path) == [("1", "The lungs are clear."), ("2", "The lungs are clear.")]
    assert "from report, and not from findings," in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "id,line,text\nA,1,First\nA,2,Second\nB,1,Other",
        "id,text\nA,First\nA,Second\nB,Other",
        "id,Seq No,text\nA,10,Second\nB,1,Other\nA,9,First",
        "id,line,text\nA,1,First\n,2,Second\nB,1,Other",
        "id,line,status,text\nA,1,P,Draft\nA,1,F,First\nA,2,P,Draft\nA,2,F,Second\nB,1,P,Other",
    ],
    ids=["numbered", "unnumbered", "unsorted", "id stated once", "two versions"],
)
def test_lines_are_joined_in_order(content, table_path):
    table_path.write_text(content)
    assert read_merged_texts(table_path) == [("A", "First\nSecond"), ("B", "Other")]


@pytest.mark.parametrize("line", ["Preliminary results were phoned.", "PRELIMINARY REPORT:"])
def test_line_about_a_preliminary_report_discards_no_later_line(line, table_path):
    table_path.write_text(f"id,text\nA,First\nA,{line}\nA,Last")
    assert read_merged_texts(table_path) == [("A", f"First\n{line}\nLast")]


def test_section_column_gives_the_heading(table_path):
    table_path.write_text("id,section,text\nA,History,Pneumonia.\nA,Findings,Small effusion.")
    assert get_labels_by_id(hilum.label(table_path)) == {"A": {"Effusion": 1}}


@pytest.mark.parametrize(
    "content",
    [
        "id,accession,text\n1,A,No pneumothorax.\n2,A,ADDENDUM: Right pneumothorax.",
        "id,accession,text\n2,a,*** Addendum *** Right pneumothorax.\n1,A,No pneumothorax.",
        "id,text\n1,No pneumothorax.\n1,Addendum: Right pneumothorax.",
        "id,accession,status,text\n1,A,Final,Right pneumothorax.\n2,A,Preliminary,No pneumothorax. Mass.",
        "id,accession,text\n1,A,Right pneumothorax.\n2,A,PRELIMINARY REPORT No pneumothorax. Mass.",
        "id,accession,status,text\n2,A,F,No pneumothorax. Mass.\n1,A,C,Right pneumothorax.",
        "id,accession,status,text\n2,A,Cancelled,Mass.\n1,A,Final,Right pneumothorax.",
        "id,version,text\n1,2,Right pneumothorax.\n1,1,No pneumothorax.",
    ],
    ids=["addendum", "addendum first", "same id", "preliminary", "heading", "corrected", "cancelled", "newest first"],
)
def test_current_version_labels_the_study(content, table_path):
    table_path.write_text(content)
    result = hilum.label(table_path)
    assert get_labels_by_id(result) == {"1": {"Pneumothorax": 1}}
    assert result.failures == []
    assert [name for _, name, _ in result.unmatched] == (["2"] if "accession" in content else [])


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (["10", "9"], [1, 0]),
        (["2024-05-02", "20240501093000.12+0100"], [1, 0]),
        (["01/06/2024", "31/05/2024"], [1, 0]),
        (["6/1/2024", "5/31/2024"], [1, 0]),
        (["03.05.2024", "02.05.2024"], [1, 0]),
        (["5/1/2024 1:00 PM", "5/1/2024 11:00 AM"], [1, 0]),
        (["1 Jun 2024", "31 May 2024"], [1, 0]),
        (["02/01/2024", "01/02/2024"], [0, 1]),
        (["2024-05-02", ""], [0, 1]),
        (["unknown", "2024-05-02"], [0, 1]),
    ],
)
def test_versions_are_sorted_unless_ambiguous(versions, expected):
    assert sort_versions(versions) == expected


def test_equal_ids_of_different_patients_are_not_merged(table_path):
    table_path.write_text("id,patient_id,text\n1,P1,No mass.\n1,P2,Mass.")
    assert read_merged_texts(table_path) == [("1", "No mass."), ("1", "an earlier report has the same id")]


@pytest.mark.parametrize(
    "content",
    [
        "id,date,text\n1,2020-01-01,Mass.\n2,2020-01-01,Edema.\n1,2021-05-01,No mass.",
        "id,date,text\n1,2020-01-01 08:00,Mass.\n1,2020-01-01 19:00,No mass.",
        "id,study_date,text\n1,2020-01-01,Mass.\n1,2021-05-01,No mass.",
        "id,Date of exam,status,text\n1,2020-01-01,Preliminary,Mass.\n1,2021-05-01,Final,No mass.",
        "id,line,date,text\n1,1,2020-01-01,Mass.\n1,1,2021-05-01,No mass.",
    ],
    ids=["report dates", "report times", "study dates", "study dates and statuses", "line numbers"],
)
def test_another_examination_with_the_same_id_fails(content, table_path):
    table_path.write_text(content)
    assert read_merged_texts(table_path)[:2] == [("1", "Mass."), ("1", "an earlier report has the same id")]


def test_dates_order_the_versions_of_one_accession_number(table_path):
    table_path.write_text("id,accession,date,text\n1,A,2024-05-02,Mass.\n1,A,2024-05-01,No mass.")
    assert read_merged_texts(table_path) == [("1", "No mass.\n\nADDENDUM:\nMass.")]


def test_lines_with_different_times_of_one_day_are_joined(table_path):
    table_path.write_text("id,line,date,text\n1,1,2024-05-02 09:00:01,First\n1,2,2024-05-02 09:00:02,Second")
    assert read_merged_texts(table_path) == [("1", "First\nSecond")]


@pytest.mark.parametrize("record_count", [2, 3000])
def test_streaming_detects_a_repeated_id(record_count):
    records = [ReportRecord(str(number), "text") for number in range(record_count)]
    assert len(list(stream_reports(records))) == record_count
    with pytest.raises(RelatedRecordsError):
        list(stream_reports([*records, records[0]]))


def test_worksheets_are_joined_or_selected(tmp_path):
    path = tmp_path / "reports.xlsx"
    workbook = openpyxl.Workbook()
    for name, rows in {"May": [("id", "text"), ("1", "Mass.")], "June": [("text", "id"), ("Edema.", "2")]}.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    assert get_labels_by_id(hilum.label(path)) == {"1": {"Mass": 1}, "2": {"Edema": 1}}
    workbook["June"]["C1"] = "site"
    workbook.save(path)
    with pytest.raises(hilum.Refusal, match="--sheet"):
        hilum.label(path)
    assert get_labels_by_id(hilum.label(path, sheet="June")) == {"2": {"Edema": 1}}


def test_escaped_line_breaks_give_the_labels_of_newlines():
    lines = ["HISTORY: mass", "FINDINGS:", "No pneumothorax", "Small left pleural effusion", "Heart size is normal"]
    separators = [r"\.br\ ", r"\.sp\ ", r"\.sp 2\ ", r"\.br\\.in+4\ ", r"\X0D\\X0A\ ", r"\X0A\ ", r"\E\.br\E\ "]
    separators += [r"\\.br\\ ", "~", "~~", r"\r\n", "<br/>", "&#13;&#10;", "_x000D_\n", "\n"]
    labels = get_labels_by_id(hilum.label({separator: separator.rstrip(" ").join(lines) for separator in separators}))
    assert list(labels.values()) == [{"Cardiomegaly": 0, "Effusion": 1, "Pneumothorax": 0}] * len(separators)


@pytest.mark.parametrize(
    "text",
    [
        r"\H\No\N\ pleural \H\effusion\N\.",
        r"No\X20\pleural\Z01\effusion.",
        r"No pneumothorax \T\ no pleural effusion.",
        "<b>No</b>&nbsp;pleural effusion.",
        "There is no evidence of~pleural effusion.",
    ],
)
def test_formatting_keeps_negation_and_offsets(text):
    [mention] = hilum.label([text]).mentions().query("finding == 'Effusion'").itertuples()
    assert mention.status == "negated"
    assert text[: mention.end].endswith("effusion")


@pytest.mark.parametrize(
    "text", ["A nodule of ~5 mm.", "A mass (~ 3 cm).", "A mass of 3~4 cm.", "Nodule <5 mm & mass."]
)
def test_literal_symbols_are_not_escapes(text):
    assert decode_escapes(text) == text
