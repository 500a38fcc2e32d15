"""The figures of a study, from the scores of one model or of several on the same cases."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hilum.api.study.scored_cases import Results, ScoredCases
from hilum.metrics.bootstrap import compute_intervals
from hilum.metrics.calibration import compute_reliability_curve
from hilum.metrics.classification import compute_roc_curve
from hilum.metrics.outcomes import BinaryOutcome, compute_net_benefit, compute_precision_recall_curve
from hilum.outputs.figures.curves import COLORS, Curve, Panel, draw_panels
from hilum.outputs.figures.diagrams import FlowStep, MatrixPanel, draw_flow, draw_matrices
from hilum.utils.atomic_write import write_bytes

FIGURE_FILES = tuple(
    f"figures/{name}.svg"
    for name in ("roc", "precision_recall", "calibration", "decision_curve", "confusion_matrix", "flow")
)
_MAX_PANEL_COUNT = 60
_MAX_MATRIX_CLASS_COUNT = 60
_DECISION_THRESHOLDS = np.linspace(0, 0.99, 199)


class PlottedModel(NamedTuple):
    """A model's cases and `ScoredCases.collect_results`. `name` is empty if it is the only model."""

    name: str
    cases: ScoredCases
    results: Results


class _Series(NamedTuple):
    """One model's outcome for one class, on the labeled cases."""

    model: PlottedModel
    class_name: str
    outcome: BinaryOutcome

    @property
    def is_positive(self) -> np.ndarray:
        return self.outcome.labels == 1

    def get_value(self, metric: str) -> float | None:
        return compute_intervals(self.model.results[self.class_name, metric])["value"]

    def format_label(self, title: str, metric: str) -> str:
        label = f"{title} {format_estimate(compute_intervals(self.model.results[self.class_name, metric]))}"
        return f"{self.model.name}: {label}" if self.model.name else label

    def get_marker(self, x: float | None, y: float | None) -> np.ndarray | None:
        return None if x is None or y is None else np.array([[x, y]])


def format_estimate(estimate: Mapping[str, Any]) -> str:
    """Format a value with its interval, such as `0.812 (0.790 to 0.833)`."""
    if estimate["value"] is None:
        return "-"
    interval = "" if estimate["low"] is None else f" ({estimate['low']:.3f} to {estimate['high']:.3f})"
    return f"{estimate['value']:.3f}{interval}"


def write_figures(directory: Path, models: Sequence[PlottedModel], flow_steps: Sequence[FlowStep]) -> None:
    """Write those of FIGURE_FILES that apply. A class with too few patients for an AUC has no curves."""
    models = models[: len(COLORS)]
    ranked = _group_series(models)
    calibrated = [series for series in ranked if series[0].outcome.is_probability]

    def draw_curves(
        title: str, groups: list[list[_Series]], create_panel: Callable[[list[_Series]], Panel], *axis_labels: str
    ) -> bytes | None:
        return draw_panels(title, list(map(create_panel, groups)), *axis_labels) if groups else None

    matrices = _list_matrix_panels(models)
    figures = [
        draw_curves("ROC curves", ranked, _create_roc_panel, "1 - specificity", "Sensitivity"),
        draw_curves("Precision-recall curves", ranked, _create_precision_panel, "Recall", "Precision"),
        draw_curves("Calibration", calibrated, _create_calibration_panel, "Predicted probability", "Observed fraction"),
        draw_curves("Decision curves", calibrated, _create_decision_panel, "Threshold probability", "Net benefit"),
        draw_matrices("Confusion matrix", matrices) if matrices else None,
        draw_flow("Flow of images", flow_steps),
    ]
    for name, content in zip(FIGURE_FILES, figures, strict=True):
        if content:
            write_bytes(directory / name, content)


def _group_series(models: Sequence[PlottedModel]) -> list[list[_Series]]:
    """Return, for each class of the first model that has an AUC, the series of the models that have that class."""
    groups = []
    for class_name in models[0].cases.outcomes:
        group = [
            _Series(model, class_name, outcome.select_rows(outcome.labels >= 0))
            for model in models
            if (outcome := model.cases.outcomes.get(class_name))
        ]
        if group[0].get_value("auc") is not None:
            groups.append(group)
    return groups[:_MAX_PANEL_COUNT]


def _create_roc_panel(group: list[_Series]) -> Panel:
    curves = []
    for series in group:
        false_positive_rates, sensitivities, _ = compute_roc_curve(series.outcome.scores, series.is_positive)
        false_positive_rate = float(series.outcome.is_flagged[~series.is_positive].mean())
        marker = series.get_marker(false_positive_rate, series.get_value("sensitivity"))
        label = series.format_label("AUC", "auc")
        curves.append(Curve(label, np.r_[0, false_positive_rates], np.r_[0, sensitivities], marker))
    return Panel(group[0].class_name, curves, [Curve("Chance", np.array([0, 1]), np.array([0, 1]))])


def _create_precision_panel(group: list[_Series]) -> Panel:
    curves = []
    for series in group:
        recalls, precisions = compute_precision_recall_curve(series.outcome.scores, series.is_positive)
        marker = series.get_marker(series.get_value("sensitivity"), series.get_value("ppv"))
        label = series.format_label("AP", "average_precision")
        # Steps, whose area is the average precision. Linear interpolation would overstate it.
        curves.append(Curve(label, np.r_[0, recalls.repeat(2)[:-1]], precisions.repeat(2), marker))
    prevalence = group[0].is_positive.mean()
    guide = Curve(f"Prevalence {prevalence:.3f}", np.array([0, 1]), np.full(2, prevalence))
    return Panel(group[0].class_name, curves, [guide])


def _create_calibration_panel(group: list[_Series]) -> Panel:
    curves = []
    for series in group:
        predicted, observed = compute_reliability_curve(series.outcome.scores, series.is_positive)
        curves.append(Curve(series.format_label("Brier", "brier"), predicted, observed, np.c_[predicted, observed]))
    limit = min(float(np.ceil(10.5 * max(np.max([curve.x, curve.y]) for curve in curves))) / 10, 1.0)
    guide = Curve("Perfect calibration", np.array([0, limit]), np.array([0, limit]))
    return Panel(group[0].class_name, curves, [guide], (0, limit), (0, limit))


def _create_decision_panel(group: list[_Series]) -> Panel:
    # Above the highest probability nobody is treated, so the axis ends near it.
    limit = min(np.ceil(10 * max(series.outcome.scores.max() for series in group) + 1e-6) / 10, 1.0)
    thresholds = _DECISION_THRESHOLDS * limit
    curves = []
    for series in group:
        net_benefits = compute_net_benefit(series.outcome.scores, series.is_positive, thresholds)
        curves.append(Curve(series.model.name or "Model", thresholds, net_benefits))
    is_positive = group[0].is_positive
    guides = [
        Curve("Treat all", thresholds, compute_net_benefit(np.ones(len(is_positive)), is_positive, thresholds)),
        Curve("Treat none", thresholds, np.zeros(len(thresholds))),
    ]
    prevalence = float(is_positive.mean())
    return Panel(group[0].class_name, curves, guides, (0, limit), (-0.2 * prevalence, 1.05 * prevalence))


def _list_matrix_panels(models: Sequence[PlottedModel]) -> list[MatrixPanel]:
    """Return each model's confusion matrix or, if the task has none, a 2 by 2 matrix for each binary outcome."""
    panels = []
    for model in models:
        cases = model.cases
        matrix = cases.evaluator.get_confusion_matrix(cases.scores, cases.targets)
        if matrix:
            if len(matrix.true_names) <= _MAX_MATRIX_CLASS_COUNT:
                title = ", ".join(filter(None, [model.name, matrix.unit]))
                panels.append(MatrixPanel(title, matrix.true_names, matrix.predicted_names, matrix.values))
            continue
        for class_name, outcome in cases.outcomes.items():
            counts = outcome.count_outcomes()
            values = np.array([
                [counts["true_positives"], counts["false_negatives"]],
                [counts["false_positives"], counts["true_negatives"]],
            ])  # fmt: skip
            if values.any():
                title = f"{model.name}: {class_name}" if model.name else class_name
                panels.append(MatrixPanel(title, ["present", "absent"], ["present", "absent"], values))
    return panels[:_MAX_PANEL_COUNT]
