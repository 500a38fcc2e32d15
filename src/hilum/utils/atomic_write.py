"""Atomic file writes: a reader sees the old file or the complete new one."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TEMPORARY_SUFFIX = re.compile(r"\..+\.\d+\.partial")  # the name of a file that `atomic_write` has not finished
_WRITER_ID = int.from_bytes(os.urandom(4))  # machines that share a directory may have equal process ids


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{_WRITER_ID}{os.getpid()}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` atomically, creating the parent directories."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically, as indented UTF-8 JSON. NaN and infinity raise `ValueError`."""
    write_bytes(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n")
