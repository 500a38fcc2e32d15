"""Describing regions by their pixels: the residual from healthy tissue, its sign, and the shape and position."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import cv2
import numpy as np

from hilum.tasks.anomalies.discovery.regions import RegionMask
from hilum.tasks.anomalies.preprocessing import IMAGE_CHANNELS
from hilum.tasks.anomalies.retina import RetinaBand

_SURROUND_RADIUS = 0.05  # as a fraction of the input's width
TEXTURE_FLOOR = 0.004  # keeps the logarithm of a uniform area's texture finite


@dataclass(frozen=True)
class RegionDescriptor:
    """The measurements of one region.

    Attributes:
        blocks: Feature vectors by name. Clustering gives each block the same total variance.
        contrast: From -1, if the residual from healthy tissue is all darker, to 1, if it is all brighter.
        depth: In a retina, from 0 at the inner limiting membrane to 1 at the eye's wall. Otherwise None.
    """

    blocks: dict[str, np.ndarray] = field(repr=False)
    contrast: float
    depth: float | None = None


class RegionDescriber(ABC):
    """Accumulates the frames of a job, and then describes their regions."""

    @abstractmethod
    def add_frame(
        self, network_input: np.ndarray, band: RetinaBand | None, heat: np.ndarray, regions: list[RegionMask]
    ) -> None:
        """Add a frame's (C + 2, H, W) input, its (H, W) `compute_region_heat` and its regions, which may be none."""

    @abstractmethod
    def compute_descriptors(self) -> list[RegionDescriptor]:
        """Return one descriptor per region, in the order in which they were added."""


class GenericDescriber(RegionDescriber):
    """Assumes no organ, and takes the ring around a region as its healthy reference."""

    def __init__(self) -> None:
        self._descriptors: list[RegionDescriptor] = []

    def add_frame(
        self, network_input: np.ndarray, band: RetinaBand | None, heat: np.ndarray, regions: list[RegionMask]
    ) -> None:
        self._descriptors += [_describe_against_surround(network_input[IMAGE_CHANNELS], region) for region in regions]

    def compute_descriptors(self) -> list[RegionDescriptor]:
        return self._descriptors


def _describe_against_surround(image: np.ndarray, region: RegionMask) -> RegionDescriptor:
    """Describe a region of a (C, H, W) image."""
    is_inside = region.weights > 0
    distances = cv2.distanceTransform((~is_inside).view(np.uint8), cv2.DIST_L2, 3)
    is_surround = ~is_inside & (distances <= max(_SURROUND_RADIUS * image.shape[2], 1))
    if not is_surround.any():  # the region covers the image
        is_surround = is_inside
    weights = region.weights[is_inside] / region.weights.sum()
    residuals = image[:, is_inside] - np.median(image[:, is_surround], axis=1, keepdims=True)
    brighter, darker = residuals.clip(0) ** 2 @ weights, residuals.clip(max=0) ** 2 @ weights

    gray = image.mean(axis=0)
    textures = [np.abs(gray - cv2.GaussianBlur(gray, (0, 0), sigma))[is_inside] @ weights for sigma in (1, 4)]
    coordinates = np.argwhere(is_inside)
    minor_variance, major_variance = np.linalg.eigvalsh(np.cov(coordinates.T, aweights=weights, ddof=0)) + 1
    blocks = {
        "residual": normalize_vector(np.sqrt(np.r_[brighter, darker])),
        "texture": np.log(np.array(textures) + TEXTURE_FLOOR),
        "shape": np.log([is_inside.mean(), major_variance / minor_variance]),
    }
    return RegionDescriptor(blocks, compute_contrast(brighter.sum(), darker.sum()))


def normalize_vector(vector: np.ndarray) -> np.ndarray:
    """Scale to unit length, so that mild and severe instances of one lesion are close. A zero vector stays zero."""
    return vector / max(float(np.linalg.norm(vector)), 1e-9)


def compute_contrast(brighter_energy: float, darker_energy: float) -> float:
    """Return `RegionDescriptor.contrast`, from the summed squares of the positive and of the negative residuals."""
    return float((brighter_energy - darker_energy) / max(brighter_energy + darker_energy, 1e-12))
