"""Giving each OCT series of a Heidelberg .e2e file a row of its own."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

from hilum.io.image_source import ImageSource
from hilum.io.series import SeriesFilter, expand_series, is_e2e_source
from hilum.io.tables import normalize_name
from hilum.utils.errors import Refusal, format_names

_EYE_COLUMN_KEYS = ("laterality", "eye")
_SERIES_COLUMN_KEYS = ("e2eseries",)
_LATERALITIES = {**dict.fromkeys(["od", "r", "right"], "OD"), **dict.fromkeys(["os", "l", "left"], "OS")}


class _RepeatedLine(int):
    """The unique index of a further row from one line of the table. Messages show that line."""

    text = ""

    def __str__(self) -> str:
        return self.text


def expand_series_rows(rows: pd.DataFrame, sources: list[ImageSource]) -> tuple[pd.DataFrame, list[ImageSource]]:
    """Repeat the row of an .e2e file for each series that its `e2e_series` and `laterality` cells accept."""
    if not any(map(is_e2e_source, sources)):
        return rows, sources
    cells = zip(_get_cells(rows, _SERIES_COLUMN_KEYS), _get_cells(rows, _EYE_COLUMN_KEYS), strict=True)
    filters = [SeriesFilter(number.removesuffix(".0"), _LATERALITIES.get(eye.casefold(), "")) for number, eye in cells]
    groups = expand_series(sources, filters)
    expanded_sources = [source for group in groups for source in group]

    unused_indices = count(max(rows.index) + 1)
    lines: list[int] = []
    for line, group in zip(rows.index, groups, strict=True):
        lines.append(line)
        for _ in group[1:]:
            lines.append(repeated_line := _RepeatedLine(next(unused_indices)))
            repeated_line.text = str(line)
    row_indices = np.repeat(np.arange(len(rows)), [len(group) for group in groups])
    expanded_rows = rows.iloc[row_indices].set_axis(pd.Index(lines, dtype=object))
    names = pd.Series([source.name for source in expanded_sources], expanded_rows.index, dtype=object)
    return expanded_rows.assign(image=names), expanded_sources


def validate_labeled_eyes(path: Path, sources: Sequence[ImageSource], is_positive: np.ndarray) -> None:
    """Refuse a row whose positive label may be of either eye. `is_positive` is (N,), one per source."""
    eyes_by_row: dict[tuple[str, int | None], set[object]] = defaultdict(set)
    for source, has_positive_label in zip(sources, is_positive, strict=False):
        if source.series and has_positive_label:
            eyes_by_row[str(source.content), source.row].add(source.laterality or source.series)
    names = dict.fromkeys(name for (name, _), eyes in eyes_by_row.items() if len(eyes) > 1)
    if names:
        raise Refusal(
            f"{path}: the label of {format_names(names, 3)} may be of either eye, since the file has several series. "
            "Use a table with one row per eye and a `laterality` column of OD or OS, or an `e2e_series` column."
        )


def _get_cells(rows: pd.DataFrame, column_keys: Sequence[str]) -> list[str]:
    names = [name for key in column_keys for name in rows if normalize_name(name) == key]
    return rows[names[0]].tolist() if names else [""] * len(rows)
