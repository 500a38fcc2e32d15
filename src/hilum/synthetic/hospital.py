"""A synthetic hospital export: a directory of DICOM files, a table of reports and a table of true boxes."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from hilum.io.tables import write_table
from hilum.synthetic.chest import draw_chest
from hilum.utils.atomic_write import atomic_write

_BIT_DEPTH = 12
_AP_FRACTION = 0.4


def write_hospital(output_directory: Path, study_count: int, seed: int = 0) -> None:
    """Write dicom/, reports.csv and, last, true_boxes.csv. One patient in three has two studies.

    Args:
        output_directory: It is created if it does not exist.
        study_count: The number of studies, each of one chest radiograph.
        seed: It determines the images, and is part of every patient id and accession number.
    """
    rng = np.random.default_rng(seed)
    report_rows, box_rows = [], []
    for study_index in range(study_count):
        chest = draw_chest(rng)
        accession_number = f"S{seed}-{study_index:05}"
        dataset = _create_dataset(chest.pixels, accession_number)
        dataset.ViewPosition = "AP" if rng.random() < _AP_FRACTION else "PA"
        _add_patient(dataset, seed, patient_index=study_index * 3 // 4)
        relative_path = f"dicom/{accession_number}.dcm"
        with atomic_write(output_directory / relative_path) as temporary_path:
            dataset.save_as(temporary_path, enforce_file_format=True)
        report_rows.append((accession_number, chest.report))
        box_rows += [(relative_path, finding, *box) for finding, box in chest.boxes.items()]
    write_table(output_directory / "reports.csv", ["accession_number", "report"], report_rows)
    write_table(output_directory / "true_boxes.csv", ["image", "finding", "x", "y", "width", "height"], box_rows)


def _create_dataset(pixels: np.ndarray, accession_number: str) -> Dataset:
    """Create a CR image from (H, W) `pixels` in 0..1, with UIDs that derive from `accession_number`."""
    dataset = Dataset()
    dataset.SOPClassUID = uid.ComputedRadiographyImageStorage
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"):
        setattr(dataset, keyword, uid.generate_uid(entropy_srcs=[keyword, accession_number]))
    dataset.Modality = "CR"
    dataset.BodyPartExamined = "CHEST"
    dataset.AccessionNumber = accession_number
    level_count = 2**_BIT_DEPTH
    stored_values = np.rint(pixels * (level_count - 1)).astype(np.uint16)
    dataset.set_pixel_data(stored_values, "MONOCHROME2", _BIT_DEPTH, generate_instance_uid=False)
    dataset.WindowCenter = level_count // 2
    dataset.WindowWidth = level_count
    return dataset


def _add_patient(dataset: Dataset, seed: int, patient_index: int) -> None:
    dataset.PatientName = "Synthetic"
    dataset.PatientID = f"SYN{seed}-{patient_index:05}"
    dataset.PatientSex = "FM"[patient_index % 2]
    dataset.PatientAge = f"{25 + patient_index * 7 % 55:03}Y"
