"""`download`: save backbones as plain files, for a machine with no internet access."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from hilum.networks.hub_files import SOURCE_FILE, get_download_name
from hilum.networks.pretrained_weights import PretrainedWeights, resolve_backbone
from hilum.tasks.registry import TASKS
from hilum.utils.atomic_write import atomic_write, write_json
from hilum.utils.errors import Refusal
from hilum.utils.hashing import hash_file
from hilum.utils.output_directory import OutputDirectory, open_output_directory


def download(to: str | os.PathLike[str], backbones: Sequence[str] = ()) -> list[Path]:
    """Download backbones. The directory, or one of its entries, can then be passed as `backbone`.

    Args:
        to: The output directory.
        backbones: Presets, timm names or hub ids. The default is every backbone that a recipe uses by default.

    Returns:
        For each backbone, its weights file if it has a timm name, and otherwise its directory.

    Raises:
        Refusal: A backbone is unknown or unreachable, or `to` has other weights under its file name.
    """
    requested_names = [backbones] if isinstance(backbones, str) else backbones or _list_default_backbones()
    paths = []
    with open_output_directory(Path(to), "download", "backbones", (), overwrite=False) as output:
        for name in dict.fromkeys(requested_names):
            weights = resolve_backbone(name, name)
            paths.append(_stage_backbone(weights, output))
            output.commit()
    return paths


def _stage_backbone(weights: PretrainedWeights, output: OutputDirectory) -> Path:
    """Stage the files that `output` lacks, and return the path that `--backbone` takes."""
    if weights.hub_model is None:
        name = weights.name + weights.path.suffix
        _stage_file(weights.path, name, output)
        return output.path / name
    directory_name = get_download_name(weights.name)
    for path in weights.hub_model.files:
        _stage_file(path, f"{directory_name}/{path.name}", output)
    if not (output.path / directory_name / SOURCE_FILE).exists():
        write_json(output.staging / directory_name / SOURCE_FILE, {"repository": weights.name})
    return output.path / directory_name


def _stage_file(source_path: Path, name: str, output: OutputDirectory) -> None:
    path = output.path / name
    if not path.exists():
        with atomic_write(output.staging / name) as temporary_path:
            shutil.copyfile(source_path, temporary_path)
    elif hash_file(path) != hash_file(source_path):
        raise Refusal(f"{path} exists and holds other weights. Move it, or choose another --to.")


def _list_default_backbones() -> list[str]:
    names = []
    for task in TASKS.values():
        for recipe in task.list_recipes():
            if recipe.default_backbone:
                names.append(recipe.default_backbone)
            names += recipe.auxiliary_backbones
    return names
