"""RUN/config.toml: the arguments of `train`, from which `--config` repeats the run. It does not import PyTorch."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import tomlkit
from pydantic import BaseModel, ConfigDict, PositiveInt, TypeAdapter, ValidationError

from hilum.data.options import DatasetOptions
from hilum.io.frames import is_dataframe
from hilum.utils.atomic_write import write_bytes
from hilum.utils.errors import Refusal, summarize_exception, unknown_name_error
from hilum.utils.logging import logger

RUN_CONFIG_FILE = "config.toml"

_HEADER = "# To repeat this run: hilum train --config config.toml --out NEW\n# It holds paths, unlike model/.\n\n"
_WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_DATAFRAME_REFUSAL = "{path}: its run got `{name}` as a DataFrame, which is not stored. Pass `{name}` again."


class RunRecord(BaseModel):
    """The `[recorded]` table: what a run resolved and measured, as opposed to what it was given.

    Attributes:
        data_hash: Of the cohort's cells, pixels and targets.
        job_hash: Of `data_hash`, the time limit and `TrainingConfig`. `plan` applies only to a job with this hash.
        dataframes: The names of the arguments that were DataFrames.
        device: The type of the device that trained.
        default_backbone: The recipe's default at the time.
        backbone_sha256: Of the initial weights file.
        chosen_settings: The settings that the recipe derived from the data.
        plan: The content of plan.json.
        versions: Of Python, hilum and its dependencies.
    """

    data_hash: str = ""
    job_hash: str = ""
    dataframes: list[str] = []
    device: str | None = None
    default_backbone: str | None = None
    backbone_sha256: str | None = None
    chosen_settings: dict[str, Any] = {}
    plan: dict[str, PositiveInt] = {}
    versions: dict[str, str] = {}


class RunConfig(BaseModel):
    """The content of config.toml. The fields are the arguments of `train`, except for those below.

    Attributes:
        dataset: The fields of `DatasetOptions`.
        default_settings: The recipe's defaults for all that `settings` omits. They are separate, because a recipe
            may adapt a default to the time limit, but never a given value.
        recorded: What the run resolved and measured.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    task: str | None = None
    data: Any = None  # a path or a DataFrame
    recipe: str = "default"
    backbone: Any = None  # a name or a path
    minutes: float | None = None
    seed: int = 0
    by: list[str] = []
    level: str = "image"
    other_site: bool = False
    unchecked_backbone: bool = False
    device: str = "auto"
    dataset: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    default_settings: dict[str, Any] = {}
    recorded: RunRecord = RunRecord()

    @property
    def dataset_options(self) -> DatasetOptions:
        """How `data` is read."""
        return DatasetOptions(**self.dataset)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        """Read a config file, or the one in the run directory `path`. Paths in it are relative to its directory.

        Raises:
            Refusal: The file is missing or is not TOML, a key is unknown, or a value has the wrong type.
        """
        path = path / RUN_CONFIG_FILE if path.is_dir() else path
        try:
            content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise Refusal(
                f"{path}: cannot read it as TOML ({summarize_exception(error)}). Give --config a run's config.toml."
            ) from None
        try:
            _validate_content(content)
            config = cls.model_validate(content)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            raise Refusal(f"{path}: the value of `{key}` is not valid. {first_error['msg']}.") from None
        except Refusal as refusal:
            raise Refusal(f"{path}: {refusal}") from None
        return config._with_absolute_paths(path.absolute().parent)

    @classmethod
    def from_arguments(cls, path: str | os.PathLike[str] | None, **arguments: Any) -> Self:
        """Override the config file at `path`, if any, with the `arguments` that are not None.

        `settings`, `dataset` and its `columns` are merged key by key.

        Raises:
            Refusal: The file is invalid, or neither it nor `arguments` has the task and the data.
        """
        stored = cls() if path is None else cls.read_file(Path(path))
        provided = {name: value for name, value in arguments.items() if value is not None}
        stored = stored._without_inapplicable_values(provided)
        given_dataset = provided.get("dataset", {})
        provided["settings"] = {**stored.settings, **provided.get("settings", {})}
        provided["dataset"] = stored.dataset | given_dataset
        if given_dataset.get("columns"):
            provided["dataset"]["columns"] = {**stored.dataset.get("columns", {}), **given_dataset["columns"]}
        config = stored.model_copy(update=provided)
        for name in stored.recorded.dataframes:
            if name not in provided and name not in given_dataset:
                raise Refusal(_DATAFRAME_REFUSAL.format(path=path, name=name))
        if config.task is None or config.data is None:
            name = "TASK" if config.task is None else "DATA"
            raise Refusal(f"{name} is missing. Give TASK and DATA, or a --config file that has `task` and `data`.")
        return config

    def write_file(self, path: Path) -> None:
        """Write the config with absolute paths. A DataFrame is omitted, and named in `recorded.dataframes`."""
        config = self._with_absolute_paths(Path.cwd())
        content = dict(config) | {"recorded": config.recorded.model_dump()}
        tables = {"data": config.data, **config.dataset}
        content["recorded"]["dataframes"] = [name for name, value in tables.items() if is_dataframe(value)]
        write_bytes(path, (_HEADER + tomlkit.dumps(_convert_to_toml(content))).encode(errors="replace"))

    def _without_inapplicable_values(self, provided: Mapping[str, Any]) -> Self:
        """Drop the stored values that hold only for a task, recipe, cohort or backbone that `provided` replaces."""
        changes: dict[str, Any] = {}
        if any(provided.get(name, getattr(self, name)) != getattr(self, name) for name in ("task", "recipe")):
            changes |= {"default_settings": {}, "recorded": RunRecord(dataframes=self.recorded.dataframes)}
        # These options disable leakage checks, and the user asserted them for other inputs.
        assertions = set()
        if _is_replaced(self.data, provided.get("data")):
            assertions |= {"other_site", "unchecked_backbone", "independent_images"}
        if _is_replaced(self.backbone, provided.get("backbone")):
            assertions |= {"other_site", "unchecked_backbone"}
        for name in sorted(assertions):
            if (getattr(self, name, False) or self.dataset.get(name)) and name not in provided | provided.get(
                "dataset", {}
            ):
                logger.warning(f"`{name}` in the config file is ignored, since DATA or --backbone differs from it.")
        changes |= dict.fromkeys(assertions & type(self).model_fields.keys(), False)
        changes["dataset"] = {name: value for name, value in self.dataset.items() if name not in assertions}
        return self.model_copy(update=changes)

    def _with_absolute_paths(self, directory: Path) -> Self:
        dataset = dict(self.dataset)
        if "boxes" in dataset:
            dataset["boxes"] = _resolve_table(dataset["boxes"], directory)
        changes = {
            "data": _resolve_table(self.data, directory),
            "backbone": _resolve_weights(self.backbone, directory),
            "settings": {name: _resolve_weights(value, directory) for name, value in self.settings.items()},
            "dataset": dataset,
        }
        return self.model_copy(update=changes)


def _validate_content(content: Mapping[str, Any]) -> None:
    """Check the keys, and the types that `RunConfig` leaves open because Python callers have more choices."""
    dataset = content["dataset"] if isinstance(content.get("dataset"), dict) else {}
    option_types = {field.name: field.type for field in fields(DatasetOptions)} | {"boxes": str}
    for table, known_keys in (content, RunConfig.model_fields), (dataset, option_types):
        for key in table:
            if key not in known_keys:
                raise unknown_name_error("key", key, known_keys)
    checks: list[tuple[str, Any, Any]] = [(key, content[key], str) for key in ("data", "backbone") if key in content]
    checks += [(f"dataset.{key}", value, option_types[key]) for key, value in dataset.items()]
    for key, value, expected_type in checks:
        try:
            TypeAdapter(expected_type).validate_python(value, strict=True)
        except ValidationError as error:
            raise Refusal(f"the value of `{key}` is not valid. {error.errors()[0]['msg']}.") from None


def _is_replaced(stored_path: str | None, provided: Any) -> bool:
    if stored_path is None or provided is None:
        return False
    return is_dataframe(provided) or Path(provided).resolve() != Path(stored_path).resolve()


def _resolve_table(source: Any, directory: Path) -> Any:
    return str(directory / source) if isinstance(source, str | os.PathLike) and source else source


def _resolve_weights(value: Any, directory: Path) -> Any:
    """Make `value` absolute if it is the path of existing weights. A bare name and other values are kept."""
    if not isinstance(value, str | os.PathLike) or not value:
        return value
    path = directory / value
    is_path = value != path.name or path.suffix in _WEIGHTS_SUFFIXES
    return str(path) if is_path and os.path.exists(path) else value  # noqa: PTH110 (Path raises on a long name)


def _convert_to_toml(value: Any) -> Any:
    """Convert to the types that TOML has. It has no null, so None is omitted."""
    if isinstance(value, Mapping):
        items = ((key, item) for key, item in value.items() if item is not None and not is_dataframe(item))
        return {str(key): _convert_to_toml(item) for key, item in items}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # a NumPy value or a pandas Series
        return value.tolist()
    return [_convert_to_toml(item) for item in value] if isinstance(value, list | tuple | set | range) else value
