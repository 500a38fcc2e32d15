"""The `tissue` task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hilum.outputs.display_result import ResultType
from hilum.tasks.base import Evaluator, InputType, Prediction, Predictor, TargetReader, Task

if TYPE_CHECKING:
    from hilum.data.options import DatasetOptions
    from hilum.training.recipe import Recipe


class TissueTask(Task):
    """Assigns a class to each tissue pixel of a slide."""

    name = "tissue"
    result_type = ResultType.SEGMENTATION
    input_type = InputType.SLIDE
    option_names = ("mpp", "force_mpp", "unlabelled_as")
    column_roles = ("mask", "mpp")
    trains_on_validation_rows = True

    def create_target_reader(self, options: DatasetOptions) -> TargetReader[Any]:
        from hilum.tasks.tissue.targets import TissueTargetReader

        return TissueTargetReader(options)

    def get_predictor_class(self) -> type[Predictor[Prediction]]:
        from hilum.tasks.tissue.inference import TissuePredictor

        return TissuePredictor

    def create_evaluator(self) -> Evaluator[Any, Any]:
        from hilum.tasks.tissue.evaluation import TissueEvaluator

        return TissueEvaluator()

    def list_recipes(self) -> Sequence[Recipe[Any]]:
        from hilum.tasks.tissue.recipes import RECIPES

        return RECIPES
