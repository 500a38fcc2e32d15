"""Reading a published checkpoint, and renaming its keys to those of the timm network that it describes."""

import re
from pathlib import Path
from typing import Any

import timm
import torch

from hilum.inference.model_config import ArchitectureConfig
from hilum.networks.hub_files import SHARD_INDEX_FILE, list_shard_names
from hilum.utils.errors import Refusal, summarize_exception

StateDict = dict[str, torch.Tensor]

# These transformers model types are exactly timm's VisionTransformer, so they need no transformers package.
_VIT_MODEL_TYPES = ("vit", "vit_mae", "dinov2", "dinov2_with_registers")
_TRANSFORMERS_KEY_PATTERNS = {
    r"^embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^embeddings\.position_embeddings$": "pos_embed",
    r"^embeddings\.": "",
    r"^layernorm\.": "norm.",
    r"^encoder\.layer\.": "blocks.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.(intermediate\.dense|mlp\.weights_in)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.weights_out)\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1$": r".ls\1.gamma",
}
_DINOV2_KEY_PATTERNS = {
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # training with block_chunks nests the blocks
    r"\.mlp\.w12\.": ".mlp.fc1.",
    r"\.mlp\.w3\.": ".mlp.fc2.",
}


def list_checkpoint_files(path: Path) -> list[Path]:
    """Return the files that hold the tensors: `path`, or the shards that it indexes."""
    return [path.with_name(name) for name in list_shard_names(path)] if path.name == SHARD_INDEX_FILE else [path]


def read_checkpoint(path: Path) -> StateDict:
    """Read a weights file or a shard index, without running any code in it.

    Raises:
        Refusal: It cannot be read, or has no tensors.
    """
    state: dict[str, Any] = {}
    for file in list_checkpoint_files(path):
        try:
            state |= timm.models.load_state_dict(str(file), weights_only=True)
        except Exception as error:  # unpickling can raise anything
            raise _create_unreadable_error(file, summarize_exception(error)) from None
    if not state:
        raise _create_unreadable_error(path, "it holds none")
    return state["teacher"] if isinstance(state.get("teacher"), dict) else state


def _create_unreadable_error(path: Path, reason: str) -> Refusal:
    return Refusal(
        f"{path}: cannot read these weights ({reason}). Give a safetensors file or a plain PyTorch state dict."
    )


def convert_to_timm_keys(state: StateDict) -> StateDict:
    """Extract the vision transformer of a transformers, open_clip, DINOv2 or MAE checkpoint. Others pass through.

    Raises:
        KeyError: The checkpoint lacks a tensor that its layout requires.
    """
    for marker in "embeddings.cls_token", "cls_token":
        for prefix in "", "vit.", "dinov2.", "dinov2_with_registers.", "backbone.", "visual.trunk.":
            if prefix + marker in state:
                encoder_state = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
                if marker != "cls_token":
                    encoder_state = _convert_transformers_keys(encoder_state)
                return _convert_pretraining_keys(encoder_state)
    return state


def _rename_keys(state: StateDict, patterns: dict[str, str]) -> StateDict:
    renamed_state = {}
    for key, tensor in state.items():
        for pattern, replacement in patterns.items():
            key = re.sub(pattern, replacement, key)
        renamed_state[key] = tensor
    return renamed_state


def _convert_transformers_keys(state: StateDict) -> StateDict:
    state = _rename_keys(state, _TRANSFORMERS_KEY_PATTERNS)
    for query_key in [key for key in state if ".attention.attention.query." in key]:
        projections = [state.pop(query_key.replace("query", name)) for name in ("query", "key", "value")]
        state[query_key.replace("attention.attention.query", "attn.qkv")] = torch.cat(projections)
    return {key: tensor for key, tensor in state.items() if not key.startswith("pooler.")}


def _convert_pretraining_keys(state: StateDict) -> StateDict:
    """Drop the tensors that only pretraining uses, and convert DINOv2's names and registers."""
    state = {key: tensor for key, tensor in state.items() if not key.startswith(("mask_token", "decoder_"))}
    if "register_tokens" in state:  # timm adds no position embedding to any prefix token of such a network
        state["reg_token"] = state.pop("register_tokens")
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    return _rename_keys(state, _DINOV2_KEY_PATTERNS)


def infer_vit_arguments(state: StateDict) -> dict[str, Any]:
    """Return the arguments that a timm config.json commonly omits, but that a ViT's tensors determine."""
    arguments: dict[str, Any] = {}
    if "blocks.0.ls1.gamma" in state:
        arguments["init_values"] = 1e-5
    first_layer, second_layer = (state.get(f"blocks.0.mlp.{name}.weight") for name in ("fc1", "fc2"))
    if first_layer is not None and second_layer is not None and len(first_layer) == 2 * second_layer.shape[1]:
        arguments |= {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
    return arguments


def convert_vit_config(config: dict[str, Any]) -> ArchitectureConfig | None:
    """Return the timm architecture that equals a transformers config, or None if there is none.

    Raises:
        KeyError: The config lacks a dimension of the network.
    """
    model_type = config["model_type"]
    if model_type not in _VIT_MODEL_TYPES:
        return None
    is_dinov2 = model_type.startswith("dinov2")
    width = config["hidden_size"]
    mlp_width = int(width * config.get("mlp_ratio", 4)) if is_dinov2 else config["intermediate_size"]
    activation = config.get("hidden_act", "gelu")
    arguments = {
        "patch_size": config["patch_size"],
        "in_chans": config.get("num_channels", 3),
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": "gelu_tanh" if activation in ("gelu_new", "gelu_pytorch_tanh") else activation,
        "norm_eps": config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12),
    }
    if is_dinov2:
        arguments["init_values"] = 1.0
    if config.get("use_swiglu_ffn"):
        mlp_width = 2 * ((int(mlp_width * 2 / 3) + 7) // 8 * 8)
        arguments |= {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
    has_registers = model_type == "dinov2_with_registers"
    if has_registers:
        arguments |= {"reg_tokens": config.get("num_register_tokens", 4), "no_embed_class": True}
    arguments["mlp_ratio"] = (mlp_width + 0.5) / width  # timm truncates the product
    return ArchitectureConfig(name="vit_base_patch16_224", arguments=arguments, antialias=has_registers)
