"""Patch-level metrics as in the AnoGAN paper: a patch is positive if it contains at least one lesion pixel."""

from dataclasses import dataclass

import numpy as np

from hilum.inference.engine import EngineMode, run_and_stack
from hilum.metrics.bootstrap import Bootstrap
from hilum.tasks.anomalies.image_metrics import compute_youden_metrics
from hilum.tasks.anomalies.inference import AnomalyPrediction, AnomalyPredictor, calibrate_scores
from hilum.tasks.anomalies.preprocessing import FOREGROUND_CHANNEL, MIN_TILE_FOREGROUND_FRACTION, TILE_SIZE
from hilum.tasks.anomalies.retina import RetinaBand
from hilum.tasks.anomalies.targets import DISEASED, HEALTHY
from hilum.tasks.base import Metrics

MAX_PATCH_COUNT = 8192  # the paper's sample size. It also bounds the bootstrap's memory.
# The rows and columns of tiles in a GAN's default input. A recipe without tiles uses them, so that AUCs compare.
_RETINA_GRID_SHAPE = (3, 4)
_SQUARE_GRID_SHAPE = (4, 4)


@dataclass(frozen=True)
class PatchSample:
    """N scored patches.

    Attributes:
        patients: (N,) patient ids.
        statuses: (N,) HEALTHY or DISEASED.
        scores: The (N,) `score`, and each of the recipe's additional scores by name.
    """

    patients: np.ndarray
    statuses: np.ndarray
    scores: dict[str, np.ndarray]

    def compute_metrics(self) -> Metrics:
        """Return the `patches` entry of metrics.json."""
        bootstrap = Bootstrap(self.patients)
        metrics_by_score = {
            name: compute_youden_metrics(bootstrap, values, self.statuses) for name, values in self.scores.items()
        }
        return {"count": len(self.patients), "patients": len(set(self.patients)), "scores": metrics_by_score}


class PatchScores:
    """Accumulates the scores and statuses of each frame's non-overlapping patches.

    Args:
        predictor: The predictor whose frames are added.
    """

    def __init__(self, predictor: AnomalyPredictor) -> None:
        self._predictor = predictor
        self._patients: list[str] = []
        self._has_lesion: list[bool] = []
        self._scores: list[np.ndarray] = []

    def add_frame(
        self, patient: str, prediction: AnomalyPrediction, network_input: np.ndarray, lesion_mask: np.ndarray | None
    ) -> None:
        """Add the patches that have enough foreground to be scored.

        Args:
            patient: The frame's patient.
            prediction: The frame's prediction.
            network_input: (C + 2, H, W) input that gave `prediction`.
            lesion_mask: Boolean mask of the shape of `prediction.region`, or None for a healthy frame.
        """
        input_shape = network_input.shape[1:]
        is_gan = self._predictor.reference.has_reconstruction
        grid_shape = _RETINA_GRID_SHAPE if prediction.band else _SQUARE_GRID_SHAPE
        if is_gan:
            grid_shape = input_shape[0] // TILE_SIZE, input_shape[1] // TILE_SIZE
        tile_map = map_pixels_to_tiles(input_shape, grid_shape)
        foreground_areas = np.bincount(tile_map.ravel(), network_input[FOREGROUND_CHANNEL].ravel())
        fractions = foreground_areas / np.bincount(tile_map.ravel())
        # The margin excludes a tile that the network, at reduced precision, may not have scored.
        tile_indices = np.flatnonzero(fractions >= min(fractions.max(), 1.02 * MIN_TILE_FOREGROUND_FRACTION))

        if is_gan:
            scores = self._get_gan_scores(prediction, network_input, tile_map, tile_indices)
        else:
            scores = np.array([[prediction.heat[tile_map == index].max()] for index in tile_indices], float)
        lesion_tiles = np.array([])
        if lesion_mask is not None:
            lesion_tiles = map_pixels_to_tiles(lesion_mask.shape, grid_shape, prediction.band)[lesion_mask]
        self._patients += [patient] * len(tile_indices)
        self._has_lesion += np.isin(tile_indices, lesion_tiles).tolist()
        self._scores.append(scores)

    def _get_gan_scores(
        self, prediction: AnomalyPrediction, network_input: np.ndarray, tile_map: np.ndarray, tile_indices: np.ndarray
    ) -> np.ndarray:
        """Return the (len(tile_indices), 1 + terms) scores, with the first column on the scale of a scan's score."""
        model = self._predictor.model
        if prediction.tile_scores is not None:
            scores = prediction.tile_scores[tile_indices].astype(float)
        else:
            # An earlier release's ONNX file outputs only the maximum over the tiles that have foreground.
            inputs = np.repeat(network_input[None], len(tile_indices), axis=0)
            inputs[:, FOREGROUND_CHANNEL] *= tile_map == tile_indices[:, None, None]
            scores = run_and_stack(model.get_engine(EngineMode.THROUGHPUT), inputs)["scores"].astype(float)
        scores[:, 0] = calibrate_scores(model.config.calibration, {"scores": scores})
        return scores

    def sample_patches(self) -> PatchSample | None:
        """Return a repeatable random sample of at most MAX_PATCH_COUNT patches, or None if it lacks either status."""
        indices = np.sort(np.random.default_rng(0).permutation(len(self._patients))[:MAX_PATCH_COUNT])
        has_lesion = np.array(self._has_lesion, bool)[indices]
        if has_lesion.all() or not has_lesion.any():
            return None
        score_names = ["score", *self._predictor.reference.terms]
        scores = dict(zip(score_names, np.concatenate(self._scores)[indices].T, strict=True))
        return PatchSample(np.array(self._patients)[indices], np.where(has_lesion, DISEASED, HEALTHY), scores)


def map_pixels_to_tiles(
    shape: tuple[int, ...], grid_shape: tuple[int, int], band: RetinaBand | None = None
) -> np.ndarray:
    """Return the (H, W) row-major index of the tile that contains each pixel's center, or -1 outside the grid.

    Args:
        shape: The image's height and width.
        grid_shape: The numbers of tile rows and tile columns.
        band: The part of the image that the grid spans. None means the whole image.
    """
    height, width = shape
    row_count, column_count = grid_shape
    depths = band.compute_band_depths(shape) if band else (np.arange(height)[:, None] + 0.5) / height
    rows = np.floor(depths * row_count).astype(int)
    columns = ((np.arange(width) + 0.5) / width * column_count).astype(int)
    return np.where((rows >= 0) & (rows < row_count), rows * column_count + columns, -1)
