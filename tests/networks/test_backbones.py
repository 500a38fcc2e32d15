import json
import shutil
from fractions import Fraction

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from support.common import FIXTURES

import hilum
from hilum import Refusal
from hilum.inference.model_config import BackboneConfig
from hilum.networks import pretrained_weights
from hilum.networks.backbones import Backbone, BackboneGeometry, FeatureSelection
from hilum.networks.pretrained_weights import resolve_backbone


def load_backbone(path, size=64, architecture=None):
    return Backbone(resolve_backbone(str(path), "unused", architecture), size, FeatureSelection())


@pytest.fixture
def mock_hub(backbones, monkeypatch):
    monkeypatch.setattr(pretrained_weights, "hf_hub_download", lambda *_, **__: backbones / "test_resnet.safetensors")


@pytest.mark.parametrize(
    ("name", "patch_size", "has_fixed_input_size"),
    [
        ("vit_small_patch14_dinov2", 14, True),
        ("swin_tiny_patch4_window7_224", None, True),
        ("convnext_atto", None, False),
        ("alexnet", None, False),
    ],
)
def test_backbone_states_its_geometry(name, patch_size, has_fixed_input_size):
    geometry = Backbone.read_geometry(BackboneConfig(name=name))
    assert geometry.patch_size == patch_size
    assert geometry.has_fixed_input_size == has_fixed_input_size


@pytest.mark.parametrize(
    ("selection", "expected_stages", "expected_blocks"),
    [
        (FeatureSelection(), [4], [11]),
        (FeatureSelection(max_stride=16), [3], [11]),
        (FeatureSelection(stages=(-3, -1), block_depths=(Fraction(1, 4), Fraction(7, 12))), [2, 3], [2, 6]),
        (FeatureSelection(stages=(0, None), block_depths=(Fraction(1, 3),), block_offset=1), [0, 1, 2, 3, 4], [4]),
    ],
)
def test_feature_selection_picks_stages_or_blocks(selection, expected_stages, expected_blocks):
    assert selection.select_levels(BackboneGeometry((2, 4, 8, 16, 32), False)) == expected_stages
    assert selection.select_levels(BackboneGeometry((14,) * 12, True)) == expected_blocks


def test_transformer_refuses_a_size_that_its_patches_do_not_divide():
    with pytest.raises(Refusal, match="16 divides, such as 64"):
        Backbone(BackboneConfig(name="test_vit"), 70, FeatureSelection())


@pytest.mark.parametrize("name", ["alexnet", "googlenet"])
def test_torchvision_weights_give_torchvisions_features(tmp_path, name):
    options = {"init_weights": False, "transform_input": True} if name == "googlenet" else {}
    original = torchvision.models.get_model(name, **options).eval()
    path = tmp_path / f"{name}-1234abcd.pth"
    torch.save({key: tensor for key, tensor in original.state_dict().items() if not key.startswith("classifier")}, path)
    expected_maps = []
    last_layer = original.features if name == "alexnet" else original.inception5b
    last_layer.register_forward_hook(lambda _module, _inputs, output: expected_maps.append(output))
    image = torch.rand(1, 3, 96, 96)
    original(torchvision.transforms.functional.normalize(image, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    torch.testing.assert_close(load_backbone(path, 96)(image), expected_maps)


def test_weights_with_another_classifier_load_once_their_architecture_is_named(tmp_path):
    original = timm.create_model("test_resnet", num_classes=7)
    path = tmp_path / "custom.safetensors"
    save_file(original.state_dict(), path)
    with pytest.raises(Refusal, match="--set architecture=NAME"):
        load_backbone(path)
    backbone = load_backbone(path, architecture="test_resnet")
    assert torch.equal(backbone.body.model.conv1[0].weight, original.conv1[0].weight)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "alexnet"])
def test_incomplete_weights_are_refused(tmp_path, name):
    state = timm.create_model("test_resnet").state_dict()
    path = tmp_path / f"{name}.safetensors"
    save_file(dict(list(state.items())[:-12]), path)
    with pytest.raises(Refusal, match="not the weights of"):
        load_backbone(path)


def test_missing_key_is_refused_where_timm_only_logs_it(tmp_path):
    state = timm.create_model("dla46x_c").state_dict()
    del state["level1.0.weight"]
    path = tmp_path / "dla46x_c.safetensors"
    save_file(state, path)
    with pytest.raises(Refusal, match=r"they lack level1\.0\.weight"):
        load_backbone(path)


@pytest.mark.parametrize("name", ["repvit_m0_9", "efficientvit_m0", "inception_next_atto"])
def test_weights_with_a_multilayer_classifier_load(tmp_path, name):
    original = timm.create_model(name)
    path = tmp_path / f"{name}.safetensors"
    save_file(original.state_dict(), path)
    assert torch.equal(next(load_backbone(path, 224).parameters()), next(original.parameters()))


@pytest.mark.parametrize(("architecture", "mean"), [("test_vit", [0.75, 0.25, 0.125]), ("resnet50", [0.5] * 3)])
def test_normalization_follows_the_hub_config_of_the_same_architecture(tmp_path, backbones, architecture, mean):
    path = tmp_path / "model.safetensors"
    shutil.copy(backbones / "test_vit.safetensors", path)
    config = {"architecture": architecture, "pretrained_cfg": {"mean": [0.75, 0.25, 0.125], "std": [1.0] * 3}}
    path.with_name("config.json").write_text(json.dumps(config))
    assert load_backbone(path, architecture="test_vit").mean.flatten().tolist() == mean


def test_failed_download_is_refused_with_the_offline_procedure(monkeypatch):
    def raise_connection_error(*_, **__):
        raise FileNotFoundError("no connection")

    monkeypatch.setattr(pretrained_weights, "hf_hub_download", raise_connection_error)
    with pytest.raises(Refusal, match=r"hilum download resnet18\.a1_in1k --to DIR"):
        resolve_backbone("resnet18.a1_in1k", "unused")


def test_misspelled_backbone_name_gets_a_suggestion():
    with pytest.raises(Refusal, match=r"Did you mean 'resnet18\.a1_in1k'"):
        resolve_backbone("resnet18.a1_in1", "unused")


def test_downloaded_weights_load_without_the_hub(tmp_path, mock_hub, monkeypatch):
    [path] = hilum.download(tmp_path, ["test_resnet.r160_in1k"])
    monkeypatch.delattr(pretrained_weights, "hf_hub_download")
    weights = resolve_backbone(str(tmp_path), "test_resnet.r160_in1k")
    assert weights.path == path
    assert weights.licence == "apache-2.0"
    assert Backbone(weights, 64, FeatureSelection()).feature_shapes[0][1:] == (2, 2)


def test_bare_backbone_name_is_never_a_run_directory(tmp_path, mock_hub, monkeypatch):
    shutil.copytree(FIXTURES / "format-1-findings", tmp_path / "test_resnet/model")
    monkeypatch.chdir(tmp_path)
    assert resolve_backbone("test_resnet", "unused").source_model is None
    assert resolve_backbone("./test_resnet", "unused").source_model.task == "findings"
