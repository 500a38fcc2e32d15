"""Models that users have stored must open in every later release. Never regenerate these fixtures: add new ones.

Each was trained on synthetic images by the release that wrote its format, and holds its predictions for one image.
`model-ids.json` holds the id that the same release derived DICOM UIDs from.
"""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.common import FIXTURES, write_cohort

import hilum
from hilum.networks.pretrained_weights import resolve_backbone
from hilum.tasks.registry import TASKS
from hilum.training.context import TrainingContext

MODEL_IDS = json.loads((FIXTURES / "model-ids.json").read_text())
TINY_HEAD = {"heads": 2, "width": 8, "epochs": 1}

pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture(scope="module")
def stored_models(tmp_path_factory):
    """Each fixture's directory, by name. A large network with sparse weights is stored as an archive."""
    directories = {}
    for path in FIXTURES.glob("format-*"):
        name = path.name.removesuffix(".tar.xz")
        directories[name] = path if path.is_dir() else tmp_path_factory.mktemp(name)
        if path.is_file():
            shutil.unpack_archive(path, directories[name])
    return directories


def read_pixels(path):
    return np.asarray(Image.open(path), int)


def test_fixtures_cover_every_format_1_recipe_and_every_task(stored_models):
    assert set(stored_models) == set(MODEL_IDS)
    configs = [hilum.load(directory).card for directory in stored_models.values()]
    recipes = {(config.task, config.recipe) for config in configs if config.format == 1}
    assert len(recipes) == 13
    assert {config.task for config in configs if config.format == 2} == set(TASKS)


@pytest.mark.parametrize("name", MODEL_IDS)
def test_stored_model_keeps_its_id(stored_models, name):
    assert hilum.load(stored_models[name]).card.compute_id() == MODEL_IDS[name]


@pytest.mark.parametrize("precisions", [["fp32"], []], ids=["OpenVINO", "PyTorch"])
@pytest.mark.parametrize("name", MODEL_IDS)
def test_stored_model_gives_its_stored_predictions(stored_models, name, precisions, tmp_path, monkeypatch):
    for module in "api.model", "networks.devices":
        monkeypatch.setattr(f"hilum.{module}.get_native_precisions", lambda: precisions)
    monkeypatch.chdir(FIXTURES)
    directory = stored_models[name]
    expected = pd.read_csv(directory / "predictions.csv")
    hilum.predict(directory, expected["image"], tmp_path, mpp=3, device="cpu")
    actual = pd.read_csv(tmp_path / "predictions.csv")

    # Areas depend on tissue detection, which is not part of a model. The mask is compared instead.
    columns = [column for column in expected if "mm2" not in column]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=1e-3, rtol=5e-3)
    if (directory / "boxes.csv").exists():
        expected_boxes = pd.read_csv(directory / "boxes.csv")
        actual_boxes = pd.read_csv(tmp_path / "boxes.csv")[expected_boxes.columns]
        pd.testing.assert_frame_equal(actual_boxes, expected_boxes, atol=1.0)
    if "map" in expected:
        differences = np.abs(read_pixels(tmp_path / actual["map"][0]) - read_pixels(directory / "map.png"))
        assert (differences <= 2).mean() > 0.998
    if "mask" in expected:
        mask, expected_mask = read_pixels(tmp_path / actual["mask"][0]), read_pixels(directory / "mask.png")
        is_tissue = (mask > 0) & (expected_mask > 0)
        assert is_tissue.sum() > 0.85 * (expected_mask > 0).sum()
        assert (mask == expected_mask)[is_tissue].mean() > 0.998


def test_stored_run_refuses_to_score_its_training_image(tmp_path):
    table = write_cohort(tmp_path, 4, seed=5)
    shutil.copy(FIXTURES / "training-image.png", tmp_path / "scan000.png")
    with pytest.raises(hilum.Refusal, match=r"scan000\.png"):
        hilum.evaluate(FIXTURES / "format-1-findings-run", table, tmp_path / "out", other_site=True)


def test_stored_run_refuses_to_score_its_training_patients(tmp_path):
    table = write_cohort(tmp_path, 4, seed=5)
    table.write_text(table.read_text().replace("secret5-0", "secret0-0"))
    with pytest.raises(hilum.Refusal, match="secret0-0"):
        hilum.evaluate(FIXTURES / "format-1-findings-run", table, tmp_path / "out")


def test_stored_run_serves_as_backbone_and_stays_checked(tmp_path):
    table = write_cohort(tmp_path, 60, seed=5)
    backbone = FIXTURES / "format-1-findings-run"
    model = hilum.train("findings", table, tmp_path / "run", backbone=backbone, settings=TINY_HEAD)
    assert model.card.backbone.name == "test_vit"
    assert model.card.notes == []


def test_stored_unchecked_model_stays_unchecked(tmp_path):
    run = tmp_path / "stored-run"
    shutil.copytree(FIXTURES / "format-1-classes-inherited", run / "model")
    shutil.copytree(FIXTURES / "format-1-findings-run/private", run / "private")
    with pytest.raises(hilum.Refusal, match="unchecked model"):
        hilum.train("findings", write_cohort(tmp_path, 60, seed=5), tmp_path / "run", backbone=run, settings=TINY_HEAD)


@pytest.mark.parametrize("name", MODEL_IDS)
def test_warm_start_from_a_stored_model_copies_every_tensor(stored_models, name):
    weights = resolve_backbone(str(stored_models[name]), "unused")
    config = weights.source_model
    recipe = TASKS[config.task].get_recipe(config.recipe)
    settings = recipe.settings_class.model_validate(config.settings)
    network = recipe.build_network(weights if config.backbone else None, settings, len(config.classes))
    context = SimpleNamespace(initial_weights=weights, targets=SimpleNamespace(names=config.classes))
    assert TrainingContext.load_matching_weights(context, network) == len(network.state_dict())


def test_migration_derives_the_overlap_flag_from_the_format_1_note(stored_models):
    assert not hilum.load(stored_models["format-1-classes-inherited"]).card.backbone_overlap_checked
    assert hilum.load(stored_models["format-1-classes"]).card.backbone_overlap_checked
