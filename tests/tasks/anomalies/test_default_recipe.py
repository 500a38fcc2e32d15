"""The task from end to end, with the default recipe."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances
from support.common import read_rows

import hilum
from hilum.io.tables import write_table
from hilum.synthetic.chest import draw_chest
from hilum.tasks.anomalies.inference import OUTLINE_LEVEL, AnomalyPredictor
from hilum.tasks.anomalies.networks.memory_bank import MemoryBank
from hilum.tasks.base import InputResult

pytestmark = pytest.mark.usefixtures("in_process_workers")


def get_scores(predictions):
    return [prediction.score for prediction in predictions]


def test_lesions_are_detected(oct_run):
    metrics = hilum.Evaluation.read(oct_run).metrics
    overall = metrics["anomalies"]["any disease"]
    assert set(metrics["anomalies"]) == {"any disease", "cysts", "detachment"}
    assert metrics["preparation"] == "retina"
    assert overall["auc"]["value"] > 0.95
    assert overall["sensitivity"]["value"] >= 0.9
    assert overall["specificity"]["value"] >= 0.8


def test_maps_outline_lesions(oct_run):
    pixel_metrics = hilum.Evaluation.read(oct_run).metrics["pixels"]
    assert pixel_metrics["auc"]["value"] > 0.95
    assert pixel_metrics["best"]["dice"]["value"] > 0.5
    rows = read_rows(oct_run / "predictions.csv")
    maps = np.stack([cv2.imread(oct_run / row["map"], cv2.IMREAD_UNCHANGED) for row in rows])
    assert maps.shape == (20, 128, 160)
    peaks = maps.max(axis=(1, 2))
    assert np.median(peaks[::2]) < OUTLINE_LEVEL < min(peaks[1::2])


def test_report_states_which_rows_were_used(oct_run):
    metrics = hilum.Evaluation.read(oct_run).metrics
    assert metrics["youden"]["chosen_on_these_rows"]
    assert metrics["youden"]["sensitivity"]["low"] is None
    assert metrics["threshold_patients"] == 41
    assert "3 diseased rows" in metrics["notes"][0]
    assert "1 unlabelled rows" in metrics["notes"][1]
    assert (oct_run / "report.html").read_text("utf-8").count("data:image/") >= 9


def test_model_files_hold_no_patient_id_or_path(oct_run, oct_table):
    for path in (oct_run / "model").iterdir():
        assert b"secret" not in path.read_bytes()
        assert oct_table.parent.name.encode() not in path.read_bytes()


def test_model_notes_disclose_the_memory_bank(oct_run):
    config = json.loads((oct_run / "model/model.json").read_bytes())
    assert "patient data" in config["notes"][0]
    assert config["settings"]["bank"] == 600


@pytest.mark.usefixtures("skip_charts")
def test_model_depends_only_on_healthy_training_rows(oct_run, oct_table, create_training_options, tmp_path):
    rows = pd.read_csv(oct_table, keep_default_na=False)
    healthy_table = oct_table.with_name("healthy.csv")
    rows[(rows["label"] == "Normal") | (rows["image"] == "eye46.png")].to_csv(healthy_table, index=False)
    model = hilum.train("anomalies", healthy_table, tmp_path, **create_training_options())
    for name in ("weights.safetensors", "familiarity.safetensors"):
        assert (tmp_path / "model" / name).read_bytes() == (oct_run / "model" / name).read_bytes()
    assert model.card.decoding == hilum.load(oct_run).card.decoding


def test_score_depends_on_neither_batch_nor_engine(oct_run, draw_scan, monkeypatch):
    images = [draw_scan(100 + seed, lesion)[0] for seed, lesion in enumerate([None, "cysts", "drusen", None])]
    model = hilum.load(oct_run)
    assert model.card.precisions
    batched = model.predict(images)
    assert [model.predict(image)[0].score for image in images] == pytest.approx(get_scores(batched), abs=2e-3)
    assert batched[0].healthy_exceeded < batched[1].healthy_exceeded == 1

    monkeypatch.setattr("hilum.api.model.get_native_precisions", list)
    for openvino_result, torch_result in zip(batched, hilum.load(oct_run).predict(images), strict=True):
        assert openvino_result.score == pytest.approx(torch_result.score, abs=0.1, rel=0.01)
        assert np.abs(openvino_result.heat_map() - torch_result.heat_map()).max() < 0.05


def test_another_organ_or_scanner_is_unfamiliar_and_disease_is_not(oct_run, draw_scan):
    rng = np.random.default_rng(0)
    chest = draw_chest(rng).pixels
    noisy_scan = cv2.add(draw_scan(200)[0], rng.integers(0, 60, (128, 160), np.uint8))
    predictions = hilum.load(oct_run).predict([chest, noisy_scan, draw_scan(200, "drusen")[0]])
    assert [prediction.unfamiliar for prediction in predictions] == [True, True, False]
    assert {row["unfamiliar"] for row in read_rows(oct_run / "predictions.csv")[::2]} == {"False"}


def test_blank_image_fails(oct_run):
    predictions = hilum.load(oct_run).predict(np.zeros((64, 64), np.uint8))
    assert len(predictions) == 0
    assert "blank" in predictions.failures[0].reason


def test_predict_warns_once_about_dropped_channels(oct_run, draw_scan, tmp_path, caplog):
    channels = np.stack([draw_scan(seed)[0] for seed in range(4)])
    rgba_colors = [0x0000FFFF, 0x00FF00FF, -0x00FFFF01, -1]  # as signed integers: blue, green, red and white
    metadata = {"axes": "CYX", "Channel": {"Color": rgba_colors}}
    paths = [tmp_path / "first.ome.tif", tmp_path / "second.ome.tif"]
    for path in paths:
        tifffile.imwrite(path, channels, photometric="minisblack", metadata=metadata)
    assert len(hilum.load(oct_run).predict(paths)) == 2
    assert caplog.text.count("omits 1 of them") == 1


def test_map_of_a_crop_is_in_file_pixels(oct_run, draw_scan, tmp_path):
    pixels, lesion_mask = draw_scan(7, "detachment")
    Image.fromarray(np.pad(pixels, ((30, 5), (100, 0)), constant_values=90)).save(tmp_path / "screen.png")
    write_table(tmp_path / "new.csv", ["image", "x", "y", "width", "height"], [["screen.png", 100, 30, 160, 128]])
    heat_map = hilum.load(oct_run).predict(tmp_path / "new.csv")[0].grey_map()
    assert heat_map.shape == (163, 260)
    assert not heat_map[:, :100].any()
    crop_map = heat_map[30:-5, 100:]
    assert np.median(crop_map[lesion_mask]) > np.quantile(crop_map[~lesion_mask], 0.95)


def test_predict_imports_no_pytorch_and_lists_failures(oct_run, oct_table, tmp_path):
    broken_path, image_path, output_directory = (
        tmp_path / "broken.png",
        oct_table.with_name("eye46.png"),
        tmp_path / "out",
    )
    broken_path.write_bytes(b"no image")
    script = (
        "import hilum, sys; hilum.predict(sys.argv[1], sys.argv[3:], sys.argv[2]); "
        "assert not {'torch', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, oct_run, output_directory, broken_path, image_path], check=True)
    (row,) = read_rows(output_directory / "predictions.csv")
    assert row["anomalous"] == "True"
    assert (output_directory / row["map"]).is_file()
    assert (output_directory / "index.html").is_file()
    assert [failure["image"] for failure in read_rows(output_directory / "failures.csv")] == [str(broken_path)]

    hilum.predict(oct_run, image_path, tmp_path / "table-only", table_only=True)
    assert read_rows(tmp_path / "table-only/predictions.csv") == [row | {"map": ""}]
    assert not (tmp_path / "table-only/maps").exists()


@pytest.mark.usefixtures("skip_charts")
def test_row_that_fails_in_prediction_is_scored_as_if_absent(oct_run, oct_table, tmp_path, monkeypatch):
    rows = pd.read_csv(oct_table, keep_default_na=False)[45:52]
    full_table, reduced_table = oct_table.with_name("full.csv"), oct_table.with_name("reduced.csv")
    rows.to_csv(full_table, index=False)
    rows[rows["image"] != "eye46.png"].to_csv(reduced_table, index=False)
    expected = hilum.evaluate(oct_run, reduced_table, tmp_path / "reduced").metrics
    predict_with_inputs = AnomalyPredictor.predict_with_inputs

    def predict_with_one_failure(*arguments):
        for result, network_inputs in predict_with_inputs(*arguments):
            if result.source.name == "eye46.png":
                yield InputResult.from_error(result.source, "damaged"), []
            else:
                yield result, network_inputs

    monkeypatch.setattr(AnomalyPredictor, "predict_with_inputs", predict_with_one_failure)
    actual = hilum.evaluate(oct_run, full_table, tmp_path / "full").metrics
    assert actual["failed"] == 1
    for key in ("images", "anomalies", "youden", "pixels"):
        assert actual[key] == expected[key]


def test_volumes_are_scored_whole_and_frame_by_frame(write_oct_cohort, create_training_options, draw_scan, tmp_path):
    rows = [("0", "train")] * 12 + [("0.0", "test"), ("cysts", "test")] * 2
    table = write_oct_cohort(tmp_path / "volumes", rows, frame_count=3)
    model = hilum.train("anomalies", table, tmp_path / "run", **create_training_options())
    reference = model.card.decoding
    assert reference["volumes"]["frames"] == 3
    assert reference["volumes"]["threshold"] > reference["scans"]["threshold"]
    metrics = hilum.Evaluation.read(tmp_path / "run").metrics
    assert metrics["images"] == 4
    assert metrics["anomalies"]["cysts"]["sensitivity"]["value"] == 1
    assert metrics["frames"]["images"] == 12
    assert metrics["frames"]["diseased"] == 2
    assert metrics["frames"]["sensitivity"]["value"] == 1
    assert metrics["frames"]["auc"]["value"] is None  # two diseased patients are too few

    frames = [draw_scan([13, index], lesion)[0] for index, lesion in enumerate([None, "cysts", None])]
    expected_scores = pytest.approx(get_scores(model.predict(frames)), abs=2e-3)
    assert get_scores(model.predict(np.stack(frames))) == expected_scores
    predictions = hilum.predict(tmp_path / "run", table.with_name("eye13.tif"), tmp_path / "out").to_frame()
    assert predictions["frame"].tolist() == [1, 2, 3]
    assert predictions["score"].tolist() == expected_scores
    (volume,) = read_rows(tmp_path / "out/volumes.csv")
    assert volume["frames"] == "3"
    assert float(volume["score"]) == predictions["score"][1]
    assert volume["anomalous"] == "True"


@pytest.mark.usefixtures("skip_charts")
def test_another_organ_needs_no_option_and_no_labels(create_training_options, tmp_path, caplog):
    rng = np.random.default_rng(0)
    chests = [draw_chest(rng, 96, 96) for _ in range(150)]
    healthy_images = [chest.pixels for chest in chests if not chest.boxes]
    test_images, train_images = healthy_images[:10], healthy_images[10:]
    (tmp_path / "healthy").mkdir()
    for index, pixels in enumerate(train_images):
        cv2.imwrite(tmp_path / f"healthy/{index}.png", cv2.convertScaleAbs(pixels, alpha=255))
    options = create_training_options(images=30)
    model = hilum.train("anomalies", tmp_path / "healthy", tmp_path / "run", independent_images=True, **options)
    assert model.card.settings["preparation"] == "none"
    assert model.card.decoding["scans"]["patients"] <= 30
    assert "taken for healthy" in caplog.text
    assert "--set images=N" in caplog.text

    images_with_rings = [cv2.circle(pixels.copy(), (30, 45), 12, 0, 4) for pixels in test_images]
    ring_scores = get_scores(model.predict(images_with_rings))
    assert np.median(ring_scores) > np.quantile(get_scores(model.predict(test_images)), 0.9)


@pytest.mark.usefixtures("skip_charts")
def test_color_and_absolute_intensity_reach_the_model(create_training_options, tmp_path):
    rng = np.random.default_rng(0)
    images = [cv2.blur(rng.integers(0, 256, (64, 64, 3), np.uint8), (5, 5)) // 2 for _ in range(24)]
    train_images, test_images = images[:20], images[20:]
    for index, image in enumerate(train_images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    write_table(tmp_path / "table.csv", ["image", "patient"], [[f"{index}.png", index] for index in range(20)])
    model = hilum.train("anomalies", tmp_path / "table.csv", tmp_path / "run", **create_training_options(stretch=False))
    assert model.card.preprocessing.channels == 3
    dimmed_scores = get_scores(model.predict([image // 3 for image in test_images]))
    assert min(dimmed_scores) > max(get_scores(model.predict(test_images)))


def test_compare_scores_the_diseased_rows_of_each_fold(write_oct_cohort, create_training_options, tmp_path):
    table = write_oct_cohort(tmp_path / "cohort", [("normal", "train")] * 20 + [("detachment", "train")] * 6)
    hilum.compare("anomalies", table, tmp_path / "out", folds=2, **create_training_options())
    scores = pd.read_csv(tmp_path / "out/predictions.csv").set_index("image")["score"]
    scores = scores[[f"eye{index}.png" for index in range(26)]].to_numpy()
    assert np.median(scores[20:]) > scores[:20].max()


@pytest.mark.parametrize(
    ("replaced_columns", "options", "message"),
    [
        ({"label": "good"}, {}, "0 healthy patients.*good.*--normal-label"),
        ({"mask": "missing.png"}, {}, "masks do not exist"),
        ({}, {"minutes": 0.2}, "too short|ran out"),
    ],
)
def test_train_refuses_unusable_input(oct_table, create_training_options, tmp_path, replaced_columns, options, message):
    table = oct_table.with_name("changed.csv")
    pd.read_csv(oct_table).assign(**replaced_columns).to_csv(table, index=False)
    with pytest.raises(hilum.Refusal, match=message):
        hilum.train("anomalies", table, tmp_path, **create_training_options(), **options)


@pytest.mark.parametrize("patch_count", [70, 900])
def test_memory_bank_distances_match_scikit_learn(patch_count):
    rng = np.random.default_rng(0)
    stds = np.linspace(2, 0.1, 32)
    healthy = (rng.normal(size=(patch_count, 32)) * stds).astype(np.float32)
    queries = (rng.normal(size=(40, 32)) * stds).astype(np.float32)
    pca = PCA(8).fit(healthy)
    neighbor_distances = pairwise_distances(pca.transform(queries), pca.transform(healthy[:500])).min(axis=1)
    reconstruction_errors = np.linalg.norm(queries - pca.inverse_transform(pca.transform(queries)), axis=1)
    actual = MemoryBank.from_patches(torch.from_numpy(healthy), 500)(torch.from_numpy(queries))
    np.testing.assert_allclose(actual, np.sqrt(neighbor_distances**2 + 3 * reconstruction_errors**2), rtol=1e-3)
