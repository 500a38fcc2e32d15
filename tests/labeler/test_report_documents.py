"""Reports that are files: which DICOM documents count, in which order, and which images they label."""

from io import BytesIO

import pytest
from PIL import Image
from pydicom import Dataset, uid
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject

import hilum
from hilum.io.dicom.headers import read_headers
from hilum.labeler.image_selection import ImageSelector

STUDY = {"AccessionNumber": "A1", "StudyInstanceUID": "1.2.3", "PatientID": "P1"}
VERIFIED = {"VerificationFlag": "VERIFIED", "CompletionFlag": "COMPLETE"}


def create_item(**tags):
    item = Dataset()
    item.update(tags)
    return item


def create_pdf(*pages):
    """Return a PDF with a page for each text, and a scanned page for each None."""
    writer = PdfWriter()
    for text in pages:
        if text is None:
            scan = BytesIO()
            Image.new("L", (8, 8)).save(scan, "PDF")
            writer.append(scan)
            continue
        page = writer.add_blank_page(300, 100)
        font = DictionaryObject({NameObject("/Subtype"): NameObject("/Type1")})
        font[NameObject("/BaseFont")] = NameObject("/Helvetica")
        page["/Resources"][NameObject("/Font")] = DictionaryObject({NameObject("/F"): font})
        content = ContentStream(None, writer)
        content.set_data(f"BT /F 12 Tf 9 50 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    output = BytesIO()
    writer.write(output)
    return output.getvalue()


def get_positive_findings(result):
    return [name for name, count in result.counts.items() if count]


@pytest.fixture
def write_report(tmp_path, write_dicom):
    def write_file(name, text, **tags):
        content = [create_item(RelationshipType="CONTAINS", ValueType="TEXT", TextValue=text)]
        write_dicom(tmp_path / f"{name}.dcm", ContentSequence=content, **STUDY, **tags)

    return write_file


@pytest.fixture
def write_document(tmp_path, write_dicom):
    def write_file(name, content, sop_class=uid.EncapsulatedPDFStorage):
        tags = {"SOPClassUID": sop_class, "Modality": "DOC", "EncapsulatedDocument": content}
        write_dicom(tmp_path / f"{name}.dcm", ContentSequence=[], **STUDY, **tags)

    return write_file


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"PreliminaryFlag": "PRELIMINARY"}, "superseded"),
        ({"VerificationFlag": "UNVERIFIED", "ContentDate": "20990101"}, "superseded"),
        ({"VerificationFlag": "UNVERIFIED", "PreliminaryFlag": "FINAL"}, "superseded"),
        ({"VerificationFlag": "VERIFIED", "CompletionFlag": "PARTIAL"}, "superseded"),
        ({"SOPClassUID": uid.XRayRadiationDoseSRStorage}, "not a radiology report"),
        ({"SOPClassUID": uid.ChestCADSRStorage}, "not a radiology report"),
        ({"SOPClassUID": uid.KeyObjectSelectionDocumentStorage}, "not a radiology report"),
        ({"ConceptNameCodeSequence": [create_item(CodeValue="126000")], **VERIFIED}, "not a radiology report"),
        ({"ContentTemplateSequence": [create_item(TemplateIdentifier="1500")]}, "not a radiology report"),
        ({"SeriesDescription": "Chest AI results"}, "not a radiology report"),
        ({"AuthorObserverSequence": [create_item(ObserverType="DEV")]}, "written by a device"),
    ],
)
@pytest.mark.parametrize("name", ["a", "z"])
def test_verified_report_takes_precedence_over_other_documents(tags, reason, name, write_report, tmp_path):
    write_report(name, "No pneumothorax. Lung mass.", **tags)
    write_report("final", "Right pneumothorax.", **VERIFIED)
    result = hilum.label(tmp_path)
    assert get_positive_findings(result) == ["Pneumothorax"]
    [(_, skipped_name, skipped_reason)] = result.unmatched
    assert skipped_name == name
    assert reason in skipped_reason


@pytest.mark.parametrize("tags", [{"PreliminaryFlag": "PRELIMINARY"}, {"VerificationFlag": "UNVERIFIED"}])
def test_unverified_report_with_an_author_takes_precedence_over_an_anonymous_one(tags, write_report, tmp_path):
    write_report("software", "No pneumothorax. Lung mass.", CompletionFlag="COMPLETE", ContentDate="20990101")
    write_report("resident", "Right pneumothorax.", AuthorObserverSequence=[create_item(ObserverType="PSN")], **tags)
    result = hilum.label(tmp_path)
    assert get_positive_findings(result) == ["Pneumothorax"]
    assert [name for _, name, _ in result.unmatched] == ["software"]


def test_anonymous_unverified_reports_from_different_systems_fail(write_report, tmp_path):
    write_report("software", "No pneumothorax.", Manufacturer="A")
    write_report("resident", "Right pneumothorax.", Manufacturer="B", PreliminaryFlag="PRELIMINARY")
    (tmp_path / "other study.txt").write_text("No mass.")
    result = hilum.label(tmp_path)
    assert list(result.to_frame().report_id) == ["other study"]
    assert "different systems" in dict(result.failures)["software"]
    assert "different systems" in dict(result.failures)["resident"]


def test_unverified_report_supersedes_a_preliminary_one_from_the_same_system(write_report, tmp_path):
    write_report("a", "Lung mass.", Manufacturer="A", PreliminaryFlag="PRELIMINARY")
    write_report("b", "Right pneumothorax.", Manufacturer="A", CompletionFlag="COMPLETE")
    assert get_positive_findings(hilum.label(tmp_path)) == ["Pneumothorax"]


@pytest.mark.parametrize("description", ["Chest, GP request", "Reduced dose chest", "AI-assisted report"])
def test_series_description_does_not_exclude_a_verified_report(description, write_report, tmp_path):
    title = [create_item(CodeMeaning="Diagnostic Imaging Report")]
    write_report("a", "Right pneumothorax.", SeriesDescription=description, ConceptNameCodeSequence=title, **VERIFIED)
    assert get_positive_findings(hilum.label(tmp_path)) == ["Pneumothorax"]


def test_report_replaces_its_predecessor(write_report, tmp_path):
    predecessors = [create_item(ReferencedSOPSequence=[create_item(ReferencedSOPInstanceUID="1.9")])]
    write_report("a", "Right pneumothorax.", PredecessorDocumentsSequence=predecessors, **VERIFIED)
    write_report("b", "Lung mass.", SOPInstanceUID="1.9", **VERIFIED)
    assert get_positive_findings(hilum.label(tmp_path)) == ["Pneumothorax"]


def test_reports_of_one_image_are_merged_in_time_order(write_report, write_dicom, tmp_path):
    write_report("a", "Right pneumothorax.", ContentDate="20240502", ContentTime="0900", **VERIFIED)
    write_report("b", "No pneumothorax. Small effusion.", ContentDate="20240501", **VERIFIED)
    write_dicom(tmp_path / "image.dcm", **STUDY)
    result = hilum.label(tmp_path, images=tmp_path)
    assert result.images == 1
    assert get_positive_findings(result) == ["Effusion", "Pneumothorax"]
    assert result.unmatched == [("report", "a", "joined to report b")]


def test_directory_of_only_skipped_documents_is_refused(write_report, tmp_path):
    write_report("dose", "Chest.", SOPClassUID=uid.XRayRadiationDoseSRStorage)
    with pytest.raises(hilum.Refusal, match=r"skipped.*Dose"):
        hilum.label(tmp_path)


def test_addendum_file_is_joined_by_its_name(tmp_path):
    (tmp_path / "A1.txt").write_text("No pneumothorax. Small effusion.")
    (tmp_path / "A1-addendum.txt").write_text("Right pneumothorax.")
    result = hilum.label(tmp_path)
    assert result.reports == 1
    assert get_positive_findings(result) == ["Effusion", "Pneumothorax"]


def test_every_page_of_a_pdf_is_labelled(write_document, tmp_path):
    write_document("encapsulated", create_pdf("No mass.", "Small effusion."))
    (tmp_path / "plain.pdf").write_bytes(create_pdf("Right pneumothorax."))
    result = hilum.label(tmp_path)
    assert get_positive_findings(result) == ["Effusion", "Pneumothorax"]
    assert result.failures == []


def test_document_without_readable_text_is_listed(write_document, write_dicom, tmp_path):
    (tmp_path / "good.txt").write_text("No mass.")
    write_document("cda", b"<ClinicalDocument/> ", uid.EncapsulatedCDAStorage)
    write_document("damaged", create_pdf("Mass.")[:200])
    write_document("partly scanned", create_pdf("No mass.", None))
    write_dicom(tmp_path / "scan.dcm", ConversionType="SD")
    (tmp_path / "report.html").write_text("<p>Mass.</p>")
    result = hilum.label(tmp_path)
    expected = {"cda": "only PDF", "damaged": "PDF is damaged", "partly scanned": "OCR"}
    assert dict(result.failures).keys() == expected.keys()
    assert all(expected[name] in reason for name, reason in result.failures)
    assert [name for _, name, _ in result.unmatched] == ["report.html", "scan"]


SECONDARY_CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"BodyPartExamined": "CHEST", "ViewPosition": "PA"}, None),
        ({"BodyPartExamined": "CHESTABDOMEN"}, None),
        ({"ProtocolName": "Chest PA and lateral"}, None),
        ({"ViewPosition": "AP", **SECONDARY_CAPTURE}, None),
        (SECONDARY_CAPTURE, "a secondary capture"),
        ({"ConversionType": "SD"}, "not a medical image"),
        ({"SeriesDescription": "Dose_Report"}, "not a medical image"),
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, "not a medical image"),
        ({"BodyPartExamined": "ABDOMEN", "ViewPosition": "AP"}, "another body part"),
        ({"BodyPartExamined": "CHEST", "SeriesDescription": "KUB"}, "another body part"),
        ({"BodyPartExamined": "EXTREMITY"}, "another body part"),
        ({"ProtocolName": "CHEST LATERAL"}, "not a frontal view"),
        ({"ViewCodeSequence": [create_item(CodeMeaning="left lateral")]}, "not a frontal view"),
    ],
)
def test_only_frontal_chest_images_are_selected(tags, expected, write_dicom, tmp_path):
    [header] = read_headers([write_dicom(tmp_path / "image.dcm", **tags)])
    reason = ImageSelector(["chest", "lung"], all_views=False).get_exclusion_reason(header, study_has_original=True)
    assert reason is None if expected is None else reason.startswith(expected)
    reason = ImageSelector(["chest"], all_views=True).get_exclusion_reason(header, study_has_original=True)
    assert (reason is not None) == (expected == "not a medical image")


def test_vocabulary_selects_the_body_region(write_dicom, tmp_path):
    for body_part in ("KNEE", "CHEST"):
        write_dicom(tmp_path / f"{body_part}.dcm", BodyPartExamined=body_part, **STUDY)
    (tmp_path / "knee.toml").write_text('anatomy = ["knee"]\n[findings.Effusion]\nterms = ["effusion"]')
    result = hilum.label({"A1": "Effusion."}, images=tmp_path, vocabulary=tmp_path / "knee.toml")
    assert [name.rpartition("/")[2] for name in result.to_frame().image] == ["KNEE.dcm"]
