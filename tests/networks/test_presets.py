"""Each preset on a randomly initialized checkpoint of its publisher's layout, with the depth and width reduced.

The reference networks are written out here, apart from presets.toml, as the publishers' instructions give them.
"""

import argparse
import json
from pathlib import Path

import pytest
import timm
import torch
from support.cli import invoke_cli
from support.published_models import install_mock_hub, normalize_images, randomize_parameters

from hilum.api.common.backbone_notes import DATASET_NAME_PATTERNS
from hilum.inference.model_config import ArchitectureConfig, BackboneConfig
from hilum.networks.embedding_network import EmbeddingNetwork
from hilum.networks.presets import load_presets
from hilum.networks.pretrained_weights import resolve_backbone
from hilum.networks.timm_models import create_timm_model

SIZE = 112  # every patch size divides it
WIDTH = 96  # every head count divides it
REDUCED = {"depth": 1, "embed_dim": WIDTH}
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
LAYER_SCALE = {"init_values": 1e-5}
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
HALF = [0.5] * 3, [0.5] * 3
BIOPTIMUS = [0.707223, 0.578729, 0.703617], [0.211883, 0.230117, 0.177517]
LUNIT = [0.70322989, 0.53606487, 0.66096631], [0.21716536, 0.26081574, 0.20723464]
CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
VIRCHOW = {"mlp_ratio": 5.3375, **LAYER_SCALE, **SWIGLU}
UNI2 = {"num_heads": 24, "mlp_ratio": 2.66667 * 2, "no_embed_class": True, "reg_tokens": 8, **LAYER_SCALE, **SWIGLU}

TIMM_REFERENCES = {
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", LAYER_SCALE, BIOPTIMUS),
    "h-optimus-1": ("vit_giant_patch14_reg4_dinov2", LAYER_SCALE, BIOPTIMUS),
    "h0-mini": ("vit_base_patch14_reg4_dinov2", {"mlp_ratio": 2.66667 * 2, **SWIGLU}, BIOPTIMUS),
    "uni": ("vit_large_patch16_224", LAYER_SCALE, IMAGENET),
    "uni2-h": ("vit_giant_patch14_224", UNI2, IMAGENET),
    "virchow": ("vit_huge_patch14_224", VIRCHOW, IMAGENET),
    "virchow2": ("vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 4}, IMAGENET),
    "lunit-s8": ("vit_small_patch8_224", {}, LUNIT),
    "kaiko-s16": ("vit_small_patch16_224", {}, HALF),
    "kaiko-s8": ("vit_small_patch8_224", {}, HALF),
    "kaiko-b16": ("vit_base_patch16_224", {}, HALF),
    "kaiko-b8": ("vit_base_patch8_224", {}, HALF),
    "kaiko-l14": ("vit_large_patch14_reg4_dinov2", {}, HALF),
    "retfound-oct": ("vit_large_patch16_224", {}, IMAGENET),
    "retfound-cfp": ("vit_large_patch16_224", {}, IMAGENET),
    "retfound-dinov2": ("vit_large_patch14_dinov2", {}, IMAGENET),
    "biomedclip": ("vit_base_patch16_224", {}, CLIP),
}
TRANSFORMERS_REFERENCES = {
    "rad-dino": ("Dinov2Model", {"patch_size": 14, "image_size": 518}, ([0.5307] * 3, [0.2583] * 3)),
    "phikon": ("ViTModel", {"patch_size": 16, "intermediate_size": 4 * WIDTH}, IMAGENET),
    "phikon-v2": ("Dinov2Model", {"patch_size": 16}, IMAGENET),
    "midnight": ("Dinov2Model", {"patch_size": 14, "use_swiglu_ffn": True}, HALF),
}


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    install_mock_hub(tmp_path, monkeypatch)
    torch.manual_seed(0)


def convert_to_published_layout(name, state):
    if name == "biomedclip":
        other_state = {"visual.head.proj.weight": torch.ones(4, WIDTH), "text.proj.0.weight": torch.ones(1)}
        return {f"visual.trunk.{key}": tensor for key, tensor in state.items()} | other_state
    if name == "retfound-dinov2":
        state = {f"backbone.{key}": tensor for key, tensor in state.items()}
        return {"teacher": state | {"backbone.mask_token": torch.ones(1), "dino_head.mlp.0.weight": torch.ones(1)}}
    if name.startswith("retfound"):
        decoder_state = dict.fromkeys(["mask_token", "decoder_pos_embed", "decoder_pred.bias"], torch.ones(1))
        return {"model": state | decoder_state, "args": argparse.Namespace(epochs=800)}
    return state


def assert_embedding_matches(value, name, compute_tokens, normalization, prefix_count):
    images = torch.rand(1, 3, SIZE, SIZE)
    tokens = compute_tokens(normalize_images(images, *normalization))
    expected = tokens[:, 0]
    if name in ("virchow", "virchow2", "midnight"):
        expected = torch.cat([expected, tokens[:, prefix_count:].mean(1)], 1)
    weights = resolve_backbone(value, "unused")
    assert weights.name == load_presets()[name].repository
    torch.testing.assert_close(EmbeddingNetwork(weights, SIZE)(images).embedding, expected, atol=1e-4, rtol=1e-4)


def test_every_preset_has_a_reference_and_recognizable_datasets():
    assert set(load_presets()) == {*TIMM_REFERENCES, *TRANSFORMERS_REFERENCES}
    assert all(set(preset.pretraining_datasets) <= set(DATASET_NAME_PATTERNS) for preset in load_presets().values())


@pytest.mark.parametrize("name", TIMM_REFERENCES)
def test_timm_preset_matches_its_reference(tmp_path, monkeypatch, name):
    preset = load_presets()[name]
    architecture, options, normalization = TIMM_REFERENCES[name]
    reference = timm.create_model(architecture, num_classes=0, img_size=SIZE, **options, **REDUCED)
    randomize_parameters(reference)
    directory = tmp_path / preset.repository
    directory.mkdir(parents=True)
    state = convert_to_published_layout(name, reference.state_dict())
    torch.save(state, directory / (preset.weights_file or "pytorch_model.bin"))
    if preset.weights_file:
        monkeypatch.setitem(load_presets(), name, preset.model_copy(update={"arguments": REDUCED}))
    else:
        (directory / "config.json").write_text(json.dumps({"architecture": architecture, "model_args": REDUCED}))
    is_cloned = name in ("uni2-h", "retfound-oct")  # a local copy is recognized by its directory's name
    value = str(directory) if is_cloned else name
    assert_embedding_matches(value, name, reference.forward_features, normalization, reference.num_prefix_tokens)


@pytest.mark.parametrize("name", ["uni2-h", "h0-mini"])
def test_preset_that_overrides_dimensions_has_its_published_size(name):
    preset = load_presets()[name]
    architecture = ArchitectureConfig(name=preset.architecture, arguments=preset.arguments)
    with torch.device("meta"):
        model = create_timm_model(BackboneConfig(name=name, architecture=architecture), (224, 224), None)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == preset.million_parameters


@pytest.mark.parametrize("name", TRANSFORMERS_REFERENCES)
def test_transformers_preset_matches_its_reference(tmp_path, name):
    class_name, options, normalization = TRANSFORMERS_REFERENCES[name]
    model_class = getattr(pytest.importorskip("transformers"), class_name)
    config = model_class.config_class(hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=12, **options)
    reference = randomize_parameters(model_class(config))
    reference.save_pretrained(tmp_path / load_presets()[name].repository)
    forward_options = {"interpolate_pos_encoding": True} if class_name == "ViTModel" else {}
    assert_embedding_matches(name, name, lambda images: reference(images, **forward_options)[0], normalization, 1)


def test_manual_lists_every_preset():
    manual = (Path(__file__).parents[2] / "docs/backbones.md").read_text(encoding="utf-8")
    for preset in load_presets().values():
        cells = f"`{preset.name}`", preset.repository, preset.domain, f"{preset.million_parameters:,}M", preset.licence
        assert " | ".join([*cells, "yes" if preset.is_gated else "no"]) in manual


def test_backbones_command_lists_every_preset():
    header, *lines = invoke_cli("backbones").stdout.splitlines()
    assert header.split() == ["name", "domain", "size", "licence", "gated"]
    rows = {line.split()[0]: line.split() for line in lines[: len(load_presets())]}
    assert list(rows) == list(load_presets())
    assert rows["uni"] == ["uni", "histology", "303M", "cc-by-nc-nd-4.0", "yes"]
