"""Patient ids, and the groups that no split may divide."""

import logging

import pytest
from support.common import write_noise

import hilum
from hilum import Refusal
from hilum.data.options import DatasetOptions
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.patient_ids import normalize_patient_id
from hilum.io.tables import write_table
from hilum.tasks.registry import get_task


@pytest.fixture(scope="module")
def write_rows(tmp_path_factory):
    """Return a function that writes a table beside the images 0.png to 11.png, which all tests share."""
    directory = tmp_path_factory.mktemp("patients")
    for index in range(12):
        write_noise(directory / f"{index}.png", index)

    def write_columns(**columns):
        columns = {"image": [f"{index}.png" for index in range(12)], "Mass": [0, 1] * 6} | columns
        write_table(directory / "cohort.csv", list(columns), zip(*columns.values(), strict=True))
        return directory / "cohort.csv"

    return write_columns


@pytest.mark.parametrize(
    "spellings",
    [
        ["7", "00007", "7.0", "7,0", " 7 ", "'007", '="007"', "\N{FULLWIDTH DIGIT SEVEN}"],
        ["100000", "1e+05", "100,000"],
        ["ab-1", "AB-1", "AB\N{EN DASH}1"],
    ],
)
def test_spellings_of_one_id_are_equal(spellings):
    assert len(set(map(normalize_patient_id, spellings))) == 1


def test_different_ids_stay_different():
    patient_ids = ["1-23", "12-3", "7", "70", "7.5", "12345678901234567890", "12345678901234567891"]
    assert len(set(map(normalize_patient_id, patient_ids))) == len(patient_ids)


def test_an_id_without_its_zeros_cannot_cross_a_split(write_rows):
    path = write_rows(patient=[f"{index:05}" for index in range(11)] + ["7.0"], split=["train"] * 9 + ["test"] * 3)
    with pytest.raises(Refusal, match=r"00007 \(train and test\)"):
        hilum.check("findings", path)


def test_ids_that_a_spreadsheet_rounded_are_refused(write_rows):
    with pytest.raises(Refusal, match="formatted as text"):
        hilum.check("findings", write_rows(patient=[*range(11), "1.23457E+11"]))


def test_a_spreadsheet_error_is_not_an_id(write_rows):
    with pytest.raises(Refusal, match=r"no patient is known for 11\.png"):
        hilum.check("findings", write_rows(patient=[*range(11), "#REF!"]))


@pytest.mark.parametrize("patient_id", ["ANON", "Study 12"])
def test_one_id_for_all_needs_independent_images(write_rows, patient_id):
    path = write_rows(patient=[patient_id] * 12)
    with pytest.raises(Refusal, match=r"one patient, '[a-z]+\d*',.*--independent-images"):
        hilum.check("findings", path)
    assert len(set(hilum.check("findings", path, independent_images=True).data.groups)) == 12


def test_real_ids_beside_placeholders_still_group(write_rows):
    path = write_rows(patient=["ANON", "Anonymous"] * 4 + ["a", "a", "b", "b"])
    assert len(set(hilum.check("findings", path, independent_images=True).data.groups)) == 10


@pytest.mark.parametrize("patient_id", ["0", "X"])
def test_an_ambiguous_id_on_few_rows_is_a_real_patient(write_rows, patient_id):
    path = write_rows(patient=[patient_id, "", "", *range(1, 9), patient_id], split=["train"] * 9 + ["test"] * 3)
    with pytest.raises(Refusal, match=rf"{patient_id} \(train and test\)"):
        hilum.check("findings", path, independent_images=True)


def test_an_ambiguous_id_on_most_rows_is_a_placeholder(write_rows):
    path = write_rows(patient=["0"] * 10 + ["a", "a"])
    assert len(set(hilum.check("findings", path, independent_images=True).data.groups)) == 11


def test_rectangles_of_one_file_are_one_group_in_anomalies(write_rows):
    images = [f"{index // 2}.png" for index in range(12)]
    path = write_rows(image=images, x=[0, 32] * 6, y=[0] * 12, width=[32] * 12, height=[64] * 12)
    groups = hilum.check("anomalies", path, independent_images=True).data.groups
    assert groups[::2].tolist() == groups[1::2].tolist()
    assert len(set(groups)) == 6


def test_rectangles_of_one_slide_share_its_digest(tmp_path):
    path = tmp_path / "slide.png"
    write_noise(path, 0, (64, 64, 3))
    inspector = get_task("tissue").create_target_reader(DatasetOptions()).create_inspector()
    left, _ = inspector.inspect_source(ImageSource("slide", path, Region(0, 0, 32, 64), 1.0))
    right, _ = inspector.inspect_source(ImageSource("slide", path, Region(32, 0, 32, 64), 1.0))
    assert left["whole"] == right["whole"]
    assert left["identity"]["digest"] != right["identity"]["digest"]


def test_train_rows_that_become_val_are_named(write_rows, caplog):
    path = write_rows(patient=range(12), split=["train"] * 10 + ["test"] * 2)
    with caplog.at_level(logging.WARNING, "hilum"):
        data = hilum.check("findings", path).data
    held_out = data.cohort.rows["image"][data.splits == "val"].tolist()
    assert f"held out for validation: {', '.join(reversed(held_out))}." in caplog.text


def test_shareable_warnings_name_no_file(write_rows):
    images = [f"{index}.png" for index in range(11)] + ["0.png"]
    result = hilum.check("findings", write_rows(image=images, patient=range(12), Mass=[0, 1] * 5 + [1, 0]))
    assert "0.png = 0.png" in result.warnings[0]
    assert ".png" not in " ".join(result.shareable_warnings)
