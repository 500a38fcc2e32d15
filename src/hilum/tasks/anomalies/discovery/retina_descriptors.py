"""Describing the regions of flattened retinas by depth zone, against the nearest healthy A-scans of the same job."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist

from hilum.tasks.anomalies.discovery.descriptors import (
    TEXTURE_FLOOR,
    RegionDescriber,
    RegionDescriptor,
    compute_contrast,
    normalize_vector,
)
from hilum.tasks.anomalies.discovery.regions import RegionMask
from hilum.tasks.anomalies.retina import BAND_HEIGHT, RetinaBand, sample_columns

# A profile has 32 samples of one column. The first 5 follow the top surface and the last 12 the eye's wall, at these
# offsets in retinal thicknesses. The other 15 stretch between them, so that swelling does not displace the layers.
_TOP_OFFSETS = np.linspace(-0.15, 0.1, 5, endpoint=False)
_WALL_OFFSETS = np.linspace(-0.3, 0.3, 12, endpoint=False)
_MIDDLE_FRACTIONS = np.linspace(0, 1, 15, endpoint=False)
_MIDDLE_TOP_OFFSET = 0.1
# The vitreous, the top surface, three zones of the middle, the photoreceptors, the pigment epithelium, the choroid.
_ZONE_EDGES = np.array([0, 3, 6, 10, 15, 20, 23, 26, 32])
_REGION_COLUMN_COUNT = 48
_HEALTHY_COLUMNS_PER_FRAME = 24
_HEALTHY_QUANTILE = 0.4  # of the columns' heat, below which a frame's columns are the healthy reference
_MAX_HEALTHY_COLUMN_COUNT = 4096
_NEIGHBOR_COUNT = 5
# Gaussian sigmas along the scan, as fractions of its width.
_TEXTURE_SIGMA = 0.013
_SURFACE_SIGMA = 0.02


class _PendingRegion(NamedTuple):
    profiles: np.ndarray  # (M, 32), of M of the region's columns
    column_weights: np.ndarray  # (M,), which sum to 1
    blocks: dict[str, np.ndarray]
    depth: float


class RetinaDescriber(RegionDescriber):
    """A stored model holds no pixels, so the healthy reference is the least anomalous columns of the job's frames."""

    def __init__(self) -> None:
        self._healthy_profiles: list[np.ndarray] = []
        self._regions: list[_PendingRegion] = []

    def add_frame(
        self, network_input: np.ndarray, band: RetinaBand | None, heat: np.ndarray, regions: list[RegionMask]
    ) -> None:
        assert band
        image = network_input[0]
        height, width = image.shape
        thickness = height / BAND_HEIGHT
        top, bottom, baseline = (band.flatten_surface(surface, image.shape) for surface in band.surfaces[:3])
        wall = np.maximum(bottom, baseline)
        sample_rows = _compute_sample_rows(top, wall, thickness).clip(0.5, height - 0.5)
        profiles = sample_columns(image, sample_rows).T

        column_heat = heat.max(axis=0)
        healthy_columns = np.flatnonzero(column_heat <= np.quantile(column_heat, _HEALTHY_QUANTILE))
        self._healthy_profiles.append(profiles[_subsample_evenly(healthy_columns, _HEALTHY_COLUMNS_PER_FRAME)])
        if not regions:
            return

        # Healthy layers are uniform along the scan, so only variation in that direction counts as texture.
        texture = np.abs(image - gaussian_filter1d(image, _TEXTURE_SIGMA * width, axis=1))
        texture_profiles = sample_columns(texture, sample_rows).T
        geometry = _compute_column_geometry(top / thickness, bottom / thickness, baseline / thickness)
        pixel_depths = (np.arange(height)[:, None] + 0.5 - top) / (wall - top).clip(1)
        for region in regions:
            columns = _subsample_evenly(np.flatnonzero(region.weights.any(axis=0)), _REGION_COLUMN_COUNT)
            column_weights = region.weights.max(axis=0)[columns] ** 2
            column_weights /= column_weights.sum()
            heat_profile = (sample_columns(region.weights, sample_rows) ** 2).sum(axis=1)
            log_texture = np.log(_average_by_zone(column_weights @ texture_profiles[columns]) + TEXTURE_FLOOR)
            blocks = {
                "depth": normalize_vector(np.sqrt(_average_by_zone(heat_profile))),
                "texture": log_texture - log_texture.mean(),
                "shape": _describe_shape(geometry[:, columns] @ column_weights, region),
            }
            depth = float(np.average(pixel_depths, weights=region.weights))
            self._regions.append(_PendingRegion(profiles[columns], column_weights, blocks, depth))

    def compute_descriptors(self) -> list[RegionDescriptor]:
        if not self._regions:
            return []
        healthy_profiles = _subsample_evenly(np.concatenate(self._healthy_profiles), _MAX_HEALTHY_COLUMN_COUNT)
        return [_add_residual(region, healthy_profiles) for region in self._regions]


def _add_residual(region: _PendingRegion, healthy_profiles: np.ndarray) -> RegionDescriptor:
    """Complete a descriptor with the positive and negative residual, by zone, from the nearest healthy profiles."""
    distances = cdist(region.profiles, healthy_profiles, "sqeuclidean")
    neighbor_indices = np.argpartition(distances, _NEIGHBOR_COUNT, axis=1)[:, :_NEIGHBOR_COUNT]
    residuals = region.profiles - healthy_profiles[neighbor_indices].mean(axis=1)
    brighter = region.column_weights @ residuals.clip(0) ** 2
    darker = region.column_weights @ residuals.clip(max=0) ** 2
    residual_block = normalize_vector(np.sqrt(np.r_[_average_by_zone(brighter), _average_by_zone(darker)]))
    contrast = compute_contrast(brighter.sum(), darker.sum())
    return RegionDescriptor(region.blocks | {"residual": residual_block}, contrast, region.depth)


def _compute_sample_rows(top: np.ndarray, wall: np.ndarray, thickness: float) -> np.ndarray:
    """Return the (32, W) rows of the profiles' samples, from the (W,) surfaces' rows and the thickness in rows."""
    middle_top = top + _MIDDLE_TOP_OFFSET * thickness
    middle_height = wall + _WALL_OFFSETS[0] * thickness - middle_top
    top_rows = top + thickness * _TOP_OFFSETS[:, None]
    middle_rows = middle_top + middle_height * _MIDDLE_FRACTIONS[:, None]
    wall_rows = wall + thickness * _WALL_OFFSETS[:, None]
    return np.vstack([top_rows, middle_rows, wall_rows])


def _compute_column_geometry(top: np.ndarray, bottom: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Return the (4, W) thickening, epithelial elevation and roughness of both surfaces, all in thicknesses."""
    sigma = _SURFACE_SIGMA * len(top)
    roughness = [np.abs(surface - gaussian_filter1d(surface, sigma)) for surface in (top, bottom)]
    return np.stack([bottom - top - np.median(bottom - top), (baseline - bottom).clip(0), *roughness])


def _describe_shape(mean_geometry: np.ndarray, region: RegionMask) -> np.ndarray:
    """Bring a region's (4,) mean column geometry, its width and its height to similar ranges."""
    thickening, elevation, *roughness = mean_geometry
    _, _, region_width, region_height = cv2.boundingRect((region.weights > 0).view(np.uint8))
    extent = np.array([region_height, region_width]) / region.weights.shape
    return np.r_[thickening, np.sqrt(elevation), 2 * np.sqrt(roughness), np.sqrt(extent)]


def _average_by_zone(profile: np.ndarray) -> np.ndarray:
    return np.add.reduceat(profile, _ZONE_EDGES[:-1]) / np.diff(_ZONE_EDGES)


def _subsample_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(len(values), max_count)).round().astype(int)]
