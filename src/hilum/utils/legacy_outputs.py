"""Manifest records for output directories of hilum 0.2.1 and earlier, derived from their own tables.

Those releases wrote no manifest. Their `.hilum-COMMAND` marker has the job's state on its first line, and then the
top-level names that the command might have written.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hilum.utils.database import open_database
from hilum.utils.manifest import FileRecord, create_record, is_contained_name

# Copying a directory gives its files modification times in any order.
_MTIME_TOLERANCE_NS = 2 * 10**9
# Generated names contain only these characters, so they are never quoted in a table or escaped in JSON.
_RESULT_PATH = re.compile(r'(?<=[,"])(?:pictures|maps|masks|outlines|for-pacs)/\d{6,}-[\w.-]+(?=[,"\r\n])', re.ASCII)
_BLOCK_STORE = re.compile(r"\.(\d{6,}-\w*)\.[0-9a-f]{12}\.blocks(-wal)?")
_FIT_RESULT = re.compile(r"[0-9a-f]{32}-\d+\.npz")
_OPTIONAL_FILE_SIGNATURES = {"index.html": "index_files/", "for-pacs.csv": "image,file,note"}
_TRAINING_FILES = ("private/rows.npz", "private/split.csv", "private/history.json")


def read_legacy_records(directory: Path) -> dict[str, FileRecord]:
    """Return a record for each file that a release without manifests wrote in `directory`."""
    records = {}
    for marker in _list_legacy_markers(directory):
        state, *output_names = _read_text(marker).split("\n")
        command = marker.name.removeprefix(".hilum-")
        is_finished = state.endswith(" finished")
        max_mtime_ns = marker.stat().st_mtime_ns + _MTIME_TOLERANCE_NS
        nested_names = {name for name in _list_nested_files(directory, command) if name.split("/")[0] in output_names}
        for name in [*sorted(nested_names), *output_names]:
            if not _is_regular_file(directory, name):
                continue
            is_nested = name in nested_names
            if not (is_nested or _has_signature(directory / name)):
                continue
            record = create_record(command, directory / name)
            # An unfinished job wrote its nested files after the marker, so their times reveal no edit.
            if record.mtime_ns <= max_mtime_ns or (is_nested and not is_finished):
                records[name] = record
            elif is_finished or name == "plan.json":
                records[name] = record._replace(size=-1)  # matches no file, so it counts as edited
    return records


def list_legacy_result_files(directory: Path) -> set[str]:
    """Return the relative paths of the pictures, maps, masks and DICOM objects that such a release wrote."""
    return set(_list_prediction_files(directory)) if _list_legacy_markers(directory) else set()


def _list_legacy_markers(directory: Path) -> list[Path]:
    markers = [path for path in directory.glob(".hilum-*") if "\n" in _read_text(path)]
    return sorted(markers, key=lambda path: path.stat().st_mtime_ns)


def _is_regular_file(directory: Path, name: str) -> bool:
    return is_contained_name(name) and (directory / name).is_file() and not (directory / name).is_symlink()


def _has_signature(path: Path) -> bool:
    """Check an optional output's content. A marker lists it even if it was disabled, so the file may be a user's."""
    return path.name not in _OPTIONAL_FILE_SIGNATURES or _OPTIONAL_FILE_SIGNATURES[path.name] in _read_text(path)


def _read_text(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape") if path.is_file() else ""


def _list_nested_files(directory: Path, command: str) -> Iterator[str]:
    if command in ("predict", "evaluate", "train"):
        yield from _list_prediction_files(directory)
        yield from _list_journal_files(directory)
    if command == "train":
        yield from _list_training_files(directory)
    if command == "compare":
        yield from (f"private/{path.name}" for path in directory.glob("private/*") if _FIT_RESULT.fullmatch(path.name))
    if command == "demo":
        yield from _list_demo_files(directory)


def _list_prediction_files(directory: Path) -> Iterator[str]:
    for table in ("predictions.csv", "for-pacs.csv"):
        for line in _read_text(directory / table).splitlines(keepends=True):
            image_cell = re.match(r'"(?:[^"]|"")*"|[^,]*', line)  # an input's path, which is never hilum's file
            yield from _RESULT_PATH.findall(line, image_cell.end() if image_cell else 0)
    for script in directory.glob("index_files/*.js"):
        content = _read_text(script)
        if content.startswith(f'arrived("{script.stem}",'):
            yield f"index_files/{script.name}"
            yield from _RESULT_PATH.findall(content, content.rfind('"links":'))
    for path in directory.glob("masks/.*"):
        if match := _BLOCK_STORE.fullmatch(path.name):
            yield from (f"masks/{path.name}", f"masks/{match[1]}.ome.tif", f"outlines/{match[1]}.geojson")
    if _read_text(directory / "masks/classes.csv").startswith("value,name\r\n0,unlabelled\r\n"):
        yield "masks/classes.csv"


def _list_journal_files(directory: Path) -> Iterator[str]:
    journal = directory / ".unfinished/answers"
    if journal.is_file():
        with open_database(journal, "answers (number, options, failed, answer)") as connection:
            for (result_json,) in connection.execute("SELECT answer FROM answers"):
                *_, dicom_files, _ = json.loads(result_json)
                yield from dicom_files
        yield ".unfinished/answers"


def _list_training_files(directory: Path) -> Iterator[str]:
    yield from _TRAINING_FILES
    yield from (f"private/scratch/{path.name}" for path in directory.glob("private/scratch/*checkpoint.pt"))
    with suppress(ValueError, LookupError, TypeError):  # without a valid model.json, no file is known to be hilum's
        model_files = json.loads(_read_text(directory / "model/model.json"))["files"]
        yield from (f"model/{name}" for name in ["model.json", *model_files])


def _list_demo_files(directory: Path) -> Iterator[str]:
    for cohort in ("hospital", "new"):
        yield from (f"{cohort}/reports.csv", f"{cohort}/true_boxes.csv")
        accessions = re.findall(r"^(\w+),", _read_text(directory / cohort / "reports.csv"), re.MULTILINE)
        yield from (f"{cohort}/dicom/{accession}.dcm" for accession in accessions)
