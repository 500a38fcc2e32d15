import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support.cli import invoke_cli
from support.common import FIXTURES, read_rows, write_cohort

import hilum
from hilum import Refusal
from hilum.tasks.base import InputResult

pytestmark = pytest.mark.usefixtures("in_process_workers")


def read_with_absolute_paths(table_path):
    table = pd.read_csv(table_path)
    return table.assign(image=[table_path.with_name(name) for name in table["image"]])


@pytest.fixture
def inject_failures(monkeypatch):
    """Return a function that makes the named images fail in prediction, although they passed the audit."""
    predictor_class = type(hilum.load(FIXTURES / "format-1-findings").predictor)
    predict_sources = predictor_class.predict_sources
    predicted_sources = []

    def fail_images(names):
        def predict_or_fail(predictor, sources, options):
            predicted_sources.extend(sources)
            for result in predict_sources(predictor, sources, options):
                yield InputResult.from_error(result.source, "damaged") if result.source.name in names else result

        monkeypatch.setattr(predictor_class, "predict_sources", predict_or_fail)
        return predicted_sources

    return fail_images


def test_external_cohort_is_scored_with_frozen_thresholds(run, tmp_path):
    table_path = write_cohort(tmp_path, 40, seed=1, Scanner=lambda index: "AB"[index % 2])
    table = pd.read_csv(table_path)
    table["MASS"] = table["findings"].str.contains("Mass").astype(int).mask(table.index < 5, -1)
    table.drop(columns="findings").to_csv(table_path, index=False)
    assert invoke_cli("evaluate", run, table_path, "--out", tmp_path / "out", "--by", "scanner").exit_code == 0

    evaluation = hilum.Evaluation.read(tmp_path / "out")
    frame = evaluation.to_frame()
    thresholds = hilum.load(run).config.thresholds
    probabilities = pd.read_csv(tmp_path / "out/predictions.csv")["p_Mass"]
    expected_sensitivity = (probabilities[table["MASS"] == 1] >= thresholds[2]).mean()
    assert frame["threshold"].tolist() == thresholds
    assert frame.loc["Mass", "auc"] == pytest.approx(roc_auc_score(table["MASS"][5:], probabilities[5:]), abs=1e-4)
    assert frame.loc["Mass", "sensitivity"] == pytest.approx(expected_sensitivity, abs=1e-4)
    assert frame["uncertain"].tolist() == [40, 40, 5]  # findings that this table lacks are not taken as absent
    assert [group["images"] for group in evaluation.metrics["by"]["Scanner"].values()] == [20, 20]


def test_training_table_gives_the_test_rows_of_the_run(run, cohort, tmp_path):
    metrics = hilum.evaluate(run, cohort, tmp_path).metrics
    assert metrics["rows"] == "test"
    assert metrics["findings"] == hilum.Evaluation.read(run).metrics["findings"]


def test_all_rows_of_the_training_table_are_refused(run, cohort, tmp_path):
    with pytest.raises(Refusal, match="scan0"):
        hilum.evaluate(run, cohort, tmp_path, rows="all")


def test_training_patient_is_refused_unless_ids_are_from_another_site(run, tmp_path):
    table_path = write_cohort(tmp_path, 20, seed=1)
    table_path.write_text(table_path.read_text().replace("secret1", "secret0"))
    with pytest.raises(Refusal, match="--other-site"):
        hilum.evaluate(run, table_path, tmp_path / "out")
    assert hilum.evaluate(run, table_path, tmp_path / "out", other_site=True).metrics["images"] == 20


def test_renamed_validation_image_is_refused(run, cohort, tmp_path):
    table_path = write_cohort(tmp_path, 20, seed=1)
    val_image = next(row["image"] for row in read_rows(run / "private/split.csv") if row["split"] == "val")
    shutil.copy(cohort.with_name(val_image), tmp_path / "scan007.png")
    with pytest.raises(Refusal, match=r"scan007\.png"):
        hilum.evaluate(run, table_path, tmp_path / "out", other_site=True)


def test_training_patient_is_recognized_after_a_spreadsheet_reformats_the_id(run, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    with np.load(run / "private/rows.npz") as stored:
        padded_ids = np.char.replace(stored["patients"], "secret0-", "00")
        np.savez(run_copy / "private/rows.npz", **dict(stored) | {"patients": padded_ids})
    table_path = write_cohort(tmp_path / "new", 20, seed=1)
    table_path.write_text(re.sub(r"secret1-(\d+)", r"\1.0", table_path.read_text()))
    with pytest.raises(Refusal, match="--other-site"):
        hilum.evaluate(run_copy, table_path, tmp_path / "out")


def test_model_without_its_run_reports_unchecked_overlap(run, tmp_path):
    model_directory = shutil.copytree(run / "model", tmp_path / "model")
    evaluation = hilum.evaluate(model_directory, write_cohort(tmp_path / "data", 10, seed=1), tmp_path / "out")
    assert evaluation.metrics["overlap_checked"] is False
    assert "was not checked" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_rows_added_to_the_training_table_are_counted_in_a_note(run, cohort, tmp_path):
    tables = [read_with_absolute_paths(path) for path in (cohort, write_cohort(tmp_path, 4, seed=1))]
    pd.concat(tables).to_csv(tmp_path / "extended.csv", index=False)
    notes = hilum.evaluate(run, tmp_path / "extended.csv", tmp_path / "out").metrics["notes"]
    assert notes[0].startswith("4 images that the run did not have")


def test_row_that_fails_in_prediction_is_dropped_without_predicting_again(run, tmp_path, inject_failures):
    table_path = write_cohort(tmp_path, 12, seed=1, site=lambda index: "AB"[index // 6])
    read_with_absolute_paths(table_path).drop(index=3).to_csv(tmp_path / "without.csv", index=False)
    expected = hilum.evaluate(run, tmp_path / "without.csv", tmp_path / "expected", by="site").metrics

    predicted_sources = inject_failures({"scan003.png"})
    metrics = hilum.evaluate(run, table_path, tmp_path / "out", by="site").metrics
    assert len(predicted_sources) == 12
    assert metrics["failed"] == 1
    assert metrics["findings"] == expected["findings"]
    assert metrics["by"] == expected["by"]
    assert read_rows(tmp_path / "out/failures.csv") == [{"image": "scan003.png", "reason": "damaged"}]


def test_evaluation_is_refused_if_every_row_fails_in_prediction(run, tmp_path, inject_failures):
    inject_failures({f"scan00{index}.png" for index in range(4)})
    with pytest.raises(Refusal, match=r"scan000\.png: damaged\. No image could be scored"):
        hilum.evaluate(run, write_cohort(tmp_path, 4, seed=1), tmp_path / "out")
    assert not (tmp_path / "out/predictions.csv").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": ["a", "b"]}, "--order applies only to the task `grades`, not to `findings`"),
        ({"columns": {"mask": "Outline"}}, "does not read a `mask` column"),
    ],
)
def test_option_of_another_task_is_refused(cohort, tmp_path, options, message):
    with pytest.raises(Refusal, match=message):
        hilum.evaluate(FIXTURES / "format-1-findings", cohort, tmp_path, **options)


def test_report_is_self_contained_and_escapes_user_text(run):
    page = (run / "report.html").read_text(encoding="utf-8")
    url_prefixes = re.findall(r'(?:src|href)="(.{5})', page)
    assert set(url_prefixes) == {"data:"}
    assert len(url_prefixes) == 4 + 3 * 6  # the charts, and each finding's examples
    assert "&lt;w1&gt;" in page
    assert "<w1>" not in page
    assert "Fixed box" in page


def test_co_occurrence_diagonal_counts_the_positives(run):
    counts = json.loads((run / "metrics.json").read_bytes())["co_occurrence"]["counts"]
    assert np.diagonal(counts).tolist() == hilum.Evaluation.read(run).to_frame()["positives"].tolist()
