"""Assembling a slide's stored blocks into a pyramidal mask, outlines and preview images."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from hilum.io.annotations import Color
from hilum.io.geometry import Region
from hilum.io.masks import write_mask, write_outlines
from hilum.io.slides.slide import SlideGeometry, split_into_tiles
from hilum.tasks.tissue.segmentation import get_overview_window
from hilum.tasks.tissue.tile_store import TileStore

# Outlines are traced on the finest mask level of at most this size, in one piece, so that no tile border cuts them.
MAX_TRACED_PIXELS = 40_000_000
_MAX_OVERVIEW_SIZE = 2048
_READ_CHUNK_SIZE = 2048  # pixels a side, at the mask's full resolution


def get_overview_downsample(geometry: SlideGeometry, mpp: float) -> int:
    """Return the downsample factor of a slide's overview, relative to the grid of `mpp` microns per pixel."""
    area = geometry.get_grid(mpp).get_covering_region(geometry.area)
    return math.ceil(max(area.size) / _MAX_OVERVIEW_SIZE)


class MaskExporter:
    """Exports one slide whose blocks are all stored. Only the level that outlines are traced on is held in memory.

    Args:
        store: The slide's blocks.
        geometry: The slide's geometry.
        mpp: The model's microns per pixel.
    """

    def __init__(self, store: TileStore, geometry: SlideGeometry, mpp: float) -> None:
        self._store = store
        self._geometry = geometry
        self._grid = geometry.get_grid(mpp)
        self._overview_downsample = get_overview_downsample(geometry, mpp)
        self._traced_downsample = 1
        while math.prod(self._grid.downsample_by(self._traced_downsample).size) > MAX_TRACED_PIXELS:
            self._traced_downsample *= 2
        self._traced_grid = self._grid.downsample_by(self._traced_downsample)
        self._traced_level = self._subsample_store(self._traced_downsample, Region(0, 0, *self._traced_grid.size))

    def write_files(
        self, mask_path: Path, outlines_path: Path, values: Mapping[str, int], colors: Mapping[str, Color]
    ) -> None:
        """Write the OME-TIFF mask and the GeoJSON outlines concurrently, given each class's mask value and color."""
        with ThreadPoolExecutor(1) as executor:
            outlines_future = executor.submit(
                write_outlines, outlines_path, self._traced_level, self._to_qupath_coordinates, values, colors
            )
            write_mask(mask_path, self._grid, self._geometry.mpp, self._read_level)
            outlines_future.result()

    def create_mask_preview(self) -> np.ndarray:
        """Return the (h, w) uint8 mask of the slide's area, at the overview's resolution."""
        area = self._traced_grid.get_covering_region(self._geometry.area)
        size = [max(length * self._traced_downsample // self._overview_downsample, 1) for length in area.size]
        return cv2.resize(self._traced_level[area.slices], size, interpolation=cv2.INTER_NEAREST_EXACT)

    def assemble_overview(self) -> np.ndarray:
        """Return the (h, w, 3) uint8 overview of the slide's area. The blocks must have been stored with theirs."""
        downsample = self._overview_downsample
        parts = {get_overview_window(block, downsample): pixels for block, pixels in self._store.iterate_overviews()}
        left = min(window.x for window in parts)
        top = min(window.y for window in parts)
        right = max(window.x + window.width for window in parts)
        bottom = max(window.y + window.height for window in parts)
        canvas = np.full((bottom - top, right - left, 3), 255, np.uint8)
        for window, pixels in parts.items():
            canvas[Region(window.x - left, window.y - top, *window.size).slices] = pixels
        area = self._grid.downsample_by(downsample).get_covering_region(self._geometry.area)
        return canvas[Region(area.x - left, area.y - top, *area.size).clip_to_shape(canvas.shape).slices]

    def _to_qupath_coordinates(self, corners: np.ndarray) -> np.ndarray:
        """Map (N, 2) pixel corners of the traced level to level-0 pixels from the origin of the slide's bounds."""
        grid_corners = np.minimum(corners * self._traced_downsample, self._grid.size)
        return grid_corners * self._grid.scale - self._geometry.bounds.origin

    def _read_level(self, downsample: int, window: Region) -> np.ndarray:
        """Return the (h, w) uint8 mask in a window of the level with a power-of-two `downsample`."""
        if downsample < self._traced_downsample:
            return self._subsample_store(downsample, window)
        stride = downsample // self._traced_downsample
        if stride == 1:
            return self._traced_level[window.slices]
        row_indices = np.arange(window.y, window.y + window.height) * stride + stride // 2
        column_indices = np.arange(window.x, window.x + window.width) * stride + stride // 2
        return self._traced_level.take(row_indices, 0, mode="clip").take(column_indices, 1, mode="clip")

    def _subsample_store(self, downsample: int, window: Region) -> np.ndarray:
        """Return a window of a downsampled level, by nearest-neighbor sampling of the stored blocks."""
        mask = np.empty(window.shape, np.uint8)
        center = downsample // 2
        for chunk in split_into_tiles(Region(0, 0, *window.size), max(_READ_CHUNK_SIZE // downsample, 1)):
            level_region = Region(window.x + chunk.x, window.y + chunk.y, *chunk.size)
            source_region = Region(*(downsample * value for value in level_region))
            pixels = self._store.read_mask(source_region.clip_to_shape(self._grid.shape))
            if pixels.shape != source_region.shape:
                height, width = pixels.shape
                pixels = np.pad(pixels, [(0, source_region.height - height), (0, source_region.width - width)], "edge")
            mask[chunk.slices] = pixels[center::downsample, center::downsample]
        return mask
