"""One intensity scale for a whole cohort, and cropping to a table's rectangles."""

import numpy as np
import pytest
import tifffile
from pydicom import Dataset, uid
from support.common import write_noise

import hilum
from hilum.data.image_index import ImageInspector
from hilum.inference.preprocessing import Preprocessing, preprocess_image
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.intensity import IntensityScale
from hilum.io.tables import write_table

SIZE = 32
FIELDS = np.random.default_rng(0).uniform(0.2, 1, (20, SIZE, SIZE)) * np.linspace(0.1, 0.7, 20)[:, None, None]
INSPECTOR = ImageInspector(SIZE, stretch=False)

pytestmark = pytest.mark.usefixtures("in_process_workers")


def write_dicom(path, pixels):
    dataset = Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.SOPInstanceUID = uid.generate_uid()
    dataset.set_pixel_data(pixels, "MONOCHROME2", 12)
    dataset.save_as(path, enforce_file_format=True)


WRITERS = {
    "8 bits": lambda path, field: tifffile.imwrite(path, np.rint(field * 255).astype(np.uint8)),
    "12 bits in 16": lambda path, field: tifffile.imwrite(path, np.rint(field * 4095).astype(np.uint16)),
    "16 bits": lambda path, field: tifffile.imwrite(path, np.rint(field * 65535).astype(np.uint16)),
    "photon counts": lambda path, field: tifffile.imwrite(path, (field * 900).astype(np.float32)),
    "DICOM with no window": lambda path, field: write_dicom(path, np.rint(field * 4095).astype(np.uint16)),
}


def write_fields(directory, formats):
    """Write each field under its index, cycling through `formats`."""
    for index, field in enumerate(FIELDS):
        WRITERS[formats[index % len(formats)]](directory / str(index), field)
    return [ImageSource(str(index), directory / str(index)) for index in range(len(FIELDS))]


def create_preprocessing(sources):
    metadata = np.stack([INSPECTOR.inspect_source(source)[0] for source in sources])
    scale = IntensityScale.from_measurements(metadata["levels"])
    return Preprocessing(SIZE, SIZE, channels=1, stretch=False, scale=scale)


def check_cohort(directory, task):
    rows = [[index, f"patient{index}", index % 2] for index in range(len(FIELDS))]
    write_table(directory / "cohort.csv", ["image", "patient", "label"], rows)
    return hilum.check(task, directory / "cohort.csv")


@pytest.mark.parametrize("formats", [*([name] for name in WRITERS), ["8 bits", "12 bits in 16"]], ids=" and ".join)
def test_cohort_scale_preserves_brightness_in_training_and_prediction(tmp_path, formats):
    sources = write_fields(tmp_path, formats)
    preprocessing = create_preprocessing(sources)
    cached_images = [INSPECTOR.inspect_source(source)[1] for source in sources]
    training_inputs = np.concatenate([preprocessing.to_network_input(image) for image in cached_images])
    prediction_inputs = np.concatenate([preprocess_image(source, preprocessing).network_input for source in sources])
    np.testing.assert_allclose(training_inputs, (FIELDS / FIELDS[-2].max()).clip(0, 1), atol=0.006)
    np.testing.assert_array_equal(prediction_inputs, training_inputs)


def test_hot_pixel_does_not_change_the_bit_depth(tmp_path):
    sources = write_fields(tmp_path, ["12 bits in 16"])
    pixels = tifffile.imread(tmp_path / "0")
    pixels[0, 0] = 65535
    tifffile.imwrite(tmp_path / "0", pixels)
    _, white_level = create_preprocessing(sources).scale.levels["uint16"]
    assert white_level < 4096


@pytest.mark.parametrize("file_format", ["12 bits in 16", "16 bits"])
def test_check_accepts_one_bit_depth(tmp_path, file_format):
    write_fields(tmp_path, [file_format])
    assert not any("bit depths" in warning for warning in check_cohort(tmp_path, "classes").warnings)


@pytest.mark.parametrize("other_format", ["8 bits", "16 bits"])
def test_check_reports_mixed_bit_depths(tmp_path, other_format):
    write_fields(tmp_path, [other_format, "12 bits in 16"])
    (warning,) = [warning for warning in check_cohort(tmp_path, "classes").warnings if "bit depths" in warning]
    assert f"12 bits in 16-bit files (10 images, such as 1); {other_format} (10 images, such as 0)" in warning


def test_check_names_saturated_images(tmp_path):
    write_fields(tmp_path, ["12 bits in 16"])
    WRITERS["12 bits in 16"](tmp_path / "3", (9 * FIELDS[3]).clip(0, 1))
    assert any("1 of the 20 images: 3." in warning for warning in check_cohort(tmp_path, "grades").warnings)


@pytest.mark.parametrize(
    ("settings", "expected_region"),
    [({}, (10, 40, 40, 20)), ({"margin": 0.5}, (0, 30, 70, 34)), ({"crop": False}, (0, 0, 96, 64))],
)
def test_margin_widens_the_rectangle_within_the_image(tmp_path, settings, expected_region):
    write_noise(tmp_path / "a.png", seed=0, shape=(64, 96))
    source = ImageSource("a", tmp_path / "a.png", Region(10, 40, 40, 20))
    preprocessing = Preprocessing(SIZE, SIZE, channels=1, stretch=True, **settings)
    image = preprocess_image(source, preprocessing)
    assert image.region == expected_region
    metadata, cached_image = ImageInspector.from_settings(preprocessing).inspect_source(source)
    np.testing.assert_array_equal(image.network_input, preprocessing.to_network_input(cached_image))
    default_metadata, _ = ImageInspector(SIZE).inspect_source(source)
    assert metadata["identity"]["digest"] == default_metadata["identity"]["digest"]


@pytest.mark.parametrize(("training_format", "new_format"), [("8 bits", "16 bits"), ("12 bits in 16", "8 bits")])
def test_compatible_bit_depth_gives_the_same_input(tmp_path, training_format, new_format):
    sources = write_fields(tmp_path, [training_format])
    preprocessing = create_preprocessing(sources)
    expected = preprocess_image(sources[9], preprocessing).network_input
    WRITERS[new_format](tmp_path / "9", FIELDS[9])
    np.testing.assert_allclose(preprocess_image(sources[9], preprocessing).network_input, expected, atol=0.006)


@pytest.mark.parametrize(("training_format", "new_format"), [("8 bits", "12 bits in 16"), ("12 bits in 16", "16 bits")])
def test_incompatible_bit_depth_is_unreadable(tmp_path, training_format, new_format):
    sources = write_fields(tmp_path, [training_format])
    preprocessing = create_preprocessing(sources)
    WRITERS[new_format](tmp_path / "9", FIELDS[9])
    with pytest.raises(hilum.Unreadable, match="not on the model's scale"):
        preprocess_image(sources[9], preprocessing)


def test_blank_fields_fail_and_cropping_keeps_patient_identity(tmp_path):
    write_fields(tmp_path, ["8 bits"])
    for name in "0", "19":
        WRITERS["8 bits"](tmp_path / name, 0 * FIELDS[0])
    columns = ["image", "label", "split"]
    rows = [[index, index % 2, "train" if index < 15 else "test"] for index in range(len(FIELDS))]
    write_table(tmp_path / "whole.csv", columns, rows)
    write_table(tmp_path / "crops.csv", [*columns, *Region._fields], [[*row, 2, 2, 20, 20] for row in rows])
    whole = hilum.check("grades", tmp_path / "whole.csv", independent_images=True)
    crops = hilum.check("grades", tmp_path / "crops.csv", independent_images=True)
    assert [name for name, _ in whole.failures] == ["0", "19"]
    assert all("blank" in reason for _, reason in whole.failures)
    np.testing.assert_array_equal(crops.data.patients, whole.data.patients)
