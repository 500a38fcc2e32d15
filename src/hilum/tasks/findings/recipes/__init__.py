"""The recipes of the `findings` task."""

from hilum.tasks.findings.recipes.chestxray8 import ChestXray8Recipe
from hilum.tasks.findings.recipes.default import MilRecipe

RECIPES = (MilRecipe(), ChestXray8Recipe())
