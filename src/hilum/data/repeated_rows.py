"""Tables with several rows for one image: one for each finding, box or reader."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from hilum.io.patient_ids import normalize_patient_id
from hilum.io.tables import normalize_name

# Rows that differ in these columns stay apart, so that `validate_no_leaks` can refuse a leak between them.
_KEY_COLUMNS = ("patient", "split", "mask", "mpp")


def find_first_rows(rows: pd.DataFrame, image_keys: Sequence[Hashable]) -> np.ndarray:
    """Return (N,) the index of the first row of each row's image.

    Args:
        rows: N rows of text, with known columns under their roles' names.
        image_keys: (N,) equal for rows of the same file and rectangle.
    """
    if len(set(image_keys)) == len(rows):
        return np.arange(len(rows))
    image_indices = pd.factorize(pd.Series(image_keys, dtype=object))[0]
    keys = [image_indices]
    for name in _KEY_COLUMNS:
        if name not in rows:
            continue
        cells = rows[name].map(normalize_patient_id) if name == "patient" else rows[name]
        first_cells = cells.mask(cells == "").groupby(image_indices).transform("first").fillna("")
        keys.append(np.where(cells == "", first_cells, cells))
    return pd.Series(np.arange(len(rows))).groupby(keys).transform("min").to_numpy()


def merge_rows(rows: pd.DataFrame, first_indices: np.ndarray) -> pd.DataFrame:
    """Return one row for each distinct value of the (N,) `first_indices`, indexed like that first row.

    A column takes the value that most readers give. Where there is none, it joins the different values with `|`.
    """
    unique_indices = np.unique(first_indices)
    table = rows.to_numpy(object)
    merged = table[unique_indices]
    readers = _get_reader_ids(rows)
    key_column_mask = rows.columns.isin(["image", *_KEY_COLUMNS])
    for first_index, member_indices in pd.Series(first_indices).groupby(first_indices).indices.items():
        if len(member_indices) > 1:
            merged[np.searchsorted(unique_indices, first_index)] = [
                _get_first_nonblank(cells) if is_key else _merge_cells(cells, readers[member_indices])
                for cells, is_key in zip(table[member_indices].T, key_column_mask, strict=True)
            ]
    return pd.DataFrame(merged, rows.index[unique_indices], rows.columns, dtype=object)


def _get_reader_ids(rows: pd.DataFrame) -> np.ndarray:
    """Return each row's normalized reader. Without a `reader` column, all rows have the same one."""
    return rows["reader"].map(normalize_name).to_numpy() if "reader" in rows else np.zeros(len(rows))


def _get_first_nonblank(cells: np.ndarray) -> str:
    return next(filter(None, cells), "")


def _merge_cells(cells: np.ndarray, readers: np.ndarray) -> str:
    spellings = {cell.casefold(): cell for cell in cells if cell}
    if len(spellings) < 2:
        return _get_first_nonblank(cells)
    votes = {(reader, cell.casefold()) for reader, cell in zip(readers, cells, strict=True) if cell}
    reader_count = len({reader for reader, _ in votes})
    vote_counts = Counter(value for _, value in votes)
    majority = [spelling for value, spelling in spellings.items() if vote_counts[value] > reader_count / 2]
    return "|".join(majority or spellings.values())


def combine_answers(labels: np.ndarray, annotations: pd.DataFrame) -> np.ndarray:
    """Return the (N, K) labels of N images from those of their M rows.

    A reader's label is the union of that reader's rows, and an image's label is the readers' majority. A tie is -1.

    Args:
        labels: (M, K) 1, 0 or -1 (uncertain).
        annotations: The M rows, whose index is that of their image.
    """
    image_indices = annotations.index.to_numpy()
    readers = _get_reader_ids(annotations)
    # In the order absent, uncertain, present, the union is the maximum and the majority is the median.
    levels = pd.DataFrame(np.select([labels == 1, labels == 0], [2, 0], 1))
    medians = levels.groupby([image_indices, readers]).max().groupby(level=0).median().to_numpy()
    return np.select([medians > 1, medians < 1], [1, 0], -1).astype(np.int8)
