"""Column roles, such as `image` and `patient`: finding them by name, and parsing their cells."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import pandas as pd

from hilum.io.tables import Table, normalize_name, read_table
from hilum.io.workbooks import SheetLine
from hilum.utils.errors import Refusal, format_names, unknown_name_error

_SPREADSHEET_ERRORS = {"#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!"}
MISSING_VALUES = {"", "na", "n/a", "nan", "none", "null", "unknown", "-", "?", *_SPREADSHEET_ERRORS}
_TOTAL_NAMES = {"total", "totals", "sum", "grandtotal"}
_READER_NAMES = ("reader", "radiologist", "pathologist", "annotator", "rater", "observer", "grader", "labeler")
_MAX_NUMBER_LENGTH = 100
_MAX_MAGNITUDE = 1e9
# The recognized column names for each role, in order of preference.
COLUMN_ALIASES = {
    "image": ["image", "image path", "file path", "path", "file", "file name", "image file", "image name",
              "image index", "image id"],
    "patient": ["patient", "patient id", "subject", "subject id", "mrn"],
    "split": ["split", "set", "subset", "partition"],
    "findings": ["findings", "finding labels", "finding label", "finding", "class name"],
    "reader": [*(name + suffix for name in _READER_NAMES for suffix in ("", " id", " name")), "rad id", "labeller"],
    "label": ["label", "labels"],
    "mask": ["mask", "mask path", "annotation", "annotations", "outlines"],
    "mpp": ["mpp", "microns per pixel"],
    "sex": ["sex", "gender", "patient sex", "patient gender"],
    "age": ["age", "patient age"],
    "view": ["view", "view position", "AP/PA"],
    "study": [],  # recognized by `--level study` alone, so that no column is renamed otherwise
    "x": ["x"],
    "y": ["y"],
    "width": ["width"],
    "height": ["height"],
}  # fmt: skip


def find_roles(path: Path, columns: list[str], overrides: Mapping[str, str]) -> dict[str, str]:
    """Return the column for each role that the table has.

    Args:
        path: The table, for error messages.
        columns: Its column names.
        overrides: The user's column name for some roles. The other roles are matched by COLUMN_ALIASES.

    Raises:
        Refusal: An override names an unknown role or column.
    """
    columns_by_key = {normalize_name(column): column for column in reversed(columns)}
    roles = {}
    for role, name in overrides.items():
        if role not in COLUMN_ALIASES:
            raise unknown_name_error("column role", role, COLUMN_ALIASES)
        if name not in columns and normalize_name(name) not in columns_by_key:
            raise Refusal(f"{path}: no column is named {name!r}. Its columns are {format_names(columns, 20)}.")
        roles[role] = name if name in columns else columns_by_key[normalize_name(name)]
    for role, aliases in COLUMN_ALIASES.items():
        matches = [columns_by_key[key] for key in map(normalize_name, aliases) if key in columns_by_key]
        unassigned_matches = [column for column in matches if column not in roles.values()]
        if role not in roles and unassigned_matches:
            roles[role] = unassigned_matches[0]
    return roles


def read_rows(
    path: Path, overrides: Mapping[str, str], encoding: str | None, sheet: str | None = None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Read a table of images as text, indexed by line number, and apply `assign_roles`."""
    expected_names = [*chain.from_iterable(COLUMN_ALIASES.values()), *overrides.values()]
    table = read_table(path, expected_names, encoding, sheet)
    return assign_roles(path, to_frame(table), overrides)


def to_frame(table: Table) -> pd.DataFrame:
    """Return the cells of `table`, indexed by line."""
    cells = dict(table.rows)
    lines = list(cells)
    index = pd.Index(lines, dtype=object if lines and isinstance(lines[0], SheetLine) else int)
    return pd.DataFrame(list(cells.values()), index=index, columns=table.columns, dtype=object)


def assign_roles(path: Path, rows: pd.DataFrame, overrides: Mapping[str, str]) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return `rows` with each recognized column renamed to its role, and the original name for each role."""
    roles = find_roles(path, list(rows.columns), overrides)
    if "image" not in roles:
        raise Refusal(
            f"{path}: there is no `image` column among {format_names(rows.columns, 12)}. "
            "Rename the column of file paths, or name it with --column image=NAME."
        )
    if len(rows) and normalize_name(rows[roles["image"]].iloc[-1]) in _TOTAL_NAMES:
        rows = rows.iloc[:-1]  # its sums would make each finding look like a column of numbers
    if not len(rows):
        raise Refusal(f"{path}: the table has a header and no rows. Add one row for each image.")
    displaced = [column for column in rows.columns if column in roles and column not in roles.values()]
    renamed = rows.drop(columns=displaced).rename(columns={name: role for role, name in roles.items()})
    return renamed.assign(**{role: rows[name] for role, name in roles.items() if role not in renamed}), roles


def parse_numbers(path: Path, rows: pd.DataFrame, columns: list[str], is_below_thousand: bool = False) -> pd.DataFrame:
    """Parse numbers that have a decimal point or a decimal comma. A blank cell becomes NaN.

    Args:
        path: The table, for error messages.
        rows: Its rows, as text.
        columns: The columns to parse.
        is_below_thousand: Whether the values are always below 1000, so that `1,200` has no thousands separator.

    Raises:
        Refusal: A cell is not a number, or is ambiguous.
    """
    text = rows[columns]
    cells = text.stack().astype(str).str.normalize("NFKC")
    cells = cells.str.replace(r"(?<=\d) (?=\d{3}\b)", "", regex=True)  # a space as thousands separator
    values = pd.to_numeric(cells.str.replace(",", ".").str[:_MAX_NUMBER_LENGTH], errors="coerce").astype(float)
    is_invalid = ~(values.abs() < _MAX_MAGNITUDE) & (cells != "")
    if not is_below_thousand:
        is_invalid |= _find_ambiguous_numbers(cells)
    if is_invalid.any():
        line, column = is_invalid.idxmax()
        raise Refusal(f"{path}, line {line}: {column} is {cells[line, column]!r}. Write a number such as 1024.5.")
    return pd.DataFrame(values.to_numpy().reshape(text.shape), text.index, text.columns)


def _find_ambiguous_numbers(cells: pd.Series) -> pd.Series:
    """Return which cells, such as `1.200`, may have either a decimal separator or a thousands separator.

    A separator is decimal if another cell can only use it so, or if it is a point that every cell has.
    """
    may_be_grouped = cells.str.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}")
    is_ambiguous = pd.Series(False, cells.index)
    for separator in ".,":
        has_separator = cells.str.contains(separator, regex=False)
        is_decimal = (has_separator & ~may_be_grouped).any() or (separator == "." and has_separator[cells != ""].all())
        if not is_decimal:
            is_ambiguous |= may_be_grouped & has_separator
    return is_ambiguous
