"""Describing a timm or transformers model from its repository's config files. None of its code is run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import metadata_load

from hilum.inference.model_config import ArchitectureConfig
from hilum.networks.checkpoints import convert_to_timm_keys, convert_vit_config, infer_vit_arguments, read_checkpoint
from hilum.networks.hub_files import (
    HUB_CONFIG_FILE,
    MODEL_CARD_FILE,
    PREPROCESSOR_FILE,
    SHARD_INDEX_FILE,
    WEIGHTS_FILES,
    Repository,
    list_shard_names,
    read_json_object,
)
from hilum.networks.presets import IMAGENET_MEAN, IMAGENET_STD, UNKNOWN_LICENCE, Preset
from hilum.networks.transformers_models import describe_transformers_model
from hilum.utils.errors import Refusal, summarize_exception

_DEFAULT_SIZE = 224
_IMAGENET_NORMALIZATION = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}

Normalization = dict[str, list[float]]


@dataclass(frozen=True, kw_only=True)
class HubModel:
    """What a repository says about its model.

    Attributes:
        name: timm's architecture, or transformers' `model_type`.
        architecture: How to build the network.
        weights_path: The weights file, or the index of its shards.
        normalization: The `mean` and `std` of each RGB channel.
        licence: From the model card, the preset or the config, in that order.
        size: The side of the input that the publisher uses, in pixels.
        files: Every file that a copy of the repository needs.
    """

    name: str
    architecture: ArchitectureConfig
    weights_path: Path
    normalization: Normalization
    licence: str
    size: int
    files: list[Path]


def read_hub_model(repository: Repository, preset: Preset | None, weights_path: Path | None = None) -> HubModel:
    """Read a repository, and download its files if necessary. An unusable config is refused before the weights are.

    Args:
        repository: The model's files.
        preset: Supplies whatever the config files omit.
        weights_path: The weights file, if the user named one.

    Raises:
        Refusal: A file is missing or invalid, the model needs remote code, or its type is not supported.
    """
    if preset and preset.weights_file:
        config_path = None
    elif preset and preset.architecture:
        config_path = repository.find_file(HUB_CONFIG_FILE)
    else:
        config_path = repository.require_file(HUB_CONFIG_FILE)
    config = read_json_object(config_path)
    _validate_no_remote_code(repository, config)
    preprocessor_path = None
    try:
        if "architecture" in config or (preset and preset.architecture):
            architecture, normalization, size = _parse_timm_config(config, preset)
        else:
            architecture = convert_vit_config(config) or describe_transformers_model(config, str(repository))
            find_file = repository.find_optional_file if preset else repository.find_file
            preprocessor_path = find_file(PREPROCESSOR_FILE)
            normalization, size = _parse_preprocessor_config(read_json_object(preprocessor_path), config)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else summarize_exception(error)
        raise Refusal(
            f"{repository}: {HUB_CONFIG_FILE} does not describe a timm or transformers image model ({reason}). "
            "Choose another backbone, or give the weights file with --set architecture=NAME."
        ) from None
    # timm writes ImageNet's values into the config of a publisher who sets none.
    if preset and normalization in (None, _IMAGENET_NORMALIZATION):
        normalization = {"mean": preset.mean, "std": preset.std}
    if normalization is None:
        raise Refusal(
            f"{repository} does not state how its input is normalized. Give a directory that also has a "
            f"{PREPROCESSOR_FILE} with image_mean and image_std."
        )

    weights_names = [preset.weights_file] if preset and preset.weights_file else WEIGHTS_FILES
    weights_path = weights_path or repository.require_file(*weights_names)
    shard_names = list_shard_names(weights_path) if weights_path.name == SHARD_INDEX_FILE else []
    shard_paths = [repository.require_file(name) for name in shard_names]
    if "architecture" in config and architecture.name.startswith("vit_") and not preset:
        inferred_arguments = infer_vit_arguments(convert_to_timm_keys(read_checkpoint(weights_path)))
        architecture = architecture.model_copy(update={"arguments": inferred_arguments | architecture.arguments})
    card_path = repository.find_optional_file(MODEL_CARD_FILE)
    config_licence = config.get("pretrained_cfg", config).get("license")
    return HubModel(
        name=config.get("architecture") or config.get("model_type") or architecture.name,
        architecture=architecture,
        weights_path=weights_path,
        normalization=normalization,
        licence=_select_licence(card_path, preset, config_licence),
        size=preset.size if preset else size,
        files=[path for path in (weights_path, *shard_paths, preprocessor_path, card_path, config_path) if path],
    )


def _validate_no_remote_code(repository: Repository, config: dict[str, Any]) -> None:
    """Custom code may compute something else than the standard network of its `model_type`."""
    if config.get("auto_map"):
        raise Refusal(
            f"{repository} needs remote code (auto_map in its {HUB_CONFIG_FILE}), which hilum never runs. "
            "Choose another backbone: `hilum backbones` lists some."
        )


def _parse_timm_config(
    config: dict[str, Any], preset: Preset | None
) -> tuple[ArchitectureConfig, Normalization | None, int]:
    name = str(config.get("architecture") or (preset and preset.architecture))
    if not timm.is_model(name):
        raise ValueError(f"timm {timm.__version__} has no architecture {name!r}")
    arguments = (preset.arguments if preset else {}) | (config.get("model_args") or {})
    pretrained_config = config.get("pretrained_cfg", config)
    normalization = None if preset else _IMAGENET_NORMALIZATION  # as timm assumes for a hub model
    if "mean" in pretrained_config:
        normalization = _parse_normalization(pretrained_config["mean"], pretrained_config["std"])
    size = int(pretrained_config.get("input_size", [_DEFAULT_SIZE])[-1])
    return ArchitectureConfig(name=name, arguments=arguments), normalization, size


def _parse_preprocessor_config(
    preprocessor: dict[str, Any], config: dict[str, Any]
) -> tuple[Normalization | None, int]:
    normalization = None
    if not preprocessor.get("do_normalize", True):
        normalization = _parse_normalization(0, 1)
    elif "image_mean" in preprocessor:
        normalization = _parse_normalization(preprocessor["image_mean"], preprocessor["image_std"])
    if normalization:  # hilum's pixels are in 0..1, whatever the publisher's range
        white_value = 255 * (preprocessor.get("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", True) else 1)
        normalization = {key: [round(x / white_value, 9) for x in values] for key, values in normalization.items()}
    size = preprocessor.get("crop_size") if preprocessor.get("do_center_crop") else None
    size = size or preprocessor.get("size") or config.get("image_size") or _DEFAULT_SIZE
    return normalization, int(min(filter(None, size.values())) if isinstance(size, dict) else size)


def _parse_normalization(mean: Any, std: Any) -> Normalization:
    normalization = {}
    for key, values in ("mean", mean), ("std", std):
        channel_values = [float(value) for value in (values if isinstance(values, list) else [values])]
        if len(channel_values) not in (1, 3):
            raise ValueError(f"{key} has {len(channel_values)} channels, not 1 or 3")
        normalization[key] = channel_values * (3 // len(channel_values))
    if not all(value > 0 for value in normalization["std"]):
        raise ValueError("std must be above 0")
    return normalization


def _select_licence(card_path: Path | None, preset: Preset | None, config_licence: object) -> str:
    try:
        metadata = (metadata_load(card_path) if card_path else None) or {}
    except Exception:  # the card is free text, and its header need not be valid YAML
        metadata = {}
    licence = metadata.get("license")
    if licence and licence not in ("other", "unknown"):
        return ", ".join(map(str, licence)) if isinstance(licence, list) else str(licence)
    return preset.licence if preset else str(metadata.get("license_name") or config_licence or UNKNOWN_LICENCE)
