"""The manifest of an output directory: the files that hilum wrote there, which alone it may replace or remove."""

import json
import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hilum.utils.atomic_write import write_bytes
from hilum.utils.hashing import hash_file

MANIFEST_NAME = ".hilum.manifest"


class FileRecord(NamedTuple):
    """The command that wrote a file, and the file's state at that time."""

    command: str
    size: int
    mtime_ns: int
    sha256: str

    def matches_file(self, path: Path) -> bool:
        """Return whether `path` is a regular file with the recorded content.

        The content is hashed only if the modification time differs, as it does in a copied directory.
        """
        try:
            status = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        if not stat.S_ISREG(status.st_mode) or status.st_size != self.size:
            return False
        return status.st_mtime_ns == self.mtime_ns or hash_file(path) == self.sha256


def create_record(command: str, path: Path) -> FileRecord:
    """Return the record of the file at `path`, as written by `command`."""
    status = path.stat()
    return FileRecord(command, status.st_size, status.st_mtime_ns, hash_file(path))


def is_contained_name(name: str) -> bool:
    """Return whether `name` is a relative POSIX path that stays inside its directory."""
    if os.name == "nt" and ("\\" in name or ":" in name):
        return False
    return "\0" not in name and {"", ".", ".."}.isdisjoint(name.split("/"))


def read_manifest(directory: Path) -> dict[str, FileRecord]:
    """Return the records by relative POSIX path. A directory without a manifest has none."""
    path = directory / MANIFEST_NAME
    if not path.is_file():
        return {}
    records = {}
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, AttributeError):  # a killed process can truncate its last line
                name, *fields = json.loads(line)
                if is_contained_name(name):
                    records[name] = FileRecord(*fields)
    return records


def write_manifest(directory: Path, records: Mapping[str, FileRecord]) -> None:
    """Replace the manifest atomically."""
    write_bytes(directory / MANIFEST_NAME, _serialize_records(records.items()))


def append_to_manifest(directory: Path, records: Mapping[str, FileRecord]) -> None:
    """Add records, which supersede earlier records of the same paths."""
    with (directory / MANIFEST_NAME).open("ab") as file:
        file.write(_serialize_records(records.items()))


def _serialize_records(records: Iterable[tuple[str, FileRecord]]) -> bytes:
    # The newline comes first, so that a truncated line cannot corrupt the next record.
    return "".join("\n" + json.dumps([name, *record]) for name, record in records).encode()
