"""Finding the files of slides that are stored as several: DICOM series, MIRAX, Olympus and Hamamatsu."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from hilum.io.directories import walk_directory
from hilum.io.image_source import ImageSource
from hilum.io.images import is_dicom
from hilum.utils.read_errors import is_program_error

_DATA_DIRECTORY_TEMPLATES = {".mrxs": "{stem}", ".vsi": "_{stem}_"}
_HAMAMATSU_SUFFIXES = {".vms", ".vmu"}  # the pixels are in files whose names start with the main file's stem
_TOTAL_PIXEL_MATRIX_COLUMNS_TAG = 0x00480006  # the tile positions follow it, and are slow to parse


class _SeriesMember(NamedTuple):
    """One file of a DICOM slide."""

    series_uid: str
    width: int


def select_main_files(files: list[Path]) -> list[Path]:
    """Return `files` without the data directories of slides, and with only the base level of each DICOM slide."""
    data_directories = set(map(_get_data_directory, files))
    files = [file for file in files if data_directories.isdisjoint(file.parents)]
    base_level_files = _map_to_base_level_files(files)
    return [file for file in files if base_level_files.get(file, file) == file]


def get_slide_version(source: ImageSource) -> tuple[object, ...]:
    """Return `source.get_version()`, extended by the version of each other file of the slide."""
    companion_files = _list_companion_files(source.content) if isinstance(source.content, Path) else []
    return *source.get_version(), *(ImageSource("", file).get_version() for file in companion_files)


def find_base_level_file(path: Path) -> Path:
    """Return the file of level 0 if `path` is any file of a DICOM slide, and `path` otherwise."""
    return _map_to_base_level_files(list_series_files(path)).get(path, path)


def list_series_files(path: Path) -> list[Path]:
    """Return the files of the DICOM slide that `path` belongs to, or none if it is not part of one."""
    member = _read_series_member(path)
    if member is None:
        return []
    directory = path.parent
    directory_version = directory.absolute(), directory.stat().st_mtime_ns
    return _group_files_by_series(directory, directory_version)[member.series_uid]


def _get_data_directory(path: Path) -> Path | None:
    template = _DATA_DIRECTORY_TEMPLATES.get(path.suffix.lower())
    return path.with_name(template.format(stem=path.stem)) if template else None


def _list_companion_files(path: Path) -> list[Path]:
    data_directory = _get_data_directory(path)
    if data_directory:
        return list(walk_directory(data_directory))
    if path.suffix.lower() in _HAMAMATSU_SUFFIXES and path.is_file():
        name_pattern = re.compile(re.escape(path.stem) + r"([\W_].*)?\.(?i:jpg|opt|ngr)")
        return [file for file in sorted(path.parent.iterdir()) if name_pattern.fullmatch(file.name)]
    return list_series_files(path)


@lru_cache(maxsize=16)
def _group_files_by_series(directory: Path, cache_key: object) -> dict[str, list[Path]]:
    """The result is cached because an export may hold thousands of slides in one directory."""
    files_by_series = defaultdict(list)
    for file in sorted(directory.iterdir()):
        if member := _read_series_member(file):
            files_by_series[member.series_uid].append(file)
    return files_by_series


def _map_to_base_level_files(files: Iterable[Path]) -> dict[Path, Path]:
    """Map each file of a DICOM slide to the widest file of its series in the same directory."""
    members = {}
    for file in files:
        if member := _read_series_member(file):
            members[file] = member
    files_by_width = sorted(members, key=lambda file: members[file].width)
    widest_files = {(file.parent, members[file].series_uid): file for file in files_by_width}
    return {file: widest_files[file.parent, member.series_uid] for file, member in members.items()}


def _read_series_member(path: Path) -> _SeriesMember | None:
    """Return None if `path` is not a readable file of a DICOM slide."""
    if not (path.is_file() and is_dicom(path)):
        return None
    from pydicom.filereader import read_partial

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            header = read_partial(file, stop_when=lambda tag, *_: tag > _TOTAL_PIXEL_MATRIX_COLUMNS_TAG, force=True)
            width = header.get("TotalPixelMatrixColumns")
            if not isinstance(width, int):
                return None
            return _SeriesMember(str(header.get("SeriesInstanceUID") or path), width)
    except Exception as error:
        if is_program_error(error):
            raise
        return None  # the damaged file is then a separate input, which fails when it is opened
