"""Every recipe on a GPU. These tests skip where PyTorch finds none."""

import numpy as np
import pytest
import torch
from support.recipes import RECIPE_CASES, get_training_options, write_separable_cohort

import hilum
from hilum.training.export import TOLERANCE

AVAILABLE_DEVICES = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
DEVICES = [
    pytest.param(name, marks=pytest.mark.skipif(not is_available, reason=f"no {name} device"))
    for name, is_available in AVAILABLE_DEVICES.items()
]


@pytest.fixture
def train_recipe(backbones, tmp_path):
    def train_on_device(task, recipe, device, name):
        table = write_separable_cohort(task, tmp_path / f"{name}-data")
        options = get_training_options(task, recipe, backbones / "test_efficientnet.safetensors")
        hilum.train(task, table, tmp_path / name, device=device, **options)
        return tmp_path / name, table

    return train_on_device


def assert_devices_agree(run, data, device):
    on_cpu, on_gpu = (hilum.load(run, name).predict(data).to_frame() for name in ("cpu", device))
    if "score" in on_cpu:  # in units of the healthy scans' spread
        np.testing.assert_allclose(on_gpu["score"], on_cpu["score"], atol=0.15, rtol=0.02)
    elif "tissue_mm2" in on_cpu:
        fractions = [frame.filter(like="mm2_").div(frame["tissue_mm2"], axis=0) for frame in (on_gpu, on_cpu)]
        np.testing.assert_allclose(*fractions, atol=TOLERANCE)
    else:
        assert on_cpu.filter(like="p_").std().max() > 1e-3
        np.testing.assert_allclose(on_gpu.filter(like="p_"), on_cpu.filter(like="p_"), atol=TOLERANCE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("task", "recipe"), RECIPE_CASES)
def test_gpu_training_is_repeatable_and_predictions_match_the_cpu(train_recipe, task, recipe, device):
    run, data = train_recipe(task, recipe, device, "first")
    assert_devices_agree(run, data, device)
    if device == "cuda":
        repeated_run, _ = train_recipe(task, recipe, device, "second")
        first, second = ((path / "model/weights.safetensors").read_bytes() for path in (run, repeated_run))
        is_identical = first == second  # pytest would take minutes to diff the bytes
        assert is_identical


@pytest.mark.skipif(not AVAILABLE_DEVICES["cuda"], reason="no cuda device")
@pytest.mark.parametrize(("task", "recipe"), [("findings", "default"), ("tissue", "dmmn"), ("anomalies", "anogan")])
def test_a_gpu_without_bf16_trains_in_fp16(train_recipe, task, recipe, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    run, data = train_recipe(task, recipe, "cuda", "run")
    losses = [metrics["loss"] for metrics in hilum.Evaluation.read(run).metrics["history"]]
    assert len(set(losses)) == len(losses) > 1
    assert_devices_agree(run, data, "cuda")
