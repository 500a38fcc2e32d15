"""Pixel-level metrics of heat maps against lesion masks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hilum.io.file_format import FileFormat, detect_file_format
from hilum.io.images import decode_frames
from hilum.metrics.agreement import compute_overlap_statistics, is_too_rare_for_interval
from hilum.metrics.bootstrap import Bootstrap, compute_interval, safe_divide
from hilum.metrics.classification import compute_auc, has_enough_patients
from hilum.metrics.statistic import UNDEFINED
from hilum.tasks.anomalies.inference import OUTLINE_LEVEL, AnomalyPrediction
from hilum.utils.errors import Unreadable, format_count, format_names
from hilum.utils.logging import logger
from hilum.utils.worker_pool import WorkerPool

_LEVEL_COUNT = 256

# A file's (F, H, W) boolean mask, the error from reading it, or None if the row has no mask.
MaskResult = np.ndarray | Unreadable | None


def read_mask(path: str) -> np.ndarray:
    """Read a lesion mask as (F, H, W) booleans."""
    values = np.stack([frame.to_stored_values() for frame in decode_frames(Path(path))])
    if values.ndim == 4:
        values = values.max(axis=3)
    if detect_file_format(Path(path)) is FileFormat.JPEG:  # compression leaves nonzero values near edges
        return values > values.max() / 2
    return values != 0


def read_masks(paths: np.ndarray) -> Iterator[MaskResult]:
    """Read the masks at the (N,) `paths` in worker processes. An empty path gives None."""
    with WorkerPool() as pool:
        masks = pool.map(read_mask, filter(None, paths))
        for path in paths:
            yield next(masks) if path else None


class PixelHistograms:
    """Accumulates each patient's histograms of heat map levels, outside lesions and inside them.

    Args:
        patient_groups: (N,) patient of each row.
    """

    def __init__(self, patient_groups: np.ndarray) -> None:
        patients, self._patient_indices = np.unique(patient_groups, return_inverse=True)
        self._histograms = np.zeros((len(patients), 2, _LEVEL_COUNT))
        self._image_dices: list[float] = []
        self._mask_errors: list[str] = []

    def add_file(
        self, row_index: int, predictions: Sequence[AnomalyPrediction], mask: MaskResult, is_healthy: bool
    ) -> list[np.ndarray | None]:
        """Count the pixels of a file that has a usable mask or is healthy.

        Returns:
            Each frame's lesion mask within the predicted region, or None for each if there is no usable mask.
        """
        first = predictions[0]
        expected_shape = len(predictions), first.height, first.width
        if isinstance(mask, np.ndarray) and mask.shape != expected_shape:
            mask = Unreadable(f"its mask's frames, height and width are {mask.shape} and not {expected_shape}")
        if isinstance(mask, Unreadable):
            self._mask_errors.append(f"{first.image} ({mask})")
            mask = None
        lesion_masks: list[np.ndarray | None] = [None] * len(predictions)
        if mask is not None:
            lesion_masks = [frame_mask[first.region.slices] for frame_mask in mask]
        if is_healthy or mask is not None:
            for prediction, lesion_mask in zip(predictions, lesion_masks, strict=True):
                self._add_frame(row_index, prediction.grey_map()[first.region.slices], lesion_mask)
        return lesion_masks

    def _add_frame(self, row_index: int, levels: np.ndarray, lesion_mask: np.ndarray | None) -> None:
        bins = levels if lesion_mask is None else levels + _LEVEL_COUNT * lesion_mask
        histograms = np.bincount(bins.ravel(), minlength=2 * _LEVEL_COUNT).reshape(2, _LEVEL_COUNT)
        self._histograms[self._patient_indices[row_index]] += histograms
        if histograms[1].any():
            self._image_dices.append(compute_dice_by_level(histograms)[OUTLINE_LEVEL])

    def compute_metrics(self) -> dict[str, Any]:
        """Return the `pixels` entry of metrics.json, or no entry if no mask has a lesion."""
        if not self._image_dices:
            return {}
        return {"pixels": score_pixels(self._histograms, self._image_dices, OUTLINE_LEVEL)}

    def report_mask_errors(self) -> list[str]:
        """Log the unusable masks by name, and return a note that only counts them, if there are any."""
        if not self._mask_errors:
            return []
        logger.warning(f"These masks could not be used: {format_names(self._mask_errors, 3)}.")
        return [f"{format_count(len(self._mask_errors), 'mask')} could not be used."]


def compute_dice_by_level(histograms: np.ndarray) -> np.ndarray:
    """Return the (256,) Dice of thresholding at each gray level, from (2, 256) background and lesion pixel counts."""
    false_positives, true_positives = histograms[:, ::-1].cumsum(axis=1)[:, ::-1]
    lesion_area = true_positives[0]
    return safe_divide(2 * true_positives, false_positives + true_positives + lesion_area)


def score_pixels(histograms: np.ndarray, image_dices: list[float], level: int) -> dict[str, Any]:
    """Compute the `pixels` entry of metrics.json.

    Args:
        histograms: (P, 2, 256) each patient's pixels at each gray level, outside lesions and inside them.
        image_dices: The Dice of each image that has a lesion.
        level: The gray level of the model's outline.
    """
    histograms = histograms[histograms.any(axis=(1, 2))]
    bootstrap = Bootstrap(np.arange(len(histograms)))
    background_areas, lesion_areas = histograms.sum(axis=2).T
    auc = UNDEFINED
    if has_enough_patients(lesion_areas, background_areas):
        background, lesion = bootstrap.resample_totals(np.moveaxis(histograms, 0, -1))
        misordered_pairs = (background * (lesion.cumsum(axis=0) - lesion / 2)).sum(axis=0)
        auc = compute_auc(bootstrap, misordered_pairs, lesion_areas, background_areas)
    false_areas, intersections = histograms[..., level:].sum(axis=2).T
    dice = compute_overlap_statistics(bootstrap, intersections, lesion_areas + false_areas)["dice"]
    if is_too_rare_for_interval(lesion_areas > 0):
        dice = dice.drop_interval()
    dice_by_level = compute_dice_by_level(histograms.sum(axis=0))
    # The best level is optimized on these rows, so an interval around its Dice would not cover the true one.
    best_dice = {"value": round(float(dice_by_level.max()), 5), "low": None, "high": None}
    return {
        "images_with_lesions": len(image_dices),
        "auc": compute_interval(auc),
        "level": level,
        "dice": compute_interval(dice),
        "mean_dice": round(float(np.mean(image_dices)), 5),
        "best": {"level": int(dice_by_level.argmax()), "chosen_on_these_rows": True, "dice": best_dice},
    }
