"""Removing the leak where a few altered copies of images cross a table's splits.

Large public datasets hold some such copies under different patient ids. Refusing them would make their published
splits unusable. Many copies, or an unaltered one, indicate an error in the table, and are refused.
"""

import numpy as np
import pandas as pd

from hilum.data.audit import AuditedCohort
from hilum.data.duplicates import find_duplicates
from hilum.data.notes import PrivateNote
from hilum.data.splits import SPLITS
from hilum.utils.errors import format_count, format_names

MAX_COPIED_FRACTION = 0.01  # of the held-out images


def drop_rare_copies(data: AuditedCohort) -> tuple[AuditedCohort, list[str]]:
    """Leave out the training patients who have an altered copy of a held-out image, if such images are rare.

    Returns:
        The remaining rows and a note, or else `data` itself and no note.
    """
    if "split" not in data.cohort.rows:
        return data, []
    ranks = pd.Series(data.splits).map(SPLITS.index)

    def find_outranked_rows(keys: np.ndarray) -> np.ndarray:
        """Return (N,) whether a row with the same key is in a later split."""
        return np.asarray(ranks < ranks.groupby(keys).transform("max"))

    is_copy = find_outranked_rows(data.duplicate_ids)
    copied_ids = np.unique(data.duplicate_ids[is_copy])
    held_out_count = (ranks > 0).sum()
    if not 0 < len(copied_ids) < MAX_COPIED_FRACTION * held_out_count:
        return data, []
    unaltered_ids = find_duplicates(data.metadata["identity"], include_altered=False)
    if find_outranked_rows(unaltered_ids).any() or find_outranked_rows(data.patients).any():
        return data, []

    dropped_patients = np.unique(data.patients[is_copy])
    is_dropped = np.isin(data.patients, dropped_patients)
    summary = (
        f"Left out {format_count(int(is_dropped.sum()), 'image')} of {format_count(len(dropped_patients), 'patient')}"
        " whose images include a mirrored, rotated, inverted, padded or cropped copy of a held-out image"
    )
    names = data.cohort.rows["image"]
    copy_names = [" = ".join(names[data.duplicate_ids == duplicate_id]) for duplicate_id in copied_ids]
    return data.select_rows(~is_dropped), [PrivateNote(f"{summary}: {format_names(copy_names)}.", f"{summary}.")]
