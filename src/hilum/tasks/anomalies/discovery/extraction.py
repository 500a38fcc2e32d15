"""Running a model on a job's inputs, and retaining only the descriptors of their regions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from hilum.inference.engine import Engine, run_and_stack
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.tasks.anomalies.discovery.descriptors import GenericDescriber, RegionDescriptor, normalize_vector
from hilum.tasks.anomalies.discovery.regions import (
    RegionMask,
    compute_file_rectangle,
    compute_region_heat,
    find_regions,
)
from hilum.tasks.anomalies.discovery.retina_descriptors import RetinaDescriber
from hilum.tasks.anomalies.inference import AnomalyPrediction, AnomalyPredictor
from hilum.tasks.anomalies.preprocessing import FOREGROUND_CHANNEL
from hilum.tasks.base import PredictOptions
from hilum.utils.errors import Failure

_MASKING_KERNEL = np.ones((15, 15), np.uint8)  # widens a region by about half a backbone's patch


class AnomalousRegion(NamedTuple):
    """Where a region is, and how anomalous."""

    file_index: int  # in the job's sources
    frame: int | None  # 1-based, in a volume
    rectangle: Region  # in the file's pixels
    score: float
    is_unfamiliar: bool


@dataclass(frozen=True)
class Extraction:
    """The R regions of N inputs.

    Attributes:
        regions: In the order of the inputs and their frames, and within a frame by descending score.
        descriptors: One per region.
        is_familiar: (N,) whether each input was read, and most of its frames are familiar.
        failures: The inputs that could not be read, by index.
    """

    regions: list[AnomalousRegion]
    descriptors: list[RegionDescriptor]
    is_familiar: np.ndarray
    failures: dict[int, Failure]

    def compute_weights(self) -> np.ndarray:
        """Return (R,) clustering weights that sum to 1 for each file, so that a volume counts as much as one scan.

        Unfamiliar regions have weight 0, unless there are no others: they would form clusters of their scanner.
        """
        has_familiar_region = any(not region.is_unfamiliar for region in self.regions)
        is_fitted = [not (has_familiar_region and region.is_unfamiliar) for region in self.regions]
        region_counts = Counter[int]()
        for region, is_counted in zip(self.regions, is_fitted, strict=True):
            region_counts[region.file_index] += is_counted
        return np.array(is_fitted) / np.array([max(region_counts[region.file_index], 1) for region in self.regions])


def extract_regions(predictor: AnomalyPredictor, sources: Sequence[ImageSource]) -> Extraction:
    """Predict every frame of `sources`, and find and describe its regions. A failed input does not stop the others."""
    describer = RetinaDescriber() if predictor.preprocessor.band_shape else GenericDescriber()
    options = PredictOptions()
    regions: list[AnomalousRegion] = []
    network_blocks: list[dict[str, np.ndarray]] = []
    is_familiar = np.zeros(len(sources), bool)
    failures = {}
    for file_index, (result, network_inputs) in enumerate(predictor.predict_with_inputs(sources, options)):
        if result.failure:
            failures[file_index] = result.failure
            continue
        is_familiar[file_index] = np.mean([prediction.unfamiliar for prediction in result.predictions]) < 0.5
        for prediction, network_input in zip(result.predictions, network_inputs, strict=True):
            heat = compute_region_heat(prediction, network_input)
            masks = find_regions(prediction, heat)
            describer.add_frame(network_input, prediction.band, heat, masks)
            engine = predictor.get_engine(len(sources), options)
            network_blocks += compute_network_blocks(engine, prediction, network_input, masks)
            is_unfamiliar = bool(prediction.unfamiliar or not is_familiar[file_index])
            for mask in masks:
                rectangle = compute_file_rectangle(prediction, mask)
                regions.append(AnomalousRegion(file_index, prediction.frame, rectangle, mask.score, is_unfamiliar))
    descriptors = [
        replace(descriptor, blocks=descriptor.blocks | blocks)
        for descriptor, blocks in zip(describer.compute_descriptors(), network_blocks, strict=True)
    ]
    return Extraction(regions, descriptors, is_familiar, failures)


def compute_network_blocks(
    engine: Engine, prediction: AnomalyPrediction, network_input: np.ndarray, masks: Sequence[RegionMask]
) -> list[dict[str, np.ndarray]]:
    """Return each region's backbone features, and their residual from those of the frame's healthiest patches.

    A GAN's features are those of one whole tile, which may hold several regions or part of one, so it gets no blocks.
    """
    if prediction.reconstruction is not None or not masks:
        return [{} for _ in masks]
    region_features = prediction.features[None]
    if len(masks) > 1:
        # The network pools over its foreground mask, which the backbone does not see. Each run masks the other regions.
        widened_masks = np.array([cv2.dilate((mask.weights > 0).view(np.uint8), _MASKING_KERNEL) for mask in masks])
        inputs = np.repeat(network_input[None], len(masks), axis=0)
        inputs[:, FOREGROUND_CHANNEL] *= (widened_masks > 0) | ~widened_masks.any(axis=0)
        region_features = run_and_stack(engine, inputs)["features"]
    return [
        {"features": normalize_vector(features), "feature_residual": normalize_vector(features - prediction.embedding)}
        for features in region_features
    ]
