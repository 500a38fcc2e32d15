"""The frames of a training cohort, addressed by one index across all files."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pandas as pd

from hilum.inference.ood_detection import OodDetector
from hilum.tasks.anomalies.preprocessing import FramePreprocessor, PreprocessedFrame
from hilum.tasks.anomalies.targets import HEALTHY
from hilum.training.context import TrainingContext
from hilum.utils.hashing import compute_hash

_CACHE_VERSION = 1  # part of the cache key of every frame's features: raise it when `preprocess_frame` changes
# The sigma of log-normal noise on the scanner features. Smaller relative differences never count as out of
# distribution, however uniform the training scans are.
_SCANNER_FEATURE_NOISE = 0.08


class FrameDataset:
    """The M frames of a context's N rows. It is a `FeatureSource`.

    Args:
        context: Supplies the rows and their downsampled images.
        preprocessor: Converts a frame to a network input.

    Attributes:
        frame_counts: (N,) frames in each row's file.
        row_indices: (M,) row of each frame.
        patient_indices: (M,) patient of each frame.
        digests: One string per frame that identifies its input.
    """

    def __init__(self, context: TrainingContext, preprocessor: FramePreprocessor) -> None:
        self.preprocessor = preprocessor
        self.frame_counts = context.data.metadata["frame_count"].astype(int)
        self.row_indices = np.repeat(np.arange(len(self.frame_counts)), self.frame_counts)
        self.patient_indices = pd.factorize(context.data.groups, sort=True)[0][self.row_indices]
        self.digests: list[str] = []
        for content, frame_count in zip(context.data.metadata["content"], self.frame_counts, strict=True):
            file_digest = compute_hash(_CACHE_VERSION, preprocessor.band_shape, content)
            self.digests += [f"{file_digest}-{index}" for index in range(frame_count)]
        self._first_frame_indices = self.frame_counts.cumsum() - self.frame_counts
        self._scanner_features: dict[int, np.ndarray | None] = {}

        @lru_cache(maxsize=1)
        def load_volume(row_index: int) -> np.ndarray:
            return context.image_index.get_downsampled_image(context.data.cohort.sources[row_index])

        self._load_volume = load_volume

    def get_frame_indices(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the frames of `row_indices` in ascending order, in which each volume is loaded only once."""
        return np.flatnonzero(np.isin(self.row_indices, row_indices))

    def get_input(self, frame_index: int) -> np.ndarray:
        """Return one frame's (C + 2, H, W) network input."""
        return self._preprocess_frame(frame_index).network_input

    def count_frames(self, row_indices: np.ndarray) -> int:
        """Return the total number of frames in the rows at `row_indices`."""
        return int(self.frame_counts[row_indices].sum())

    def limit_rows(self, row_indices: np.ndarray, max_frame_count: float, min_row_count: int) -> np.ndarray:
        """Return the longest prefix of `row_indices` within `max_frame_count`, but at least `min_row_count` rows."""
        is_within_limit = self.frame_counts[row_indices].cumsum() <= max_frame_count
        return row_indices[is_within_limit | (np.arange(len(row_indices)) < min_row_count)]

    def fit_ood_detector(self, frame_indices: np.ndarray, compute_embeddings: Callable[[], np.ndarray]) -> OodDetector:
        """Fit a detector to the scanner features of retinal frames, and otherwise to their network embeddings.

        Args:
            frame_indices: (F,) healthy frames.
            compute_embeddings: Returns their (F, D) embeddings. It is called only if they are needed.
        """
        patients = self.patient_indices[frame_indices]
        if self.preprocessor.band_shape is None:
            return OodDetector.from_embeddings(compute_embeddings(), patients)
        for frame_index in frame_indices:
            if frame_index not in self._scanner_features:
                self._preprocess_frame(frame_index)
        features = np.array([self._scanner_features[frame_index] for frame_index in frame_indices])
        noise = np.random.default_rng(0).lognormal(0, _SCANNER_FEATURE_NOISE, features.shape)
        return OodDetector.from_embeddings(features * noise, patients)

    def _preprocess_frame(self, frame_index: int) -> PreprocessedFrame:
        row_index = self.row_indices[frame_index]
        image = self._load_volume(row_index)[frame_index - self._first_frame_indices[row_index]]
        frame = self.preprocessor.preprocess_frame(image)
        self._scanner_features[frame_index] = frame.scanner_features
        return frame


def select_healthy_rows(context: TrainingContext, row_indices: np.ndarray) -> np.ndarray:
    """Return the healthy rows among `row_indices`, shuffled so that every patient occurs once before any repeats."""
    healthy_indices = row_indices[context.targets.values[row_indices, 0] == HEALTHY]
    shuffled = context.sample_indices(healthy_indices, len(healthy_indices))
    ranks_within_patient = pd.Series(shuffled).groupby(context.data.groups[shuffled]).cumcount()
    return shuffled[np.argsort(ranks_within_patient, kind="stable")]
