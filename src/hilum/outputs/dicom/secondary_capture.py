"""Overlay pictures as Secondary Capture images, which every viewer can display."""

import numpy as np
from highdicom.sc import SCImage
from pydicom import Dataset, uid

from hilum.outputs.dicom.source_instance import OVERLAY_SERIES, RESEARCH_NOTICE, SourceInstance
from hilum.outputs.dicom.values import read_text


def create_secondary_capture(source: SourceInstance, picture: np.ndarray, number: int, frame: int | None) -> Dataset:
    """Wrap a picture in a Secondary Capture.

    Args:
        source: The image that the picture shows.
        picture: (h, w, 3) RGB uint8.
        number: The picture's 1-based number among those of `source`.
        frame: The 1-based frame that it shows, if `source` has several.
    """
    dataset: Dataset = SCImage(
        picture,
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        study_instance_uid=source.header.StudyInstanceUID,
        patient_orientation=("L", "F"),
        transfer_syntax_uid=uid.ExplicitVRLittleEndian,
        **source.get_instance_arguments(OVERLAY_SERIES, number),
    )
    dataset.PatientOrientation = None  # highdicom requires a value, but the standard allows an empty one
    laterality = read_text(source.dataset, "ImageLaterality") or read_text(source.dataset, "Laterality")
    dataset.Laterality = laterality if laterality in ("L", "R") else None
    dataset.ConversionType = "WSD"
    dataset.ImageComments = RESEARCH_NOTICE
    dataset.DerivationDescription = RESEARCH_NOTICE
    dataset.SourceImageSequence = [source.create_reference(frame)]
    burned_in_annotation = read_text(source.dataset, "BurnedInAnnotation")
    if burned_in_annotation in ("YES", "NO"):
        dataset.BurnedInAnnotation = burned_in_annotation
    return dataset
