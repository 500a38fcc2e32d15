"""Reading a caller's DataFrame as if it were a table file. This module imports pandas only for type checking."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

from hilum.io.tables import Table, read_table
from hilum.utils.errors import Refusal, format_names
from hilum.utils.hashing import compute_hash, hash_file

if TYPE_CHECKING:
    import pandas as pd

TableSource: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"

DATAFRAME_PATH = Path("DataFrame")  # names a DataFrame in messages; its parent is the working directory


def is_dataframe(value: object) -> TypeGuard[pd.DataFrame]:
    """Return whether `value` is a DataFrame, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def get_source_path(source: TableSource) -> Path:
    """Return the path of `source`, or `DATAFRAME_PATH`."""
    return DATAFRAME_PATH if is_dataframe(source) else Path(source)


def read_source(source: TableSource, expected: Collection[str], encoding: str | None = None) -> Table:
    """Open a table file or a DataFrame. The other arguments are those of `read_table`."""
    return convert_frame(source) if is_dataframe(source) else read_table(Path(source), expected, encoding)


def hash_source(source: TableSource) -> str:
    """Return a digest of a table file's bytes, or of a DataFrame's column names and cells."""
    if not is_dataframe(source):
        return hash_file(Path(source))
    table = convert_frame(source)
    return compute_hash(table.columns, list(table.rows))


def convert_frame(frame: pd.DataFrame) -> Table:
    """Convert the cells to text, with rows numbered from 1. A named index becomes a column.

    Raises:
        Refusal: Two columns have the same name.
    """
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [str(name).strip() for name in frame.columns]
    repeated_names = [name for name in dict.fromkeys(columns) if columns.count(name) > 1]
    if repeated_names:
        raise Refusal(
            f"The DataFrame has more than one column named {format_names(repeated_names)}. "
            "Rename or remove the extra ones."
        )
    values = frame.astype(object).where(frame.notna(), "").to_numpy(object)
    return Table(DATAFRAME_PATH, columns, enumerate(([_format_value(value) for value in row] for row in values), 1))


def _format_value(value: object) -> str:
    if isinstance(value, float):
        # Exactly three decimals could be mistaken for a thousands separator.
        return str(int(value)) if value.is_integer() else re.sub(r"\.\d{3}$", r"\g<0>0", str(value))
    return str(value).strip()
