"""What all anomaly recipes share: their settings, the choice of preprocessing, and calibration on held-out frames."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import pandas as pd
from pydantic import Field
from torch import nn

from hilum.inference.engine import NetworkOutputs
from hilum.inference.model_config import Calibration
from hilum.inference.ood_detection import OodDetector
from hilum.inference.preprocessing import Preprocessing
from hilum.io.resizing import to_grayscale
from hilum.metrics.classification import MIN_AUC_PATIENTS
from hilum.tasks.anomalies.dataset import FrameDataset, select_healthy_rows
from hilum.tasks.anomalies.inference import calibrate_scores
from hilum.tasks.anomalies.preprocessing import IMAGE_CHANNELS, FramePreprocessor
from hilum.tasks.anomalies.surfaces import contains_retina
from hilum.tasks.anomalies.targets import DISEASED
from hilum.tasks.anomalies.thresholds import MIN_VOLUME_PATIENTS, ScoreReference, get_min_patient_count
from hilum.training.confounders import find_common_resolution
from hilum.training.context import TrainingContext
from hilum.training.recipe import HeldOutOutputs, TrainingResult
from hilum.training.settings import ImageSettings
from hilum.training.trainer import History
from hilum.utils.errors import Refusal
from hilum.utils.logging import logger

PREPROCESSING_SECONDS = 0.012  # per frame
_RETINA_DETECTION_FILE_COUNT = 24
_MIN_RETINA_FRACTION = 0.8  # of those files, for `preparation=auto` to choose `retina`
_EXPORT_CHECK_FRAME_COUNT = 12
_MAX_DISEASED_VALIDATION_FRAME_COUNT = 100  # for the comparison with chance, and for `calibrate`


class AnomalySettings(ImageSettings):
    """The settings of every anomaly recipe."""

    preparation: Literal["auto", "retina", "none"] = Field(
        "auto",
        description="`retina` flattens OCT B-scans, `none` resizes each image to a square of `size`, "
        "and `auto` chooses from a sample of the training images.",
    )
    band_width: int = Field(
        392, ge=32, le=2048, description="The width of a flattened retina, in pixels, rounded up to suit the network."
    )
    band_height: int = Field(
        140, ge=32, le=1024, description="The height of a flattened retina, in pixels, rounded up to suit the network."
    )
    false_alarms: float = Field(
        0.05, ge=0.001, le=0.5, description="The fraction of new healthy scans that may reach the threshold."
    )
    images: int = Field(
        4000, ge=10, description="The maximum number of healthy frames to learn from, spread over the patients."
    )

    @property
    def input_shape(self) -> tuple[int, int]:
        """The height and width of the network's input."""
        if self.preparation == "retina":
            return self.band_height, self.band_width
        return self.size, self.size


AnomalySettingsT = TypeVar("AnomalySettingsT", bound=AnomalySettings)


@dataclass(frozen=True, kw_only=True)
class HeldOutScores:
    """The outputs for F healthy frames, each from a network that was not fitted to its patient.

    Attributes:
        frame_indices: (F,) indices into the `FrameDataset`.
        scores: (F, 1 + terms) uncalibrated scores.
        heat_peaks: (F,) maximum of each heat map.
    """

    frame_indices: np.ndarray
    scores: np.ndarray
    heat_peaks: np.ndarray


def resolve_preprocessing(
    context: TrainingContext, settings: AnomalySettingsT, size_multiple: int
) -> tuple[AnomalySettingsT, FrameDataset]:
    """Resolve `preparation=auto`, and round the band's height and width up to multiples of `size_multiple`.

    Returns:
        The resolved settings, and the context's frames under them.

    Raises:
        Refusal: The input is a square whose `size` is not a multiple of `size_multiple`.
    """
    common_resolution = find_common_resolution(context.internal_metadata["shape"])
    preprocessing = context.create_preprocessing(settings.size, min(common_resolution, settings.size))
    preparation = settings.preparation
    if preparation == "auto":
        preparation = _detect_preparation(context, preprocessing)
    if preparation == "none" and settings.size % size_multiple:
        raise Refusal(f"This network needs a size that {size_multiple} divides. Give one with --set size=N.")
    resolved_values = {
        "band_width": math.ceil(settings.band_width / size_multiple) * size_multiple,
        "band_height": math.ceil(settings.band_height / size_multiple) * size_multiple,
        "preparation": preparation,
    }
    settings = settings.model_copy(update=resolved_values)
    return settings, FrameDataset(context, FramePreprocessor.from_settings(preprocessing, settings.model_dump()))


def _detect_preparation(context: TrainingContext, preprocessing: Preprocessing) -> Literal["retina", "none"]:
    is_retina = []
    for row_index in select_healthy_rows(context, context.train_indices)[:_RETINA_DETECTION_FILE_COUNT]:
        volume = context.image_index.get_downsampled_image(context.data.cohort.sources[row_index])
        middle_frame = preprocessing.to_uint8(volume[len(volume) // 2])
        is_retina.append(contains_retina(to_grayscale(middle_frame)))
    if np.mean(is_retina) < _MIN_RETINA_FRACTION:
        return "none"
    logger.info("These look like retinal B-scans, so they are flattened. If they are not: --set preparation=none.")
    return "retina"


def estimate_scored_frame_count(context: TrainingContext, dataset: FrameDataset) -> float:
    """Estimate how many frames are scored after training, assuming that those files are like the context's."""
    diseased_frame_count = len(_select_diseased_validation_frames(context, dataset))
    return context.scored_image_count * float(dataset.frame_counts.mean()) + diseased_frame_count


def _select_diseased_validation_frames(context: TrainingContext, dataset: FrameDataset) -> np.ndarray:
    """Return the frames of a sample of the diseased `val` rows, or none if they are too few for an AUC."""
    diseased_rows = context.val_indices[context.targets.values[context.val_indices, 0] == DISEASED]
    shuffled_rows = context.sample_indices(diseased_rows, len(diseased_rows))
    rows = dataset.limit_rows(shuffled_rows, _MAX_DISEASED_VALIDATION_FRAME_COUNT, 0)
    is_scored = context.exports_model and len(rows) >= MIN_AUC_PATIENTS
    return dataset.get_frame_indices(rows if is_scored else rows[:0])


def create_training_result(
    context: TrainingContext,
    network: nn.Module,
    settings: AnomalySettings,
    dataset: FrameDataset,
    held_out: HeldOutScores,
    *,
    score_frames: Callable[[np.ndarray], np.ndarray],
    ood_detector: OodDetector,
    train_indices: np.ndarray,
    history: History,
    term_names: Sequence[str] = (),
    training_terms: Mapping[str, list[float]] | None = None,
    notes: Sequence[str] = (),
    is_exportable: bool = True,
) -> TrainingResult:
    """Calibrate a trained network's scores and set its thresholds.

    Args:
        context: Supplies the diseased `val` rows, on which the network is compared with chance.
        network: The trained network.
        settings: The resolved settings.
        dataset: The context's frames.
        held_out: The scores that the calibration and the thresholds are fitted to.
        score_frames: Maps (F,) frame indices to their (F, 1 + terms) uncalibrated scores.
        ood_detector: As for `TrainingResult`.
        train_indices: As for `TrainingResult`.
        history: As for `TrainingResult`.
        term_names: As for `ScoreReference.from_scores`.
        training_terms: As for `ScoreReference.from_scores`.
        notes: As for `TrainingResult`.
        is_exportable: As for `TrainingResult`.
    """
    calibration = _fit_calibration(held_out.scores[:, 0])
    reference = ScoreReference.from_scores(
        calibrate_scores(calibration, {"scores": held_out.scores}),
        heat_peaks=held_out.heat_peaks,
        files=dataset.row_indices[held_out.frame_indices],
        patients=dataset.patient_indices[held_out.frame_indices],
        false_alarm_rate=settings.false_alarms,
        term_names=term_names,
        training_terms=training_terms,
    )
    _log_threshold_warnings(reference, has_volumes=bool((dataset.frame_counts > 1).any()))

    def merge_frames(row_indices: np.ndarray, frame_indices: np.ndarray, frame_scores: np.ndarray) -> NetworkOutputs:
        scores_by_row = pd.DataFrame(frame_scores).groupby(dataset.row_indices[frame_indices])
        thresholds = [reference.get_threshold(frame_count) for frame_count in dataset.frame_counts[row_indices]]
        return {"scores": scores_by_row.max().loc[row_indices].to_numpy(), "threshold": np.array(thresholds)}

    def compute_outputs(row_indices: np.ndarray) -> NetworkOutputs:
        frame_indices = dataset.get_frame_indices(row_indices)
        return merge_frames(row_indices, frame_indices, score_frames(frame_indices))

    held_out_frames, held_out_scores = held_out.frame_indices, held_out.scores
    if len(diseased_frames := _select_diseased_validation_frames(context, dataset)):
        held_out_frames = np.concatenate([held_out_frames, diseased_frames])
        held_out_scores = np.concatenate([held_out_scores, score_frames(diseased_frames)])
    held_out_rows = np.unique(dataset.row_indices[held_out_frames])
    return TrainingResult(
        network=network,
        preprocessing=dataset.preprocessor.preprocessing,
        compute_outputs=compute_outputs,
        train_indices=train_indices,
        history=history,
        postprocessing=reference,
        settings=settings,
        notes=notes,
        calibration=(calibration, [reference.get_threshold()]),
        held_out=HeldOutOutputs(held_out_rows, merge_frames(held_out_rows, held_out_frames, held_out_scores)),
        ood_detector=ood_detector,
        export_examples=_create_export_examples(dataset, held_out.frame_indices),
        is_exportable=is_exportable,
    )


def _fit_calibration(scores: np.ndarray) -> Calibration:
    """Map the median of (N,) healthy `scores` to 0, and half their 16th to 84th percentile range to 1."""
    low, median, high = np.quantile(scores.astype(float), [0.16, 0.5, 0.84])
    spread = max((high - low) / 2, 1e-3 * abs(median), 1e-9)
    return Calibration(slopes=[1 / spread], intercepts=[-median / spread])


def _create_export_examples(dataset: FrameDataset, frame_indices: np.ndarray) -> list[np.ndarray]:
    """Return inputs whose scores range from healthy upward, even if their frames are in the memory bank.

    Each is a mirrored frame with one rectangle dimmed by an increasing amount.
    """
    sampled_indices = np.sort(np.random.default_rng(0).permutation(frame_indices)[:_EXPORT_CHECK_FRAME_COUNT])
    examples = []
    for rank, frame_index in enumerate(sampled_indices):
        example = dataset.get_input(frame_index)[..., ::-1].copy()
        _, height, width = example.shape
        rows = slice(height * 5 // 8, height * 6 // 8)
        columns = slice(width * 7 // 16, width * 8 // 16)
        example[IMAGE_CHANNELS, rows, columns] *= 1 - rank / _EXPORT_CHECK_FRAME_COUNT
        examples.append(example)
    return examples


def _log_threshold_warnings(reference: ScoreReference, *, has_volumes: bool) -> None:
    min_patient_count = get_min_patient_count(reference.false_alarms)
    if reference.scans.patients < min_patient_count:
        logger.warning(
            f"The threshold is based on {reference.scans.patients} held-out healthy patients. With under "
            f"{min_patient_count}, it assumes that their scores are normally distributed."
        )
    if has_volumes and not reference.volumes:
        logger.warning(
            f"Under {MIN_VOLUME_PATIENTS} held-out healthy patients have a volume, so the threshold for volumes is "
            "extrapolated from single frames."
        )
