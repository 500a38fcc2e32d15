"""The train, val and test splits: reading those that a table specifies, and assigning the missing ones."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from hilum.data.stable_splits import assign_splits
from hilum.io.tables import normalize_name
from hilum.io.workbooks import SheetLine
from hilum.utils.errors import Refusal, format_names

SPLITS = ("train", "val", "test")
TRAIN_VAL_FRACTIONS = {"train": 7 / 8, "val": 1 / 8}
# The order determines each split's range of hashes, so changing it would move users' patients.
_DEFAULT_FRACTIONS = {"test": 0.2, "train": 0.7, "val": 0.1}
_GENERIC_SUFFIX = re.compile(r"(dataset|data|set|split|cohort)$")  # as in `Training set`
_SPLITS_BY_ALIAS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def parse_split_name(name: str) -> str | None:
    """Return the element of SPLITS that a cell, a worksheet or a directory names, or None."""
    return _SPLITS_BY_ALIAS.get(_GENERIC_SUFFIX.sub("", normalize_name(name)))


def normalize_splits(path: Path, rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with a `split` column of SPLITS, from that column or else from the worksheets' names.

    If neither specifies splits, `rows` is returned unchanged.

    Raises:
        Refusal: A cell is not the name of a split, or only some of the worksheets are named as splits.
    """
    if "split" not in rows:
        return _add_sheet_splits(path, rows)
    splits = rows["split"].map({cell: parse_split_name(cell) for cell in rows["split"].unique()})
    invalid_cells = rows["split"][splits.isna()]
    if len(invalid_cells):
        raise Refusal(
            f"{path}, line {invalid_cells.index[0]}: the split is {invalid_cells.iloc[0]!r}. Write train, val or test."
        )
    return rows.assign(split=splits)


def _add_sheet_splits(path: Path, rows: pd.DataFrame) -> pd.DataFrame:
    if not all(isinstance(line, SheetLine) for line in rows.index):
        return rows
    sheet_names = [line.sheet for line in rows.index]
    splits_by_sheet = {name: parse_split_name(name) for name in dict.fromkeys(sheet_names)}
    other_names = [repr(name) for name, split in splits_by_sheet.items() if split is None]
    if len(other_names) == len(splits_by_sheet):
        return rows
    if other_names:
        raise Refusal(
            f"{path}: some sheets are named as splits, but not {format_names(other_names)}. Name each sheet train, "
            "val or test; hide those that are not data; add a `split` column; or select one with --sheet NAME."
        )
    return rows.assign(split=[splits_by_sheet[name] for name in sheet_names])


def complete_splits(table_splits: Sequence[str] | None, groups: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Return the (N,) split names: 70/10/20 if the table has none, else the table's with `val` taken from `train`.

    Args:
        table_splits: The table's N split names. They are kept if they include `val`.
        groups: (N,) ids. Rows with the same id stay in one split.
        positives: (N, K) bool, whether each row has each class.
    """
    if table_splits is None:
        return assign_splits(groups, positives, _DEFAULT_FRACTIONS)
    splits = np.array(table_splits, dtype=object)
    is_train = splits == "train"
    if "val" not in splits and is_train.any():
        splits[is_train] = assign_splits(groups[is_train], positives[is_train], TRAIN_VAL_FRACTIONS)
    return splits
