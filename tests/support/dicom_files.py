"""Builders of small synthetic DICOM images."""

import numpy as np
from pydicom import Dataset, uid


def create_dataset(stored, photometric="MONOCHROME2", bit_count=None, **attributes):
    """Create a secondary capture with the pixels `stored` and any further attributes."""
    dataset = Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(stored, photometric, bit_count or 8 * stored.itemsize)
    dataset.update(attributes)
    return dataset


def save_dataset(dataset, directory):
    path = directory / "image.dcm"
    dataset.save_as(path, enforce_file_format=True)
    return path


def create_item(**attributes):
    item = Dataset()
    item.update(attributes)
    return item


def create_lut_sequence(entries, first_input=0, bit_count=16):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), first_input % 65536, bit_count])
    item.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [item]
