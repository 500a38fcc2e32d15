"""The file formats of reports, and the failures and refusals of invalid ones."""

import json
import shutil

import openpyxl
import pytest
from pydicom import Dataset
from support.report_labels import get_labels_by_id

import hilum

TEXTS = {"007": 'FINDINGS: No effusion, "none" at all.\nIMPRESSION: Cardiomegaly.', "010": "Possible pneumonia."}
EXPECTED = {"007": {"Effusion": 0, "Cardiomegaly": 1}, "010": {"Pneumonia": -1}}


def format_table(separator, header=("Report ID", "Report Text")):
    rows = [header, *((report_id, '"' + text.replace('"', '""') + '"') for report_id, text in TEXTS.items())]
    return "".join(separator.join(row) + "\r\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", format_table(",")),
        ("a.CSV", "\ufeffChest export\n\n" + format_table(";", ("AccessionNumber", "REPORT"))),
        ("a.tsv", format_table("\t", ("id", "text"))),
        ("a.txt", format_table("\t")),
        (
            "a.jsonl",
            "\n\n".join(
                json.dumps({"note_id": report_id, "text": text, "n": [1]}) for report_id, text in TEXTS.items()
            ),
        ),
        ("a.csv", "id,indication,findings,impression\n007,Mass?,No effusion,Cardiomegaly\n010,,,Possible pneumonia\n"),
    ],
    ids=["csv", "semicolons", "tsv", "txt", "jsonl", "sections"],
)
def test_text_table_formats_give_equal_labels(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert get_labels_by_id(hilum.label(tmp_path / name)) == EXPECTED


def test_xlsx_table_keeps_its_id_column(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("Accession", "Report"), *TEXTS.items()]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    result = hilum.label(tmp_path / "a.xlsx")
    assert get_labels_by_id(result) == EXPECTED
    assert result.to_frame().columns[0] == "Accession"


def format_open_i_xml(report_id, text):
    return f"""<?xml version="1.0" encoding="utf-8"?><eCitation><uId id="{report_id}"/><Abstract>
    <AbstractText Label="INDICATION">Edema</AbstractText><AbstractText Label="FINDINGS">{text}</AbstractText>
    <AbstractText Label="IMPRESSION"/></Abstract><MeSH><major>Nodule</major></MeSH></eCitation>"""


@pytest.mark.parametrize("archive", [None, "gztar", "zip"])
@pytest.mark.parametrize("suffix", ["txt", "xml"])
def test_directories_and_archives_give_equal_labels(tmp_path, suffix, archive):
    report_directory = tmp_path / "reports"
    report_directory.mkdir()
    for report_id, text in TEXTS.items():
        (report_directory / f"{report_id}.{suffix}").write_text(
            text if suffix == "txt" else format_open_i_xml(report_id, text)
        )
    (report_directory / ".DS_Store").write_bytes(b"\xff")
    result = hilum.label(
        shutil.make_archive(str(report_directory), archive, report_directory) if archive else report_directory
    )
    assert get_labels_by_id(result) == EXPECTED
    assert result.failures == []


def test_invalid_file_does_not_affect_the_others(tmp_path):
    files = {
        "good.txt": b"No effusion.",
        "latin.txt": "No \u0153dema.".encode("cp1252"),
        "cut.xml": format_open_i_xml("cut", "Mass").encode()[:150],
        "other.xml": b"<note>Mass</note>",
        "cut.dcm": bytes(128) + b"DICM",
        "scan.pdf": b"%PDF",
        "huge.txt": b"a" * 10_000_001,
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    result = hilum.label(tmp_path)
    assert list(get_labels_by_id(result)) == ["good"]
    assert len(result.failures) == 6
    assert "--encoding" in dict(result.failures)["latin"]
    assert get_labels_by_id(hilum.label(tmp_path / "latin.txt", encoding="cp1252")) == {"latin": {"Edema": 0}}


def test_invalid_json_line_does_not_affect_the_others(tmp_path):
    lines = ['{"id": 1, "text": "No mass."}', '{"id": 2, "te', '{"id": 1, "text": "Mass."}', '{"text": "Mass."}']
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, '{"id": 5, "text": null}']))
    result = hilum.label(tmp_path / "a.jsonl")
    assert get_labels_by_id(result) == {"1": {"Mass": 0}}
    assert [name for name, _ in result.failures] == ["1", "line 2", "line 4", "5"]


def create_content_item(value_type, name, value=None, relationship="CONTAINS"):
    def create_code(meaning):
        entry = Dataset()
        entry.CodeMeaning = meaning
        return [entry]

    node = Dataset()
    node.RelationshipType, node.ValueType, node.ConceptNameCodeSequence = relationship, value_type, create_code(name)
    keyword = {"TEXT": "TextValue", "CODE": "ConceptCodeSequence", "CONTAINER": "ContentSequence"}[value_type]
    setattr(node, keyword, create_code(value) if value_type == "CODE" else value)
    return node


def test_structured_reports_join_to_the_images_beside_them(tmp_path, write_dicom):
    absent = create_content_item("CODE", "Finding", "Pneumothorax")
    absent.ContentSequence = [create_content_item("CODE", "Presence", "Absent", "HAS CONCEPT MOD")]
    content = [
        create_content_item("TEXT", "Observer", "Dr Mass", "HAS OBS CONTEXT"),
        create_content_item("CONTAINER", "History", [create_content_item("TEXT", "Finding", "Pneumonia")]),
        create_content_item(
            "CONTAINER",
            "Findings",
            [
                create_content_item("TEXT", "Finding", "No \u0153dema"),
                create_content_item("TEXT", "Finding", "effusion"),
                absent,
            ],
        ),
    ]
    write_dicom(tmp_path / "SR1", ContentSequence=content, StudyInstanceUID="1.2.3")
    write_dicom(tmp_path / "IM1", StudyInstanceUID="1.2.3", PatientID="P1")
    assert get_labels_by_id(hilum.label(tmp_path)) == {"SR1": {"Edema": 0, "Effusion": 1, "Pneumothorax": 0}}
    result = hilum.label(tmp_path, tmp_path / "labels.csv", images=tmp_path)
    assert list(result.to_frame().image) == ["IM1"]
    assert result.unmatched == []
    assert result.failures == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text,report\n1,Mass,Mass", "ambiguous which column holds the report text: text, report"),
        ("a.csv", "id,uid,text\n1,2,Mass", "ambiguous which column holds the report id: id, uid"),
        ("a.csv", "id,Befund\n1,Mass", "--text-column: id, Befund"),
        ("a.csv", "patient_id,text\n1,Mass", "--id-column"),
        ("a.csv", "id,text\n", "holds no report"),
        ("a.csv", "id,text\n1,\n2,", "the report is empty"),
        ("a.json", '[\n{"id": 1,\n"text": "Mass"}\n]', "not JSON Lines"),
        ("a.tgz", "not an archive", "damaged"),
        ("a.csv", "id,text\n1,Kein Erguss.\n2,Herz normal und Lunge frei.\n3,Sin edema.", "another language"),
        ("a.csv", "id,text\n1,Small joint effusion.\n2,Torn meniscus.\n3,No mass in the brain.", "another organ"),
        ("a.csv", "id,text\n1,Invoice paid.\n2,Call on Monday.\n3,No mass.", "matches only 1 of 3"),
    ],
)
def test_a_file_that_cannot_be_labelled_is_refused_and_leaves_no_table(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(hilum.Refusal, match=message) as refusal:
        hilum.label(tmp_path / name, tmp_path / "out" / "labels.csv")
    assert name in str(refusal.value)
    assert not list(tmp_path.glob("out/*labels*.*"))


def test_report_that_names_nothing_gets_blank_labels_among_chest_reports(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("id,text\n1,No effusion.\n2,No interval change.\n3,Normal chest.")
    result = hilum.label(tmp_path / "a.csv")
    assert result.failures == []
    assert result.to_frame().set_index("id").loc["2"].isna().all()
    assert "blank for 1 report " in caplog.text


def test_options_select_columns_with_other_names(tmp_path):
    (tmp_path / "a.csv").write_text("Nr,Befund,text\n01,No mass,Mass")
    assert get_labels_by_id(hilum.label(tmp_path / "a.csv", id_column="nr", text_column="Befund")) == {
        "01": {"Mass": 0}
    }
    with pytest.raises(hilum.Refusal, match="Did you mean 'Befund'"):
        hilum.label(tmp_path / "a.csv", id_column="nr", text_column="Befnud")


def test_open_i_gives_the_same_labels_from_its_archive_and_its_table(shared):
    table_labels = hilum.label(shared / "reports" / "reports.csv").to_frame().set_index("report_id")
    archive_labels = hilum.label(shared / "reports" / "openi-xml.tgz").to_frame().set_index("report_id")
    # The table has a heading for an empty FINDINGS section, so a negation under COMPARISON is blank there and not 0.
    assert table_labels.sort_index().fillna(0).equals(archive_labels.sort_index().fillna(0))
    assert len(table_labels) > 3000


def test_text_passed_as_a_path_is_refused_with_a_hint():
    with pytest.raises(hilum.Refusal, match="pass texts as a list"):
        hilum.label("No effusion. " * 50)


def test_findings_that_the_gold_lacks_are_named(tmp_path, caplog):
    gold = tmp_path / "gold.csv"
    gold.write_text("report_id,Atelectasis,Pleural Effusion\n0,0,1\n")
    hilum.label(["Small effusion."], gold=gold)
    assert "no column for Cardiomegaly, Effusion" in caplog.text
