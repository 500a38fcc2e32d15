"""Loading timm and transformers repositories. Each result is compared with the library's own forward pass."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from support.published_models import (
    TINY_VIT,
    install_mock_hub,
    normalize_images,
    write_timm_model,
    write_transformers_model,
)

import hilum
from hilum import Refusal
from hilum.inference.engine import run_and_stack
from hilum.inference.openvino_engine import OpenVinoEngine
from hilum.networks import hub_files
from hilum.networks.backbones import Backbone, FeatureSelection
from hilum.networks.embedding_network import EmbeddingNetwork, get_published_size
from hilum.networks.mil_head import PatchFeatureExtractor
from hilum.networks.pretrained_weights import resolve_backbone
from hilum.training.export import to_onnx

TOKEN_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 96}
MLP_CONFIG = TOKEN_CONFIG | {"intermediate_size": 56}
STAGED_CONFIG = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
TEXT_CONFIG = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def requested_names(tmp_path, monkeypatch):
    return install_mock_hub(tmp_path / "hub", monkeypatch)


def compute_embedding(value, images, architecture=None):
    return EmbeddingNetwork(resolve_backbone(str(value), "unused", architecture), images.shape[-1])(images).embedding


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def edit_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("value", ["hf-hub:lab/net", "lab/net", "{}/hub/lab/net", "{}/hub/lab/net/model.safetensors"])
def test_timm_repository_gives_its_model_args_normalization_and_licence(tmp_path, requested_names, value):
    original = write_timm_model(tmp_path / "hub/lab/net", licence="cc-by-nc-4.0")
    images = torch.rand(2, 3, 64, 64)
    assert_close(compute_embedding(value.format(tmp_path), images), original(normalize_images(images)))
    weights = resolve_backbone(value.format(tmp_path), "unused")
    assert (weights.licence, get_published_size(weights)) == ("cc-by-nc-4.0", 64)
    assert weights.name == ("vit_base_patch16_224" if "{}" in value else "lab/net")


def test_swiglu_and_layer_scale_are_inferred_where_the_config_omits_them(tmp_path):
    options = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU, "init_values": 0.1}
    original = write_timm_model(tmp_path / "net", model_args=TINY_VIT | {"global_pool": ""}, **options)
    images = torch.rand(1, 3, 64, 64)
    assert_close(compute_embedding(tmp_path / "net", images), original(normalize_images(images))[:, 0])


def test_single_channel_network_gives_the_same_features_for_a_gray_image(tmp_path):
    original = write_timm_model(tmp_path / "net", "test_resnet", {"in_chans": 1})
    edit_config(tmp_path / "net", pretrained_cfg={"mean": [0.4], "std": [0.3]})
    images = torch.rand(1, 1, 64, 64)
    assert_close(compute_embedding(tmp_path / "net", images), original((images - 0.4) / 0.3))


def test_another_patch_size_is_refused_and_not_resampled(tmp_path):
    write_timm_model(tmp_path / "net")
    edit_config(tmp_path / "net", model_args=TINY_VIT | {"patch_size": 16})
    with pytest.raises(Refusal, match="their patch size is 8, not 16"):
        compute_embedding(tmp_path / "net", torch.rand(1, 3, 64, 64))


def test_digest_depends_on_the_config(tmp_path):
    write_timm_model(tmp_path / "net")
    first_digest = resolve_backbone(str(tmp_path / "net"), "unused").digest
    edit_config(tmp_path / "net", model_args=TINY_VIT | {"num_heads": 4})
    assert resolve_backbone(str(tmp_path / "net"), "unused").digest != first_digest


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("ViTForImageClassification", MLP_CONFIG),
        ("ViTModel", MLP_CONFIG | {"qkv_bias": False}),
        ("ViTMAEForPreTraining", MLP_CONFIG | {"mask_ratio": 0.0, "decoder_num_hidden_layers": 0}),
        ("Dinov2Model", TOKEN_CONFIG),
        ("Dinov2WithRegistersModel", TOKEN_CONFIG | {"use_swiglu_ffn": True}),
    ],
)
def test_vit_families_match_transformers_at_another_size_without_importing_it(
    tmp_path, monkeypatch, class_name, config
):
    model_class = getattr(pytest.importorskip("transformers"), class_name)
    original = write_transformers_model(
        tmp_path, model_class(model_class.config_class(**config)), max_shard_size="40KB"
    )
    images = torch.rand(2, 3, 64, 64)
    options = {"interpolate_pos_encoding": True} if class_name.startswith("ViT") else {}
    if "mask_ratio" in config:
        options["noise"] = torch.arange(64.0).expand(2, -1)  # keeps the patches in order
    expected = original.base_model(normalize_images(images), output_hidden_states=True, **options)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_close(compute_embedding(tmp_path, images), expected.last_hidden_state[:, 0])
    backbone = Backbone(resolve_backbone(str(tmp_path), "unused"), 64, FeatureSelection(stages=(0, 1)))
    assert_close(backbone(images)[0].flatten(2).mT, expected.hidden_states[1][:, -64:])


@pytest.mark.parametrize(
    ("class_name", "config", "grid_side"),
    [
        ("ResNetForImageClassification", STAGED_CONFIG, 4),
        ("ConvNextModel", STAGED_CONFIG, 4),
        ("ConvNextV2Model", STAGED_CONFIG, 4),
        ("DINOv3ViTModel", MLP_CONFIG | {"num_register_tokens": 2}, 8),
        ("CLIPModel", {"vision_config": MLP_CONFIG, "text_config": TEXT_CONFIG}, 8),
        ("SiglipModel", {"vision_config": MLP_CONFIG, "text_config": TEXT_CONFIG}, 8),
    ],
)
def test_other_families_match_transformers_and_export(tmp_path, class_name, config, grid_side):
    model_class = getattr(pytest.importorskip("transformers"), class_name)
    original = write_transformers_model(tmp_path, model_class(model_class.config_class(**config)))
    images = torch.rand(1, 3, 64, 64)
    options = {"interpolate_pos_encoding": True} if "vision_config" in config else {}
    encoder = getattr(original, "vision_model", getattr(original, "resnet", original))
    expected = encoder(normalize_images(images), **options).pooler_output
    assert_close(compute_embedding(tmp_path, images), expected.flatten(1))

    weights = resolve_backbone(str(tmp_path), "unused")
    extractor = PatchFeatureExtractor(weights, 64)
    assert extractor.grid_shape == (grid_side, grid_side)
    restored = PatchFeatureExtractor(weights.to_config(), 64)
    restored.load_state_dict(extractor.state_dict())
    outputs = run_and_stack(OpenVinoEngine(to_onnx(restored, images[0].numpy()), "fp32"), images.numpy())
    torch.testing.assert_close(torch.from_numpy(outputs["features"]), extractor(images).features, atol=1e-3, rtol=1e-3)

    edit_config(tmp_path, **({"depths": [2] * 4} if "depths" in config else {"num_hidden_layers": 3}))
    if "vision_config" not in config:
        with pytest.raises(Refusal, match="they lack"):
            compute_embedding(tmp_path, images)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "dinov2", "auto_map": {"AutoModel": "modeling.Model"}}, "needs remote code"),
        ({"model_type": "bert"}, "model_type=bert, which hilum cannot use"),
        ({"model_type": "resnet"}, r"pip install .hilum\[transformers\]"),
        ({"model_type": "vit"}, "it lacks 'hidden_size'"),
        ({"architecture": "no_such_network"}, "has no architecture 'no_such_network'"),
        ({"model_type": "dinov2", **TOKEN_CONFIG}, "does not state how its input is normalized"),
    ],
)
def test_unusable_config_is_refused_before_any_weights_download(
    tmp_path, requested_names, monkeypatch, config, message
):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (tmp_path / "hub/lab/net").mkdir(parents=True)
    (tmp_path / "hub/lab/net/config.json").write_text(json.dumps(config))
    with pytest.raises(Refusal, match=message):
        resolve_backbone("lab/net", "unused")
    assert set(requested_names) <= {"config.json", "preprocessor_config.json"}


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ("lab/net", GatedRepoError, r"Request access at https://huggingface.co/lab/net, .* `hf auth login`"),
        ("uni", LocalEntryNotFoundError, r"Request access at https://huggingface.co/MahmoodLab/UNI, .* HF_TOKEN"),
        ("lab/net", LocalEntryNotFoundError, "hilum download lab/net --to DIR"),
    ],
)
def test_failed_download_says_how_to_get_the_model(requested_names, monkeypatch, value, error, message):
    def raise_error(*_, **__):
        response = SimpleNamespace(headers={}, request=None)
        raise error("denied", response=response) if error is GatedRepoError else error("offline")

    monkeypatch.setattr(hub_files, "hf_hub_download", raise_error)
    with pytest.raises(Refusal, match=message):
        resolve_backbone(value, "unused")


def test_weights_file_that_transformers_would_not_load_is_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    write_transformers_model(tmp_path, transformers.ResNetModel(transformers.ResNetConfig(**STAGED_CONFIG)))
    path = shutil.copy(tmp_path / "model.safetensors", tmp_path / "tuned.safetensors")
    with pytest.raises(Refusal, match="and not this file"):
        compute_embedding(path, torch.rand(1, 3, 64, 64))


def test_mistyped_local_path_is_not_sent_to_the_hub(tmp_path, requested_names, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refusal, match="no such weights file or directory"):
        resolve_backbone("runs/missing", "unused")
    assert not requested_names


def test_downloaded_repository_loads_without_the_hub(tmp_path, requested_names):
    write_timm_model(tmp_path / "hub/lab/net")
    (tmp_path / "hub/lab/net/modeling.py").write_text("")
    expected = resolve_backbone("lab/net", "unused")
    for _ in range(2):
        assert hilum.download(tmp_path / "copy", ["hf-hub:lab/net"]) == [tmp_path / "copy/lab--net"]
    assert "modeling.py" not in requested_names
    requested_names.clear()
    for directory in "copy", "copy/lab--net":
        weights = resolve_backbone(str(tmp_path / directory), "resnet18.a1_in1k")
        assert (weights.to_config(), weights.digest) == (expected.to_config(), expected.digest)
    assert not requested_names


def skip_unless_cached(repository_id, *names):
    for name in "config.json", "model.safetensors", "README.md", *names:
        if not isinstance(try_to_load_from_cache(repository_id, name), str):
            pytest.skip(f"run `hilum download hf-hub:{repository_id} --to DIR` first")


@pytest.mark.parametrize(
    "repository_id", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_real_transformers_weights_match_transformers(repository_id):
    skip_unless_cached(repository_id, "preprocessor_config.json")
    transformers = pytest.importorskip("transformers")
    pixels = torch.randint(256, (1, 3, 224, 224), dtype=torch.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained(repository_id, local_files_only=True)
    original = transformers.AutoModel.from_pretrained(repository_id, local_files_only=True)
    outputs = original(**processor(pixels, do_resize=False, do_center_crop=False, return_tensors="pt"))
    expected = outputs.pooler_output.flatten(1) if "resnet" in repository_id else outputs.last_hidden_state[:, 0]
    assert get_published_size(resolve_backbone(repository_id, "unused")) == 224
    torch.testing.assert_close(compute_embedding(repository_id, pixels / 255), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"])
def test_real_timm_weights_match_timm(name):
    skip_unless_cached(f"timm/{name}")
    directory = resolve_backbone(f"hf-hub:timm/{name}", "unused").path.parent
    options = {"img_size": 224} if name.startswith("vit") else {}
    original = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0, **options).eval()
    images = torch.rand(1, 3, 224, 224)
    expected = original(normalize_images(images, original.pretrained_cfg["mean"], original.pretrained_cfg["std"]))
    assert_close(compute_embedding(f"hf-hub:timm/{name}", images), expected)
