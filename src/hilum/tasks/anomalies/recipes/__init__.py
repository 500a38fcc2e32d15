"""The recipes of the `anomalies` task."""

from typing import Any

from hilum.tasks.anomalies.recipes.acae import AcaeRecipe
from hilum.tasks.anomalies.recipes.anogan import AnoGanRecipe
from hilum.tasks.anomalies.recipes.default import MemoryBankRecipe
from hilum.tasks.anomalies.recipes.f_anogan import FAnoGanRecipe
from hilum.training.recipe import Recipe

RECIPES: tuple[Recipe[Any], ...] = (MemoryBankRecipe(), AnoGanRecipe(), FAnoGanRecipe(), AcaeRecipe())
