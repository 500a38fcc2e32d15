import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid


@pytest.fixture
def write_dicom():
    """Return a function that writes a small radiograph, or with `ContentSequence` a Structured Report."""

    def write_file(path, **tags):
        dataset = Dataset()
        dataset.SOPInstanceUID, dataset.StudyInstanceUID = uid.generate_uid(), uid.generate_uid()
        dataset.SpecificCharacterSet = "ISO_IR 192"
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        if "ContentSequence" in tags:
            dataset.SOPClassUID, dataset.Modality = uid.BasicTextSRStorage, "SR"
        else:
            dataset.SOPClassUID, dataset.Modality = uid.DigitalXRayImageStorageForPresentation, "DX"
            dataset.set_pixel_data(np.arange(64, dtype=np.uint8).reshape(8, 8), "MONOCHROME2", 8)
        dataset.update(tags)
        path.parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)
        return path

    return write_file
