"""Tolerant access to the DICOM attributes that the pixel pipeline uses."""

import math
from typing import Any

from pydicom import Dataset
from pydicom.datadict import keyword_dict

from hilum.utils.read_errors import is_program_error


def get_optional(dataset: Dataset, keyword: str) -> Any:
    """Return an optional attribute's value, or None if it is absent or pydicom cannot convert it."""
    tag = keyword_dict[keyword]
    if tag not in dataset.keys():  # noqa: SIM118  # much faster than `in dataset`
        return None
    try:
        return dataset[tag].value
    except Exception as error:
        if is_program_error(error):
            raise
        return None


def get_values(dataset: Dataset, keyword: str) -> list[Any]:
    """Return an optional attribute's values as a list, whatever its multiplicity."""
    value = get_optional(dataset, keyword)
    if isinstance(value, str | bytes):
        return [value] if value else []
    if value is None:
        return []
    return list(value) if hasattr(value, "__iter__") else [value]


def get_numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Return an attribute's values; none if any of them is not a finite number."""
    try:
        numbers = [float(value) for value in get_values(dataset, keyword)]
    except (TypeError, ValueError):
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def get_number(dataset: Dataset, keyword: str) -> float | None:
    """Return an attribute's first value, or None if it is absent or malformed."""
    numbers = get_numbers(dataset, keyword)
    return numbers[0] if numbers else None


def get_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of an optional sequence."""
    return [item for item in get_values(dataset, keyword) if isinstance(item, Dataset)]


def find_frame_attributes(dataset: Dataset, frame_index: int, keyword: str) -> Dataset:
    """Return the item of the functional group `keyword` that applies to a frame, or else `dataset` itself."""
    for groups_keyword, index in (
        ("PerFrameFunctionalGroupsSequence", frame_index),
        ("SharedFunctionalGroupsSequence", 0),
    ):
        groups = get_optional(dataset, groups_keyword)
        group = groups[index] if hasattr(groups, "__len__") and len(groups) > index else None
        if isinstance(group, Dataset) and (items := get_items(group, keyword)):
            return items[0]
    return dataset
