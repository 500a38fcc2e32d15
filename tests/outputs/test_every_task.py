"""Each task's stored model produces a review page and valid DICOM objects."""

import cv2
import numpy as np
import pydicom
import pytest
from support.common import FIXTURES
from support.display_results import write_dicom
from support.review_page import open_page

import hilum

# A GAN adds a reconstruction to the display result. Grades and the other recipes give these same kinds of result.
MODEL_IMAGES = {
    "findings": "chest.png",
    "classes": "chest.png",
    "anomalies": "retina.png",
    "f-anogan": "retina.png",
    "tissue": "chest.png",
}
VOLUME_ATTRIBUTES = {"SOPClassUID": pydicom.uid.OphthalmicTomographyImageStorage, "Modality": "OPT"}


@pytest.mark.usefixtures("in_process_workers")
@pytest.mark.parametrize(("model_name", "image_name"), MODEL_IMAGES.items())
def test_predict_writes_review_page_and_dicom_objects(model_name, image_name, tab, find_dicom_errors, tmp_path):
    model_directory = FIXTURES / f"format-1-{model_name}"
    model = hilum.load(model_directory)
    source_path = tmp_path / "scan.dcm"
    pixels = cv2.imread(FIXTURES / image_name, cv2.IMREAD_GRAYSCALE)
    if model.config.task == "anomalies":
        source = write_dicom(source_path, np.stack([pixels, pixels]), **VOLUME_ATTRIBUTES)
    else:
        source = write_dicom(source_path, pixels)
    output_directory = tmp_path / "out"

    summary = hilum.predict(model_directory, source_path, output_directory, dicom=True, mpp=1.0)
    assert summary.failures == []
    assert summary.dicom_failures == []
    object_paths = list((output_directory / "for-pacs").iterdir())
    assert len(object_paths) >= 2
    assert find_dicom_errors(*object_paths) == []
    assert {pydicom.dcmread(path).StudyInstanceUID for path in object_paths} == {source.StudyInstanceUID}

    predictions = model.predict(source_path, mpp=1.0)
    open_page(tab, (output_directory / "index.html").as_uri())
    assert tab.locator(".row").count() == len(predictions) == source.get("NumberOfFrames", 1)
    scores = [float(text.split()[0]) for text in tab.locator("#scores td:nth-child(2)").all_inner_texts()]
    assert scores == pytest.approx(list(predictions[0].to_display_result().scores.values()), abs=1e-3)
    links = [link.get_attribute("href") for link in tab.locator("#links a").all()]
    assert links
    assert all((output_directory / link).is_file() for link in links)
