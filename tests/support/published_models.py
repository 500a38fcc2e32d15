"""Tiny, randomly initialized models in their publishers' layouts, and a mock of the hub that serves them."""

import json

import timm
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

from hilum.networks import hub_files

MEAN, STD = [0.7, 0.5, 0.6], [0.2, 0.25, 0.15]
TINY_VIT = {"embed_dim": 32, "depth": 3, "num_heads": 2, "patch_size": 8, "img_size": 64}


def randomize_parameters(model):
    """Move every vector away from its initial constant, so that a swapped or dropped one changes the output."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim <= 1 or len(parameter) == 1:
                parameter += 0.3 * torch.randn_like(parameter)
    return model.eval()


def normalize_images(images, mean=MEAN, std=STD):
    return (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def write_timm_model(directory, architecture="vit_base_patch16_224", model_args=TINY_VIT, licence="mit", **options):
    """Write a repository in timm's layout, and return its model. config.json omits `options`."""
    model = randomize_parameters(timm.create_model(architecture, num_classes=0, **model_args, **options))
    directory.mkdir(parents=True)
    save_file(model.state_dict(), directory / "model.safetensors")
    pretrained_config = {"mean": MEAN, "std": STD, "input_size": [3, 64, 64]}
    config = {"architecture": architecture, "model_args": model_args, "pretrained_cfg": pretrained_config}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    return model


def write_transformers_model(directory, model, **options):
    """Write a repository in transformers' layout, and return its model."""
    randomize_parameters(model).save_pretrained(directory, **options)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD, "size": 64}))
    return model


def install_mock_hub(directory, monkeypatch):
    """Serve `directory`/OWNER/NAME as the hub. Return the list to which each requested file's name is appended."""
    requested_names = []

    def download_file(repository_id, name, revision):
        requested_names.append(name)
        if not (directory / repository_id / name).exists():
            raise EntryNotFoundError(name)
        return str(directory / repository_id / name)

    monkeypatch.setattr(hub_files, "hf_hub_download", download_file)
    monkeypatch.setattr(hub_files, "try_to_load_from_cache", lambda *_, **__: None)
    return requested_names
