"""Reading each image's findings from a cohort's table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from hilum.data.cohort import Cohort
from hilum.data.options import DatasetOptions
from hilum.data.rectangles import validate_rectangles
from hilum.data.repeated_rows import combine_answers
from hilum.data.targets import Targets
from hilum.tasks.common.image_target_reader import ImageTargetReader
from hilum.tasks.findings.names import normalize_finding_name
from hilum.tasks.findings.table_layouts import ParsedRows, parse_rows
from hilum.tasks.findings.true_boxes import load_box_table
from hilum.utils.errors import Refusal, format_names, unknown_name_error


@dataclass(frozen=True)
class FindingTargets(Targets):
    """The findings of N images."""

    is_unlabeled: np.ndarray  # (N,) the row is blank, in a table that marks its normal images

    def find_unlabeled_rows(self) -> np.ndarray:
        return self.is_unlabeled


class FindingsTargetReader(ImageTargetReader[FindingTargets]):
    """Reads findings from a column of names, or from a binary column for each."""

    def read_targets(self, cohort: Cohort, class_names: Sequence[str] | None = None) -> FindingTargets:
        return read_targets(cohort, self.options, class_names)

    def validate_files(self, cohort: Cohort) -> None:
        load_box_table(cohort, self.options.encoding)


def read_targets(cohort: Cohort, options: DatasetOptions, class_names: Sequence[str] | None = None) -> FindingTargets:
    """Return each image's findings.

    Args:
        cohort: The table.
        options: `findings` selects among the table's findings, and `columns` can name their column.
        class_names: The findings of a trained model. One that the table never names is unknown in every row, unless
            all the table's images are normal.

    Raises:
        Refusal: The table has no findings, or they are ambiguous.
    """
    selected_names = [options.findings] if isinstance(options.findings, str) else options.findings
    rows = cohort.rows if cohort.annotations is None else cohort.annotations
    requested_keys = {normalize_finding_name(name) for name in [*selected_names, *(class_names or [])]}
    parsed = parse_rows(cohort.path, rows, options.columns, requested_keys)
    if not parsed.labels and class_names and parsed.is_normal.any():
        parsed = parsed._replace(labels=dict.fromkeys(class_names, np.where(parsed.is_normal, 0, -1)))
    if not parsed.labels:
        raise Refusal(
            f"{cohort.path}: no row has a finding. Add a `findings` column of names joined by |, or a column of "
            f"1, 0, -1 or blank for each finding, or name the column with --column findings=NAME or --findings A,B,C. "
            f"Its columns are {format_names(rows, 12)}."
        )

    names = _resolve_names(cohort.path, list(parsed.labels), selected_names, class_names)
    labels_by_key = {normalize_finding_name(name): labels for name, labels in parsed.labels.items()}
    unknown_labels = np.full(len(rows), -1)
    columns = [labels_by_key.get(normalize_finding_name(name), unknown_labels) for name in names]
    values = np.column_stack(columns).astype(np.int8)
    is_unlabeled = parsed.is_unlabeled
    values[is_unlabeled] = -1
    if cohort.annotations is not None:
        _validate_agreement(cohort.path, rows, parsed)
        values, is_unlabeled = _combine_rows(cohort, values, is_unlabeled)
    targets = FindingTargets(names, values, is_unlabeled)
    validate_rectangles(cohort, targets)
    return targets


def _resolve_names(
    path: Path, table_names: list[str], selected_names: Sequence[str], class_names: Sequence[str] | None
) -> list[str]:
    """Return the model's findings, or else the selected ones as the table spells them, or else all of the table's."""
    names_by_key = {normalize_finding_name(name): name for name in table_names}
    for name in selected_names:
        if normalize_finding_name(name) not in names_by_key:
            raise unknown_name_error("finding", name, table_names)
    if not class_names:
        return list(dict.fromkeys(names_by_key[normalize_finding_name(name)] for name in selected_names or table_names))
    if not any(normalize_finding_name(name) in names_by_key for name in class_names):
        raise Refusal(
            f"{path}: its findings ({format_names(table_names)}) are none of the model's. "
            f"Name them {format_names(class_names)}."
        )
    return list(class_names)


def _validate_agreement(path: Path, annotations: pd.DataFrame, parsed: ParsedRows) -> None:
    """Raise `Refusal` if one row of an image has a finding and another has none, and no column tells readers apart."""
    if "reader" in annotations:
        return
    values = np.column_stack(list(parsed.labels.values()))
    is_positive = (values == 1).any(axis=1)
    is_negative = parsed.is_normal if parsed.is_long else ~values.any(axis=1) & ~parsed.is_unlabeled
    has_positive_row = annotations.index.isin(annotations.index[is_positive])
    conflicting_images = annotations["image"][is_negative & has_positive_row].unique()
    if len(conflicting_images):
        raise Refusal(
            f"{path}: some rows of {format_names(conflicting_images, 3)} have a finding and others have none. If the "
            "rows are different readers', name their column with --column reader=NAME to take the majority. "
            "Otherwise remove the wrong rows."
        )


def _combine_rows(cohort: Cohort, values: np.ndarray, is_unlabeled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, K) labels and (N,) unlabeled mask of the images, from those of the M `cohort.annotations`."""
    assert cohort.annotations is not None
    image_indices = cohort.rows.index.get_indexer(cohort.annotations.index)
    is_used = ~is_unlabeled & (image_indices >= 0)
    is_labeled = np.isin(np.arange(len(cohort.rows)), image_indices[is_used])
    combined = np.full((len(cohort.rows), values.shape[1]), -1, np.int8)
    combined[is_labeled] = combine_answers(values[is_used], cohort.annotations.set_axis(image_indices)[is_used])
    return combined, ~is_labeled
