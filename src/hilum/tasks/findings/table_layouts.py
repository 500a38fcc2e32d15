"""Detecting and parsing the layout of a findings table: list, wide or long.

A list has a column of names. A wide table has a binary column for each finding. A long table has one row for each
image and finding, with a column that states whether the finding is present.
"""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from hilum.data.columns import COLUMN_ALIASES, MISSING_VALUES
from hilum.io.tables import BINARY_VALUES, normalize_name
from hilum.tasks.common.normal_labels import (
    NORMAL_KEYS,
    find_normal_rows,
    find_unlabeled_in_columns,
    find_unlabeled_in_list,
)
from hilum.tasks.findings.names import (
    ABNORMAL_KEYS,
    is_finding_column,
    is_metadata_column,
    list_candidate_keys,
    normalize_finding_name,
    split_findings,
)
from hilum.utils.errors import Refusal, format_names
from hilum.utils.logging import logger

MAX_FINDING_COUNT = 500
_LIST_ROLES = ("findings", "label")  # in order of preference
_PRESENCE_KEYS = {"present", "presence", "ispresent"}
# These name a long table's label column only where images have several rows.
_VALUE_KEYS = {"value", "label", "target", "answer", "result", "response", "status", "positive", "truth", "groundtruth"}
_PRESENCE_VALUES = {
    **dict.fromkeys([*MISSING_VALUES, "uncertain"], -1),
    **BINARY_VALUES,
    **dict.fromkeys(["present", "positive", "pos"], 1),
    **dict.fromkeys(["absent", "negative", "neg"], 0),
}
_MIN_BINARY_CELL_FRACTION = 0.8  # from which a column with other values counts as a finding with typos


class ParsedRows(NamedTuple):
    """The labels of a table's M rows, of which several may belong to one image."""

    labels: dict[str, np.ndarray]  # (M,) 1, 0 or -1, by finding
    is_normal: np.ndarray  # (M,) the row states that the image has no finding
    is_unlabeled: np.ndarray  # (M,)
    is_long: bool = False  # a row labels only the finding that it names


def parse_rows(path: Path, rows: pd.DataFrame, explicit_roles: Collection[str], requested_keys: set[str]) -> ParsedRows:
    """Read the column of names or the binary columns, whichever holds the table's findings.

    Args:
        path: The table, for messages.
        rows: Its cells.
        explicit_roles: The roles whose column the user named with `--column`.
        requested_keys: The normalized names of `--findings`, and of a trained model's findings.

    Raises:
        Refusal: The layout is ambiguous, or a cell is invalid.
    """
    explicit_columns = [role for role in _LIST_ROLES if role in explicit_roles]
    list_columns = explicit_columns or [role for role in _LIST_ROLES if role in rows]
    if not list_columns or (list_columns[0] == "label" and _is_binary(rows["label"])):
        return _parse_binary_columns(path, rows[explicit_columns] if explicit_columns else rows, requested_keys)
    list_column = list_columns[0]
    presence_column = _find_presence_column(path, rows, list_column)
    if presence_column:
        return _parse_long_table(path, rows, list_column, presence_column, requested_keys)
    if not explicit_columns and _prefers_binary_columns(path, rows, list_column, requested_keys):
        return _parse_binary_columns(path, rows.drop(columns=list_column), requested_keys)
    return _parse_list_column(path, rows[list_column], requested_keys)


def _find_presence_column(path: Path, rows: pd.DataFrame, list_column: str) -> str | None:
    """Return the label column of a long table, or None for another layout."""
    cells = rows[list_column]
    if cells.str.contains("|", regex=False).any():
        return None
    image_count = rows.index.nunique()
    has_repeated_images = image_count < len(rows)
    accepted_keys = _PRESENCE_KEYS | _VALUE_KEYS if has_repeated_images else _PRESENCE_KEYS
    for name in rows.columns.drop(list_column):
        if normalize_name(name) in accepted_keys and _is_presence_column(rows[name]):
            return name

    # Read as a list, a table that pairs every image with every finding would make all labels positive.
    pair_count = len(set(zip(rows.index, cells, strict=True)))
    if image_count > 1 and cells.nunique() > 1 and pair_count == image_count * cells.nunique():
        for name in rows.columns.drop([list_column, "image", "patient", "reader"], errors="ignore"):
            if _is_presence_column(rows[name]) and rows[name].groupby(level=0).nunique().max() > 1:
                raise Refusal(
                    f"{path}: every image has a row for every finding. If the column {name!r} states whether the "
                    "finding is present, rename it to `present`."
                )
    return None


def _is_presence_column(cells: pd.Series) -> bool:
    values = [_PRESENCE_VALUES.get(cell.casefold()) for cell in cells.unique()]
    return 1 in values and None not in values


def _parse_long_table(
    path: Path, rows: pd.DataFrame, list_column: str, presence_column: str, requested_keys: set[str]
) -> ParsedRows:
    listed = _parse_list_column(path, rows[list_column], requested_keys)
    presence = rows[presence_column].str.casefold().map(_PRESENCE_VALUES).to_numpy(int)
    labels = {name: np.where(is_named, presence, 0) for name, is_named in listed.labels.items()}
    if "reader" not in rows:
        for name, is_named in listed.labels.items():
            has_positive_row = rows.index.isin(rows.index[is_named & (presence == 1)])
            conflicting_images = rows["image"][has_positive_row & is_named & (presence == 0)].unique()
            if len(conflicting_images):
                raise Refusal(
                    f"{path}: {name} is both present and absent for {format_names(conflicting_images, 3)}. If the rows "
                    "are different readers', name their column with --column reader=NAME to take the majority. "
                    "Otherwise remove the wrong rows."
                )
    return ParsedRows(labels, listed.is_normal & (presence == 1), listed.is_unlabeled, is_long=True)


def _prefers_binary_columns(path: Path, rows: pd.DataFrame, list_column: str, requested_keys: set[str]) -> bool:
    """Return whether the findings are in binary columns, although the table has a column of names.

    Raises:
        Refusal: The two disagree, and `requested_keys` selects neither.
    """
    columns_by_key = {
        normalize_finding_name(name): name
        for name in rows
        if is_finding_column(name) and _is_binary(rows[name]) and (rows[name] != "").any()
    }
    if not columns_by_key:
        return False
    cells = rows[list_column]
    keys_by_cell = {cell: list_candidate_keys(cell) for cell in cells.unique()}
    listed_keys = set().union(*keys_by_cell.values())
    conflicting_keys = set()
    for key in listed_keys & columns_by_key.keys():
        is_listed = cells.map({cell: key in keys for cell, keys in keys_by_cell.items()}).to_numpy(bool)
        labels = rows[columns_by_key[key]].str.casefold().map(BINARY_VALUES).to_numpy()
        if np.where(is_listed, labels == 0, labels == 1).any():
            conflicting_keys.add(key)

    if requested_keys & listed_keys:
        return bool(requested_keys & conflicting_keys)
    is_summary = listed_keys <= NORMAL_KEYS | ABNORMAL_KEYS and bool(listed_keys & ABNORMAL_KEYS)
    if requested_keys & columns_by_key.keys() or is_summary or not listed_keys:
        return True
    if conflicting_keys or (list_column == "label" and not columns_by_key.keys() <= listed_keys):
        binary_columns = list(columns_by_key.values())
        column_name = "label" if list_column == "label" else "NAME"
        raise Refusal(
            f"{path}: its findings could be the values of its `{list_column}` column "
            f"({format_names(cells.unique(), 3)}) or the columns {format_names(binary_columns)}, which disagree. "
            f"Choose with --column findings={column_name}, or with --findings {','.join(binary_columns[:3])}."
        )
    return False


def _is_binary(cells: pd.Series) -> bool:
    return all(cell.casefold() in BINARY_VALUES for cell in cells.unique())


def _parse_list_column(path: Path, cells: pd.Series, requested_keys: set[str]) -> ParsedRows:
    names_by_cell = split_findings(path, cells.unique(), requested_keys)
    # One entry for each name in each cell, indexed by its row.
    mentions = cells.reset_index(drop=True).map(names_by_cell).explode().dropna().astype(object)
    placeholders = mentions[mentions.map(str.casefold).isin(MISSING_VALUES)]
    if len(placeholders):
        raise Refusal(
            f"{path}, line {cells.index[placeholders.index[0]]}: the findings are {placeholders.iloc[0]!r}. "
            "Write No Finding if the image has none, or remove the row if they are not known."
        )
    keys = mentions.map({name: normalize_finding_name(name) for name in mentions.unique()})
    is_normal_mention = keys.isin(NORMAL_KEYS)
    mentions = mentions[~is_normal_mention]
    keys = keys[~is_normal_mention]
    if keys.nunique() > MAX_FINDING_COUNT:
        raise Refusal(
            f"{path}: it names {keys.nunique():,} findings, over the limit of {MAX_FINDING_COUNT}. "
            "If the column holds report text, turn that into findings with `hilum label`."
        )

    row_indices = np.arange(len(cells))
    labels = {}
    for _, spellings in mentions.groupby(keys.to_numpy()):
        labels[spellings.mode().iloc[0]] = np.isin(row_indices, spellings.index)
    is_unlabeled = find_unlabeled_in_list(cells, bool(is_normal_mention.any()))
    return ParsedRows(labels, ~np.isin(row_indices, mentions.index) & ~is_unlabeled, is_unlabeled)


def _parse_binary_columns(path: Path, rows: pd.DataFrame, requested_keys: set[str]) -> ParsedRows:
    labels: dict[str, np.ndarray] = {}
    non_binary_columns, metadata_columns, normal_columns = [], [], []
    for name, cells in rows.items():
        key = normalize_finding_name(name)
        if key in NORMAL_KEYS:
            normal_columns.append(name)
        elif not (is_finding_column(name) or name == "label" or key in requested_keys):
            if name not in COLUMN_ALIASES and is_metadata_column(name) and _is_binary(cells):
                metadata_columns.append(name)
        elif _is_binary(cells):
            if key in map(normalize_finding_name, labels):
                raise Refusal(f"{path}: two columns stand for {name!r}. Keep one of them.")
            labels[name] = cells.str.casefold().map(BINARY_VALUES).to_numpy()
        elif key in requested_keys or (not requested_keys and _is_mostly_binary(cells)):
            raise _invalid_cell_error(path, name, cells)
        else:
            non_binary_columns.append(name)
    if labels and not requested_keys:
        _log_ignored_columns(non_binary_columns, metadata_columns)
    normal_cells = rows[normal_columns]
    return ParsedRows(labels, find_normal_rows(normal_cells), find_unlabeled_in_columns(rows[[*labels]], normal_cells))


def _is_mostly_binary(cells: pd.Series) -> bool:
    folded_cells = cells.str.casefold()
    values = folded_cells.map(BINARY_VALUES)
    is_plausible = values.notna() | folded_cells.isin(MISSING_VALUES)  # R writes NA for every blank
    return bool(is_plausible.mean() >= _MIN_BINARY_CELL_FRACTION and (values == 1).any())


def _invalid_cell_error(path: Path, column: str, cells: pd.Series) -> Refusal:
    invalid_cells = cells[~cells.str.casefold().isin(BINARY_VALUES)]
    return Refusal(
        f"{path}, line {invalid_cells.index[0]}: {column} is {invalid_cells.iloc[0]!r}. Write 1, 0, -1 (uncertain) "
        "or nothing; or, if this column is not a finding, list those that are with --findings."
    )


def _log_ignored_columns(non_binary_columns: list[str], metadata_columns: list[str]) -> None:
    if non_binary_columns:
        logger.info(
            f"Not taken as findings, since they hold more than 1, 0, -1 and blank: {format_names(non_binary_columns)}."
        )
    if metadata_columns:
        logger.warning(
            "Not taken as findings, since their names describe the patient, the acquisition or the table: "
            f"{format_names(metadata_columns, 10)}. No row is left out for them. To learn one, list it in --findings."
        )
