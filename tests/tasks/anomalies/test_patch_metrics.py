"""Patch-level ROC against lesion masks."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support.common import FIXTURES

import hilum
from hilum.io.image_source import ImageSource
from hilum.tasks.anomalies import patch_metrics
from hilum.tasks.anomalies.patch_metrics import PatchScores, map_pixels_to_tiles
from hilum.tasks.anomalies.retina import flatten_retina
from hilum.tasks.base import PredictOptions

pytestmark = pytest.mark.usefixtures("in_process_workers")


def predict_frame(predictor, pixels):
    ((result, (network_input,)),) = predictor.predict_with_inputs([ImageSource("scan", pixels)], PredictOptions())
    return result.predictions[0], network_input


def test_lesion_pixel_maps_to_the_tile_that_flattening_moves_it_to(draw_scan):
    _, band = flatten_retina(draw_scan(0)[0], (192, 256))
    tile_map = map_pixels_to_tiles((128, 160), (3, 4), band)
    assert set(np.unique(tile_map)) == set(range(-1, 12))
    for tile_index in range(12):
        flattened_mask = band.flatten_image((tile_map == tile_index).astype(np.float32), (192, 256))
        tile_means = flattened_mask.reshape(3, 64, 4, 64).mean(axis=(1, 3)).ravel()
        assert tile_means[tile_index] > 0.95
        assert np.delete(tile_means, tile_index).max() < 0.05


def test_one_lesion_pixel_makes_one_patch_positive_and_auc_matches_scikit_learn(draw_scan, monkeypatch):
    predictor = hilum.load(FIXTURES / "format-1-anomalies", "cpu").predictor
    patch_scores = PatchScores(predictor)
    for patient_index in range(6):
        pixels, _ = draw_scan(patient_index, "cysts")
        prediction, network_input = predict_frame(predictor, pixels)
        lesion_mask = np.zeros(prediction.region.shape, bool)
        lesion_mask[pixels[prediction.region.slices][:, 60].argmax(), 60] = True
        patch_scores.add_frame(f"patient{patient_index}", prediction, network_input, lesion_mask)
    patches = patch_scores.sample_patches()
    assert patches.statuses.sum() == 6
    auc = patches.compute_metrics()["scores"]["score"]["auc"].value
    assert auc == pytest.approx(roc_auc_score(patches.statuses, patches.scores["score"]), abs=1e-5)

    monkeypatch.setattr(patch_metrics, "MAX_PATCH_COUNT", 40)
    assert patch_scores.sample_patches().compute_metrics()["count"] == 40


def test_onnx_file_without_tile_scores_gives_the_same_patch_scores_as_pytorch(draw_scan):
    pixels, lesion_mask = draw_scan(0, "cysts")
    lesion_mask[:, 80:] = False
    lesion_mask[70, 40] = True
    onnx_model, torch_model = (hilum.load(FIXTURES / "format-1-acae", "cpu") for _ in range(2))
    torch_model.config = torch_model.config.model_copy(update={"precisions": {}})
    samples = []
    for model, has_tile_scores in [(onnx_model, False), (torch_model, True)]:
        prediction, network_input = predict_frame(model.predictor, pixels)
        assert (prediction.tile_scores is not None) == has_tile_scores
        patch_scores = PatchScores(model.predictor)
        patch_scores.add_frame("patient", prediction, network_input, lesion_mask[prediction.region.slices])
        samples.append(patch_scores.sample_patches())
        assert samples[-1].scores["score"].max() == pytest.approx(prediction.score, abs=1e-3)
    for name in ("R", "D", "P_D"):
        assert samples[0].scores[name] == pytest.approx(samples[1].scores[name], rel=0.03, abs=0.02)


def test_evaluate_reports_patch_metrics_of_the_score_and_its_baselines(write_oct_cohort, tmp_path):
    table = write_oct_cohort(tmp_path / "cohort", [("normal", "test"), ("cysts", "test")] * 5)
    metrics = hilum.evaluate(FIXTURES / "format-1-anogan", table, tmp_path / "out", device="cpu").metrics["patches"]
    assert list(metrics["scores"]) == ["score", "R", "D", "P_D", "GAN_R", "GAN_R_D"]
    assert (metrics["count"], metrics["patients"]) == (20, 10)
    for score_metrics in metrics["scores"].values():
        assert 5 <= score_metrics["diseased"] <= 10
        assert score_metrics["auc"]["low"] <= score_metrics["auc"]["value"] <= score_metrics["auc"]["high"]
    assert 'alt="ROC curves of the patches"' in (tmp_path / "out/report.html").read_text(encoding="utf-8")
