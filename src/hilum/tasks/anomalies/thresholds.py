"""The distribution of held-out healthy patients' scores, and the thresholds that derive from it."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel

from hilum.inference.model_config import PostprocessingConfig

MIN_VOLUME_PATIENTS = 5  # for a threshold that is measured on volumes
RESIDUAL_TERM = "R"
_MAX_STORED_SCORES = 1000
_TAIL_QUANTILE = 0.8
_TIE_MARGIN = 1e-4  # so that a score equal to the order statistic is not flagged


def get_min_patient_count(false_alarm_rate: float) -> int:
    """Return the number of patients that a distribution-free threshold at `false_alarm_rate` needs."""
    return int(np.ceil(1 / false_alarm_rate - 1 - 1e-9))


def compute_conformal_threshold(scores: np.ndarray, patients: np.ndarray, false_alarm_rate: float) -> float:
    """Return the score that a new healthy patient exceeds with a probability of at most `false_alarm_rate`.

    The bound holds both for a random patient's scan and for a random scan, which differ if patients with many scans
    score higher or lower than the others. With too few patients for a conformal quantile, the result is the
    prediction bound of a normal distribution.

    Args:
        scores: (N,) scores of held-out healthy scans.
        patients: (N,) patient of each scan.
        false_alarm_rate: In 0..1.
    """
    _, patient_indices, scan_counts = np.unique(patients, return_inverse=True, return_counts=True)
    patient_count = len(scan_counts)
    weights = 1 / scan_counts[patient_indices]
    if patient_count >= get_min_patient_count(false_alarm_rate):
        quantile = min((1 - false_alarm_rate) * (patient_count + 1) / patient_count - 1e-9, 1)
        patient_threshold = np.quantile(scores, quantile, weights=weights, method="inverted_cdf")
        scan_threshold = np.quantile(scores, quantile, method="inverted_cdf")
        return float(max(patient_threshold, scan_threshold)) + _TIE_MARGIN

    from scipy.special import stdtrit

    mean = np.average(scores, weights=weights)
    variance = np.average((scores - mean) ** 2, weights=weights)
    predictive_std = np.sqrt(variance * (patient_count + 1) / (patient_count - 1))
    bound = mean + stdtrit(patient_count - 1, 1 - false_alarm_rate) * predictive_std
    return float(max(bound, scores.max())) + _TIE_MARGIN


class ScoreDistribution(BaseModel):
    """The scores of healthy files, each of which has the score of its highest frame.

    Attributes:
        frames: The median number of frames per file.
        patients: The number of patients.
        threshold: The conformal threshold.
        scores: Ascending, and evenly subsampled if there are many.
    """

    frames: int
    patients: int
    threshold: float
    scores: list[float]

    @classmethod
    def from_scores(cls, scores: np.ndarray, patients: np.ndarray, frame_count: int, false_alarm_rate: float) -> Self:
        """Summarize the (N,) `scores` of files with about `frame_count` frames, given their (N,) `patients`."""
        stored_ranks = np.linspace(0, len(scores) - 1, min(len(scores), _MAX_STORED_SCORES)).round().astype(int)
        return cls(
            frames=frame_count,
            patients=len(set(patients)),
            threshold=round(compute_conformal_threshold(scores, patients, false_alarm_rate), 5),
            scores=np.sort(scores.astype(float))[stored_ranks].round(4).tolist(),
        )


class ScoreReference(PostprocessingConfig):
    """The healthy scores that a model's predictions are compared with. The field names are keys of model.json.

    Attributes:
        false_alarms: The false-alarm rate that the thresholds were set for.
        scans: The distribution of single frames.
        volumes: The distribution of volumes, if enough healthy patients had one.
        tail: The scale of an exponential distribution fitted to the highest healthy scores.
        outline: The heat that few healthy scans reach anywhere. Maps show it as gray level 128.
        terms: The names of the network's additional scores.
        training: Some of those scores on a sample of training frames, by name.
    """

    false_alarms: float
    scans: ScoreDistribution
    volumes: ScoreDistribution | None
    tail: float
    outline: float
    terms: list[str]
    training: dict[str, list[float]]

    @classmethod
    def from_scores(
        cls,
        scores: np.ndarray,
        *,
        heat_peaks: np.ndarray,
        files: np.ndarray,
        patients: np.ndarray,
        false_alarm_rate: float,
        term_names: Sequence[str] = (),
        training_terms: Mapping[str, list[float]] | None = None,
    ) -> Self:
        """Fit the reference to N held-out healthy frames.

        Args:
            scores: (N,) calibrated scores.
            heat_peaks: (N,) maximum of each heat map.
            files: (N,) id of each frame's file.
            patients: (N,) id of each frame's patient.
            false_alarm_rate: In 0..1.
            term_names: Stored as `terms`.
            training_terms: Stored as `training`.
        """
        tail_start = np.quantile(scores, _TAIL_QUANTILE, method="lower")
        mean_excess = (scores - tail_start).clip(0).sum() / max((scores > tail_start).sum(), 1)
        return cls(
            false_alarms=false_alarm_rate,
            scans=ScoreDistribution.from_scores(scores, patients, 1, false_alarm_rate),
            volumes=_fit_volume_distribution(scores, files, patients, false_alarm_rate),
            tail=float(mean_excess),
            outline=max(float(np.quantile(heat_peaks, 1 - false_alarm_rate)), 1e-6),
            terms=list(term_names),
            training=dict(training_terms or {}),
        )

    @property
    def has_reconstruction(self) -> bool:
        """Whether the model scores the residual of a reconstruction, which is then worth showing.

        Some stored memory bank models also have a `healthy` output, but it redraws lesions and no score uses it.
        """
        return RESIDUAL_TERM in self.terms

    def get_threshold(self, frame_count: int = 1) -> float:
        """Return the threshold for the highest score among a file's `frame_count` frames."""
        distribution, offset = self._select_distribution(frame_count)
        return max(round(distribution.threshold + offset, 5), self.scans.threshold)

    def compute_exceeded_fraction(self, score: float, frame_count: int = 1) -> float:
        """Return the fraction of healthy files with `frame_count` frames that score below `score`."""
        distribution, offset = self._select_distribution(frame_count)
        return round(float(np.searchsorted(distribution.scores, score - offset)) / len(distribution.scores), 4)

    def _select_distribution(self, frame_count: int) -> tuple[ScoreDistribution, float]:
        """Return the closest distribution, and how much the additional frames are expected to raise the maximum."""
        distribution = self.volumes if self.volumes and frame_count > 1 else self.scans
        return distribution, self.tail * max(float(np.log(frame_count / distribution.frames)), 0)


def _fit_volume_distribution(
    scores: np.ndarray, files: np.ndarray, patients: np.ndarray, false_alarm_rate: float
) -> ScoreDistribution | None:
    _, first_frames, file_indices, frame_counts = np.unique(
        files, return_index=True, return_inverse=True, return_counts=True
    )
    is_volume = frame_counts > 1
    volume_patients = patients[first_frames][is_volume]
    if len(set(volume_patients)) < MIN_VOLUME_PATIENTS:
        return None
    max_scores = np.full(len(first_frames), -np.inf)
    np.maximum.at(max_scores, file_indices, scores)
    median_frame_count = int(np.median(frame_counts[is_volume]))
    return ScoreDistribution.from_scores(max_scores[is_volume], volume_patients, median_frame_count, false_alarm_rate)
