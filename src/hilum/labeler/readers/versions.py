"""The order of a report's versions, from their version numbers or dates."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_TIMESTAMP = re.compile(
    r"(\d{4})[-/]?(\d\d)[-/]?(\d\d)(?:[T ]?(\d\d?):?(\d\d)?:?(\d\d)?)?(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?"
)
_NUMBER = re.compile(r"\d+(\.\d+)?")


def sort_versions(versions: Sequence[str]) -> list[int]:
    """Return the indices of `versions`, oldest first.

    The input order is kept if a version is missing or cannot be parsed, or if the order depends on whether the day
    or the month is written first.
    """
    indices = range(len(versions))
    if len(set(versions)) < 2 or not all(versions):
        return list(indices)
    orders = {tuple(sorted(indices, key=keys.__getitem__)) for keys in _parse_versions(versions)}
    return list(orders.pop() if len(orders) == 1 else indices)


def _parse_versions(versions: Sequence[str]) -> list[list[Any]]:
    """Return the sort keys of `versions`, once for each valid interpretation."""
    timestamps = list(filter(None, map(_TIMESTAMP.fullmatch, versions)))
    if len(timestamps) == len(versions):  # ISO 8601, HL7 or DICOM
        return [[tuple(map(int, match.groups("0"))) for match in timestamps]]
    if all(map(_NUMBER.fullmatch, versions)):
        return [[float(version) for version in versions]]

    import pandas as pd

    interpretations = []
    for day_first in (False, True):
        with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
            interpretations.append(list(pd.to_datetime(versions, dayfirst=day_first, utc=True)))
    return interpretations
