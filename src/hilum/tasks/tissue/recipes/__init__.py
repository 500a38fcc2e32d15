"""The recipes of the `tissue` task."""

from typing import Any

from hilum.tasks.tissue.recipes.default import EnsembleRecipe
from hilum.tasks.tissue.recipes.dmmn import DmmnRecipe
from hilum.training.recipe import Recipe

RECIPES: tuple[Recipe[Any], ...] = (EnsembleRecipe(), DmmnRecipe())
