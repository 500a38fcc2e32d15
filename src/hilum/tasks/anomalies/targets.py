"""Reading which rows of a cohort are healthy, the diseases of the others, and the paths of their lesion masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from hilum.data.audit import AuditedCohort
from hilum.data.cohort import Cohort
from hilum.data.columns import COLUMN_ALIASES, MISSING_VALUES
from hilum.data.image_index import ImageInspector
from hilum.data.rectangles import validate_rectangles
from hilum.data.targets import Targets
from hilum.io.tables import BINARY_VALUES, normalize_name
from hilum.outputs.display_result import ANOMALOUS
from hilum.tasks.anomalies.volume_inspector import VolumeInspector
from hilum.tasks.base import TargetReader
from hilum.tasks.common.class_counts import (
    MIN_PATIENTS_BY_SPLIT,
    MIN_SCORED_PATIENTS,
    count_by_split,
    count_minority_patients,
    validate_patient_counts,
)
from hilum.tasks.common.normal_labels import (
    NORMAL_KEYS,
    find_normal_rows,
    find_unlabeled_in_columns,
    find_unlabeled_in_list,
)
from hilum.utils.errors import Refusal, format_names

HEALTHY, DISEASED, UNLABELED = 0, 1, -1  # the values of `AnomalyTargets.statuses`
HEALTHY_LABELS = ("normal", "healthy", "control", "negative", "No Finding", "0")  # those that messages name
_AMBIGUOUS_KEYS = NORMAL_KEYS & MISSING_VALUES  # "None" is an empty list of findings, but a missing label
_LABEL_COLUMNS = ("label", "diagnosis", "disease", "class")
_CLASS_NAME_PREFIX = "not "  # a model stores its --normal-label in the name of its one class


@dataclass(frozen=True)
class AnomalyTargets(Targets):
    """The labels of N rows. `values` has one column, which holds `statuses`.

    Attributes:
        labels: (N,) labels as the table spells them, with several diseases joined by `|`.
        mask_paths: (N,) paths of the lesion masks, or "" for a row without one.
        has_label_column: If false, every row was assumed to be healthy.
    """

    labels: np.ndarray
    mask_paths: np.ndarray
    has_label_column: bool

    @property
    def statuses(self) -> np.ndarray:
        """(N,) HEALTHY, DISEASED or UNLABELED."""
        return self.values[:, 0]

    def group_by_disease(self) -> dict[str, np.ndarray]:
        """Return an (N,) row mask for each disease that the labels name, the most frequent first."""
        diseased_labels = pd.Series(self.labels)[self.statuses == DISEASED].astype(str)
        mentions = diseased_labels.str.split("|").explode().str.strip()
        groups = [group for _, group in mentions.groupby(mentions.map(_normalize_label))]
        groups.sort(key=len, reverse=True)
        row_indices = np.arange(len(self.labels))
        return {group.iloc[0]: np.isin(row_indices, group.index) for group in groups}


class AnomalyTargetReader(TargetReader[AnomalyTargets]):
    """Reads the label column, or the column that stands in for it, and the `mask` column."""

    def read_targets(self, cohort: Cohort, class_names: Sequence[str] | None = None) -> AnomalyTargets:
        normal_label = self.options.normal_label or _get_stored_normal_label(class_names)
        healthy_labels = [] if self.options.normal_label else [*HEALTHY_LABELS, *(NORMAL_KEYS - _AMBIGUOUS_KEYS)]
        if normal_label:
            healthy_labels.append(normal_label)
        healthy_keys = set(map(_normalize_label, healthy_labels))
        default_label = normal_label or HEALTHY_LABELS[0]

        labels = self._read_labels(cohort, healthy_keys, default_label)
        has_label_column = labels is not None
        if labels is None:
            labels = pd.Series(default_label, cohort.rows.index)
        targets = AnomalyTargets(
            names=list(class_names or [_CLASS_NAME_PREFIX + normal_label if normal_label else ANOMALOUS]),
            values=_parse_statuses(labels, healthy_keys)[:, None],
            labels=labels.to_numpy(object),
            mask_paths=_resolve_mask_paths(cohort),
            has_label_column=has_label_column,
        )
        validate_rectangles(cohort, targets)
        return targets

    def _read_labels(self, cohort: Cohort, healthy_keys: set[str], default_label: str) -> pd.Series | None:
        """Return each row's label, or None if no column holds labels."""
        rows = cohort.rows
        prefers_findings = "findings" in self.options.columns and "label" not in self.options.columns
        labels = None if prefers_findings else cohort.find_first_column(*_LABEL_COLUMNS)
        if labels is not None:
            return labels
        if "findings" in rows:
            return _read_finding_lists(rows["findings"], healthy_keys, default_label)
        normal_columns = [name for name in rows if _normalize_label(name) in healthy_keys]
        return _read_normal_columns(rows, normal_columns) if normal_columns else None

    def validate_files(self, cohort: Cohort) -> None:
        missing_paths = [path for path in _resolve_mask_paths(cohort) if path and not Path(path).is_file()]
        if missing_paths:
            raise Refusal(
                f"{cohort.path}: these masks do not exist: {format_names(missing_paths, 3)}. Correct the paths in the "
                "`mask` column, which are relative to the table's directory, or leave the cells blank."
            )

    def create_inspector(self, settings: object = None) -> ImageInspector:
        return VolumeInspector.from_settings(settings)

    def count_by_split(self, data: AuditedCohort, targets: AnomalyTargets) -> pd.DataFrame:
        row_masks = {"healthy": targets.statuses == HEALTHY} | targets.group_by_disease()
        return count_by_split(data, Targets(list(row_masks), np.column_stack(list(row_masks.values()))))

    def get_warnings(self, data: AuditedCohort, targets: AnomalyTargets) -> list[str]:
        warnings = []
        if not targets.has_label_column:
            warnings.append("There is no `label` column, so every image is taken for healthy.")
        for status, description in {DISEASED: "diseased", UNLABELED: "unlabelled"}.items():
            row_count = int(((targets.statuses == status) & (data.splits != "test")).sum())
            if row_count:
                warnings.append(f"Left out of training: {row_count:,} {description} rows of the train and val splits.")
        split = "test" if "test" in data.splits else "val"
        if targets.has_label_column and count_minority_patients(data, targets, split)[0] < MIN_SCORED_PATIENTS:
            warnings.append(
                f"The {split} rows have under {MIN_SCORED_PATIENTS} healthy or diseased patients: too few to "
                "score well."
            )
        return warnings

    def select_trainable(self, data: AuditedCohort, targets: AnomalyTargets) -> tuple[AuditedCohort, AnomalyTargets]:
        """Return all rows: no recipe learns from the diseased ones, but `compare` scores them."""
        is_healthy_train_row = (targets.statuses == HEALTHY) & (data.splits == "train")
        patient_count = len(set(data.groups[is_healthy_train_row]))
        min_patients = MIN_PATIENTS_BY_SPLIT["train"]
        if patient_count < min_patients:
            raise Refusal(
                f"{data.cohort.path}: its train rows have {patient_count} healthy patients, and training needs at "
                f"least {min_patients}. Its labels are {format_names(dict.fromkeys(targets.labels))}; healthy is "
                f"{', '.join(HEALTHY_LABELS)}, or the value of --normal-label."
            )
        if "test" not in data.splits:
            validate_patient_counts(data)
        return data, targets


def _get_stored_normal_label(class_names: Sequence[str] | None) -> str | None:
    """Return the --normal-label that a model was trained with, if any."""
    if not class_names or class_names[0] == ANOMALOUS:
        return None
    return class_names[0].removeprefix(_CLASS_NAME_PREFIX)


def _normalize_label(label: str) -> str:
    """Return a key that is equal for all spellings of a label, including a spreadsheet's 0 and 0.0."""
    try:
        return f"{float(label.replace(',', '.')):g}"
    except ValueError:
        return normalize_name(label) or label


def _read_finding_lists(cells: pd.Series, healthy_keys: set[str], default_label: str) -> pd.Series:
    """Return the labels of a `findings` column. A blank cell is healthy only if no cell has a healthy label."""
    labels = cells.mask(cells.map(_normalize_label).isin(_AMBIGUOUS_KEYS), default_label)
    has_normal_label = bool(labels.map(_normalize_label).isin(healthy_keys).any())
    is_unlabeled = find_unlabeled_in_list(labels, has_normal_label)
    return labels.mask((labels == "") & ~is_unlabeled, default_label)


def _read_normal_columns(rows: pd.DataFrame, normal_columns: list[str]) -> pd.Series:
    """Return the labels of a table with a 0/1 column such as `No Finding`, as CheXpert and `hilum label` write."""
    finding_columns = [
        name
        for name, cells in rows.drop(columns=normal_columns).items()
        if name not in COLUMN_ALIASES and all(cell.casefold() in BINARY_VALUES for cell in cells.unique())
    ]
    normal_cells, finding_cells = rows[normal_columns], rows[finding_columns]
    is_normal = find_normal_rows(normal_cells)
    is_unlabeled = find_unlabeled_in_columns(finding_cells, normal_cells)
    labels = pd.Series(np.where(is_normal, normal_columns[0], "diseased"), rows.index)
    # If all other rows are normal, a blank row is the table's only way to mark a diseased image.
    return labels if (is_normal | is_unlabeled).all() else labels.mask(is_unlabeled, "")


def _parse_statuses(labels: pd.Series, healthy_keys: set[str]) -> np.ndarray:
    def parse_status(label: str) -> int:
        if set(map(_normalize_label, label.split("|"))) <= healthy_keys:
            return HEALTHY
        return UNLABELED if label.casefold() in MISSING_VALUES else DISEASED

    return labels.map({label: parse_status(label) for label in labels.unique()}).to_numpy(np.int8)


def _resolve_mask_paths(cohort: Cohort) -> np.ndarray:
    cells = cohort.rows.get("mask", [""] * len(cohort.rows))
    paths = [str(cohort.path.parent / cell.replace("\\", "/")) if cell else "" for cell in cells]
    return np.array(paths, object)
