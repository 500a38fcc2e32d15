"""Keeping patient ids, file names and paths out of the subgroup names of metrics.json and report.html."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from hilum.data.audit import AuditedCohort
from hilum.data.subgroups import Subgroups

_IDENTIFIER_COLUMNS = ("patient", "image", "mask", "outlines")
_UNKNOWN_GROUP = "unknown"
# The values that identify nobody, even if only one patient has them.
_STANDARD_VALUE_PATTERNS = {
    "sex": re.compile(r"[FMOUX]|other|\d", re.IGNORECASE),
    "age": re.compile(r"under \d\d|\d\d to \d\d|\d\d and over"),
    "view": re.compile(r"(AP|PA|[LR]L|[LR][AP]O|CC|MLO|LAT|lateral|frontal)( (supine|erect))?", re.IGNORECASE),
}
_IDENTIFIER_NAME_PATTERN = re.compile(r"patient|subject|mrn|accession|number|(?<![a-z])(no|nr|num|id)(?![a-z])|#")
_LONG_INTEGER_PATTERN = r"\d{5,}(\.0+)?"
_QUARTILE_NAME_PATTERN = re.compile(r"\(\S+, \S+\]")
_ABSOLUTE_PATH_PATTERN = re.compile(r"(?:[A-Za-z]:)?[/\\].*[/\\]")
_FILE_NAME_PATTERN = re.compile(
    r"\.(dcm|png|jpe?g|tiff?|bmp|svs|ndpi|mrxs|vol|e2e|geojson|xml|txt|pdf|csv|xlsx)$", re.IGNORECASE
)


def find_identifying_subgroups(data: AuditedCohort, subgroups: Subgroups) -> dict[str, set[int]]:
    """Return, for each column, the indices of the subgroups whose names may hold a patient id, file name or path.

    A column is identifying as a whole, except for sex, age and view, which keep their standard values. An id gets
    into one of those when the cells of a row are shifted.
    """
    image_directories = {name.replace("\\", "/").rpartition("/")[0] for name in data.cohort.rows["image"]}
    indices_by_column = {}
    for column, masks in subgroups.items():
        standard_pattern = _STANDARD_VALUE_PATTERNS.get(column)
        candidate_masks = {
            value: mask
            for value, mask in masks.items()
            if value != _UNKNOWN_GROUP and not (standard_pattern and standard_pattern.fullmatch(value))
        }
        has_paths = any(_is_path(value, image_directories) for value in candidate_masks)
        identifying_values: Collection[str] = ()
        if column in _IDENTIFIER_COLUMNS or has_paths or _holds_ids(data, column, candidate_masks):
            identifying_values = candidate_masks if standard_pattern else masks
        elif standard_pattern:
            identifying_values = _list_single_patient_values(data, candidate_masks)
        indices_by_column[column] = {index for index, value in enumerate(masks) if value in identifying_values}
    return indices_by_column


def pseudonymize_subgroups(
    metrics: Mapping[str, Any], indices_by_column: Mapping[str, Collection[int]]
) -> dict[str, Any]:
    """Return `metrics` with the subgroups at those indices named by their position: `group 1`, `group 2`, ..."""
    subgroup_metrics = {}
    for column, metrics_by_value in metrics["by"].items():
        indices = indices_by_column[column]
        subgroup_metrics[column] = {
            f"group {index + 1}" if index in indices else value: value_metrics
            for index, (value, value_metrics) in enumerate(metrics_by_value.items())
        }
    return {**metrics, "by": subgroup_metrics}


def shorten_absolute_paths(subgroups: Subgroups) -> Subgroups:
    """Return `subgroups` with each name that is an absolute path reduced to a number and its last component."""
    shortened: dict[str, dict[str, np.ndarray]] = {}
    for column, masks in subgroups.items():
        shortened[column] = {}
        for number, (value, mask) in enumerate(masks.items(), 1):
            directory_match = _ABSOLUTE_PATH_PATTERN.match(value)
            name = f"{number}: {value[directory_match.end() :]}" if directory_match else value
            shortened[column][name] = mask
    return shortened


def _holds_ids(data: AuditedCohort, column: str, masks: Mapping[str, np.ndarray]) -> bool:
    """Recognize ids under any column name, such as accession numbers: most of the values have one patient."""
    if not masks:
        return False
    if all(map(_QUARTILE_NAME_PATTERN.fullmatch, masks)):  # the bounds of a quartile can be actual values
        return _holds_numeric_ids(data, column)
    return len(_list_single_patient_values(data, masks)) > len(masks) / 2


def _list_single_patient_values(data: AuditedCohort, masks: Mapping[str, np.ndarray]) -> list[str]:
    return [value for value, mask in masks.items() if len(np.unique(data.patients[mask])) == 1]


def _holds_numeric_ids(data: AuditedCohort, column: str) -> bool:
    cells = data.cohort.rows[column]
    if column in _STANDARD_VALUE_PATTERNS or _IDENTIFIER_NAME_PATTERN.search(column.casefold()):
        return True
    if (cells == data.cohort.rows["patient"]).all():
        return True
    is_long_integer = cells.str.fullmatch(_LONG_INTEGER_PATTERN).to_numpy(bool)
    patient_counts = pd.Series(data.patients[is_long_integer]).groupby(cells.to_numpy()[is_long_integer]).nunique()
    return bool((patient_counts == 1).sum() > cells.nunique() / 2)


def _is_path(value: str, image_directories: Collection[str]) -> bool:
    normalized = value.replace("\\", "/").rstrip("/")
    is_image_directory = "/" in normalized and normalized in image_directories
    return is_image_directory or bool(_ABSOLUTE_PATH_PATTERN.match(value) or _FILE_NAME_PATTERN.search(value))
