"""Sliding-window geometry, and seamless blending of overlapping tiles.

A slide's grid is partitioned into blocks. A block's tile, which is the network's input, extends past it on every side.
The outer quarter of the overlap between two tiles has the least context and is discarded. Across the middle half,
their logits are blended linearly.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from hilum.io.geometry import Region
from hilum.io.slides.slide import Grid, SlideGeometry, split_into_tiles

EMBEDDING_STRIDE = 32  # input pixels per vector of a network's embedding map


@dataclass(frozen=True)
class Tiling:
    """How a slide is divided into network inputs. The field names are keys of model.json.

    Attributes:
        mpp: The microns per pixel of the first view, whose grid all regions here refer to.
        tile: The largest size of the first view, in pixels.
        overlap: The pixels that neighboring tiles have in common.
        multiple: A tile's width and height are multiples of this.
        context: Each further view's downsample factor, and its margin in its own pixels.
    """

    mpp: float
    tile: int
    overlap: int
    multiple: int
    context: Sequence[tuple[int, int]]

    @property
    def block_size(self) -> int:
        """The size of a full block, which is the stride between tiles."""
        return self.tile - self.overlap

    @property
    def padding(self) -> int:
        """The discarded border of a tile: the distance from its corner to its block's."""
        return self.overlap // 4

    @property
    def blend_width(self) -> int:
        """The width of the strip in which two tiles are blended."""
        return self.overlap // 2

    def list_blocks(self, geometry: SlideGeometry) -> list[Region]:
        """Return the blocks that intersect the slide's area, in row-major order."""
        grid = geometry.get_grid(self.mpp)
        x, y, width, height = grid.get_covering_region(geometry.area)
        return [
            block
            for block in split_into_tiles(Region(0, 0, *grid.size), self.block_size)
            if x - block.width < block.x < x + width and y - block.height < block.y < y + height
        ]

    def select_contributing_blocks(self, requested: Collection[Region], candidates: Sequence[Region]) -> list[Region]:
        """Return the `candidates` whose tiles are blended into any of the `requested` blocks."""
        size = self.block_size
        origins = set()
        for block in requested:
            origins |= {(block.x - left, block.y - up) for left, up in [(0, 0), (size, 0), (0, size), (size, size)]}
        return [block for block in candidates if block.origin in origins]

    def get_output_region(self, block: Region, grid: Grid) -> Region:
        """Return the region whose logits a tile provides: its block, and the blend strips right of and below it."""
        size = self.block_size + self.blend_width
        return Region(block.x, block.y, size, size).clip_to_shape(grid.shape)

    def get_input_window(self, output_region: Region) -> Region:
        """Return the tile that the network must see to provide `output_region`."""
        width, height = (
            math.ceil((length + 2 * self.padding) / self.multiple) * self.multiple for length in output_region.size
        )
        return Region(output_region.x - self.padding, output_region.y - self.padding, width, height)

    def get_view_windows(self, window: Region) -> list[tuple[int, Region]]:
        """Return each view's downsample factor, and its window on the grid that is downsampled by that factor."""
        view_windows = []
        for downsample, margin in [(1, 0), *self.context]:
            x, y, width, height = (value // downsample for value in window)
            view_windows.append((downsample, Region(x - margin, y - margin, width + 2 * margin, height + 2 * margin)))
        return view_windows


class TileBlender:
    """Blends tiles that arrive in row-major order. It retains only the strips that later blocks need."""

    def __init__(self, tiling: Tiling) -> None:
        self._block_size = tiling.block_size
        self._ramp = (np.arange(tiling.blend_width, dtype=np.float32) + 0.5) / tiling.blend_width
        self._strips_by_origin: dict[tuple[int, int], list[np.ndarray]] = {}

    def skip_tile(self, block: Region) -> None:
        """Discard the strips of a block whose tile is not run.

        Its neighbors' weights then sum to less than 1, which does not change any pixel's argmax.
        """
        self._strips_by_origin.pop(block.origin, None)

    def blend_tile(self, block: Region, logits: np.ndarray) -> np.ndarray:
        """Blend a tile with the earlier ones.

        Args:
            block: The tile's block.
            logits: (K, h, w) logits of the block's output region. They are modified in place.

        Returns:
            The block's final (K, block.height, block.width) logits.
        """
        size = self._block_size
        self._apply_horizontal_ramps(logits)
        self._apply_horizontal_ramps(logits.swapaxes(1, 2))
        for left, top in [(size, 0), (0, size), (size, size)]:
            strip = logits[:, top : top + size, left : left + size]
            if strip.size:
                self._strips_by_origin.setdefault((block.x + left, block.y + top), []).append(strip.copy())
        for strip in self._strips_by_origin.pop(block.origin, []):
            logits[:, : strip.shape[1], : strip.shape[2]] += strip
        return logits[:, :size, :size]

    def _apply_horizontal_ramps(self, logits: np.ndarray) -> None:
        leading_strip = logits[..., : len(self._ramp)]
        leading_strip *= self._ramp[: leading_strip.shape[2]]
        trailing_strip = logits[..., self._block_size :]
        trailing_strip *= 1 - self._ramp[: trailing_strip.shape[2]]


def argmax_labels(logits: np.ndarray) -> np.ndarray:
    """Map (K, h, w) logits to (h, w) uint8 labels from 1 to K, ten times as fast as `np.argmax` on the first axis."""
    max_logits = logits[0]
    labels = np.ones(logits.shape[1:], np.uint8)
    for label, class_logits in enumerate(logits[1:], 2):
        np.maximum(labels, (class_logits > max_logits) * np.uint8(label), out=labels)
        if label < len(logits):
            max_logits = np.maximum(max_logits, class_logits)
    return labels
