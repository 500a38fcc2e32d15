"""DICOM results keep the source's geometry and names, and give no verdict on an unfamiliar image."""

import numpy as np
import pytest
from pydicom import Dataset, uid
from support.display_results import (
    HEIGHT,
    WIDTH,
    create_result,
    create_volume_results,
    write_dicom,
    write_result_objects,
)

from hilum.outputs.display_result import UNFAMILIAR_NOTICE, ResultType

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GRADIENT = np.tile(np.linspace(255, 0, WIDTH).astype(np.uint8), (HEIGHT, 1))


def create_objects(path, results):
    """Return the first object of each modality, and the note."""
    datasets, note = write_result_objects(path, results)
    return {dataset.Modality: dataset for dataset in reversed(datasets)}, note


def list_values(dataset, keyword):
    return [element.value for element in dataset.iterall() if element.keyword == keyword]


def create_functional_groups(spacing):
    groups = Dataset()
    measures = Dataset()
    measures.PixelSpacing = spacing
    groups.PixelMeasuresSequence = [measures]
    return [groups]


@pytest.mark.parametrize("result_type", ResultType)
def test_unfamiliar_image_gets_the_reason_and_no_result(result_type, tmp_path, find_dicom_errors):
    source = write_dicom(tmp_path / "a.dcm", GRADIENT)
    datasets, _ = create_objects(tmp_path / "a.dcm", [create_result(result_type, unfamiliar=True)])
    assert set(datasets) == {"SR", "OT"}
    report, picture = datasets["SR"], datasets["OT"].pixel_array
    assert UNFAMILIAR_NOTICE in list_values(report, "TextValue")
    assert {"Present", "Absent"}.isdisjoint(list_values(report, "CodeMeaning"))
    assert list_values(report, "NumericValue") == list_values(report, "GraphicData") == []
    assert set(list_values(report, "ReferencedSOPInstanceUID")) == {source.SOPInstanceUID}
    assert np.ptp(picture[: picture.shape[1] * HEIGHT // WIDTH], axis=(0, 2)).max() <= 1  # gray, with no box
    assert find_dicom_errors(*(dataset.filename for dataset in datasets.values())) == []


def test_only_the_unfamiliar_frames_of_a_volume_are_withheld(tmp_path, find_dicom_errors):
    write_dicom(
        tmp_path / "a.dcm", np.zeros((3, HEIGHT, WIDTH), np.uint8), SOPClassUID=uid.OphthalmicTomographyImageStorage
    )
    datasets, _ = create_objects(tmp_path / "a.dcm", create_volume_results([20, 9, 1], unfamiliar_frames=[1]))
    assert list_values(datasets["SEG"], "ReferencedFrameNumber") == [2, 3]
    assert list_values(datasets["OT"], "ReferencedFrameNumber") == [2]
    assert 20 not in list_values(datasets["SR"], "NumericValue")
    assert f"Frame 1. {UNFAMILIAR_NOTICE}" in list_values(datasets["SR"], "TextValue")
    assert find_dicom_errors(*(dataset.filename for dataset in datasets.values())) == []


@pytest.mark.parametrize(
    ("attributes", "keyword", "expected"),
    [
        ({"PixelSpacing": [0.3, 0.2], "ImagerPixelSpacing": [1, 1]}, "PixelSpacing", [0.3, 0.2]),
        ({"PixelSpacing": [0, 0], "ImagerPixelSpacing": [0.3, 0.2]}, "PixelSpacing", [0.3, 0.2]),
        ({"SharedFunctionalGroupsSequence": create_functional_groups([3, 2])}, "PixelSpacing", [3, 2]),
        ({"PixelAspectRatio": [3, 2]}, "PixelAspectRatio", [3, 2]),
    ],
)
def test_non_square_pixels_keep_their_geometry(attributes, keyword, expected, tmp_path, find_dicom_errors):
    write_dicom(tmp_path / "a.dcm", GRADIENT, **attributes)
    datasets, _ = create_objects(tmp_path / "a.dcm", [create_result(ResultType.MULTILABEL)])
    picture = datasets["OT"].pixel_array
    first_column = picture[:, 0, 0]
    image_height = np.argmax(first_column != first_column[0])
    assert image_height == picture.shape[1]  # 60 rows of 1.5 units and 90 columns of 1 unit form a square
    assert datasets["SEG"].Rows == HEIGHT
    assert datasets["SEG"].Columns == WIDTH
    assert list_values(datasets["SEG"], keyword) == [expected]
    assert find_dicom_errors(*(dataset.filename for dataset in datasets.values())) == []


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 144", "Преображенская^Александра^Вячеславовна"),
        ("ISO_IR 126", "Παπακωνσταντινόπουλος^Χαράλαμπος^Δημήτριος"),
        ("ISO_IR 166", "ศรีสวัสดิ์วงศ์สกุล^ประภัสสร"),
        ("ISO_IR 192", "Yamada^Tarou=山田^太郎=" + "やまだ" * 8),
    ],
)
def test_length_limits_are_in_characters(character_set, name, tmp_path, find_dicom_errors):
    text = name.split("=")[-1].replace("^", " ")
    attributes = {
        "PatientName": name,
        "ReferringPhysicianName": name,
        "StudyDescription": text,
        "AccessionNumber": text[:12],
    }
    write_dicom(tmp_path / "a.dcm", SpecificCharacterSet=character_set, **attributes)
    datasets, note = create_objects(tmp_path / "a.dcm", [create_result(ResultType.ANOMALY)])
    assert note == ""
    for dataset in datasets.values():
        assert {keyword: str(dataset.get(keyword)) for keyword in attributes} == attributes
        if character_set != "ISO_IR 192":  # dciodvfy counts bytes
            assert find_dicom_errors(dataset.filename) == []
