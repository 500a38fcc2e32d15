"""The directory that holds readers' work. No manifest lists its answers and outlines, so no command replaces them."""

from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from hilum.utils.errors import Refusal

_MARKER_NAME = ".hilum-review"


def create_review_directory(path: Path) -> None:
    """Create the directory, or accept one that is empty or that an earlier review created.

    Raises:
        Refusal: `path` holds other files, or is not writable.
    """
    marker = path / _MARKER_NAME
    if marker.is_file():
        return
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise Refusal(f"{path} holds files that `hilum review` did not write. Choose another directory with --out.")
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        raise Refusal(f"Cannot write to {path} ({error.strerror}). Choose another directory with --out.") from None


def create_write_lock(directory: Path) -> FileLock:
    """Create the lock that serializes the writes of all threads and servers to a review directory."""
    return FileLock(directory / ".hilum.review.lock")


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format."""
    return datetime.now(UTC).isoformat(timespec="seconds")
