"""The matching of reports to DICOM images with `images`."""

import shutil

import pytest
from support.common import read_rows

import hilum
from hilum.data.cohort import load_cohort
from hilum.data.options import DatasetOptions
from hilum.labeler.vocabulary import load_vocabulary
from hilum.tasks.findings.targets import read_targets


def test_reports_join_their_frontal_images_and_unmatched_inputs_are_listed(tmp_path, write_dicom):
    image_directory = tmp_path / "pacs"
    study_tags = {"AccessionNumber": "A1", "PatientID": "0042", "PatientSex": "F", "PatientAge": "063Y"}
    write_dicom(image_directory / "one" / "pa.dcm", ViewPosition="PA", **study_tags)
    write_dicom(image_directory / "one" / "unstated", **study_tags)
    write_dicom(image_directory / "one" / "lateral.dcm", ViewPosition="LL", **study_tags)
    write_dicom(image_directory / "one" / "described.dcm", SeriesDescription="Chest LAT", **study_tags)
    write_dicom(image_directory / "one" / "turned.dcm", PatientOrientation=["A", "F"], **study_tags)
    write_dicom(image_directory / "one" / "ct.dcm", Modality="CT", **study_tags)
    shutil.copy(image_directory / "one" / "pa.dcm", image_directory / "one" / "pa_copy.dcm")
    uid_image_path = write_dicom(
        image_directory / "uid.dcm", StudyInstanceUID="1.2.3", PatientID="B", ViewPosition="AP"
    )
    uid_image_path.write_bytes(uid_image_path.read_bytes()[:-30])  # the pixels are never read
    write_dicom(image_directory / "zeros.dcm", AccessionNumber="00077", PatientID="C")
    write_dicom(image_directory / "orphan.dcm", AccessionNumber="A9", PatientID="D")
    write_dicom(image_directory / "lateral_only.dcm", AccessionNumber="A5", PatientID="E", ViewPosition="LATERAL")
    for patient in "FG":
        write_dicom(image_directory / f"shared_{patient}.dcm", AccessionNumber="A6", PatientID=patient)
    (image_directory / "broken.dcm").write_bytes(b"not DICOM")
    (image_directory / "readme.txt").write_text("export of May")
    (tmp_path / "reports.csv").write_text(
        "report_id,Accession,Study UID,patient,text\n"
        "r1,a1,,wrong,Effusion.\nr2,,1.2.3,,No effusion.\nr3,77,,,Possible effusion.\n"
        "r4,A4,,,Mass.\nr5,A5,,,Mass.\nr6,A6,,,Mass.\nr7,A1,,,Mass.\n"
    )

    result = hilum.label(tmp_path / "reports.csv", tmp_path / "out" / "cohort.csv", images=image_directory)

    rows = read_rows(tmp_path / "out" / "cohort.csv")
    assert [[row[name] for name in ("report_id", "image", "patient", "Effusion", "age", "view")] for row in rows] == [
        ["r1", "../pacs/one/pa.dcm", "0042", "1", "63", "PA"],
        ["r1", "../pacs/one/unstated", "0042", "1", "63", ""],
        ["r2", "../pacs/uid.dcm", "B", "0", "", "AP"],
        ["r3", "../pacs/zeros.dcm", "C", "-1", "", ""],
    ]
    reasons = {row["name"].split("/")[-1]: row["reason"] for row in read_rows(result.files.unmatched)}
    expected = dict.fromkeys(
        ["lateral.dcm", "described.dcm", "turned.dcm", "ct.dcm", "lateral_only.dcm"], "not a frontal"
    )
    expected |= dict.fromkeys(["orphan.dcm", "shared_F.dcm", "shared_G.dcm"], "no labelled report")
    expected |= {"pa_copy.dcm": "a copy", "r4": "no image", "r5": "no frontal", "r6": "several patients", "r7": "r1"}
    assert reasons.keys() == expected.keys()
    assert all(expected[name] in reason for name, reason in reasons.items())
    assert [name for name, _ in result.failures] == ["../pacs/broken.dcm"]
    assert hilum.label(tmp_path / "reports.csv", images=image_directory, all_views=True).images == 9


def test_the_table_loads_as_a_cohort_unchanged(tmp_path, write_dicom):
    write_dicom(tmp_path / "pacs" / "1.dcm", AccessionNumber="A1", PatientID="0042")
    hilum.label({"A1": "No effusion."}, tmp_path / "out" / "labels.csv", images=tmp_path / "pacs")
    cohort = load_cohort(tmp_path / "out" / "labels.csv", DatasetOptions())
    assert list(cohort.rows.patient) == ["0042"]
    assert cohort.sources[0].content.is_file()
    assert list(read_targets(cohort, DatasetOptions()).names) == load_vocabulary().finding_names


def test_a_file_name_can_be_the_accession_number(tmp_path, write_dicom):
    write_dicom(tmp_path / "pacs" / "1.dcm", AccessionNumber="A1", PatientID="P")
    (tmp_path / "texts" / "may").mkdir(parents=True)
    (tmp_path / "texts" / "may" / "A1.txt").write_text("No effusion.")
    assert list(hilum.label(tmp_path / "texts", images=tmp_path / "pacs").to_frame().patient) == ["P"]


def test_no_match_at_all_is_refused_with_example_keys(tmp_path, write_dicom):
    with pytest.raises(hilum.Refusal, match="no readable DICOM image"):
        hilum.label({"B2": "No effusion."}, images=tmp_path)
    write_dicom(tmp_path / "1.dcm", AccessionNumber="A1")
    with pytest.raises(hilum.Refusal, match="The reports have B2; the images have A1"):
        hilum.label({"B2": "No effusion."}, tmp_path / "labels.csv", images=tmp_path)
    assert not (tmp_path / "labels.csv").exists()
