"""The server's resource limits. The command line imports their defaults without loading the server."""

from dataclasses import asdict, dataclass

from hilum.utils.errors import Refusal

PORT = 8000
_MAX_LIMIT = 1e9


@dataclass(frozen=True)
class Limits:
    """Resource limits, named after the options of `serve`.

    Attributes:
        megabytes: The maximum size of one upload.
        megapixels: The maximum pixel count of one file, over all its frames.
        queue: The maximum number of uploads that are being received, queued or processed.
        idle_timeout: The seconds that an upload may stall, during which it occupies a slot of the queue.
    """

    megabytes: float = 200
    megapixels: float = 100
    queue: int = 64
    idle_timeout: float = 30

    def __post_init__(self) -> None:
        for name, limit in asdict(self).items():
            if not 0 < limit < _MAX_LIMIT:
                raise Refusal(f"--{name} {limit} is out of range. Use a number above 0 and below {_MAX_LIMIT:,.0f}.")

    @property
    def max_upload_bytes(self) -> float:
        """`megabytes`, in bytes."""
        return self.megabytes * 1e6

    @property
    def max_pixel_count(self) -> int:
        """`megapixels`, in pixels."""
        return round(self.megapixels * 1e6)
