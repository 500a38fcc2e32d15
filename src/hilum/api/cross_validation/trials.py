"""Expanding `--vary` to the grid of trials that `compare` runs."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from hilum.api.common.training_config import TrainingConfig
from hilum.tasks.base import Task
from hilum.training.recipe import Recipe
from hilum.utils.errors import Refusal, unknown_name_error
from hilum.utils.hashing import compute_hash
from hilum.utils.settings import Settings

MAX_TRIAL_COUNT = 200


class _TrialOptions(Settings):
    """The keys that `--vary` accepts besides a recipe's settings."""

    recipe: str = Field(description="The name of the recipe.")
    backbone: str | None = Field(description="Anything that `--backbone` accepts.")
    seed: int = Field(description="The source of training's randomness.")
    share: float = Field(1.0, gt=0, le=1, description="The fraction of the training patients that is used.")


@dataclass(frozen=True)
class Trial:
    """One combination of the varied values, which is fitted once per fold.

    Attributes:
        values: The label of its value for each varied key that applies to its recipe.
        config: How it is trained.
        patient_fraction: The fraction of the training patients that it uses.
    """

    values: dict[str, str]
    config: TrainingConfig
    patient_fraction: float

    @property
    def name(self) -> str:
        """The name in tables and messages, such as `size=64, seed=1`."""
        return ", ".join(f"{key}={value}" for key, value in self.values.items()) or self.config.recipe.name

    def compute_hash(self) -> str:
        """Return a hash of everything here that affects the fitted models."""
        return compute_hash(self.config.compute_hash(), self.patient_fraction)


def create_trials(
    task: Task,
    vary: Mapping[str, str | Sequence[Any]],
    settings: Mapping[str, Any],
    *,
    recipe: str = "default",
    backbone: str | None = None,
    seed: int = 0,
) -> list[Trial]:
    """Return the distinct combinations of `vary`. If recipes vary, a setting applies to the recipes that have it.

    Args:
        task: The task.
        vary: The values of each key, as a sequence or as comma-separated text.
        settings: The settings that all trials share.
        recipe: The recipe, unless it varies.
        backbone: The backbone, unless it varies.
        seed: The seed, unless it varies.

    Raises:
        Refusal: A key or value is invalid, or there are more than `MAX_TRIAL_COUNT` combinations.
    """
    grid = {key: _parse_values(key, values) for key, values in vary.items()}
    combination_count = math.prod(len(values) for values in grid.values())
    if combination_count > MAX_TRIAL_COUNT:
        raise Refusal(
            f"--vary gives {combination_count:,} combinations, over the limit of {MAX_TRIAL_COUNT}. Vary fewer things."
        )
    recipes = {name: task.get_recipe(name) for name in grid.get("recipe", [recipe])}
    _validate_keys(grid, settings, list(recipes.values()))
    has_several_recipes = len(recipes) > 1
    labels = {key: shorten_paths(values) for key, values in grid.items()}

    trials_by_hash: dict[str, Trial] = {}
    for combination in itertools.product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        varied_options = {key: value for key, value in values.items() if key in _TrialOptions.model_fields}
        options = _TrialOptions.from_values({"recipe": recipe, "backbone": backbone, "seed": seed} | varied_options)
        trial_recipe = recipes[options.recipe]
        setting_names = trial_recipe.settings_class.get_public_fields()
        setting_values = {key: value for key, value in {**settings, **values}.items() if key in setting_names}
        applicable_keys = {*setting_names, *_TrialOptions.model_fields}
        trial_backbone = options.backbone
        if has_several_recipes and trial_recipe.default_backbone is None:
            applicable_keys.remove("backbone")
            trial_backbone = None
        try:
            config = TrainingConfig.from_arguments(task, options.recipe, trial_backbone, setting_values, options.seed)
        except Refusal as refusal:
            prefix = f"recipe={options.recipe}: " if has_several_recipes else ""
            raise Refusal(f"{prefix}{refusal}") from None
        value_labels = {key: labels[key][value] for key, value in values.items() if key in applicable_keys}
        trial = Trial(value_labels, config, options.share)
        trials_by_hash.setdefault(trial.compute_hash(), trial)
    return list(trials_by_hash.values())


def _parse_values(key: str, values: str | Sequence[Any]) -> list[str]:
    parts = values.split(",") if isinstance(values, str) else values
    texts = [str(part).strip() for part in parts]
    if not any(texts):
        raise Refusal(f"--vary {key} has no values. Write --vary {key}=A,B,C.")
    return [text for text in texts if text]


def _validate_keys(grid: Mapping[str, list[str]], settings: Mapping[str, Any], recipes: Sequence[Recipe[Any]]) -> None:
    setting_names = [name for recipe in recipes for name in recipe.settings_class.get_public_fields()]
    varied_setting_names = [key for key in grid if key not in _TrialOptions.model_fields]
    for key in [*settings, *varied_setting_names]:
        if key not in setting_names:
            choices = [*setting_names, *_TrialOptions.model_fields] if key in grid else setting_names
            raise unknown_name_error("setting", key, dict.fromkeys(choices))
        if key in settings and key in grid:
            raise Refusal(f"{key} is in both --set and --vary. Give it to one of them.")


def shorten_paths(values: Sequence[str]) -> dict[str, str]:
    """Return each value's label for metrics.json: itself, or for a path the shortest suffix that is unique."""
    parts_by_value = {value: Path(value).parts if os.path.lexists(value) else (value,) for value in values}
    labels = {}
    for value, parts in parts_by_value.items():
        other_parts = [parts_by_value[other] for other in parts_by_value if other != value]
        suffix = _find_unique_suffix(parts, other_parts) if len(parts) > 1 else None
        labels[value] = str(Path(*suffix)) if suffix else value
    return labels


def _find_unique_suffix(parts: tuple[str, ...], other_parts: Sequence[tuple[str, ...]]) -> tuple[str, ...] | None:
    for length in range(1, len(parts) + 1):
        if all(other[-length:] != parts[-length:] for other in other_parts):
            return parts[-length:]
    return None
