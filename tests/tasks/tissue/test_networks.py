"""The architectures: their sizes, gradients, receptive fields and export."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from hilum.inference.engine import run_and_stack
from hilum.inference.model_config import BackboneConfig
from hilum.inference.openvino_engine import OpenVinoEngine
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.slides.slide import Slide
from hilum.tasks.tissue.networks.dmmn import max_unpool
from hilum.tasks.tissue.networks.layers import masked_cross_entropy
from hilum.tasks.tissue.recipes.common import get_full_size_context
from hilum.tasks.tissue.recipes.default import EnsembleRecipe, EnsembleSettings
from hilum.tasks.tissue.recipes.dmmn import ARCHITECTURES, DmmnRecipe, DmmnSettings
from hilum.tasks.tissue.tiling import Tiling
from hilum.training.export import to_onnx

PUBLISHED_PARAMETER_COUNTS = {
    "unet": 34_550_663,
    "s2": 34_554_119,
    "ms": 30_647_207,
    "m2s": 25_947_047,
    "m3": 27_071_303,
}
NOISE = np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8)
PATCH_SIZE = 128


def build_dmmn(name, width=1 / 8, class_count=3):
    torch.manual_seed(0)
    return DmmnRecipe().build_network(None, DmmnSettings(network=name, width=width), class_count)


def build_ensemble(backbone_name, **settings):
    torch.manual_seed(0)
    settings = EnsembleSettings(size=PATCH_SIZE, **settings)
    return EnsembleRecipe().build_network(BackboneConfig(name=backbone_name), settings, 3)


def read_views(context, window):
    slide = Slide(ImageSource("slide", NOISE, mpp=1.0))
    grid = slide.geometry.get_grid(1.0)
    view_windows = Tiling(1.0, 0, 0, 0, context).get_view_windows(window)
    return tuple(slide.read_region(grid.downsample_by(factor), view_window) for factor, view_window in view_windows)


def compute_logits(network, views):
    return network(*(torch.from_numpy(view[None]) for view in views)).logits


def list_parameters_without_gradient(network, context):
    views = read_views(context, Region(0, 0, PATCH_SIZE, PATCH_SIZE))
    compute_logits(network, views).square().mean().backward()
    return [name for name, values in network.named_parameters() if values.grad is None or not values.grad.any()]


def assert_export_matches_pytorch(network, context):
    """Trace on a patch, and run on a wider tile if the network accepts one."""
    patch = read_views(context, Region(0, 0, PATCH_SIZE, PATCH_SIZE))
    tile = read_views(context, Region(0, 0, 256, PATCH_SIZE)) if network.has_dynamic_input_size else patch
    engine = OpenVinoEngine(to_onnx(network, patch, network.has_dynamic_input_size), "fp32")
    logits = run_and_stack(engine, [tile])["logits"]
    assert logits.shape == (1, 3, *tile[0].shape[:2])
    with torch.no_grad():
        assert (np.abs(logits - compute_logits(network, tile).numpy()) < 1e-3).mean() > 0.99


@pytest.mark.parametrize("name", PUBLISHED_PARAMETER_COUNTS)
def test_dmmn_parameter_count_matches_the_paper(name):
    with torch.device("meta"):
        network = build_dmmn(name, width=1, class_count=7)
    assert sum(parameter.numel() for parameter in network.parameters()) == PUBLISHED_PARAMETER_COUNTS[name]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_dmmn_network_has_gradients_in_every_layer_and_exports(name):
    network = build_dmmn(name)
    context = get_full_size_context(PATCH_SIZE, ARCHITECTURES[name].context_downsamples)
    assert list_parameters_without_gradient(network, context) == []
    assert network.has_dynamic_input_size == (name != "s2")
    assert_export_matches_pytorch(network, context)


@pytest.mark.parametrize(
    ("backbone_name", "has_dynamic_input_size"), [("test_efficientnet_ln", True), ("test_vit", False)]
)
def test_ensemble_has_gradients_in_every_backbone_layer_and_exports(backbone_name, has_dynamic_input_size):
    network = build_ensemble(backbone_name, members=2, light="test_efficientnet")
    assert network.has_dynamic_input_size == has_dynamic_input_size
    context = [(4, 32 if has_dynamic_input_size else 48)]
    unused_names = list_parameters_without_gradient(network, context)
    assert [name for name in unused_names if ".auxiliary_heads." not in name] == []  # those have their own loss
    assert_export_matches_pytorch(network, context)


@pytest.mark.parametrize("name", ["ms", "m2s", "m3"])
@torch.no_grad()
def test_large_tile_gives_the_logits_of_the_papers_patch(name):
    network = build_dmmn(name)
    context = get_full_size_context(256, (2, 4))
    patch = read_views(context, Region(384, 384, 256, 256))
    assert [view.shape for view in patch] == [(256, 256, 3)] * 3
    patch_logits = compute_logits(network, patch)[..., 112:144, 112:144]
    tile_logits = compute_logits(network, read_views(context, Region(320, 320, 512, 384)))[..., 176:208, 176:208]
    assert (patch_logits - tile_logits).abs().mean() < 0.03 * patch_logits.std()


@torch.no_grad()
def test_logits_do_not_depend_on_distant_pixels_of_the_tile():
    network = build_ensemble("mobilenetv3_small_050", members=1, context="none", light="none")
    (view,) = read_views([], Region(0, 0, 2048, 128))
    for _ in range(20):  # with the initial batch-norm statistics, almost no signal reaches the output
        compute_logits(network.train(), [view[:, :256]])
    altered_view = view.copy()
    altered_view[:, 1900:] = 0
    network.eval()
    difference = (compute_logits(network, [view]) - compute_logits(network, [altered_view])).abs()
    assert difference[..., :100].max() < 1e-6
    assert difference[..., 1800:].max() > 1e-6


def test_max_unpool_matches_pytorch():
    reference = torch.randn(2, 3, 8, 10).relu()
    pooled, indices = functional.max_pool2d(reference, 2, return_indices=True)
    assert torch.equal(max_unpool(pooled + 1, reference), functional.max_unpool2d(pooled + 1, indices, 2))


def test_loss_ignores_unlabeled_pixels():
    logits = torch.randn(1, 2, 1, 3)
    labels = torch.tensor([[[1, 0, 2]]])
    expected = functional.cross_entropy(logits[..., ::2], labels[..., ::2] - 1)
    assert masked_cross_entropy(logits, labels) == pytest.approx(expected)
    assert masked_cross_entropy(logits, torch.zeros_like(labels)) == 0
