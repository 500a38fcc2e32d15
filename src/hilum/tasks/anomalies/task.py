"""The `anomalies` task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hilum.outputs.display_result import ResultType
from hilum.tasks.base import Task

if TYPE_CHECKING:
    from hilum.data.options import DatasetOptions
    from hilum.tasks.anomalies.evaluation import AnomalyEvaluator
    from hilum.tasks.anomalies.inference import AnomalyPredictor
    from hilum.tasks.anomalies.recalibration import AnomalyRecalibrator
    from hilum.tasks.anomalies.targets import AnomalyTargetReader
    from hilum.training.recipe import Recipe


class AnomaliesTask(Task):
    """Scores how far an image, or each frame of a volume, is from the healthy training images."""

    name = "anomalies"
    result_type = ResultType.ANOMALY
    option_names = ("normal_label",)
    column_roles = ("mask",)

    def create_target_reader(self, options: DatasetOptions) -> AnomalyTargetReader:
        from hilum.tasks.anomalies.targets import AnomalyTargetReader

        return AnomalyTargetReader(options)

    def get_predictor_class(self) -> type[AnomalyPredictor]:
        from hilum.tasks.anomalies.inference import AnomalyPredictor

        return AnomalyPredictor

    def create_evaluator(self) -> AnomalyEvaluator:
        from hilum.tasks.anomalies.evaluation import AnomalyEvaluator

        return AnomalyEvaluator()

    def create_recalibrator(self, positive: str | None = None) -> AnomalyRecalibrator:
        from hilum.tasks.anomalies.recalibration import AnomalyRecalibrator

        return AnomalyRecalibrator(positive)

    def list_recipes(self) -> Sequence[Recipe[Any]]:
        from hilum.tasks.anomalies.recipes import RECIPES

        return RECIPES
