"""Segmenting a frame's heat map into anomalous regions."""

from dataclasses import dataclass

import cv2
import numpy as np

from hilum.io.geometry import Region
from hilum.tasks.anomalies.inference import OUTLINE_LEVEL, AnomalyPrediction
from hilum.tasks.anomalies.preprocessing import FOREGROUND_CHANNEL, HEAT_WEIGHT_CHANNEL

MAX_REGIONS_PER_FRAME = 4
_PEAK_FRACTION = 0.6  # of the frame's highest heat, at which regions are outlined
_MAX_THRESHOLD = 0.8  # in units of the outline level, so that a strong region does not hide a weaker one
_MIN_MASS_FRACTION = 0.05  # of the top region's heat above the threshold, for any other region
# Gaussian sigmas, as fractions of the input's width. A GAN's residual is noisy at the scale of pixels.
_MEMORY_BANK_SIGMA = 0.005
_GAN_SIGMA = 0.015


@dataclass(frozen=True)
class RegionMask:
    """One connected region, in the coordinates of the network's input.

    Attributes:
        weights: (H, W) the heat above the threshold, scaled to a maximum of 1. It is 0 outside the region.
        score: The region's highest smoothed heat, in units of the model's outline level.
    """

    weights: np.ndarray
    score: float


def compute_region_heat(prediction: AnomalyPrediction, network_input: np.ndarray) -> np.ndarray:
    """Return the (H, W) smoothed heat in units of the outline level, without the map's emphasis on dark pixels."""
    levels = prediction.heat.astype(np.float32)
    heat = levels / (256 - levels)
    sigma = _GAN_SIGMA
    if prediction.reconstruction is None:
        heat *= network_input[FOREGROUND_CHANNEL] / network_input[HEAT_WEIGHT_CHANNEL].clip(0.3)
        sigma = _MEMORY_BANK_SIGMA
    return cv2.GaussianBlur(heat, (0, 0), sigma * heat.shape[1])


def find_regions(prediction: AnomalyPrediction, heat: np.ndarray) -> list[RegionMask]:
    """Return a frame's regions by descending score, given `compute_region_heat`'s result.

    A frame has regions if it is flagged or its map reaches OUTLINE_LEVEL. All but the top one must reach that level.
    """
    reaches_outline = prediction.heat >= OUTLINE_LEVEL
    is_anomalous = bool(prediction.anomalous or reaches_outline.any())
    if prediction.volume:  # among many frames, one often passes a single frame's threshold by chance
        is_anomalous = is_anomalous and prediction.volume.anomalous
    if not is_anomalous or heat.max() <= 0:
        return []
    excess = (heat - min(_PEAK_FRACTION * heat.max(), _MAX_THRESHOLD)).clip(0)
    _, labels = cv2.connectedComponents((excess > 0).view(np.uint8))
    components = np.asarray(labels, np.intp)
    masses = np.bincount(components.ravel(), excess.ravel())
    top_component = components.flat[heat.argmax()]
    is_selected = np.bincount(components.ravel(), reaches_outline.ravel()) > 0
    is_selected &= masses >= _MIN_MASS_FRACTION * masses[top_component]
    is_selected[top_component] = True

    regions = []
    for component in np.flatnonzero(is_selected):
        weights = excess * (components == component)
        regions.append(RegionMask(weights / weights.max(), float(heat.flat[weights.argmax()])))
    return sorted(regions, key=lambda region: -region.score)[:MAX_REGIONS_PER_FRAME]


def compute_file_rectangle(prediction: AnomalyPrediction, region: RegionMask) -> Region:
    """Return the region's bounding box in the file's pixels, within the part of the file that the network saw."""
    rows, columns = np.nonzero(region.weights)
    height, width = region.weights.shape
    upper_edges, lower_edges = rows / height, (rows + 1) / height
    if prediction.band:
        upper_edges = prediction.band.to_scan_depths(upper_edges, columns, width)
        lower_edges = prediction.band.to_scan_depths(lower_edges, columns, width)
    size = np.array(prediction.region.size)
    start = np.floor(np.array([columns.min() / width, upper_edges.min()]) * size).clip(0, size - 1)
    end = np.ceil(np.array([(columns.max() + 1) / width, lower_edges.max()]) * size).clip(start + 1, size)
    return Region(*map(int, start), *map(int, end - start)).translate_by(*prediction.region.origin)
