"""Recovering the training images' type from the weights of a model that does not record it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.common import FIXTURES

import hilum
from hilum.inference.model_directory import WEIGHTS_FILE, ModelDirectory
from hilum.inference.ood_detection import OodDetector
from hilum.networks.pretrained_weights import resolve_backbone
from hilum.tasks.tissue.recipes.default import DEFAULT_BACKBONE, EnsembleSettings, build_ensemble
from hilum.tasks.tissue.training_color import estimate_training_color, is_trained_on_darkfield
from hilum.utils.hashing import hash_file


def write_batch_norm_statistics(directory, patch):
    """Replace a stored model's batch-norm statistics with those of one (128, 128, 3) patch, as training does."""
    weights = resolve_backbone(str(directory), DEFAULT_BACKBONE)
    network = build_ensemble(weights, None, EnsembleSettings.from_values(weights.source_model.settings), 3).train()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    view = torch.from_numpy(patch.copy())[None]
    with torch.no_grad():
        network(view, view)
    path = directory / "new.safetensors"
    save_file({key: tensor.contiguous() for key, tensor in network.state_dict().items()}, path)
    config = json.loads((directory / "model.json").read_bytes()) | {"format": 2}
    config["files"][WEIGHTS_FILE] = hash_file(path)
    del weights, network  # they may map the old file
    path.replace(directory / WEIGHTS_FILE)
    (directory / "model.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["format-1-tissue", "format-1-tissue-light", "format-1-dmmn"])
def test_stored_brightfield_model_is_not_taken_for_darkfield(name):
    assert not is_trained_on_darkfield(ModelDirectory(FIXTURES / name))


@pytest.mark.parametrize("is_darkfield", [True, False], ids=["fluorescence", "dark H&E"])
def test_fluorescence_is_familiar_only_to_a_model_with_dark_training_statistics(
    is_darkfield, copy_stored_model, synthetic_slide, monkeypatch
):
    brightfield = synthetic_slide.pixels[286:414, 386:514]
    fluorescence = (255 - brightfield[..., 1:2]) * np.uint8([1, 0, 1])
    patch = fluorescence if is_darkfield else brightfield // 2
    directory = copy_stored_model()
    write_batch_norm_statistics(directory, patch)
    assert estimate_training_color(ModelDirectory(directory)) == pytest.approx(patch.mean(axis=(0, 1)), abs=6)

    monkeypatch.setattr(OodDetector, "is_unfamiliar", lambda *_: False)
    (prediction,) = hilum.load(directory).predict(fluorescence, mpp=3)
    assert prediction.unfamiliar != is_darkfield
