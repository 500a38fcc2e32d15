"""private/validation.npz: the held-out scores from which `calibrate` selects thresholds without reading images."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from hilum.tasks.common.recalibrator import CalibrationRows
from hilum.utils.atomic_write import atomic_write

VALIDATION_SCORES_FILE = "private/validation.npz"


def write_validation_scores(run_directory: Path, rows: CalibrationRows) -> None:
    """Store `rows` in the run's private directory."""
    with atomic_write(run_directory / VALIDATION_SCORES_FILE) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **asdict(rows))


def read_validation_scores(model_directory: Path) -> CalibrationRows | None:
    """Read the scores beside a model. Return None if its run has none."""
    path = model_directory.resolve().parent / VALIDATION_SCORES_FILE
    if not path.is_file():
        return None
    with np.load(path) as arrays:
        return CalibrationRows(**arrays)
