"""The `findings` task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hilum.outputs.display_result import ResultType
from hilum.tasks.base import Task

if TYPE_CHECKING:
    from hilum.data.options import DatasetOptions
    from hilum.tasks.findings.evaluation import FindingsEvaluator
    from hilum.tasks.findings.inference import FindingsPredictor
    from hilum.tasks.findings.recalibration import FindingsRecalibrator
    from hilum.tasks.findings.targets import FindingsTargetReader
    from hilum.training.recipe import Recipe


class FindingsTask(Task):
    """Each image has any number of findings, which the model localizes without box labels."""

    name = "findings"
    result_type = ResultType.MULTILABEL
    option_names = ("findings", "boxes")

    def create_target_reader(self, options: DatasetOptions) -> FindingsTargetReader:
        from hilum.tasks.findings.targets import FindingsTargetReader

        return FindingsTargetReader(options)

    def get_predictor_class(self) -> type[FindingsPredictor]:
        from hilum.tasks.findings.inference import FindingsPredictor

        return FindingsPredictor

    def create_evaluator(self) -> FindingsEvaluator:
        from hilum.tasks.findings.evaluation import FindingsEvaluator

        return FindingsEvaluator()

    def create_recalibrator(self, positive: str | None = None) -> FindingsRecalibrator:
        from hilum.tasks.findings.recalibration import FindingsRecalibrator

        return FindingsRecalibrator(positive)

    def list_recipes(self) -> Sequence[Recipe[Any]]:
        from hilum.tasks.findings.recipes import RECIPES

        return RECIPES
