"""The recipes of the `classes` and `grades` tasks."""

from hilum.tasks.classes.recipes.attention_fusion import AttentionFusionRecipe
from hilum.tasks.classes.recipes.default import BlendRecipe, OrdinalBlendRecipe
from hilum.tasks.classes.recipes.half_alexnet import HalfAlexNetRecipe
from hilum.tasks.classes.recipes.vgg16 import Vgg16Recipe

CLASSES_RECIPES = (BlendRecipe(), AttentionFusionRecipe(), Vgg16Recipe())
GRADES_RECIPES = (OrdinalBlendRecipe(), HalfAlexNetRecipe())
