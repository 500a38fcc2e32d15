"""Datasets that are not a single table: class directories, NIH ChestX-ray14 and CheXpert."""

from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from hilum.data.columns import COLUMN_ALIASES, read_rows
from hilum.data.options import DatasetOptions
from hilum.data.own_results import is_own_result_file
from hilum.data.splits import parse_split_name
from hilum.io.directories import is_document_file, walk_directory
from hilum.io.tables import TABLE_SUFFIXES, read_table
from hilum.utils.errors import Refusal, format_count, format_names
from hilum.utils.logging import logger

_NIH_TABLE_PREFIX = "Data_Entry_2017"
_NIH_LIST_NAMES = {"train": "train_val_list.txt", "test": "test_list.txt"}
_CHEXPERT_VIEW_COLUMN = "Frontal/Lateral"


class DatasetLayout(NamedTuple):
    """A dataset's rows and files.

    Attributes:
        rows: N rows of text. A recognized column has its role as its name.
        roles: The original column name for each role.
        paths: The image file of each row.
        boxes: The dataset's table of ground-truth boxes.
    """

    rows: pd.DataFrame
    roles: dict[str, str]
    paths: list[Path]
    boxes: Path | None = None


def read_class_directories(directory: Path) -> DatasetLayout:
    """List the images in CLASS/... or SPLIT/CLASS/..., or those of a flat directory, which have no labels.

    Raises:
        Refusal: There are fewer than two classes, and the directory is not just a set of images.
    """
    all_files = list(walk_directory(directory))
    image_files = _exclude_hilum_results([path for path in all_files if not is_document_file(path)])
    paths = [path for path in image_files if path.parent != directory] or image_files
    path_parts = [path.relative_to(directory).parts for path in paths]
    has_splits = all(len(parts) > 2 and parse_split_name(parts[0]) for parts in path_parts)
    label_depth = 1 if has_splits else 0
    labels = [parts[label_depth] for parts in path_parts if len(parts) > 1]

    tables = [path for path in all_files if path.parent == directory and path.suffix.lower() in TABLE_SUFFIXES]
    if len(set(labels)) < 2 and (tables or not paths or len(paths) < len(image_files)):
        hint = f"Give the table itself, such as {tables[0]}" if tables else "Give a cohort table"
        raise Refusal(
            f"{directory}: this is not a directory of class directories, NIH ChestX-ray14 or CheXpert. {hint}."
        )

    rows = pd.DataFrame({"image": ["/".join(parts) for parts in path_parts]}, dtype=object)
    if labels:
        rows["label"] = labels
    if has_splits:
        rows["split"] = [parts[0] for parts in path_parts]
    return DatasetLayout(rows, {}, paths)


def _exclude_hilum_results(paths: list[Path]) -> list[Path]:
    remaining_paths = [path for path in paths if not is_own_result_file(path)]
    skipped_count = len(paths) - len(remaining_paths)
    if skipped_count:
        logger.warning(f"Skipped {format_count(skipped_count, 'DICOM object')} that hilum wrote.")
    return remaining_paths


def detect_public_dataset(data: Path, options: DatasetOptions) -> DatasetLayout | None:
    """Read `data` if it is the directory or a table of NIH ChestX-ray14 or CheXpert, as downloaded."""
    nih_tables = sorted(data.glob(f"{_NIH_TABLE_PREFIX}*.csv")) if data.is_dir() else [data]
    if nih_tables and nih_tables[-1].name.startswith(_NIH_TABLE_PREFIX):
        return _read_nih(nih_tables[-1], options)
    chexpert_tables = [data / "train.csv", data / "valid.csv"] if data.is_dir() else [data]
    if all(path.is_file() and _is_chexpert_table(path, options) for path in chexpert_tables):
        return _read_chexpert(chexpert_tables, options)
    return None


def _read_nih(table_path: Path, options: DatasetOptions) -> DatasetLayout:
    directory = table_path.parent
    rows, roles = read_rows(table_path, options.columns, options.encoding, options.sheet)
    if "split" not in options.columns:
        rows = _apply_nih_split_lists(directory, rows)
    # The archives unpack to images/ or to images_001/images/.
    paths_by_name = {path.name: path for path in walk_directory(directory)}
    paths = [paths_by_name.get(name, directory / "images" / name) for name in rows["image"]]
    return DatasetLayout(rows, roles, paths, next(directory.glob("BBox_[Ll]ist_2017.csv"), None))


def _apply_nih_split_lists(directory: Path, rows: pd.DataFrame) -> pd.DataFrame:
    names_by_split = {
        split: set((directory / file_name).read_text("utf-8-sig").split())
        for split, file_name in _NIH_LIST_NAMES.items()
        if (directory / file_name).exists()
    }
    if "test" not in names_by_split:
        return rows
    test_names = names_by_split["test"]
    rows = rows.assign(split=["test" if name in test_names else "train" for name in rows["image"]])
    if "train" not in names_by_split:
        return rows

    train_names = names_by_split["train"]
    shared_names = sorted(train_names & test_names)
    if shared_names:
        raise Refusal(f"{directory}: both lists name {format_names(shared_names)}. Keep each image in one of them.")
    is_listed = rows["image"].isin(train_names | test_names)
    if not is_listed.all():
        logger.warning(f"Left out {(~is_listed).sum():,} images that neither of NIH's two lists names.")
    return rows[is_listed].copy()


def _is_chexpert_table(table_path: Path, options: DatasetOptions) -> bool:
    expected_names = [_CHEXPERT_VIEW_COLUMN, *chain.from_iterable(COLUMN_ALIASES.values())]
    columns = read_table(table_path, expected_names, options.encoding, options.sheet).columns
    return "Path" in columns and _CHEXPERT_VIEW_COLUMN in columns


def _read_chexpert(table_paths: list[Path], options: DatasetOptions) -> DatasetLayout:
    """Read one table, or train.csv and valid.csv. Radiologists labeled valid.csv, so its rows are the test split."""
    tables = [read_rows(path, options.columns, options.encoding, options.sheet) for path in table_paths]
    frames = [rows for rows, _ in tables]
    _, roles = tables[0]
    if len(frames) == 2 and "split" not in options.columns:
        frames = [frames[0].assign(split="train"), frames[1].assign(split="test")]
    rows = pd.concat(frames).fillna("")

    # The column is renamed if the user gave it a role, and that user needs both of its values.
    if _CHEXPERT_VIEW_COLUMN in rows:
        is_lateral = rows.pop(_CHEXPERT_VIEW_COLUMN).str.lower() == "lateral"
        if is_lateral.any():
            logger.warning(f"Left out CheXpert's {is_lateral.sum():,} lateral views.")
            rows = rows[~is_lateral].copy()
    if "patient" not in rows:
        rows["patient"] = rows["image"].str.extract(r"(patient\d+)", expand=False).fillna("")

    # Paths start with the name of the dataset's root directory, which is redundant for a table inside it.
    directory = table_paths[0].parent
    names = rows["image"]
    root_names = names.str.extract(r"^(CheXpert[^/]*)/", expand=False).dropna().unique()
    if not any((directory / root_name).is_dir() for root_name in root_names):
        names = names.str.replace(r"^CheXpert[^/]*/", "", regex=True)
    return DatasetLayout(rows, roles, [directory / name for name in names])
