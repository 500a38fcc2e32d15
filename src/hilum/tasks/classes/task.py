"""The `classes` and `grades` tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hilum.outputs.display_result import ResultType
from hilum.tasks.base import Task

if TYPE_CHECKING:
    from hilum.data.options import DatasetOptions
    from hilum.tasks.classes.evaluation import ClassesEvaluator
    from hilum.tasks.classes.inference import ClassesPredictor
    from hilum.tasks.classes.recalibration import ClassesRecalibrator
    from hilum.tasks.classes.targets import ClassesTargetReader
    from hilum.training.recipe import Recipe


class ClassesTask(Task):
    """Each image has exactly one class."""

    name = "classes"
    result_type = ResultType.SINGLE_LABEL
    trains_on_validation_rows = True

    def create_target_reader(self, options: DatasetOptions) -> ClassesTargetReader:
        from hilum.tasks.classes.targets import ClassesTargetReader

        return ClassesTargetReader(options)

    def get_predictor_class(self) -> type[ClassesPredictor]:
        from hilum.tasks.classes.inference import ClassesPredictor

        return ClassesPredictor

    def create_evaluator(self) -> ClassesEvaluator:
        from hilum.tasks.classes.evaluation import ClassesEvaluator

        return ClassesEvaluator()

    def create_recalibrator(self, positive: str | None = None) -> ClassesRecalibrator:
        from hilum.tasks.classes.recalibration import ClassesRecalibrator

        return ClassesRecalibrator(positive)

    def list_recipes(self) -> Sequence[Recipe[Any]]:
        from hilum.tasks.classes.recipes import CLASSES_RECIPES

        return CLASSES_RECIPES


class GradesTask(ClassesTask):
    """Each image has exactly one grade of an ordinal scale."""

    name = "grades"
    option_names = ("order",)

    def create_target_reader(self, options: DatasetOptions) -> ClassesTargetReader:
        from hilum.tasks.classes.targets import GradesTargetReader

        return GradesTargetReader(options)

    def create_recalibrator(self, positive: str | None = None) -> ClassesRecalibrator:
        from hilum.tasks.classes.recalibration import GradesRecalibrator

        return GradesRecalibrator(positive)

    def list_recipes(self) -> Sequence[Recipe[Any]]:
        from hilum.tasks.classes.recipes import GRADES_RECIPES

        return GRADES_RECIPES
