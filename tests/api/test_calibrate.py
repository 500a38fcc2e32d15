"""`calibrate`: the stored model reaches the operating point, and its patients count as seen."""

import shutil

import numpy as np
import pandas as pd
import pytest
from support.cli import invoke_cli
from support.common import FIXTURES, write_cohort
from support.study_cohorts import skip_report_pictures, write_labeled_cohort

import hilum
from hilum import Refusal
from hilum.api.study.thresholds import fit_recalibration
from hilum.metrics.threshold_selection import OperatingPoint
from hilum.tasks.classes.inference import ClassesPredictor, select_class_indices
from hilum.tasks.classes.recalibration import ClassesRecalibrator, GradesRecalibrator
from hilum.tasks.common.recalibrator import CalibrationRows
from hilum.tasks.findings.recalibration import FindingsRecalibrator

pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture(autouse=True)
def fast_reports(monkeypatch):
    skip_report_pictures(monkeypatch)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("site"), 70, 1, split=lambda index: "val" if index < 60 else "test")


def read_thresholds(directory):
    return pd.read_csv(directory / "thresholds.csv", index_col="class")


def test_stored_scores_give_the_thresholds_of_rescored_validation_rows(run, cohort, tmp_path):
    result = invoke_cli("calibrate", run, "--out", tmp_path / "stored", "--operating-point", "specificity=0.8")
    assert result.exit_code == 0
    model, original = hilum.load(tmp_path / "stored"), hilum.load(run)
    assert model.config.threshold_rule == "specificity=0.8"
    assert (model.config.calibration, model.config.files) == (original.config.calibration, original.config.files)
    assert (read_thresholds(tmp_path / "stored")["specificity"] >= 0.8).all()

    old_run = shutil.copytree(run, tmp_path / "old")
    (old_run / "private/validation.npz").unlink()
    with pytest.raises(Refusal, match="Give as DATA the table that it was trained on"):
        hilum.calibrate(old_run, out=tmp_path / "rescored", operating_point="specificity=0.8")
    rescored = hilum.calibrate(old_run, cohort, tmp_path / "rescored", operating_point="specificity=0.8")
    assert rescored.config.calibration == original.config.calibration
    assert rescored.config.thresholds == pytest.approx(model.config.thresholds, abs=0.03)


def test_new_site_reaches_the_sensitivity_and_counts_as_seen(run, site, tmp_path):
    model = hilum.calibrate(run, site, tmp_path / "run2", operating_point="sensitivity=0.8")
    rows = pd.read_csv(site).query("split == 'val'")
    predictions = model.predict([site.with_name(name) for name in rows["image"]])
    is_positive = rows["findings"].str.contains("Mass").to_numpy()
    flags = np.array(["Mass" in prediction.findings for prediction in predictions])
    assert flags[is_positive].sum() == np.ceil(0.8 * is_positive.sum())
    assert read_thresholds(tmp_path / "run2").loc["Mass", "false_positives"] == flags[~is_positive].sum()
    mean_probability = np.mean([prediction.probabilities["Mass"] for prediction in predictions])
    assert mean_probability == pytest.approx(is_positive.mean(), abs=0.01)
    assert "secret" not in (tmp_path / "run2/model/README.md").read_text("utf-8")

    assert hilum.evaluate(tmp_path / "run2", site, tmp_path / "test", against=run).metrics["images"] == 10
    # New images of calibration patients are refused even where --other-site waives the training ids.
    follow_up = pd.read_csv(site).query("split == 'test'").assign(patient="secret1-0")
    for name in follow_up["image"]:
        shutil.copy(site.with_name(name), tmp_path)
    follow_up.to_csv(tmp_path / "follow-up.csv", index=False)
    with pytest.raises(Refusal, match="calibrated on the patients secret1-0"):
        hilum.evaluate(tmp_path / "run2", tmp_path / "follow-up.csv", tmp_path / "out", other_site=True)


def test_too_few_cases_are_refused_and_nothing_is_written(run, tmp_path):
    with pytest.raises(Refusal, match=r"too few cases: \d+ positive patients?, and sensitivity=0.99 needs 100"):
        hilum.calibrate(run, out=tmp_path, operating_point="sensitivity=0.99")
    assert not (tmp_path / "model").exists()


def test_finding_without_cases_keeps_its_calibration_and_threshold(run, site, tmp_path):
    table = pd.read_csv(site)
    table.assign(Mass=table.pop("findings").str.contains("Mass").astype(int)).to_csv(site.with_name("mass.csv"))
    config = hilum.calibrate(run, site.with_name("mass.csv"), tmp_path, operating_point="youden").config
    original = hilum.load(run).config
    assert config.thresholds[:2] == original.thresholds[:2]
    assert config.calibration.slopes[:2] == original.calibration.slopes[:2]
    assert read_thresholds(tmp_path)["rule"].tolist() == ["unchanged", "unchanged", "youden"]
    assert any("too few cases" in note for note in config.notes)


def test_threshold_refitted_to_the_site_is_not_reported_as_unchanged():
    config = hilum.load(FIXTURES / "format-2-findings").config
    labels = np.zeros((400, len(config.classes)), np.int8)
    labels[:200, 0] = labels[:40, 1] = 1  # sensitivity=0.99 needs 100 positive patients
    rows = CalibrationRows(labels + np.random.default_rng(0).normal(size=labels.shape), labels, np.arange(400))
    recalibrator = FindingsRecalibrator()
    recalibration = fit_recalibration(recalibrator, config, rows, OperatingPoint.parse("sensitivity=0.99"), [])
    site_rule = recalibrator.fit_site(config, rows).config.threshold_rule
    assert recalibration.config.thresholds[1] != config.thresholds[1]
    assert [row["rule"] for row in recalibration.threshold_rows[:2]] == ["sensitivity=0.99", site_rule]


@pytest.mark.parametrize("task", ["grades", "anomalies"])
def test_format_1_model_predicts_what_thresholds_csv_counts(task, tmp_path):
    table_path = write_labeled_cohort(tmp_path, task, 24 if task == "anomalies" else 50)
    model = hilum.calibrate(
        FIXTURES / f"format-1-{task}", table_path, tmp_path / "run2", operating_point="specificity=0.7"
    )
    assert not model.config.backbone_overlap_checked  # the fixture's training patients are unknown
    predictions = model.predict(table_path)
    if task == "anomalies":
        flags = [prediction.anomalous for prediction in predictions]
    else:
        flags = [prediction.label == model.classes[-1] for prediction in predictions]
    row = read_thresholds(tmp_path / "run2").iloc[-1]
    assert row["specificity"] >= 0.7
    assert sum(flags) == row["true_positives"] + row["false_positives"]


@pytest.mark.parametrize("positive", ["a", "b"])
def test_either_of_two_classes_can_be_positive(positive):
    config = hilum.load(FIXTURES / "format-1-classes").config
    calibration = config.calibration.create_identity(2)
    config = config.model_copy(update={"classes": ["a", "b"], "calibration": calibration, "thresholds": [0, 0]})
    labels = np.eye(2, dtype=np.int8)[np.arange(100) % 2]
    rows = CalibrationRows(labels + np.random.default_rng(0).normal(size=(100, 2)), labels, np.arange(100))
    operating_point = OperatingPoint.parse("sensitivity=0.9")
    recalibrator = ClassesRecalibrator(positive)
    decision = recalibrator.get_decisions(config, rows)[positive]
    threshold = operating_point.select_threshold(decision.scores, decision.labels, rows.patients)
    thresholds = recalibrator.set_thresholds(config, {positive: threshold}, operating_point).thresholds
    probabilities = ClassesPredictor.compute_probabilities(calibration, {"logits": rows.raw_scores})
    is_correct = select_class_indices(probabilities, thresholds) == labels.argmax(axis=1)
    assert is_correct[decision.labels == 1].mean() == 0.9


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("tissue", {"operating_point": "youden"}, "no threshold to calibrate"),
        ("classes", {"operating_point": "youden"}, "most probable of"),
        ("findings", {}, "nothing to change"),
        ("findings", {"operating_point": "youden"}, "labelled rows that it has not seen"),
    ],
)
def test_impossible_request_is_refused(task, options, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        hilum.calibrate(FIXTURES / f"format-1-{task}", out=tmp_path, **options)


def test_source_run_is_never_the_output(run):
    with pytest.raises(Refusal, match="Choose another --out"):
        hilum.calibrate(run, out=run, operating_point="youden", overwrite=True)


def test_overlap_stays_unchecked_after_calibration_without_private_directory(run, site, tmp_path):
    model_directory = shutil.copytree(run / "model", tmp_path / "copy/model")
    hilum.calibrate(model_directory, site, tmp_path / "run2")
    assert not hilum.evaluate(tmp_path / "run2", site, tmp_path / "test").metrics["overlap_checked"]
    assert not hilum.evaluate(run, site, tmp_path / "paired", against=tmp_path / "run2").metrics["overlap_checked"]


def test_other_training_run_is_never_the_output(run, tmp_path):
    other_run = shutil.copytree(run, tmp_path / "other")
    with pytest.raises(Refusal, match="contains a training run"):
        hilum.calibrate(run, out=other_run, operating_point="youden", overwrite=True)
    assert hilum.load(other_run).config == hilum.load(run).config


def test_training_table_with_new_rows_is_refused(run, cohort, site, tmp_path):
    tables = [pd.read_csv(path)[["image", "patient", "findings"]] for path in (cohort, site)]
    for table, path in zip(tables, (cohort, site), strict=True):
        table["image"] = [str(path.with_name(name)) for name in table["image"]]
    pd.concat(tables).to_csv(tmp_path / "combined.csv", index=False)
    with pytest.raises(Refusal, match="both training rows and 70 new images"):
        hilum.calibrate(run, tmp_path / "combined.csv", tmp_path / "run2", operating_point="youden")


def test_training_table_is_refused_after_recalibration_to_another_site(run, cohort, site, tmp_path):
    hilum.calibrate(run, site, tmp_path / "run2")
    with pytest.raises(Refusal, match="recalibrated to another site"):
        hilum.calibrate(tmp_path / "run2", cohort, tmp_path / "run3", operating_point="youden")


def test_grade_threshold_adjusted_for_ascending_order_has_a_note():
    config = hilum.load(FIXTURES / "format-1-grades").config
    calibration = config.calibration.create_identity(3)
    config = config.model_copy(update={"classes": ["a", "b", "c"], "calibration": calibration, "thresholds": [0] * 3})
    grades = np.repeat([0, 2, 0, 1], [10, 6, 10, 30])  # in ascending order of score
    logits = np.outer(np.linspace(-2, 2, len(grades)), [-1, 0, 1])
    rows = CalibrationRows(logits, np.eye(3, dtype=np.int8)[grades], np.arange(len(grades)))
    recalibration = fit_recalibration(GradesRecalibrator(), config, rows, OperatingPoint.parse("youden"), None)
    assert [row["rule"] for row in recalibration.threshold_rows] == ["youden", "adjusted"]
    assert "not set to youden for c or higher (adjusted from" in recalibration.config.notes[-1]
