"""Backbones that the optional transformers package builds, from its own classes only."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hilum.inference.model_config import ArchitectureConfig
from hilum.networks.hub_files import WEIGHTS_FILES, LocalRepository
from hilum.utils.errors import Refusal, format_names, summarize_exception

# The model types whose hidden states have a verified layout: a stem and then stages that each halve the resolution,
# or an embedding and then blocks whose last tokens are the patches.
_STAGED_MODEL_TYPES = ("resnet", "convnext", "convnextv2")
_TOKEN_MODEL_TYPES = ("dinov3_vit", "clip_vision_model", "siglip_vision_model")
_DUAL_ENCODER_MODEL_TYPES = ("clip", "siglip")
_RESNET_STEM_STRIDE = 4
# A classifier's labels are not needed, and the name may be a local path.
_DROPPED_KEYS = ("id2label", "label2id", "_name_or_path", "architectures", "torch_dtype", "dtype")


def describe_transformers_model(config: dict[str, Any], repository_name: str) -> ArchitectureConfig:
    """Return the architecture of a transformers config, or of its image encoder if it also has a text encoder.

    Raises:
        Refusal: The model type is not supported, or transformers is not installed.
    """
    model_type = config["model_type"]
    if model_type in _DUAL_ENCODER_MODEL_TYPES:
        config, model_type = config["vision_config"], f"{model_type}_vision_model"
    arguments = {key: value for key, value in config.items() if key not in (*_DROPPED_KEYS, "model_type")}
    arguments = {key: value for key, value in arguments.items() if not key.startswith(("_", "attn_implementation"))}
    architecture = ArchitectureConfig(library="transformers", name=model_type, arguments=arguments)
    _create_config(architecture, repository_name)
    return architecture


def _create_config(architecture: ArchitectureConfig, backbone_name: str) -> Any:
    supported_types = (*_STAGED_MODEL_TYPES, *_TOKEN_MODEL_TYPES)
    if architecture.name not in supported_types:
        raise Refusal(
            f"{backbone_name} has model_type={architecture.name}, which hilum cannot use as a backbone. It takes vit, "
            f"vit_mae, dinov2, dinov2_with_registers, {', '.join(supported_types)} and any timm model."
        )
    try:
        import transformers
    except ImportError:
        raise Refusal(f'{backbone_name} needs the transformers package: pip install "hilum[transformers]"') from None
    # Another attention implementation could name a kernel that transformers would download.
    arguments = {key: value for key, value in architecture.arguments.items() if "_implementation" not in key}
    try:
        return transformers.AutoConfig.for_model(architecture.name, **arguments)
    except Exception as error:  # each release validates with its own error types
        raise Refusal(f"{backbone_name}: transformers rejects its config ({summarize_exception(error)}).") from None


def read_strides(architecture: ArchitectureConfig, backbone_name: str) -> tuple[int, ...]:
    """Return the input pixels per feature cell of each stage or block."""
    config = _create_config(architecture, backbone_name)
    if architecture.name in _TOKEN_MODEL_TYPES:
        return (config.patch_size,) * config.num_hidden_layers
    first_stride = getattr(config, "patch_size", _RESNET_STEM_STRIDE)
    if getattr(config, "downsample_in_first_stage", False):
        first_stride *= 2
    return tuple(first_stride * 2**index for index in range(len(config.hidden_sizes)))


class TransformersBody(nn.Module):
    """A transformers image model that returns feature maps.

    Args:
        architecture: The model type and its config.
        backbone_name: Its name in messages.
        weights_path: A weights file with the hub's standard name, or None for random weights.
        levels: The indices of the stages or blocks to return.

    Raises:
        Refusal: The weights do not fit the architecture.
    """

    def __init__(
        self, architecture: ArchitectureConfig, backbone_name: str, weights_path: Path | None, levels: Sequence[int]
    ) -> None:
        super().__init__()
        config = _create_config(architecture, backbone_name)
        self.model = _create_model(config, weights_path)
        self._levels = list(levels)
        self._patch_size = config.patch_size if architecture.name in _TOKEN_MODEL_TYPES else None
        accepts_other_sizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if accepts_other_sizes else {}

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Map (B, 3, H, W) normalized images to one (B, C, h, w) feature map per level."""
        hidden_states = self.model(images, output_hidden_states=True, **self._options).hidden_states[1:]
        levels = [hidden_states[index] for index in self._levels]
        if self._patch_size is None:
            return levels
        height, width = (int(length) // self._patch_size for length in images.shape[2:])
        return [tokens[:, -height * width :].transpose(1, 2).unflatten(2, (height, width)) for tokens in levels]

    def compute_embedding(self, images: torch.Tensor) -> torch.Tensor:
        """Map (B, 3, H, W) normalized images to the model's (B, D) pooled output."""
        return self.model(images, **self._options).pooler_output.flatten(1)


def _create_model(config: Any, weights_path: Path | None) -> Any:
    import transformers

    model_class: Any = transformers.MODEL_MAPPING[type(config)]
    if weights_path is None:
        return model_class(config)
    if weights_path != LocalRepository(weights_path.parent).find_file(*WEIGHTS_FILES):
        raise Refusal(
            f"{weights_path}: transformers loads a directory's {' or '.join(WEIGHTS_FILES)}, and not this file. "
            "Put it in a directory of its own, with the config files, under one of those names."
        )
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the classifier's and text encoder's unused tensors
    try:
        model, loading_info = model_class.from_pretrained(
            weights_path.parent, config=config, dtype=torch.float32, local_files_only=True, output_loading_info=True
        )
    except Exception as error:  # unpickling can raise anything
        reason = summarize_exception(error)
    else:
        missing_keys = sorted(loading_info["missing_keys"])
        if not missing_keys:
            return model
        reason = f"they lack {format_names(missing_keys, 3)}"
    finally:
        transformers.logging.set_verbosity(verbosity)
    raise Refusal(f"{weights_path}: these weights do not fit the config beside them ({reason}). Download both again.")
