"""The table of published medical backbones. This module imports no PyTorch, so that listing them is quick."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic import BaseModel, ConfigDict

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]
UNKNOWN_LICENCE = "not stated by its publisher"


class Preset(BaseModel):
    """One row of presets.toml: what a model's publisher documents outside its config.json.

    Attributes:
        name: The value of `--backbone`.
        repository: The model's id on the hub.
        domain: The images that it was pretrained on.
        million_parameters: The size of its image encoder.
        licence: The licence of its weights, if the model card's metadata states none.
        is_gated: Whether the publisher must grant access before a download.
        size: The side of the input that it was pretrained at, in pixels.
        mean: The mean of each RGB channel, for pixels in 0..1.
        std: The standard deviation of each channel.
        architecture: The timm name of its network. None for a transformers checkpoint.
        arguments: The constructor arguments that config.json may lack.
        weights_file: The checkpoint's name, in a repository that has no config.json of either library.
        appends_patch_mean: Whether its embedding is the class token followed by the mean of the patch tokens.
        pretraining_datasets: The public datasets, among those that hilum recognizes, that it was pretrained on.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    repository: str
    domain: str
    million_parameters: int
    licence: str = "see its model card"
    is_gated: bool = False
    size: int = 224
    mean: list[float] = IMAGENET_MEAN
    std: list[float] = IMAGENET_STD
    architecture: str | None = None
    arguments: dict[str, Any] = {}
    weights_file: str | None = None
    appends_patch_mean: bool = False
    pretraining_datasets: list[str] = []


@cache
def load_presets() -> dict[str, Preset]:
    """Return the presets by name, in the table's order."""
    table = tomllib.loads(files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))
    return {name: Preset(name=name, **values) for name, values in table.items()}


def find_preset(name: str) -> Preset | None:
    """Return the preset with this name, repository id, or repository name without its owner. Case is ignored."""
    for preset in load_presets().values():
        repository = preset.repository.casefold()
        if name.casefold() in (preset.name, repository, repository.partition("/")[2]):
            return preset
    return None
