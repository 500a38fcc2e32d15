"""Moving a stored anomaly model's threshold, and replacing the healthy scores that it compares with."""

from collections.abc import Mapping, Sequence

import numpy as np

from hilum.inference.engine import NetworkOutputs
from hilum.inference.model_config import ModelConfig
from hilum.metrics.classification import MIN_AUC_PATIENTS
from hilum.metrics.threshold_selection import OperatingPoint
from hilum.tasks.anomalies.image_metrics import ANY_DISEASE
from hilum.tasks.anomalies.inference import AnomalyPrediction, calibrate_scores
from hilum.tasks.anomalies.targets import HEALTHY
from hilum.tasks.anomalies.thresholds import ScoreDistribution, ScoreReference
from hilum.tasks.common.recalibrator import CalibrationRows, Decision, Recalibrator, SiteFit
from hilum.utils.errors import format_count


class AnomalyRecalibrator(Recalibrator):
    """A raw score is a file's highest score, less the amount by which its threshold exceeds that of a single frame.

    That amount never changes, so one threshold serves frames and volumes. Scores keep their scale.
    """

    def convert_outputs(self, config: ModelConfig, outputs: NetworkOutputs) -> np.ndarray:
        volume_offsets = outputs["threshold"] - config.thresholds[0]
        return (calibrate_scores(config.calibration, outputs) - volume_offsets)[:, None]

    def convert_predictions(self, config: ModelConfig, predictions: Sequence[AnomalyPrediction]) -> np.ndarray:
        file_result = predictions[0].volume or predictions[0]
        return np.array([file_result.score - (file_result.threshold - config.thresholds[0])])

    def fit_site(self, config: ModelConfig, rows: CalibrationRows) -> SiteFit:
        is_healthy = rows.labels[:, 0] == HEALTHY
        scores, patients = rows.raw_scores[is_healthy, 0], rows.patients[is_healthy]
        patient_count = len(set(patients))
        if patient_count < MIN_AUC_PATIENTS:
            count_text = format_count(patient_count, "healthy patient")
            return SiteFit(config, [f"too few cases: {count_text}, and the healthy scores need {MIN_AUC_PATIENTS}"])
        reference = ScoreReference.from_model_config(config)
        scans = ScoreDistribution.from_scores(scores, patients, 1, reference.false_alarms)
        volumes = reference.volumes
        if volumes:
            offset = volumes.threshold - reference.scans.threshold
            volume_scores = [round(score + offset, 4) for score in scans.scores]
            volumes = _shift_threshold(scans, offset).model_copy(
                update={"frames": volumes.frames, "scores": volume_scores}
            )
        reference = reference.model_copy(update={"scans": scans, "volumes": volumes})
        return SiteFit(_store_reference(config, reference).model_copy(update={"threshold_rule": None}))

    def get_decisions(self, config: ModelConfig, rows: CalibrationRows) -> dict[str, Decision]:
        return {ANY_DISEASE: Decision(rows.raw_scores[:, 0], rows.labels[:, 0], config.thresholds[0])}

    def set_thresholds(
        self, config: ModelConfig, thresholds: Mapping[str, float], operating_point: OperatingPoint
    ) -> ModelConfig:
        reference = ScoreReference.from_model_config(config)
        threshold = thresholds[ANY_DISEASE]
        shift = threshold - reference.scans.threshold
        false_alarm_rate = float(np.mean(np.array(reference.scans.scores) >= threshold))
        if operating_point.rule == "specificity":
            false_alarm_rate = 1 - operating_point.target
        changes = {
            "false_alarms": round(false_alarm_rate, 4),
            "scans": _shift_threshold(reference.scans, shift),
            "volumes": reference.volumes and _shift_threshold(reference.volumes, shift),
        }
        return _store_reference(config, reference.model_copy(update=changes))


def _shift_threshold(distribution: ScoreDistribution, shift: float) -> ScoreDistribution:
    return distribution.model_copy(update={"threshold": round(distribution.threshold + shift, 5)})


def _store_reference(config: ModelConfig, reference: ScoreReference) -> ModelConfig:
    decoding = config.decoding | reference.model_dump()
    return config.model_copy(update={"decoding": decoding, "thresholds": [reference.get_threshold()]})
