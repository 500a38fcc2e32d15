"""Scoring an anomaly model against a table's labels and lesion masks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hilum.data.levels import Cases
from hilum.data.subgroups import Subgroups
from hilum.inference.engine import NetworkOutputs
from hilum.inference.model_config import Calibration, ModelConfig
from hilum.metrics.bootstrap import Bootstrap, Estimate, compute_intervals
from hilum.metrics.chance import ChanceComparison, compare_auc_with_chance
from hilum.metrics.outcomes import BinaryOutcome
from hilum.metrics.statistic import Statistic
from hilum.tasks.anomalies.image_metrics import (
    ANY_DISEASE,
    compute_detection_metrics,
    compute_subset_metrics,
    compute_youden_metrics,
    get_statuses_by_disease,
)
from hilum.tasks.anomalies.inference import AnomalyPrediction, AnomalyPredictor, calibrate_scores
from hilum.tasks.anomalies.patch_metrics import PatchScores
from hilum.tasks.anomalies.pixel_metrics import PixelHistograms, read_masks
from hilum.tasks.anomalies.report import Example, ExampleSelector, plot_charts, plot_patch_roc_curves
from hilum.tasks.anomalies.targets import DISEASED, HEALTHY, UNLABELED, AnomalyTargets
from hilum.tasks.anomalies.thresholds import ScoreReference
from hilum.tasks.base import (
    EvaluationDataset,
    Evaluator,
    InputResult,
    Metrics,
    PredictOptions,
    ReportContent,
    Scores,
    TableRecord,
)


class _ScoredFrame(NamedTuple):
    patient: str
    score: float
    is_flagged: bool
    status: int


@dataclass(frozen=True)
class AnomalyDetails:
    """What the report needs besides each file's score.

    Attributes:
        pixel_histograms: The heat maps' levels against the lesion masks.
        patch_scores: The patches' scores against the lesion masks.
        example_selector: The files that the report shows.
        terms: By name, each file's maximum of an additional score.
        features: Each file's features, from its highest-scoring frame.
        frames: The frames of all files.
    """

    pixel_histograms: PixelHistograms
    patch_scores: PatchScores
    example_selector: ExampleSelector
    terms: dict[str, list[float]]
    features: list[np.ndarray] = field(default_factory=list)
    frames: list[_ScoredFrame] = field(default_factory=list)


class AnomalyEvaluator(Evaluator[AnomalyTargets, AnomalyDetails]):
    """Its `Scores` are `score`, the maximum over a file's frames, and `anomalous`, the decision for the whole file."""

    report_template = Path(__file__).with_name("report.html")

    def compare_with_chance(
        self, outputs: NetworkOutputs, targets: AnomalyTargets, bootstrap: Bootstrap
    ) -> ChanceComparison:
        return compare_auc_with_chance(bootstrap, outputs["scores"][:, :1], targets.values)

    def convert_outputs(self, calibration: Calibration, thresholds: list[float], outputs: NetworkOutputs) -> Scores:
        scores = calibrate_scores(calibration, outputs)
        return {"score": scores, "anomalous": scores >= outputs["threshold"]}

    def collect_scores(
        self,
        predictor: AnomalyPredictor,
        dataset: EvaluationDataset[AnomalyTargets],
        output_directory: Path,
        write_result: Callable[[InputResult[TableRecord]], None],
    ) -> tuple[Scores, AnomalyDetails]:
        targets, patient_groups = dataset.targets, dataset.data.groups
        details = AnomalyDetails(
            pixel_histograms=PixelHistograms(patient_groups),
            patch_scores=PatchScores(predictor),
            example_selector=ExampleSelector(targets, predictor.preprocessor),
            terms={name: [] for name in predictor.reference.terms},
        )
        scores, decisions = [], []
        options = PredictOptions(output_directory=output_directory)
        results = predictor.predict_with_inputs(dataset.data.cohort.sources, options)
        masks, has_masks = read_masks(targets.mask_paths), any(targets.mask_paths)
        for row_index, (mask, (result, network_inputs)) in enumerate(zip(masks, results, strict=True)):
            write_result(result)
            if result.failure:
                continue
            predictions, status = result.predictions, int(targets.statuses[row_index])
            lesion_masks = details.pixel_histograms.add_file(row_index, predictions, mask, status == HEALTHY)
            for prediction, network_input, lesion_mask in zip(predictions, network_inputs, lesion_masks, strict=True):
                if lesion_mask is not None or (has_masks and status == HEALTHY):
                    details.patch_scores.add_frame(patient_groups[row_index], prediction, network_input, lesion_mask)
            details.frames.extend(_score_frames(patient_groups[row_index], status, predictions, lesion_masks))
            for name, values in details.terms.items():
                values.append(max(prediction.terms[name] for prediction in predictions))

            top_index = int(np.argmax([prediction.score for prediction in predictions]))
            top_frame = predictions[top_index]
            scores.append(top_frame.score)
            decisions.append((top_frame.volume or top_frame).anomalous)
            details.features.append(top_frame.features)
            details.example_selector.add_candidate(
                Example(row_index, result.source, top_frame, lesion_masks[top_index])
            )
        return {"score": np.array(scores), "anomalous": np.array(decisions)}, details

    def compute_metrics(self, scores: Scores, targets: AnomalyTargets, bootstrap: Bootstrap) -> Metrics:
        metrics_by_disease = {
            disease: compute_detection_metrics(bootstrap, scores["score"], scores["anomalous"], statuses)
            for disease, statuses in get_statuses_by_disease(targets).items()
        }
        return {"anomalies": metrics_by_disease}

    def select_main_metrics(self, metrics: Metrics) -> dict[str, Statistic]:
        overall = metrics["anomalies"][ANY_DISEASE]
        return {name: overall[name] for name in ("auc", "sensitivity", "specificity")}

    def compute_subgroup_metrics(
        self, scores: Scores, targets: AnomalyTargets, patient_groups: np.ndarray, subgroups: Subgroups
    ) -> Metrics:
        """Return each subgroup's metrics for all diseases together."""

        def compute_group_metrics(mask: np.ndarray) -> Metrics:
            return compute_subset_metrics(
                patient_groups[mask], scores["score"][mask], scores["anomalous"][mask], targets.statuses[mask]
            )

        return {
            column: {value: compute_group_metrics(mask) for value, mask in masks.items()}
            for column, masks in subgroups.items()
        }

    def get_score_columns(self, class_names: list[str], scores: Scores) -> dict[str, Any]:
        return {"score": scores["score"], "anomalous": scores["anomalous"]}

    def get_class_labels(self, targets: AnomalyTargets) -> dict[str, np.ndarray]:
        labels = {ANY_DISEASE: targets.statuses}
        for disease, has_disease in targets.group_by_disease().items():
            labels[disease] = np.where(targets.statuses == UNLABELED, UNLABELED, has_disease)
        return labels

    def get_binary_outcomes(self, scores: Scores, targets: AnomalyTargets) -> dict[str, BinaryOutcome]:
        return {
            disease: BinaryOutcome(scores["score"], statuses, scores["anomalous"], is_probability=False)
            for disease, statuses in get_statuses_by_disease(targets).items()
        }

    def aggregate_targets(self, targets: AnomalyTargets, cases: Cases) -> tuple[AnomalyTargets, np.ndarray]:
        """A diseased case has the diseases of all its rows."""
        case_targets, is_kept = super().aggregate_targets(targets, cases)
        diseases: list[list[str]] = [[] for _ in is_kept]
        for row_index in np.flatnonzero(targets.statuses == DISEASED):
            diseases[cases.indices[row_index]].append(str(targets.labels[row_index]))
        labels = [
            "|".join(dict.fromkeys(names)) or label for names, label in zip(diseases, case_targets.labels, strict=True)
        ]
        return replace(case_targets, labels=np.array(labels, object)), is_kept

    def describe_method(self, config: ModelConfig) -> str:
        sentence = "It learned from healthy images only"
        if config.threshold_rule:  # the notes of `calibrate` describe the threshold
            return f"{sentence}."
        rate = ScoreReference.from_model_config(config).false_alarms
        return f"{sentence}, and its threshold was set for {100 * rate:g}% false alarms in held-out healthy patients."

    def build_report(
        self,
        config: ModelConfig,
        dataset: EvaluationDataset[AnomalyTargets],
        scores: Scores,
        details: AnomalyDetails,
        metrics: Mapping[str, Any],
    ) -> ReportContent:
        reference = ScoreReference.from_model_config(config)
        statuses = dataset.targets.statuses
        terms = {name: np.array(values) for name, values in details.terms.items()}
        extra_metrics: Metrics = {
            "false_alarms": reference.false_alarms,
            "threshold": reference.get_threshold(),
            "threshold_patients": reference.scans.patients,
        }
        if HEALTHY in statuses and DISEASED in statuses:
            bootstrap = Bootstrap(dataset.data.groups)
            extra_metrics["youden"] = compute_youden_metrics(bootstrap, scores["score"], statuses)
            extra_metrics["terms"] = {name: compute_youden_metrics(bootstrap, terms[name], statuses) for name in terms}
        if len(details.frames) > len(statuses):
            frame_columns = map(np.array, zip(*details.frames, strict=True))
            extra_metrics["frames"] = compute_subset_metrics(*frame_columns)
        extra_metrics |= details.pixel_histograms.compute_metrics()
        patches = details.patch_scores.sample_patches()
        if patches is not None:
            extra_metrics["patches"] = patches.compute_metrics()
        extra_metrics["preparation"] = config.settings["preparation"]
        extra_metrics = compute_intervals(extra_metrics)

        all_scores = {"score": scores["score"], **terms}
        charts = plot_charts(all_scores, details.features, dataset.targets, {**metrics, **extra_metrics}, reference)
        charts["patch_roc"] = None if patches is None else plot_patch_roc_curves(patches, extra_metrics["patches"])
        return ReportContent(
            metrics=extra_metrics,
            notes=details.pixel_histograms.report_mask_errors(),
            template_values={"charts": charts, "examples": details.example_selector.render_examples()},
        )

    def summarize_metrics(self, metrics: Mapping[str, Any]) -> tuple[str, dict[str, Estimate]]:
        overall = metrics["anomalies"][ANY_DISEASE]
        summary = {f"AUC, {disease}": values["auc"] for disease, values in metrics["anomalies"].items()}
        summary["sensitivity"] = overall["sensitivity"]
        summary["specificity"] = overall["specificity"]
        if "false_alarm_rate" in overall:  # absent from the metrics.json of earlier releases
            summary[f"false alarms, set for {100 * metrics['false_alarms']:g}%"] = overall["false_alarm_rate"]
        if "pixels" in metrics:
            summary["pixel AUC"] = metrics["pixels"]["auc"]
            summary["Dice"] = metrics["pixels"]["dice"]
        if "patches" in metrics:
            summary["patch AUC"] = metrics["patches"]["scores"]["score"]["auc"]
        return "Metrics", summary


def _score_frames(
    patient: str, file_status: int, predictions: Sequence[AnomalyPrediction], lesion_masks: Sequence[np.ndarray | None]
) -> list[_ScoredFrame]:
    """Label each frame by its mask. Without a mask, the frames of a diseased volume are UNLABELED."""
    frames = []
    for prediction, lesion_mask in zip(predictions, lesion_masks, strict=True):
        if lesion_mask is not None:
            status = DISEASED if lesion_mask.any() else HEALTHY
        elif len(predictions) == 1 or file_status == HEALTHY:
            status = file_status
        else:
            status = UNLABELED
        frames.append(_ScoredFrame(patient, prediction.score, prediction.anomalous, status))
    return frames
