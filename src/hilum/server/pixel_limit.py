"""A worker pool whose decoders enforce a pixel limit. Workers import this module, so it imports little."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from hilum.io import decoded_image
from hilum.utils.worker_pool import WorkerPool


class PixelLimitedPool(WorkerPool):
    """Workers that refuse to decode a file of more than `max_pixel_count` pixels."""

    def __init__(self, max_pixel_count: int) -> None:
        super().__init__()
        self._max_pixel_count = max_pixel_count

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any], timeout_seconds: float | None = None
    ) -> Iterator[Any]:
        """Apply `function` to each item in a worker process, under the pixel limit."""
        limited_function = partial(_call_with_pixel_limit, self._max_pixel_count, function)
        return super().map(limited_function, items, timeout_seconds)


def _call_with_pixel_limit(max_pixel_count: int, function: Callable[[Any], Any], item: Any) -> Any:
    decoded_image.MAX_PIXEL_COUNT = max_pixel_count
    return function(item)
