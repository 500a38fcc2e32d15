"""An on-disk store of a slide's finished blocks. It bounds memory use, and lets an interrupted command resume."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

import imagecodecs
import numpy as np
import simplejpeg
from cachetools import LRUCache

from hilum.io.geometry import Region
from hilum.io.slides.levels import assemble_region
from hilum.utils.database import open_database

STORE_VERSION = 3  # part of a store's file name: increment it when tissue detection or the stored values change
_SCHEMA = "blocks (x, y, width, height, pixels, sums, overview, PRIMARY KEY (x, y))"
_CACHE_BYTES = 64 * 2**20
_OVERVIEW_JPEG_QUALITY = 92


class BlockTotals(NamedTuple):
    """The quantities that add up over a slide's blocks. Pixels are those of the model's grid."""

    ood_count: float  # of the tissue patches
    patch_count: float
    uncertainty_sum: float
    tissue_pixel_count: float
    class_pixel_counts: Sequence[float]  # (K,)

    def to_bytes(self) -> bytes:
        """Serialize as a flat float64 vector."""
        *scalars, class_pixel_counts = self
        return np.array([*scalars, *class_pixel_counts], np.float64).tobytes()


class TileStore:
    """The mask pixels, totals and overview image of each finished block of one slide.

    Args:
        connection: From `open_tile_store`.
        block_size: The size of a full block, in pixels.
    """

    def __init__(self, connection: Connection, block_size: int) -> None:
        self._connection = connection
        self._block_size = block_size
        self._cache: LRUCache[tuple[int, int], np.ndarray] = LRUCache(_CACHE_BYTES, lambda pixels: pixels.nbytes)

    def get_finished_blocks(self) -> set[Region]:
        """Return the regions of the stored blocks."""
        return {Region(*row) for row in self._connection.execute("SELECT x, y, width, height FROM blocks")}

    def add_block(self, block: Region, mask: np.ndarray, totals: BlockTotals, overview: np.ndarray | None) -> None:
        """Store a block's (h, w) uint8 mask values, its totals, and its RGB part of the overview if it has one."""
        mask_bytes = bytes(imagecodecs.deflate_encode(mask.tobytes(), level=1)) if mask.any() else None
        overview_bytes = None if overview is None else simplejpeg.encode_jpeg(overview, _OVERVIEW_JPEG_QUALITY)
        row = (*block, mask_bytes, totals.to_bytes(), overview_bytes)
        self._connection.execute("INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def sum_totals(self) -> BlockTotals:
        """Return the totals of all stored blocks."""
        vectors = [np.frombuffer(content) for (content,) in self._connection.execute("SELECT sums FROM blocks")]
        sums = np.sum(vectors, axis=0).tolist()
        ood_count, patch_count, uncertainty_sum, tissue_pixel_count, *class_pixel_counts = sums
        return BlockTotals(ood_count, patch_count, uncertainty_sum, tissue_pixel_count, class_pixel_counts)

    def iterate_overviews(self) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield each block that has a part of the overview, with those (h, w, 3) uint8 pixels."""
        for *coordinates, content in self._connection.execute("SELECT x, y, width, height, overview FROM blocks"):
            if content:
                yield Region(*coordinates), simplejpeg.decode_jpeg(content)

    def read_mask(self, window: Region) -> np.ndarray:
        """Return the (h, w) uint8 mask values in `window`, with 0 where no block is stored."""
        return assemble_region(window, self._block_size, self._block_size, self._read_block)

    def _read_block(self, row: int, column: int) -> np.ndarray:
        origin = (column * self._block_size, row * self._block_size)
        if origin not in self._cache:
            query = "SELECT height, width, pixels FROM blocks WHERE x = ? AND y = ? AND pixels IS NOT NULL"
            record = self._connection.execute(query, origin).fetchone()
            if record is None:
                return np.broadcast_to(np.uint8(0), (self._block_size, self._block_size))
            height, width, content = record
            self._cache[origin] = np.frombuffer(imagecodecs.deflate_decode(content), np.uint8).reshape(height, width)
        return self._cache[origin]


@contextmanager
def open_tile_store(path: Path, block_size: int) -> Iterator[TileStore]:
    """Open the store at `path`, and create it if it does not exist."""
    with open_database(path, _SCHEMA) as connection:
        yield TileStore(connection, block_size)
