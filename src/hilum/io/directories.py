"""Listing the input files in a directory tree."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from hilum.utils.output_directory import list_result_files

_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "dicomdir", "__macosx"}
_DOCUMENT_SUFFIXES = {
    ".csv",
    ".tsv",
    ".xlsx",
    ".txt",
    ".md",
    ".json",
    ".xml",
    ".html",
    ".pdf",
    ".geojson",
    ".ndpa",
    ".jsonl",
}
_MARKER_PREFIX = ".hilum"
_REVIEW_DATA_DIRECTORY = "index_files"
_RESULT_DIRECTORIES = (_REVIEW_DATA_DIRECTORY, "pictures", "maps", "masks", "outlines", "for-pacs")
_RESULT_FILE_NAME = re.compile(r"\d{6,}[-.].+")  # hilum's results start with the number of their input


def walk_directory(root: Path, skip: Collection[Path] = (), include_results: bool = False) -> Iterator[Path]:
    """Yield every file below `root` in a fixed order, except hidden files and system files.

    Args:
        root: The directory to search. Symbolic links are followed.
        skip: Directories to exclude.
        include_results: Whether to yield the results that hilum wrote. A user's files in an output directory
            are always yielded.
    """
    visited = {path.resolve() for path in skip}
    result_paths = set() if include_results else _list_inherited_result_paths(root)
    for parent, directory_names, file_names in os.walk(root, followlinks=True):
        directory = Path(parent)
        resolved = directory.resolve()
        if resolved in visited or directory in result_paths:
            directory_names.clear()
            continue
        visited.add(resolved)
        if not include_results and (_has_marker(file_names) or _REVIEW_DATA_DIRECTORY in directory_names):
            result_paths.update(_list_result_paths(directory))
        directory_names[:] = sorted(filter(_is_visible, directory_names))
        for name in sorted(filter(_is_visible, file_names)):
            path = directory / name
            if not result_paths or path not in result_paths:  # hashing a path is slow
                yield path


def is_document_file(path: Path) -> bool:
    """Return whether a file's extension is that of a table, a text document or an annotation file."""
    return path.suffix.lower() in _DOCUMENT_SUFFIXES


def _list_inherited_result_paths(directory: Path) -> set[Path]:
    """Return the results in `directory` if it is a subdirectory of an output directory, such as its `pictures`."""
    resolved = directory.resolve()
    prefix = f"{resolved.name}/"
    names = _list_result_names(resolved.parent)
    return {directory / name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def _list_result_paths(directory: Path) -> list[Path]:
    names = _list_result_names(directory)
    if (directory / f"{_MARKER_PREFIX}-train").exists():
        names |= {"model", "private"}
    return [directory / name for name in names]


def _list_result_names(directory: Path) -> set[str]:
    """Return the relative paths of the results, also in an output directory that was copied without hidden files."""
    names = list_result_files(directory)
    if names or not ((directory / "predictions.csv").is_file() and (directory / _REVIEW_DATA_DIRECTORY).is_dir()):
        return names
    for subdirectory in _RESULT_DIRECTORIES:
        file_names = (path.name for path in directory.glob(f"{subdirectory}/*"))
        names.update(f"{subdirectory}/{name}" for name in file_names if _RESULT_FILE_NAME.fullmatch(name))
    return names


def _has_marker(file_names: list[str]) -> bool:
    return any(name.startswith(_MARKER_PREFIX) for name in file_names)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILE_NAMES
