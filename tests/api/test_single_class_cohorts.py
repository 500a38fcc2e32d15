"""`evaluate` scores a cohort of one label with stored models, and its report is safe to share."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import binomtest
from support.common import FIXTURES

import hilum

IMAGE_COUNT = 6

pytestmark = pytest.mark.usefixtures("in_process_workers")


def evaluate_one_label(directory, task, column, label):
    """Return the evaluation, its predictions and its report, for a table of absolute paths."""
    rng = np.random.default_rng(0)
    paths = [directory / f"scan{index}.png" for index in range(IMAGE_COUNT)]
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8)).resize((96, 96), Image.BICUBIC).save(path)
    table = pd.DataFrame({"image": paths, "patient": [f"p{index}" for index in range(IMAGE_COUNT)], column: label})
    table.to_csv(directory / "cohort.csv", index=False)
    evaluation = hilum.evaluate(FIXTURES / f"format-1-{task}", directory / "cohort.csv", directory / "out")
    report = (directory / "out/report.html").read_text(encoding="utf-8")
    assert any(note.startswith("Too rare to score well") for note in evaluation.metrics["notes"])
    assert "holds patient data" in report
    assert "scan" in report
    assert directory.name not in report
    return evaluation, pd.read_csv(directory / "out/predictions.csv"), report


def get_exact_estimate(successes):
    low, high = binomtest(int(successes.sum()), len(successes)).proportion_ci(method="exact")
    return pytest.approx({"value": successes.mean(), "low": low, "high": high}, abs=1e-5)


@pytest.mark.parametrize(("column", "label"), [("findings", "No Finding"), ("Normal", 1)])
def test_all_normal_cohort_gives_each_findings_specificity(tmp_path, column, label):
    evaluation, predictions, report = evaluate_one_label(tmp_path, "findings", column, label)
    config = hilum.load(FIXTURES / "format-1-findings").config
    title, estimates = evaluation.summarize_metrics()
    assert title == "Specificity"
    for name, threshold in zip(config.classes, config.thresholds, strict=True):
        assert estimates[name] == get_exact_estimate(predictions[f"p_{name}"] < threshold)
    operating_point = evaluation.metrics["operating_point"]
    assert operating_point["normal_images_clear"] == get_exact_estimate(predictions["findings"].isna())
    assert operating_point["rule"] is None
    assert "does not record how they were chosen" in report


def test_all_healthy_cohort_gives_the_false_alarm_rate(tmp_path):
    evaluation, predictions, report = evaluate_one_label(tmp_path, "anomalies", "label", "normal")
    scores = evaluation.metrics["anomalies"]["any disease"]
    assert scores["specificity"] == get_exact_estimate(~predictions["anomalous"])
    assert scores["false_alarm_rate"] == get_exact_estimate(predictions["anomalous"])
    assert "Measured false-alarm rate" in report


@pytest.mark.parametrize("task", ["classes", "grades"])
def test_one_class_cohort_gives_the_other_classes_specificity(tmp_path, task):
    label, other_label, *_ = hilum.load(FIXTURES / f"format-1-{task}").classes
    evaluation, predictions, _ = evaluate_one_label(tmp_path, task, "label", label)
    _, estimates = evaluation.summarize_metrics()
    assert estimates["accuracy"] == get_exact_estimate(predictions["label"] == label)
    assert estimates[f"specificity, {other_label}"] == get_exact_estimate(predictions["label"] != other_label)


def test_new_model_records_and_reports_its_threshold_rule(run):
    assert hilum.load(run).config.threshold_rule == "matched-count"
    assert "about as many images are flagged" in (run / "report.html").read_text(encoding="utf-8")
