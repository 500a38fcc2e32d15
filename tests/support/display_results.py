"""Synthetic results of every type, and DICOM files to serve as their sources."""

import numpy as np
import pydicom
from pydicom import Dataset, uid

from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.outputs.display_result import ANOMALOUS, Box, DisplayResult, Mask, ResultType, VolumeResult

WIDTH = 90
HEIGHT = 60
PREVIEW_GRAY = 60
HTML_INJECTION = "<img src=x onerror=alert(1)></script>"
MODEL_ID = "ab" * 16


def write_dicom(path, pixels=None, **attributes):
    """Write a CR image, of 8-bit noise by default, and return its dataset. An attribute that is None is omitted."""
    if pixels is None:
        pixels = np.random.default_rng(0).integers(0, 255, (HEIGHT, WIDTH), np.uint8)
    dataset = Dataset()
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    defaults = {keyword: uid.generate_uid() for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")}
    defaults |= {"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR", "PatientID": "P1"}
    for keyword, value in (defaults | attributes).items():
        if value is None:
            dataset.pop(keyword, None)
        else:
            setattr(dataset, keyword, value)
    dataset.preamble = bytes(128)
    dataset.file_meta.pop("MediaStorageSOPInstanceUID", None)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path)
    return dataset


def write_result_objects(source_path, results, model_id=MODEL_ID, output_directory=None):
    """Write the DICOM objects of `results`, by default beside their source. Return their datasets and the note."""
    from hilum.outputs.dicom.writer import write_dicom_results  # highdicom is slow to import

    output_directory = output_directory or source_path.parent
    paths, note = write_dicom_results(
        output_directory, model_id, 1, ImageSource(source_path.name, source_path), results
    )
    return [pydicom.dcmread(output_directory / path) for path in paths], note


def create_result(result_type, image="scan", **fields):
    """Create a result whose evidence is in the top right ninth of the image. `fields` override the defaults."""
    heat_map = np.zeros((6, 9), np.uint8)
    heat_map[:2, 6:] = 255
    label_map = np.where(heat_map, 7, 3).astype(np.uint8)
    label_map[-1] = 0
    fields_by_type = {
        ResultType.MULTILABEL: {
            "scores": {"Mass": 0.8, "Effusion": 0.1},
            "thresholds": {"Mass": 0.5, "Effusion": 0.3},
            "predicted_labels": ["Mass"],
            "maps": {"Mass": heat_map, "Effusion": heat_map[::-1, ::-1]},
            "boxes": [Box("Mass", 60, 0, 30, 20, 0.8), Box("Effusion", 0, 40, 30, 20, 0.1)],
        },
        ResultType.SINGLE_LABEL: {
            "scores": {"(-)": 0.1, "±": 0.2, "++": 0.7},
            "predicted_labels": ["++"],
            "maps": {"++": heat_map},
        },
        ResultType.ANOMALY: {
            "scores": {ANOMALOUS: 12.5},
            "thresholds": {ANOMALOUS: 4.0},
            "predicted_labels": [ANOMALOUS],
            "maps": {ANOMALOUS: heat_map},
        },
        ResultType.SEGMENTATION: {
            "scores": {"Tumour": 1.5, "Stroma": 9.0},
            "mask": Mask(label_map, {"Tumour": 7, "Stroma": 3}, {"Tumour": (200, 0, 0), "Stroma": (0, 200, 0)}),
        },
    }
    common_fields = {
        "width": WIDTH,
        "height": HEIGHT,
        "region": Region(0, 0, WIDTH, HEIGHT),
        "unfamiliar": False,
        "preview": np.full((HEIGHT, WIDTH), PREVIEW_GRAY, np.uint8),
    }
    return DisplayResult(image=image, result_type=result_type, **common_fields | fields_by_type[result_type] | fields)


def create_volume_results(scores, image="volume", unfamiliar_frames=()):
    """Create one result per score. The threshold is 4 for a frame and 6 for the volume. Frame k's map is 10 * k."""
    volume = VolumeResult(len(scores), max(scores), 6.0, max(scores) >= 6)
    return [
        create_result(
            ResultType.ANOMALY,
            image,
            scores={ANOMALOUS: score},
            predicted_labels=[ANOMALOUS] if score >= 4 else [],
            maps={ANOMALOUS: np.full((6, 9), frame * 10, np.uint8)},
            unfamiliar=frame in unfamiliar_frames,
            frame=frame,
            volume=volume,
        )
        for frame, score in enumerate(scores, 1)
    ]
