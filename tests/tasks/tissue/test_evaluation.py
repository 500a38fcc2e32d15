"""Evaluating a stored model."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from support.common import read_rows
from support.slide_files import corrupt_tile

import hilum
from hilum.io.tables import write_table
from hilum.synthetic.slides import write_slide

pytestmark = pytest.mark.usefixtures("in_process_workers")


def write_labeled_cohort(directory, slide_paths, labels, class_names):
    Image.fromarray(labels).save(directory / "mask.png")
    write_table(directory / "classes.csv", ["value", "name"], list(enumerate(class_names, 1)))
    rows = [[path, "mask.png", index] for index, path in enumerate(slide_paths)]
    write_table(directory / "slides.csv", ["image", "mask", "patient"], rows)
    return directory / "slides.csv"


def test_evaluate_agrees_with_the_mask_and_lists_a_damaged_slide(
    copy_stored_model, synthetic_slide, slide_path, tmp_path
):
    model_directory = copy_stored_model(classes=["<b>", "Stroma", "Tumor"])
    damaged_path = tmp_path / "damaged.tif"
    write_slide(damaged_path, synthetic_slide.pixels[::-1], 2.0)
    corrupt_tile(damaged_path, 6)
    labels = synthetic_slide.labels
    table = write_labeled_cohort(tmp_path, [slide_path, damaged_path], labels, ["tumor", "STROMA", "Adipose"])
    metrics = hilum.evaluate(model_directory, table, tmp_path / "out").metrics
    assert metrics["images"] == 1
    assert metrics["failed"] == 1
    assert any("no such class: Adipose" in note for note in metrics["notes"])
    assert metrics["tissue"]["<b>"]["iou"]["value"] is None
    assert "</span> &lt;b&gt;<" in (tmp_path / "out/report.html").read_text(encoding="utf-8")

    (prediction,) = hilum.load(model_directory).predict(slide_path)
    mask = cv2.resize(tifffile.imread(prediction.mask), (900, 700), interpolation=cv2.INTER_NEAREST_EXACT)
    is_scored = np.isin(labels, [1, 2])
    is_predicted_tumor = mask[is_scored] == 3
    is_true_tumor = labels[is_scored] == 1
    expected_iou = (is_predicted_tumor & is_true_tumor).sum() / (is_predicted_tumor | is_true_tumor).sum()
    assert metrics["tissue"]["Tumor"]["iou"]["value"] == pytest.approx(expected_iou, abs=0.015)


def test_labeled_background_of_a_region_is_scored_as_its_class_and_adds_no_area(
    copy_stored_model, synthetic_slide, slide_path, tmp_path
):
    labels = np.where(synthetic_slide.labels == 0, 2, synthetic_slide.labels).astype(np.uint8)
    table = write_labeled_cohort(tmp_path, [slide_path], labels, ["Tumor", "Stroma", "Fat"])
    metrics = hilum.evaluate(copy_stored_model(glass_label=2), table, tmp_path / "out").metrics
    stroma_metrics = metrics["tissue"]["Stroma"]
    assert stroma_metrics["labelled_mm2"] == pytest.approx((labels == 2).mean() * 1.8 * 1.4, rel=0.01)
    assert stroma_metrics["recall"]["value"] > 0.9
    (row,) = read_rows(tmp_path / "out/predictions.csv")
    class_mm2 = [float(row[f"mm2_{name}"]) for name in metrics["tissue"]]
    assert sum(class_mm2) == pytest.approx(float(row["tissue_mm2"]), abs=1e-5)
