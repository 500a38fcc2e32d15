"""What `predict` writes, skips, keeps and refuses."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pydicom
import pytest
from support.cli import invoke_cli
from support.common import FIXTURES, read_rows
from support.output_files import read_output_files

import hilum
from hilum import Refusal
from hilum.api.batch.journal import ResultJournal
from hilum.io.tables import write_table
from hilum.outputs.display_result import UNFAMILIAR_NOTICE
from hilum.synthetic.hospital import write_hospital

MODEL = FIXTURES / "format-1-findings"
CHEST = FIXTURES / "chest.png"
NOISE = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
RECTANGLE_COLUMNS = ["x", "y", "width", "height"]

pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture
def results_directory(tmp_path):
    hilum.predict(MODEL, CHEST, tmp_path / "out")
    return tmp_path / "out"


def read_published_files(directory):
    return {name: content for name, content in read_output_files(directory).items() if not name.startswith(".hilum")}


def test_unreadable_files_fail_and_the_others_get_tables_and_pictures(run, cohort, tmp_path):
    mass_image = cohort.with_name(next(row["image"] for row in read_rows(cohort) if row["findings"] == "Mass"))
    input_directory = tmp_path / "scans"
    output_directory = input_directory / "results"
    input_directory.mkdir()
    shutil.copy(mass_image, input_directory / "good & whole")
    (input_directory / "cut.png").write_bytes(mass_image.read_bytes()[:900])
    (input_directory / "empty.dcm").touch()
    (input_directory / "letter.jpg").write_text("hello")

    for _ in range(2):  # the second run must not take the first one's pictures as inputs
        assert invoke_cli("predict", run, input_directory, "missing.png", "--out", output_directory).exit_code == 1
        failures = read_rows(output_directory / "failures.csv")
        for failure, pattern in zip(failures, ["cut|truncated", "empty", "not a", "open"], strict=True):
            assert re.search(pattern, failure["reason"])

    [row] = read_rows(output_directory / "predictions.csv")
    assert list(row) == ["image", "unfamiliar", "p_Cardiomegaly", "p_Effusion", "p_Mass", "findings"]
    assert row["image"] == str(input_directory / "good & whole")
    assert row["findings"] == "Mass"
    assert [box["finding"] for box in read_rows(output_directory / "boxes.csv")] == ["Cardiomegaly", "Effusion", "Mass"]
    [heat_map] = output_directory.glob("maps/*")
    [picture] = output_directory.glob("pictures/*")
    [case_script] = output_directory.glob("index_files/*")
    assert hilum.read_image(heat_map).shape == (128, 96)
    assert f"pictures/{picture.name}" in case_script.read_text()
    assert "good \\u0026 whole" in (output_directory / "index.html").read_text("utf-8")


def test_table_only_on_cpu_needs_no_pytorch_pandas_or_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, hilum\n"
        "hilum.predict(*sys.argv[1:], table_only=True, device='cpu')\n"
        "print({'torch', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    command = [sys.executable, tmp_path / "script.py", MODEL, CHEST, tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "set()"
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {"predictions.csv", "boxes.csv", "failures.csv"}


def test_formula_in_a_file_name_is_escaped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CHEST, "=1+1.png")
    results = hilum.predict(MODEL, "=1+1.png", "out", table_only=True)
    assert read_rows(tmp_path / "out/predictions.csv")[0]["image"] == "'=1+1.png"
    assert results.to_frame()["image"].tolist() == ["=1+1.png"]


def test_results_of_another_model_or_option_are_kept_without_overwrite(results_directory):
    for model_directory, options in (FIXTURES / "format-1-grades", {}), (MODEL, {"channels": [0]}):
        with pytest.raises(Refusal, match="--overwrite"):
            hilum.predict(model_directory, [CHEST] * 2, results_directory, **options)
    assert len(read_rows(results_directory / "predictions.csv")) == 1


def test_inputs_under_the_output_directory_are_predicted_and_kept(results_directory):
    pictures_directory = results_directory / "pictures"
    [old_picture, *_] = pictures_directory.iterdir()
    with pytest.raises(Refusal, match="is an input"):
        hilum.predict(MODEL, old_picture, results_directory, overwrite=True)
    user_image = shutil.copy(CHEST, pictures_directory / "mine.png")
    for _ in range(2):
        results = hilum.predict(MODEL, pictures_directory, results_directory, overwrite=True)
        assert results.to_frame()["image"].tolist() == [str(user_image)]
    assert user_image.read_bytes() == CHEST.read_bytes()
    assert not old_picture.exists()


def test_foreign_index_page_is_refused_only_if_a_page_is_written(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    hilum.predict(MODEL, CHEST, tmp_path, table_only=True)
    with pytest.raises(Refusal, match=r"did not write \(index.html"):
        hilum.predict(MODEL, CHEST, tmp_path, overwrite=True)
    assert (tmp_path / "index.html").read_text() == "mine"


def test_missing_or_unreadable_inputs_do_not_replace_results(results_directory, tmp_path):
    expected = read_output_files(results_directory)
    (tmp_path / "damaged.png").write_text("no image")
    write_table(tmp_path / "moved.csv", ["image"], [["moved.png"]])
    for inputs, message in [
        ([tmp_path / "typo"], "no such file"),
        ([CHEST, tmp_path / "typo"], "no such file"),
        ([tmp_path / "damaged.png"], "No input could be predicted"),
        ([tmp_path / "moved.csv"], "No input could be predicted"),
        ([], "no inputs"),
    ]:
        with pytest.raises(Refusal, match=message):
            hilum.predict(MODEL, inputs, results_directory, overwrite=True)
        assert read_output_files(results_directory) == expected


def test_interrupted_overwrite_keeps_old_results_and_resumes(results_directory, monkeypatch):
    expected = read_published_files(results_directory)
    add_record = ResultJournal.add_record
    processed_numbers = []

    def interrupt_second_record(journal, record):
        processed_numbers.append(record.number)
        if len(processed_numbers) == 2:
            raise KeyboardInterrupt
        add_record(journal, record)

    monkeypatch.setattr(ResultJournal, "add_record", interrupt_second_record)
    with pytest.raises(KeyboardInterrupt):
        hilum.predict(MODEL, [CHEST] * 3, results_directory, overwrite=True)
    assert read_published_files(results_directory) == expected
    assert hilum.predict(MODEL, [CHEST] * 3, results_directory, overwrite=True).predicted == 3
    assert processed_numbers == [1, 2, 2, 3]
    assert len(list(results_directory.glob("index_files/*"))) == 3


@pytest.mark.parametrize("task", ["findings", "grades", "anomalies"])
def test_rectangles_of_one_file_are_identified_by_row_and_coordinates(task, tmp_path):
    shutil.copy(CHEST, tmp_path)
    rectangles = [[0, 0, 60, 70], [20, 30, 64, 64], [9000, 0, 50, 50]]
    table_path = tmp_path / "list.csv"
    write_table(table_path, ["image", *RECTANGLE_COLUMNS], [["chest.png", *rectangle] for rectangle in rectangles])
    model_directory = FIXTURES / f"format-1-{task}"
    expected = [[2, *rectangles[0]], [3, *rectangles[1]]]

    results = hilum.predict(model_directory, table_path, tmp_path / "out", table_only=True)
    for frame in (results.to_frame(), hilum.load(model_directory).predict(table_path).to_frame()):
        assert frame[["row", *RECTANGLE_COLUMNS]].to_numpy().tolist() == expected
    assert [(row["row"], row["x"]) for row in read_rows(tmp_path / "out/failures.csv")] == [("4", "9000")]


def test_boxes_table_prefixes_the_rectangle_columns(tmp_path):
    height, width = hilum.read_image(CHEST).shape
    write_table(tmp_path / "list.csv", ["image", *RECTANGLE_COLUMNS], [[CHEST, 0, 0, width, height]])
    hilum.predict(MODEL, tmp_path / "list.csv", tmp_path / "out", table_only=True)
    rectangles = pd.read_csv(tmp_path / "out/boxes.csv").filter(regex="^row|^crop_").drop_duplicates()
    assert rectangles.to_numpy().tolist() == [[2, 0, 0, width, height]]


def test_dicom_results_among_the_inputs_are_skipped(tmp_path):
    write_hospital(tmp_path, 2)
    export_directory = tmp_path / "dicom"
    original_names = sorted(map(str, export_directory.iterdir()))
    hilum.predict(MODEL, export_directory, tmp_path / "first", dicom=True, table_only=True)
    result_paths = sorted(tmp_path.glob("first/for-pacs/*"))
    assert len(result_paths) > 3
    syntaxes = [pydicom.uid.ImplicitVRLittleEndian, pydicom.uid.DeflatedExplicitVRLittleEndian, None]
    for index, path in enumerate(result_paths):
        dataset = pydicom.dcmread(path)
        syntax = syntaxes[index % len(syntaxes)]
        if syntax and not dataset.file_meta.TransferSyntaxUID.is_compressed:
            dataset.file_meta.TransferSyntaxUID = syntax
        pydicom.dcmwrite(export_directory / f"IM{index}", dataset)

    results = hilum.predict(MODEL, export_directory, tmp_path / "second", table_only=True)
    assert results.to_frame()["image"].tolist() == original_names
    assert results.failures == []
    model = hilum.load(MODEL)
    assert [prediction.image for prediction in model.predict(sorted(export_directory.iterdir()))] == original_names
    with pytest.raises(Refusal, match="results that hilum wrote"):
        model.predict(export_directory / "IM0")


def test_non_dicom_input_is_listed_but_is_no_dicom_failure(tmp_path, caplog):
    results = hilum.predict(MODEL, CHEST, tmp_path, dicom=True, table_only=True)
    [row] = read_rows(tmp_path / "for-pacs.csv")
    assert row["file"] == ""
    assert row["note"].startswith("not a DICOM file")
    assert results.dicom_failures == []
    assert "leaves out 1 file" in caplog.text


def test_summary_counts_unfamiliar_images(tmp_path, caplog):
    results = hilum.predict(MODEL, [NOISE, CHEST], tmp_path, table_only=True)
    frame = results.to_frame()
    assert frame["unfamiliar"].tolist() == [True, False]
    assert frame.filter(like="p_").notna().all(axis=None)
    for summary in (results, hilum.load(MODEL).predict([NOISE, CHEST])):
        assert summary.unfamiliar_count == 1
        assert summary.unfamiliar_notice.startswith("1 unfamiliar image,")
        assert UNFAMILIAR_NOTICE in summary.unfamiliar_notice
    assert results.unfamiliar_notice in caplog.text


def test_unfamiliar_image_has_no_rows_in_boxes_table(tmp_path):
    hilum.predict(MODEL, [NOISE, CHEST], tmp_path, table_only=True)
    assert {row["image"] for row in read_rows(tmp_path / "boxes.csv")} == {str(CHEST)}
