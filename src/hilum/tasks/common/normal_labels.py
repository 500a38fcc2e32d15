"""The labels that mean "normal", and the rule that tells a blank normal row from an unlabeled one.

A blank row is normal only if its table has no other way to state that.
"""

import numpy as np
import pandas as pd

from hilum.io.tables import BINARY_VALUES

# As `normalize_name` spells them.
NORMAL_KEYS = frozenset({
    "normal", "nofinding", "nofindings", "none", "healthy", "negative", "unremarkable", "nad", "noabnormality",
    "noabnormalities", "noacutefinding", "noacutefindings",
})  # fmt: skip
_MIN_COMPLETE_ROW_FRACTION = 0.5  # of the non-blank rows, in a table that writes 0 for an absent finding


def find_normal_rows(normal_cells: pd.DataFrame) -> np.ndarray:
    """Return (N,) whether each row has a 1 in any of these columns, such as `No Finding`."""
    is_marked = normal_cells.map(lambda cell: BINARY_VALUES.get(cell.casefold()) == 1)
    return is_marked.to_numpy(bool).any(axis=1)


def find_unlabeled_in_list(cells: pd.Series, has_normal_label: bool) -> np.ndarray:
    """Return (N,) whether each row is unlabeled, in a table with one column of finding names.

    Args:
        cells: That column.
        has_normal_label: Whether any of its cells names a normal label.
    """
    return (cells == "").to_numpy(bool) & has_normal_label


def find_unlabeled_in_columns(finding_cells: pd.DataFrame, normal_cells: pd.DataFrame) -> np.ndarray:
    """Return (N,) whether each row is unlabeled, in a table with one column per finding.

    Args:
        finding_cells: The findings' columns of 1, 0, -1 or blank.
        normal_cells: The columns that mark a normal image. There may be none.
    """
    is_blank = finding_cells.to_numpy() == ""
    is_blank_row = is_blank.all(axis=1) & (normal_cells.to_numpy() == "").all(axis=1)
    if is_blank_row.any() and (find_normal_rows(normal_cells).any() or _writes_zeros(finding_cells[~is_blank_row])):
        return is_blank_row
    return np.zeros(len(is_blank_row), bool)


def _writes_zeros(finding_cells: pd.DataFrame) -> bool:
    """Return whether most of these non-blank rows state each of several findings, with 0 for an absent one."""
    cells = finding_cells.to_numpy()
    if cells.shape[1] < 2:
        return False
    complete_rows = cells[(cells != "").all(axis=1)]
    has_zero = any(BINARY_VALUES.get(cell.casefold()) == 0 for cell in set(complete_rows.flat))
    return has_zero and len(complete_rows) > _MIN_COMPLETE_ROW_FRACTION * len(cells)
