"""SHA-256 digests, for cache keys, job ids and file checksums."""

import hashlib
import json
from pathlib import Path
from typing import Any


def compute_hash(*parts: Any) -> str:
    """Return 32 hex digits that identify `parts`. A value that JSON cannot encode is converted with `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
