"""Reading format-1 models. The migration runs in memory: stored files are never rewritten."""

from collections.abc import Mapping
from typing import Any, TypeVar

TensorT = TypeVar("TensorT")

# Format 1 recorded an unchecked ancestor only by this sentence in `notes`.
_FORMAT_1_UNCHECKED_NOTE = (
    "It started from a model whose training patients are not known, so its scores may flatter it."
)
# Segments of the keys in weights.safetensors, which are `nn.Module` attribute names.
_RENAMED_SEGMENTS = {
    "bank": "memory_bank",
    "committee": "mil_head",
    "deviation": "std",
    "frozen": "feature_extractor",
    "guesses": "auxiliary_heads",
    "heat": "heat_map_head",
    "patches": "patch_extractor",
    "places": "position_normalizer",
    "shares": "member_fractions",
    "start": "initial_latent",
    "summary": "frozen_encoder",
    "trunk": "backbone",
    "tuned": "fine_tuned",
    "ups": "upsamplers",
    "usual_places": "spatial_prior",
    "weights": "member_weights",
}
_REMOVED_KEYS = {"bank.painter"}
_LIBRARY_SEGMENT = ".body."  # the rest of a key is named by timm or torchvision


def migrate_config(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parsed model.json with the keys of the current format. `format` keeps its stored value."""
    migrated = dict(content)
    if content["format"] == 1:
        migrated["backbone_overlap_checked"] = _FORMAT_1_UNCHECKED_NOTE not in content.get("notes", ())
    return migrated


def migrate_state_dict(state: Mapping[str, TensorT], format_version: int) -> dict[str, TensorT]:
    """Return stored weights under the keys that the current networks use."""
    if format_version > 1:
        return dict(state)
    return {_rename_key(key): tensor for key, tensor in state.items() if key not in _REMOVED_KEYS}


def _rename_key(key: str) -> str:
    prefix, separator, library_suffix = key.partition(_LIBRARY_SEGMENT)
    segments = [_RENAMED_SEGMENTS.get(segment, segment) for segment in prefix.split(".")]
    return ".".join(segments) + separator + library_suffix
