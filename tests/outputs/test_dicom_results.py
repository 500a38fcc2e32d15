"""The DICOM objects of `predict --dicom` are valid, reference their source, and encode the results."""

import logging
import shutil

import highdicom
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from support.common import FIXTURES, read_rows
from support.display_results import (
    HEIGHT,
    HTML_INJECTION,
    MODEL_ID,
    WIDTH,
    create_result,
    create_volume_results,
    write_dicom,
    write_result_objects,
)

import hilum
from hilum.api.common.inputs import collect_inputs
from hilum.io.geometry import Region
from hilum.outputs.dicom.source_instance import read_source_instance
from hilum.outputs.display_result import ResultType
from hilum.tasks.base import InputType

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the sources have invalid values on purpose

FINDINGS_MODEL = FIXTURES / "format-1-findings"
SLIDE_PATH = "formats/slides/dicom-tiny/sm_image.dcm"
SLIDE_RESULT = create_result(ResultType.SEGMENTATION, width=50, height=50, region=Region(0, 0, 50, 50))
CT_ATTRIBUTES = {
    "SOPClassUID": uid.CTImageStorage,
    "Modality": "CT",
    "FrameOfReferenceUID": "1.2.3.4",
    "ImagePositionPatient": [-10, 20.5, 3],
    "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
    "PixelSpacing": [0.5, 0.7],
    "SliceThickness": 2,
}
UID_KEYWORDS = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID"]
NONCONFORMING_ATTRIBUTES = {
    "old formats": {"StudyDate": "2004.01.19", "StudyTime": "10:15:00", "PatientSex": "male", "PatientAge": "57"},
    "invalid": {"PatientBirthDate": "00000000", "StudyTime": "late", "PatientSex": "U", "StudyDate": "20041399"},
    "too long": {"AccessionNumber": "A" * 30, "StudyDescription": "é" * 64, "ReferringPhysicianName": "a^b^c^d^e^f^g"},
    "multivalued": {"StudyID": ["1", "2"], "PatientName": ["a", "b"], "InstanceNumber": -3, "Laterality": "U"},
    "no identifiers": dict.fromkeys([*UID_KEYWORDS, "PatientID", "Modality"]),
    "CT with no position": {"SOPClassUID": uid.CTImageStorage, "Modality": "CT"},
    "CT with a partial position": CT_ATTRIBUTES | {"SliceThickness": "", "ImageOrientationPatient": [0] * 6},
}


@pytest.fixture
def source_path(tmp_path):
    return tmp_path / "scan.dcm"


def select_modality(datasets, modality):
    return [dataset for dataset in datasets if dataset.Modality == modality]


def list_paths(datasets):
    return [dataset.filename for dataset in datasets]


def list_values(dataset, keyword):
    return [element.value for element in dataset.iterall() if element.keyword == keyword]


def read_segmentation(datasets):
    [segmentation] = select_modality(datasets, "SEG")
    return highdicom.seg.segread(segmentation.filename)


def read_report_content(datasets):
    [report] = select_modality(datasets, "SR")
    return highdicom.sr.srread(report.filename).content


def read_measurements(datasets):
    """Return each measurement group's values and verdicts by its tracking identifier, as highdicom parses them."""
    measurements = {}
    for group in read_report_content(datasets).get_image_measurement_groups():
        values = [measurement.value for measurement in group.get_measurements()]
        verdicts = [evaluation.value.meaning for evaluation in group.get_qualitative_evaluations()]
        measurements[group.tracking_identifier] = values + verdicts
    return measurements


@pytest.mark.parametrize("attributes", [{}, CT_ATTRIBUTES], ids=["CR", "CT"])
@pytest.mark.parametrize("result_type", ResultType)
def test_objects_are_valid_and_reference_their_source(result_type, attributes, source_path, find_dicom_errors):
    patient = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Zoë", "AccessionNumber": "A7"}
    source = write_dicom(source_path, **patient, **attributes)
    datasets, note = write_result_objects(source_path, [create_result(result_type)])
    assert note == ""
    assert [dataset.Modality for dataset in datasets] == ["SR", "SEG", "OT"]
    assert find_dicom_errors(*list_paths(datasets)) == []
    for dataset in datasets:
        for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "AccessionNumber"):
            assert dataset.get(keyword) == source.get(keyword)
        for keyword in ("SOPInstanceUID", "SOPClassUID"):
            assert set(list_values(dataset, f"Referenced{keyword}")) == {source.get(keyword)}
        assert "RESEARCH" in dataset.SeriesDescription
    report, segmentation, _ = datasets
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert "not for diagnosis" in " ".join(list_values(report, "TextValue"))
    assert segmentation.get("FrameOfReferenceUID") == attributes.get("FrameOfReferenceUID")


@pytest.mark.parametrize(
    ("result_type", "expected"),
    [
        (ResultType.MULTILABEL, {"Mass": [0.8, 0.5, "Present"], "Effusion": [0.1, 0.3, "Absent"]}),
        (ResultType.SINGLE_LABEL, {"(-)": [0.1, "Absent"], "±": [0.2, "Absent"], "++": [0.7, "Present"]}),
        (ResultType.ANOMALY, {"anomalous": [12.5, 4, "Present"]}),
        (ResultType.SEGMENTATION, {"Tumour": [1.5], "Stroma": [9]}),
    ],
)
def test_report_contains_scores_thresholds_and_verdicts(result_type, expected, source_path):
    write_dicom(source_path)
    datasets, _ = write_result_objects(source_path, [create_result(result_type)])
    assert read_measurements(datasets) == expected


def test_boxes_maps_and_overlays_are_aligned_with_the_evidence(source_path):
    source = write_dicom(source_path, np.zeros((HEIGHT, WIDTH), np.uint8))
    datasets, _ = write_result_objects(source_path, [create_result(ResultType.MULTILABEL)])
    [group] = read_report_content(datasets).get_planar_roi_measurement_groups()
    assert group.roi.value.tolist() == [[60, 0], [90, 0], [90, 20], [60, 20], [60, 0]]
    heat_map = read_segmentation(datasets).get_pixels_by_source_instance([source.SOPInstanceUID])
    assert heat_map.shape == (1, HEIGHT, WIDTH, 1)
    assert heat_map[0, [10, 10, 50], [75, 15, 75], 0].tolist() == [1, 0, 0]
    picture = select_modality(datasets, "OT")[0].pixel_array
    scale = picture.shape[1] // WIDTH
    assert picture[10 * scale, 75 * scale].tolist() == pytest.approx([128, 30, 0], abs=1)
    assert not picture[50 * scale, 15 * scale].any()
    assert picture[(HEIGHT + 1) * scale :].max() == 255  # the caption


def test_cropped_mask_is_in_the_pixels_of_the_source(source_path):
    source = write_dicom(source_path)
    result = create_result(ResultType.SEGMENTATION, region=Region(40, 20, 45, 30))
    datasets, _ = write_result_objects(source_path, [result])
    segmentation = read_segmentation(datasets)
    expected = np.zeros((HEIGHT, WIDTH))
    expected[20:45, 40:85] = 2
    expected[20:30, 70:85] = 1
    [label_map] = segmentation.get_pixels_by_source_instance([source.SOPInstanceUID], combine_segments=True)
    np.testing.assert_array_equal(label_map, expected)
    assert list_values(segmentation, "SegmentLabel") == ["Tumour", "Stroma"]


def test_volume_results_reference_their_frames(source_path, find_dicom_errors):
    pixels = np.zeros((5, HEIGHT, WIDTH), np.uint8)
    source = write_dicom(source_path, pixels, SOPClassUID=uid.OphthalmicTomographyImageStorage, Modality="OPT")
    datasets, _ = write_result_objects(source_path, create_volume_results([1, 5, 2, 9, 3]))
    assert find_dicom_errors(*list_paths(datasets)) == []
    measurements = read_measurements(datasets)
    assert measurements["anomalous, volume"] == [9, 6, "Present"]
    assert measurements["anomalous, frame 3"] == [2, 4, "Absent"]
    overlays = select_modality(datasets, "OT")
    assert [overlay.SourceImageSequence[0].ReferencedFrameNumber for overlay in overlays] == [4, 2, 5]
    segmentation = read_segmentation(datasets)
    heat_maps = segmentation.get_pixels_by_source_frame(source.SOPInstanceUID, [4, 1], rescale_fractional=False)
    assert heat_maps[:, 0, 0, 0].tolist() == [40, 10]


def test_slide_mask_spans_the_slide_at_lower_resolution(shared, source_path, find_dicom_errors):
    shutil.copy(shared / SLIDE_PATH, source_path)
    datasets, _ = write_result_objects(source_path, [SLIDE_RESULT])
    assert find_dicom_errors(*list_paths(datasets)) == []
    segmentation = read_segmentation(datasets)
    label_map = segmentation.get_total_pixel_matrix(combine_segments=True)
    assert label_map[[0, 0, -1], [-1, 0, 0]].tolist() == [1, 2, 0]
    slide = highdicom.imread(source_path)
    expected_extent = slide.get_volume_geometry().physical_extent[1:]
    assert segmentation.get_volume_geometry().physical_extent[1:] == pytest.approx(expected_extent)
    assert segmentation.FrameOfReferenceUID == slide.FrameOfReferenceUID


def test_slide_without_position_gets_a_new_frame_of_reference(shared, source_path, find_dicom_errors):
    slide = pydicom.dcmread(shared / SLIDE_PATH)
    del slide.TotalPixelMatrixOriginSequence
    slide.save_as(source_path)
    datasets, note = write_result_objects(source_path, [SLIDE_RESULT])
    [segmentation] = select_modality(datasets, "SEG")
    assert find_dicom_errors(segmentation.filename) == []
    assert "its own frame of reference" in note
    assert segmentation.FrameOfReferenceUID != slide.FrameOfReferenceUID


def test_multi_file_slide_is_one_input(tmp_path):
    for name, series_uid, width in [("a1", "1.1", 10), ("a2", "1.1", 900), ("a3", "1.1", 50), ("b", "1.2", 5)]:
        write_dicom(tmp_path / name, SeriesInstanceUID=series_uid, TotalPixelMatrixColumns=width)
    for name in ("c1", "c2"):
        write_dicom(tmp_path / name, SeriesInstanceUID="1.3")
    (tmp_path / "d").mkdir()
    for name in ("d.mrxs", "d/Data0001.dat"):
        (tmp_path / name).touch()
    inputs = collect_inputs(tmp_path, input_type=InputType.SLIDE)
    assert [item.source.content.name for item in inputs] == ["a2", "b", "c1", "c2", "d.mrxs"]
    assert read_source_instance(tmp_path / "a1", MODEL_ID).dataset.TotalPixelMatrixColumns == 900


@pytest.mark.parametrize("case_name", NONCONFORMING_ATTRIBUTES)
def test_nonconforming_source_gives_valid_objects(case_name, source_path, find_dicom_errors):
    attributes = NONCONFORMING_ATTRIBUTES[case_name]
    write_dicom(source_path, **attributes)
    datasets, note = write_result_objects(source_path, [create_result(ResultType.MULTILABEL)])
    assert len(datasets) == 3
    assert find_dicom_errors(*list_paths(datasets)) == []
    assert len({dataset.StudyInstanceUID for dataset in datasets}) == 1
    assert bool(note) == (case_name in ("invalid", "too long", "multivalued", "no identifiers"))
    if case_name == "old formats":
        assert [datasets[0].get(keyword) for keyword in attributes] == ["20040119", "101500", "M", "057Y"]


def test_invalid_identifiers_are_copied_unchanged(source_path):
    write_dicom(source_path, StudyInstanceUID="1.02.003", PatientID="p" * 70, SOPClassUID="1.2.3.999")
    datasets, _ = write_result_objects(source_path, [create_result(ResultType.SINGLE_LABEL)])
    assert {dataset.StudyInstanceUID for dataset in datasets} == {"1.02.003"}
    assert {dataset.PatientID for dataset in datasets} == {"p" * 70}


def test_any_label_gets_a_valid_code(source_path, find_dicom_errors):
    long_label = "a\\b\n" + "肺" * 80
    write_dicom(source_path)
    result = create_result(
        ResultType.SINGLE_LABEL,
        scores=dict.fromkeys([HTML_INJECTION, long_label, "=1+1"], 1 / 3),
        predicted_labels=[long_label],
        maps={long_label: np.ones((2, 2), np.uint8)},
    )
    datasets, _ = write_result_objects(source_path, [result])
    assert len(datasets) == 3
    assert find_dicom_errors(*list_paths(datasets)) == []
    assert {HTML_INJECTION, "=1+1"} < set(read_measurements(datasets))


def test_uids_depend_on_the_model_and_the_file(tmp_path):
    def compute_uids(name, model_id):
        datasets, _ = write_result_objects(tmp_path / name, [create_result(ResultType.SINGLE_LABEL)], model_id)
        return {dataset.SOPInstanceUID for dataset in datasets}

    write_dicom(tmp_path / "a.dcm", SOPInstanceUID="1.2.3")
    write_dicom(tmp_path / "b.dcm", SOPInstanceUID="1.2.3")  # some anonymizers give every file the same UID
    uids = compute_uids("a.dcm", MODEL_ID)
    assert compute_uids("a.dcm", MODEL_ID) == uids
    assert len(uids | compute_uids("a.dcm", "cd" * 16) | compute_uids("b.dcm", MODEL_ID)) == 9


@pytest.mark.usefixtures("in_process_workers")
def test_format_1_model_keeps_the_uids_of_release_0_2_1(source_path, tmp_path):
    pixels = np.tri(64, dtype=np.uint8) * 200
    write_dicom(source_path, pixels, StudyInstanceUID="1.2", SeriesInstanceUID="1.2.3", SOPInstanceUID="1.2.3.4")
    hilum.predict(FINDINGS_MODEL, source_path, tmp_path / "out", dicom=True, table_only=True)
    report = pydicom.dcmread(tmp_path / "out/for-pacs/000001-scan-report.dcm")
    assert report.SeriesInstanceUID == "2.25.236182852402565670187456856869707584016"
    assert report.SOPInstanceUID == "2.25.183334871558499164243680625242690219691"


def test_negative_image_gets_no_segmentation(source_path):
    write_dicom(source_path)
    datasets, _ = write_result_objects(source_path, [create_result(ResultType.MULTILABEL, predicted_labels=[])])
    assert [dataset.Modality for dataset in datasets] == ["SR", "OT"]


def test_predict_pairs_each_object_with_its_source(tmp_path, caplog):
    input_directory = tmp_path / "scans"
    output_directory = input_directory / "results"
    write_dicom(input_directory / "a.dcm", np.array(Image.open(FIXTURES / "chest.png").convert("L")), PatientID="a.dcm")
    (input_directory / "b.dcm").write_bytes((input_directory / "a.dcm").read_bytes()[:-500])
    shutil.copy(FIXTURES / "chest.png", input_directory / "c.png")
    write_dicom(input_directory / "d.dcm", PatientID="d.dcm")  # noise, which is unfamiliar
    for _ in range(2):  # the second run must not read the objects of the first as inputs
        caplog.clear()
        with caplog.at_level(logging.INFO, "hilum"):
            summary = hilum.predict(FINDINGS_MODEL, input_directory, output_directory, dicom=True, table_only=True)
        assert [failure.image for failure in summary.failures] == [str(input_directory / "b.dcm")]
        assert "leaves out 1 file." in caplog.text
    assert not (output_directory / "index.html").exists()

    predictions = {row["image"]: row for row in read_rows(output_directory / "predictions.csv")}
    assert set(predictions) == {str(input_directory / name) for name in ("a.dcm", "c.png", "d.dcm")}
    listing = read_rows(output_directory / "for-pacs.csv")
    assert {row["image"] for row in listing} == set(predictions)
    datasets_by_source = {"a.dcm": [], "d.dcm": []}
    for row in listing:
        if row["file"]:
            dataset = pydicom.dcmread(output_directory / row["file"])
            assert str(input_directory / dataset.PatientID) == row["image"]
            datasets_by_source[dataset.PatientID].append(dataset)
    assert read_measurements(datasets_by_source["d.dcm"]) == {"No verdict": []}
    expected_score = float(predictions[str(input_directory / "a.dcm")]["p_Mass"])
    assert read_measurements(datasets_by_source["a.dcm"])["Mass"][0] == expected_score


@pytest.mark.usefixtures("in_process_workers")
def test_real_files_give_valid_objects(shared, tmp_path, find_dicom_errors):
    summary = hilum.predict(FINDINGS_MODEL, shared / "formats/dicom", tmp_path, dicom=True, table_only=True)
    assert summary.predicted >= 20
    assert summary.dicom_failures == []
    assert find_dicom_errors(*(tmp_path / "for-pacs").iterdir()) == []
