"""Reading each image's class or grade from a cohort's table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from hilum.data.audit import AuditedCohort
from hilum.data.cohort import Cohort
from hilum.data.image_index import ImageInspector
from hilum.data.image_warnings import get_exposure_warnings
from hilum.data.rectangles import validate_rectangles
from hilum.data.targets import Targets
from hilum.tasks.classes.grade_order import infer_grade_ranks, insert_missing_grades, normalize_grade, normalize_label
from hilum.tasks.common.class_counts import validate_patient_counts
from hilum.tasks.common.image_target_reader import ImageTargetReader
from hilum.utils.errors import Refusal, format_names

MAX_CLASS_COUNT = 200
_MAX_LISTED_SPELLINGS = 10
# Unlike in other columns, `none`, `unknown` and `-` are labels here. The last two patterns are spreadsheet errors.
_MISSING_LABEL_PATTERN = r"(?i)|na|nan|n/a|null|\?|#.+[!?]|#n/a"


@dataclass(frozen=True)
class ClassTargets(Targets):
    """One label for each of N images.

    `names` are the K classes that the model can predict. A row of any other label is all zeros in `values`.

    Attributes:
        label_names: All L labels of the table and the model. Grades ascend, and include skipped steps.
        label_indices: (N,) indices into `label_names`.
        is_ordered: Whether the labels are grades.
        spelling_notes: A description of each label that the table spells in several ways.
    """

    label_names: list[str]
    label_indices: np.ndarray
    is_ordered: bool
    spelling_notes: list[str]

    @property
    def class_indices(self) -> np.ndarray:
        """(N,) indices into `names`, or -1 for a label that the model cannot predict."""
        return np.where(self.values.any(axis=1), self.values.argmax(axis=1), -1)


class ClassesTargetReader(ImageTargetReader[ClassTargets]):
    """Reads one unordered label per image."""

    _is_ordered: ClassVar[bool] = False
    _fallback_columns: ClassVar[tuple[str, ...]] = ("class", "diagnosis", "findings", "grade")

    def read_targets(self, cohort: Cohort, class_names: Sequence[str] | None = None) -> ClassTargets:
        cells = self._read_label_cells(cohort)
        names_by_key = self._select_spellings(cohort.path, cells, class_names or [])
        names_by_key = self._order_labels(cohort.path, names_by_key, class_names or [])
        label_names = list(names_by_key.values())
        indices_by_key = {key: index for index, key in enumerate(names_by_key)}
        indices_by_cell = {cell: indices_by_key[self._normalize_label(cell)] for cell in sorted(cells.unique())}
        label_indices = cells.map(indices_by_cell).to_numpy(int)
        names = list(class_names or [label_names[index] for index in np.unique(label_indices)])
        values = label_indices[:, None] == [indices_by_key[self._normalize_label(name)] for name in names]
        targets = ClassTargets(
            names=names,
            values=values.astype(np.int8),
            label_names=label_names,
            label_indices=label_indices,
            is_ordered=self._is_ordered,
            spelling_notes=_describe_spellings(label_names, indices_by_cell),
        )
        validate_rectangles(cohort, targets)
        return targets

    def get_warnings(self, data: AuditedCohort, targets: ClassTargets) -> list[str]:
        warnings = [*super().get_warnings(data, targets), *get_exposure_warnings(data)]
        if targets.spelling_notes:
            warnings.insert(0, f"Read {'; '.join(targets.spelling_notes[:_MAX_LISTED_SPELLINGS])}.")
        return warnings

    def select_trainable(self, data: AuditedCohort, targets: ClassTargets) -> tuple[AuditedCohort, ClassTargets]:
        """Drop the classes that the training rows lack. Their test rows remain, and count as errors."""
        is_trainable = targets.values[data.splits == "train"].any(axis=0)
        if is_trainable.sum() == 1:
            only_name = targets.names[is_trainable.argmax()]
            raise Refusal(f"{data.cohort.path}: every training row is {only_name!r}. Add rows of other labels.")
        if is_trainable.any():
            targets = targets.select_classes(is_trainable)
        is_kept = (data.splits == "test") | (targets.class_indices >= 0)
        kept_data = data.select_rows(is_kept)
        validate_patient_counts(kept_data)
        return kept_data, targets.select_rows(is_kept)

    def create_inspector(self, settings: object = None) -> ImageInspector:
        """By default, intensities are not stretched, since a label can depend on absolute brightness."""
        return ImageInspector(stretch=False) if settings is None else super().create_inspector(settings)

    def _normalize_label(self, label: str) -> str:
        return normalize_label(label)

    def _order_labels(self, path: Path, names_by_key: dict[str, str], class_names: Sequence[str]) -> dict[str, str]:
        """Return `names_by_key` in the order of `ClassTargets.label_names`."""
        return dict(sorted(names_by_key.items()))

    def _read_label_cells(self, cohort: Cohort) -> pd.Series:
        explicit_roles = [role for role in ("label", "findings") if role in self.options.columns]
        cells = cohort.find_first_column(*explicit_roles, "label", *self._fallback_columns)
        if cells is None:
            raise Refusal(
                f"{cohort.path}: there is no `label` among its columns, {format_names(cohort.rows, 12)}. Add one, "
                "name it with --column label=NAME, or put the images in one directory for each class."
            )
        missing_cells = cells[cells.str.fullmatch(_MISSING_LABEL_PATTERN)]
        if len(missing_cells):
            raise Refusal(
                f"{cohort.path}, line {format_names(missing_cells.index)}: the label is {missing_cells.iloc[0]!r}. "
                "Write the image's label (in a spreadsheet, with an apostrophe before a leading + or -), or remove "
                "the row if it is not known."
            )
        multilabel_cells = cells[cells.str.contains("|", regex=False)]
        if len(multilabel_cells):
            has_merged_rows = cohort.annotations is not None
            reason = " (the rows of one image are joined, by majority of `reader`)" if has_merged_rows else ""
            raise Refusal(
                f"{cohort.path}, line {multilabel_cells.index[0]}: {multilabel_cells.iloc[0]!r} is several "
                f"labels{reason}. Give each image one, or use the task `findings`."
            )
        return cells

    def _select_spellings(self, path: Path, cells: pd.Series, class_names: Sequence[str]) -> dict[str, str]:
        """Map each label's key to the model's spelling, or else to the table's most frequent one."""
        ascending_counts = cells.value_counts().sort_index().sort_values(kind="stable")
        table_names = {self._normalize_label(name): name for name in ascending_counts.index}
        if len(table_names) > MAX_CLASS_COUNT:
            raise Refusal(
                f"{path}: it has {len(table_names):,} different labels, over the limit of {MAX_CLASS_COUNT}. "
                "Check that the column holds classes, and not ids or measurements."
            )
        model_names = {self._normalize_label(name): name for name in class_names}
        if model_names and not model_names.keys() & table_names.keys():
            raise Refusal(
                f"{path}: its labels ({format_names(table_names.values())}) are none of the model's. "
                f"Name them {format_names(model_names.values(), 12)}."
            )
        return table_names | model_names


class GradesTargetReader(ClassesTargetReader):
    """Reads one grade per image. The order comes from `--order`, a trained model, or the grades' names."""

    _is_ordered = True
    _fallback_columns = ("grade", "class", "diagnosis", "findings")

    def _normalize_label(self, label: str) -> str:
        return normalize_grade(label)

    def _order_labels(self, path: Path, names_by_key: dict[str, str], class_names: Sequence[str]) -> dict[str, str]:
        order = self.options.order
        listed_names = order.split(",") if isinstance(order, str) else [str(name) for name in order]
        model_keys = [normalize_grade(name) for name in class_names]
        if listed_names:
            scale = _parse_listed_order(path, listed_names, names_by_key)
        else:
            is_model_scale = len(names_by_key) == len(model_keys)
            keys = insert_missing_grades(model_keys if is_model_scale else _sort_by_rank(path, names_by_key))
            scale = {key: names_by_key.get(key, key) for key in keys}
        if [key for key in scale if key in model_keys] != model_keys:
            raise Refusal(
                f"The model's grades run {format_names(class_names, 12)}. Give --order with them in that order."
            )
        return scale


def _parse_listed_order(path: Path, listed_names: list[str], names_by_key: dict[str, str]) -> dict[str, str]:
    """Return the grades of `--order` by key, with the table's or the model's spelling where there is one."""
    scale = {normalize_grade(name): name.strip() for name in listed_names}
    if len(scale) < len(listed_names):
        raise Refusal(f"--order {','.join(listed_names)} names a grade twice. List each once, from the lowest.")
    unlisted_names = [name for key, name in names_by_key.items() if key not in scale]
    if unlisted_names:
        raise Refusal(
            f"{path}: --order lacks the grades {format_names(unlisted_names)}. List every grade, from the lowest."
        )
    return scale | names_by_key


def _sort_by_rank(path: Path, names_by_key: dict[str, str]) -> list[str]:
    ranks = infer_grade_ranks(list(names_by_key))
    if not ranks:
        raise Refusal(
            f"{path}: the names of the grades {format_names(names_by_key.values(), 12)} do not tell their order. "
            "List them from the lowest with --order A,B,C; or, if they have none, use the task `classes`."
        )
    return [key for _, key in sorted(zip(ranks, names_by_key, strict=True))]


def _describe_spellings(label_names: list[str], indices_by_cell: dict[str, int]) -> list[str]:
    notes = []
    for label_index, name in enumerate(label_names):
        variants = [cell for cell, index in indices_by_cell.items() if index == label_index and cell != name]
        if variants:
            notes.append(f"{format_names(map(repr, variants))} as {name!r}")
    return notes
