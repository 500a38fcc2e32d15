"""Reading the labels and patients of the input tables. They are used only after clustering."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from hilum.data.audit import AuditedCohort, audit_cohort
from hilum.data.cohort import load_images
from hilum.data.image_index import ImageIndex
from hilum.data.options import DatasetOptions
from hilum.data.provenance import TrainingProvenance
from hilum.io.image_source import ImageSource
from hilum.tasks.anomalies.targets import HEALTHY, UNLABELED, AnomalyTargetReader, AnomalyTargets
from hilum.tasks.base import LoadedModel
from hilum.utils.disk_cache import DiskCache
from hilum.utils.errors import Refusal, format_count
from hilum.utils.logging import logger

_MISSING_PATIENTS_NOTE = (
    "The labels were not used, since their patients could not be determined. Add a `patient` column, "
    "--patient-from REGEX or --independent-images."
)
_UNCHECKED_OVERLAP_NOTE = (
    "Healthy training images could not be excluded from the associations: the run's private directory is not beside "
    "the model."
)


@dataclass(frozen=True)
class LabeledRows:
    """The N labeled rows of the input tables.

    Attributes:
        file_indices: (N,) each row's index in the list of sources.
        patients: (N,) ids that are equal for rows connected by a patient or an image.
        targets: The rows' labels.
    """

    file_indices: np.ndarray
    patients: np.ndarray
    targets: AnomalyTargets

    def select_rows(self, mask: np.ndarray) -> "LabeledRows":
        """Return the rows where the (N,) `mask` is true."""
        return LabeledRows(self.file_indices[mask], self.patients[mask], self.targets.select_rows(mask))

    def group_by_label(self) -> dict[str, np.ndarray]:
        """Return an (N,) row mask for each disease, and last for the healthy rows under the table's own label."""
        masks = self.targets.group_by_disease()
        is_healthy = self.targets.statuses == HEALTHY
        if is_healthy.any():
            masks[self.targets.labels[is_healthy][0]] = is_healthy
        return masks


def get_source_key(source: ImageSource) -> object:
    """Return a key that is equal for inputs that name the same file, series and rectangle."""
    return (source.content.absolute(), source.crop, source.series) if isinstance(source.content, Path) else source.name


def read_labeled_rows(
    tables: Sequence[Path | pd.DataFrame], sources: Sequence[ImageSource], model: LoadedModel, options: DatasetOptions
) -> tuple[LabeledRows | None, list[str]]:
    """Match the labeled rows of `tables` to `sources`, without the healthy images that `model` was fitted to.

    The model rarely flags those images, so they would exaggerate every association with disease.

    Returns:
        The rows, or None if there are none, and notes on what was excluded.
    """
    target_reader = AnomalyTargetReader(options)
    data_parts, target_parts = [], []
    for table in tables:
        cohort = load_images(table, options)
        targets = target_reader.read_targets(cohort, model.config.classes)
        is_labeled = targets.statuses != UNLABELED
        if not targets.has_label_column or not is_labeled.any():
            continue
        image_index = ImageIndex(DiskCache(), target_reader.create_inspector(model.config.preprocessing))
        try:
            data = audit_cohort(cohort.select_rows(is_labeled), options, image_index)
        except Refusal as refusal:
            logger.warning(str(refusal))
            return None, [_MISSING_PATIENTS_NOTE]
        data_parts.append(data)
        target_parts.append(targets.select_rows(is_labeled).select_rows(data.original_indices))
    if not data_parts:
        return None, []

    data = reduce(AuditedCohort.concatenate_with, data_parts)
    targets = reduce(AnomalyTargets.concatenate_with, target_parts)
    indices_by_key = {get_source_key(source): index for index, source in enumerate(sources)}
    file_indices = np.array([indices_by_key.get(get_source_key(source), -1) for source in data.cohort.sources])
    is_training_image, notes = _find_training_images(model, data, targets.statuses == HEALTHY)
    rows = LabeledRows(file_indices, data.groups, targets)
    return rows.select_rows((file_indices >= 0) & ~is_training_image), notes


def _find_training_images(
    model: LoadedModel, data: AuditedCohort, is_healthy: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Return (N,) whether each row is a healthy image of the run's train or val split, and a note if needed."""
    provenance = TrainingProvenance.from_model_directory(model.directory.path)
    if provenance is None:
        return np.zeros_like(is_healthy), [_UNCHECKED_OVERLAP_NOTE] if is_healthy.any() else []
    is_training_image = is_healthy & (provenance.is_in_split("train", data) | provenance.is_in_split("val", data))
    count_text = format_count(int(is_training_image.sum()), "healthy image")
    notes = [f"The associations exclude {count_text} that the model was trained on."]
    return is_training_image, notes if is_training_image.any() else []
