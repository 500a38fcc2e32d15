from typing import NamedTuple

import numpy as np
import pytest
import torch

from hilum.inference.engine import run_and_stack
from hilum.inference.model_config import BackboneConfig
from hilum.inference.openvino_engine import OpenVinoEngine, get_native_precisions
from hilum.networks.layers import FeatureOutput
from hilum.tasks.registry import get_task
from hilum.training.export import export_network, is_within_tolerance, to_onnx


def build_findings_network(recipe_name, backbone_name, **settings):
    recipe = get_task("findings").get_recipe(recipe_name)
    torch.manual_seed(0)
    return recipe.build_network(BackboneConfig(name=backbone_name), recipe.settings_class(**settings), 3)


@pytest.mark.parametrize(
    ("recipe_name", "backbone_name", "size"),
    [
        *[("chestxray8", name, 96) for name in ("alexnet", "googlenet", "vgg11", "resnet10t")],
        *[("default", name, 64) for name in ("densenet121", "convnext_atto", "test_vit")],
    ],
)
def test_openvino_matches_pytorch_for_each_backbone_family(recipe_name, backbone_name, size):
    network = build_findings_network(recipe_name, backbone_name, size=size).eval()
    images = torch.rand(2, 1, size, size)
    with torch.no_grad():
        expected = network(images)
    assert expected.maps.shape[:2] == expected.logits.shape == (2, 3)
    outputs = run_and_stack(OpenVinoEngine(to_onnx(network, images[0].numpy()), "fp32"), images.numpy())
    for name, values in expected._asdict().items():
        np.testing.assert_allclose(outputs[name], values, atol=2e-3 * values.abs().max().item())


def test_chestxray8_has_the_papers_shapes_and_class_activation_maps():
    network = build_findings_network("chestxray8", "resnet50", size=128, pooling="average")
    with torch.no_grad():
        outputs = network(torch.rand(1, 1, 128, 128))
    assert outputs.maps.shape == (1, 3, 128 // 32, 128 // 32)
    assert network.prediction.in_features == 2048
    pooled_maps = outputs.maps.mean((2, 3)) + network.prediction.bias
    torch.testing.assert_close(pooled_maps, outputs.logits, atol=1e-3, rtol=1e-3)


def test_output_names_may_hold_underscores_and_digits():
    class Output(NamedTuple):
        heat_map: torch.Tensor
        level2: torch.Tensor

    class Network(torch.nn.Module):
        def forward(self, images):
            return Output(images + 1, images * 3)

    image = np.ones((1, 2, 2), np.float32)
    outputs = run_and_stack(OpenVinoEngine(to_onnx(Network(), image), "fp32"), [image])
    assert {name: values.mean() for name, values in outputs.items()} == {"heat_map": 2, "level2": 3}


@pytest.mark.skipif("mixed" not in get_native_precisions(), reason="the processor has no bf16")
@pytest.mark.parametrize(("width", "min_error", "max_error"), [(256, 1e-3, 1e-2), (255, 0, 2e-4)])
def test_mixed_precision_rounds_only_the_centered_inputs_of_wide_layers(width, min_error, max_error):
    class Network(torch.nn.Sequential):
        def forward(self, images):
            return FeatureOutput(super().forward(100 + images.transpose(1, 3)))  # bf16 would round this to halves

    torch.manual_seed(0)
    network, images = Network(torch.nn.Linear(width, width)), torch.rand(2, width, 3, 3).numpy()
    _, precisions = export_network(network, list(images), lambda outputs: outputs["features"])
    assert list(precisions) == ["mixed", "fp32"]
    assert min_error <= precisions["mixed"] < max_error


@pytest.mark.parametrize(
    ("typical_error", "max_error", "expected"),
    [(0.009, 0.01, True), (0.007, 0.011, False), (0.005, 0.014, True), (0, 0.016, False), (0, np.nan, False)],
)
def test_tolerance_keeps_a_margin_for_unchecked_images(typical_error, max_error, expected):
    assert is_within_tolerance(np.array([typical_error] * 31 + [max_error])) == expected
