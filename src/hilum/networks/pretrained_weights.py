"""Resolving `--backbone` to a weights file. Missing weights are always an error, never a random initialization."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from hilum.inference.migrations import migrate_state_dict
from hilum.inference.model_config import ArchitectureConfig, BackboneConfig, ModelConfig
from hilum.inference.model_directory import CONFIG_FILE, WEIGHTS_FILE, ModelDirectory
from hilum.networks.checkpoints import StateDict, list_checkpoint_files, read_checkpoint
from hilum.networks.hub_files import (
    HUB_CONFIG_FILE,
    HUB_PREFIX,
    SOURCE_FILE,
    WEIGHTS_SUFFIXES,
    HubRepository,
    LocalRepository,
    Repository,
    get_download_name,
    has_model_files,
    parse_hub_id,
    read_json_object,
)
from hilum.networks.hub_models import HubModel, read_hub_model
from hilum.networks.presets import UNKNOWN_LICENCE, Preset, find_preset, load_presets
from hilum.utils.errors import Refusal, format_names, summarize_exception, unknown_name_error
from hilum.utils.hashing import compute_hash, hash_file
from hilum.utils.logging import logger
from hilum.utils.output_directory import has_unfinished_job

# The architectures that timm lacks.
TORCHVISION_WEIGHTS = {
    "alexnet": torchvision.models.AlexNet_Weights.IMAGENET1K_V1,
    "googlenet": torchvision.models.GoogLeNet_Weights.IMAGENET1K_V1,
}
# What a bare architecture name means, where timm's default differs or may change.
DEFAULT_WEIGHT_NAMES = {"resnet50": "resnet50.a1_in1k", "vgg16": "vgg16.tv_in1k", "densenet121": "densenet121.tv_in1k"}
_OWN_WEIGHTS_LICENCE = "that of the user's own weights"


@dataclass(frozen=True)
class PretrainedWeights:
    """The weights that training starts from: published ones, or those of a model that hilum trained.

    Attributes:
        name: The backbone's name. It is empty for a trained model that has no backbone.
        path: The weights file.
        licence: The licence of the published weights.
        normalization: The input's `mean` and `std`, if they differ from the architecture's defaults.
        source_model: The config of the trained model that `path` belongs to, if any.
        architecture: None if `name` determines it.
        pretraining_datasets: The public datasets that the published weights are known to have seen.
        hub_model: The repository's description of these weights, if they come from one.
    """

    name: str
    path: Path
    licence: str
    normalization: Mapping[str, list[float]] = field(default_factory=dict)
    source_model: ModelConfig | None = None
    architecture: ArchitectureConfig | None = None
    pretraining_datasets: Sequence[str] = ()
    hub_model: HubModel | None = None

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the weights file. A repository's config changes the features, so its hash includes that."""
        if self.architecture is None:
            return hash_file(self.path)
        file_digests = [hash_file(path) for path in list_checkpoint_files(self.path)]
        return compute_hash(file_digests, self.architecture.model_dump(), dict(self.normalization))

    @property
    def licence_note(self) -> str:
        """The note in model.json of a model that uses these weights in an auxiliary backbone."""
        return f"It also holds weights from {self.name}, whose licence is {self.licence}."

    def to_config(self) -> BackboneConfig | None:
        """Return the record for model.json, or None if there is no backbone."""
        if not self.name:
            return None
        datasets = list(self.pretraining_datasets)
        return BackboneConfig(
            name=self.name, licence=self.licence, architecture=self.architecture, pretraining_datasets=datasets
        )

    def load_state(self) -> StateDict:
        """Read the state dict. A trained model's keys are migrated to the current format."""
        if self.source_model:
            return migrate_state_dict(load_file(self.path), self.source_model.format)
        return read_checkpoint(self.path)

    def get_submodule_state(self, prefix: str) -> StateDict:
        """Return the state of the source model's submodule whose path ends in `prefix`, such as `mil_head.`."""
        return {key.partition(prefix)[2]: tensor for key, tensor in self.load_state().items() if prefix in key}

    def load_submodule(self, module: torch.nn.Module, prefix: str) -> None:
        """Fill `module` from the source model's first submodule that fits it and whose path ends in `prefix`.

        Raises:
            Refusal: No submodule has all of `module`'s keys with the same shapes.
        """
        state = self.load_state()
        expected_shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}
        last_key = list(expected_shapes)[-1]
        for candidate_key in sorted(key for key in state if key.endswith(prefix + last_key)):
            path = candidate_key.removesuffix(last_key)
            candidate = {key: state[path + key] for key in expected_shapes if path + key in state}
            if {key: tensor.shape for key, tensor in candidate.items()} == expected_shapes:
                module.load_state_dict(candidate)
                return
        model = self.source_model
        assert model
        raise Refusal(
            f"{self.path.parent}: this recipe needs layers of {self.name} that the model lacks, or has for another "
            f"size. It is a {model.task} model, of --recipe {model.recipe} and size={model.settings.get('size')}. "
            "Use all three, or start from the plain backbone."
        )


def load_stored_state(directory: ModelDirectory) -> StateDict:
    """Read a stored model's verified weights, under the keys of the current format."""
    return migrate_state_dict(load_file(directory.get_verified_path(WEIGHTS_FILE)), directory.config.format)


def resolve_backbone(value: str, default_name: str, architecture: str | None = None) -> PretrainedWeights:
    """Locate the weights that `--backbone` refers to, and download them if necessary.

    Args:
        value: A timm name, a preset, a hub id, a weights file, a model's directory in the hub's layout, a run, or a
            directory from `hilum download`. A bare timm name is never read as a directory: `./resnet50` is the
            directory.
        default_name: The backbone to take from a `hilum download` directory.
        architecture: The network or preset in a file or directory whose name does not state it.
    """
    path = Path(value)
    hub_id = parse_hub_id(value)
    if hub_id:
        preset = find_preset(hub_id.partition("@")[0])
        return _resolve_repository(HubRepository(hub_id), hub_id, preset)
    has_weights_suffix = path.suffix in WEIGHTS_SUFFIXES
    is_bare_name = value.removeprefix("timm/") == path.name and _is_known_architecture(path.name)
    is_path = path.exists() or ("/" in value and not value.startswith("timm/"))
    if not has_weights_suffix and (is_bare_name or not is_path):
        name = _resolve_full_name(value)
        return PretrainedWeights(name, _download_weights(name), _get_licence(name))
    if _is_run_directory(path):
        return _resolve_trained_model(path)
    if path.is_dir():
        return _resolve_directory(path, architecture, default_name)
    if path.is_file():
        return _resolve_weights_file(path, architecture)
    raise Refusal(f"{path}: no such weights file or directory. Check the path.")


def _is_run_directory(path: Path) -> bool:
    return has_unfinished_job(path, "train") or any(
        (path / name).exists() for name in (CONFIG_FILE, "model", "private")
    )


def resolve_auxiliary_backbone(
    primary: PretrainedWeights,
    *,
    setting_name: str,
    requested_name: str | None,
    default_primary_name: str,
    default_auxiliary_name: str,
) -> PretrainedWeights | None:
    """Locate the weights of a recipe's second backbone. Nothing is downloaded to accompany a non-default primary.

    Args:
        primary: The main backbone. If it comes from a trained model, so does the auxiliary one.
        setting_name: The setting that selects the auxiliary backbone.
        requested_name: That setting's value: anything that `--backbone` takes except a run, or `none`.
        default_primary_name: The recipe's default main backbone.
        default_auxiliary_name: The auxiliary backbone that accompanies that default.
    """
    if requested_name:
        if requested_name.casefold() == "none":
            return None
        weights = resolve_backbone(requested_name, default_auxiliary_name)
        if weights.source_model:
            raise Refusal(
                f"{setting_name}={requested_name} is a run. Give it to --backbone, which checks its patients."
            )
        return weights
    stored_name = primary.source_model and primary.source_model.settings.get(setting_name)
    if stored_name and stored_name != "none":
        assert primary.source_model and primary.source_model.backbone
        return _describe_stored_backbone(
            primary.source_model.backbone.get_auxiliary(stored_name), primary.path, primary.source_model
        )
    if primary.name != default_primary_name:
        return None
    downloaded_path = primary.path.with_name(f"{default_auxiliary_name}.safetensors")  # where `hilum download` puts it
    try:
        value = str(downloaded_path) if downloaded_path.is_file() else default_auxiliary_name
        return resolve_backbone(value, default_auxiliary_name)
    except Refusal:
        raise Refusal(
            f"The weights of the recipe's second network, {default_auxiliary_name}, are not available. Fetch them "
            f"with `hilum download` and give that directory to --set {setting_name}=DIR, or train without them: "
            f"--set {setting_name}=none."
        ) from None


def _resolve_trained_model(run_directory: Path) -> PretrainedWeights:
    directory = ModelDirectory(run_directory)
    backbone = directory.config.backbone or BackboneConfig(name="")
    path = directory.get_verified_path(WEIGHTS_FILE)
    return _describe_stored_backbone(backbone, path, directory.config)


def _describe_stored_backbone(config: BackboneConfig, path: Path, source_model: ModelConfig) -> PretrainedWeights:
    licence = config.licence or (_get_licence(config.name) if _is_known_architecture(config.name) else "")
    return PretrainedWeights(
        config.name,
        path,
        licence,
        source_model=source_model,
        architecture=config.architecture,
        pretraining_datasets=config.pretraining_datasets,
    )


def _resolve_repository(
    repository: Repository, hub_id: str | None, preset: Preset | None, weights_path: Path | None = None
) -> PretrainedWeights:
    """The name goes into model.json, so that of a local directory is its architecture's, never its path."""
    model = read_hub_model(repository, preset, weights_path)
    name = hub_id or (preset.repository if preset else model.name)
    return PretrainedWeights(
        name,
        model.weights_path,
        model.licence,
        model.normalization,
        architecture=model.architecture,
        pretraining_datasets=preset.pretraining_datasets if preset else (),
        hub_model=model,
    )


def _resolve_local_repository(
    directory: Path, architecture: str | None, weights_path: Path | None = None
) -> PretrainedWeights:
    repository = LocalRepository(directory)
    hub_id, preset = repository.identify_model(architecture)
    return _resolve_repository(repository, hub_id, preset, weights_path)


def _resolve_directory(directory: Path, architecture: str | None, default_name: str) -> PretrainedWeights:
    if has_model_files(directory):
        return _resolve_local_repository(directory, architecture)
    requested_name = architecture or default_name
    preset = find_preset(requested_name)
    hub_id = preset.repository if preset else requested_name.removeprefix(HUB_PREFIX)
    repositories = sorted(path.parent for path in directory.glob(f"*/{SOURCE_FILE}"))
    if directory / get_download_name(hub_id) in repositories:
        return _resolve_local_repository(directory / get_download_name(hub_id), None)
    try:
        return _resolve_downloaded_file(directory, requested_name)
    except Refusal:
        if not repositories:
            raise
    if architecture or len(repositories) > 1:
        raise Refusal(f"{directory} holds other backbones. Give --backbone one of {format_names(repositories)}.")
    return _resolve_local_repository(repositories[0], None)


def _resolve_downloaded_file(directory: Path, requested_name: str) -> PretrainedWeights:
    name = _resolve_full_name(requested_name)
    for suffix in WEIGHTS_SUFFIXES:
        path = directory / f"{name}{suffix}"
        if path.is_file():
            return PretrainedWeights(name, path, _get_licence(name))
    raise Refusal(f"{directory} holds no weights for {requested_name}. Run `hilum download {requested_name} --to DIR`.")


def _resolve_weights_file(path: Path, architecture: str | None) -> PretrainedWeights:
    repository = LocalRepository(path.parent)
    presets = [preset for preset in load_presets().values() if preset.weights_file == path.name]
    preset = find_preset(architecture or path.stem) or (presets[0] if presets and not architecture else None)
    if preset:
        return _resolve_repository(repository, None, preset, path)
    config = read_json_object(repository.find_file(HUB_CONFIG_FILE))
    name = architecture or next(filter(_is_known_architecture, [path.stem, path.stem.split("-")[0]]), None)
    if config and (name is None or config.get("architecture") == name.partition(".")[0]):
        return _resolve_local_repository(path.parent, None, path)
    if name is None:
        raise Refusal(
            f"{path}: its name does not tell which network it is. Add --set architecture=NAME, such as resnet50."
        )
    name = _resolve_full_name(name)
    return PretrainedWeights(name, path, _get_licence(name) if path.stem == name else _OWN_WEIGHTS_LICENCE)


def _is_known_architecture(name: str) -> bool:
    return name in TORCHVISION_WEIGHTS or timm.is_model(name)


def _resolve_full_name(name: str) -> str:
    name = name.removeprefix("timm/")
    name = DEFAULT_WEIGHT_NAMES.get(name, name)
    if "." in name or not _is_known_architecture(name):
        pretrained_names = timm.list_pretrained()
        if name not in pretrained_names:
            choices = [*TORCHVISION_WEIGHTS, *load_presets(), *pretrained_names]
            raise unknown_name_error("backbone", name, choices, "`hilum backbones`, any timm name, a hub id or a path")
    return name


def _get_licence(name: str) -> str:
    config = None if name in TORCHVISION_WEIGHTS else timm.get_pretrained_cfg(name)
    return (config and config.license) or UNKNOWN_LICENCE


def _download_weights(name: str) -> Path:
    """Return the cached file. The network is used only if there is none."""
    try:
        if name in TORCHVISION_WEIGHTS:
            path = Path(torch.hub.get_dir(), "checkpoints", TORCHVISION_WEIGHTS[name].url.rpartition("/")[2])
            if not path.exists():
                TORCHVISION_WEIGHTS[name].get_state_dict(check_hash=True)
            return path
        config = timm.get_pretrained_cfg(name)
        if not (config and config.hf_hub_id):
            raise LookupError("timm has no pretrained weights for it")
        try:
            return Path(hf_hub_download(config.hf_hub_id, "model.safetensors", local_files_only=True))
        except FileNotFoundError:
            logger.info(f"Downloading {name}")
            return Path(hf_hub_download(config.hf_hub_id, "model.safetensors"))
    except Exception as error:  # each HTTP library has its own error types
        raise Refusal(
            f"The backbone {name} cannot be downloaded ({summarize_exception(error)}). On a machine with internet, "
            f"run `hilum download {name} --to DIR`; bring the file here and give its path to --backbone."
        ) from None
