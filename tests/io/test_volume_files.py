"""Every frame of a volume is read, in its file's order and orientation."""

import numpy as np
import pytest
import tifffile
from pydicom import Dataset, uid
from support.e2e_files import write_e2e

import hilum
from hilum.io.image_source import ImageSource
from hilum.io.images import decode_frames, is_dicom

VOLUME = np.random.default_rng(0).integers(0, 256, (5, 12, 16), np.uint8)


def write_dicom_volume(path, transfer_syntax=None):
    dataset = Dataset()
    dataset.SOPClassUID = uid.OphthalmicTomographyImageStorage
    dataset.PatientID = "p7"
    dataset.set_pixel_data(VOLUME, "MONOCHROME2", 8)
    dataset.WindowCenter = 128
    dataset.WindowWidth = 256
    if transfer_syntax:
        dataset.compress(transfer_syntax)
    dataset.save_as(path, enforce_file_format=True)
    return dataset


def write_tiff_pages(path, frames=VOLUME):
    with tifffile.TiffWriter(path) as tiff:
        for frame in frames:
            tiff.write(frame, compression="zlib", metadata=None)


WRITERS = {
    "dicom": write_dicom_volume,
    "compressed dicom": lambda path: write_dicom_volume(path, uid.RLELossless),
    "tiff": write_tiff_pages,
    "tiff with a thumbnail": lambda path: write_tiff_pages(path, [*VOLUME, VOLUME[0, :3, :4]]),
    "imagej": lambda path: tifffile.imwrite(path, VOLUME, imagej=True),
    "imagej with one page": lambda path: tifffile.imwrite(path, VOLUME, imagej=True, truncate=True),
}


def to_gray_levels(frames):
    return np.rint([frame.to_float() * 255 for frame in frames])


@pytest.mark.parametrize("file_format", WRITERS)
def test_all_frames_are_decoded_in_order(file_format, tmp_path):
    path = tmp_path / "volume"
    WRITERS[file_format](path)
    np.testing.assert_array_equal(to_gray_levels(decode_frames(path)), VOLUME)
    assert is_dicom(path) == ("dicom" in file_format)
    with pytest.raises(hilum.Unreadable, match="5 frames"):
        ImageSource("volume", path).open_image()


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize("kept_fraction", [0.5, 0.7])
def test_truncated_volume_is_unreadable(file_format, kept_fraction, tmp_path):
    path = tmp_path / "volume"
    WRITERS[file_format](path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(hilum.Unreadable, match="truncated"):
        decode_frames(path)


def test_per_frame_dicom_window_applies_only_to_its_frame(tmp_path):
    path = tmp_path / "volume.dcm"
    dataset = write_dicom_volume(path)
    window = Dataset()
    window.WindowCenter = 100.5
    window.WindowWidth = 1
    dataset.PerFrameFunctionalGroupsSequence = [Dataset() for _ in VOLUME]
    dataset.PerFrameFunctionalGroupsSequence[3].FrameVOILUTSequence = [window]
    dataset.save_as(path, enforce_file_format=True)
    frames = to_gray_levels(decode_frames(path))
    np.testing.assert_array_equal(frames[3], np.where(VOLUME[3] > 100, 255, 0))
    np.testing.assert_array_equal(frames[4], VOLUME[4])


def test_tiff_pages_of_different_sizes_are_unreadable(tmp_path):
    write_tiff_pages(tmp_path / "mixed.tif", [*VOLUME, VOLUME[0, :10]])
    with pytest.raises(hilum.Unreadable, match="differ in size"):
        decode_frames(tmp_path / "mixed.tif")


def test_volume_over_the_frame_limit_is_unreadable(tmp_path):
    dataset = write_dicom_volume(tmp_path / "huge.dcm")
    dataset.NumberOfFrames = 10**7
    dataset.save_as(tmp_path / "huge.dcm", enforce_file_format=True)
    with pytest.raises(hilum.Unreadable, match="limit of 2,000"):
        decode_frames(tmp_path / "huge.dcm")


def test_spectralis_file_matches_the_device_export(shared):
    pytest.importorskip("eyepy")
    actual = hilum.read_image(shared / "formats/oct/spectralis_line.vol")
    expected = hilum.read_image(shared / "formats/oct/spectralis_line.png")
    assert np.abs(actual - expected).max() < 1.5 / 255


def test_vol_frames_keep_the_file_order(shared):
    pytest.importorskip("eyepy")
    path = shared / "formats/oct/synthetic_10x40x50.vol"
    frame_count, height, width = 10, 40, 50
    header_length = 256 // 4 + 17 * width  # in float32 values: a fixed header and 17 surfaces
    record_length = header_length + height * width
    records = np.frombuffer(path.read_bytes(), "<f4")[-frame_count * record_length :].reshape(frame_count, -1)
    actual = [frame.to_stored_values() for frame in decode_frames(path)]
    np.testing.assert_allclose(actual, records[:, header_length:].reshape(frame_count, height, width), atol=1e-3)


def test_e2e_frames_are_sorted_by_slice(tmp_path):
    pytest.importorskip("eyepy")
    frames = decode_frames(write_e2e(tmp_path / "volume.e2e", [1], 3))
    assert np.argwhere(to_gray_levels(frames) == 255).tolist() == [[index, 1, index] for index in range(3)]
    assert frames[0].header == {"patient": "p7"}


@pytest.mark.parametrize(
    ("series_numbers", "declared_frame_count", "message"), [([1, 2], 3, "2 OCT series"), ([1], 5, "3 of its 5")]
)
def test_e2e_without_exactly_one_complete_series_is_unreadable(series_numbers, declared_frame_count, message, tmp_path):
    pytest.importorskip("eyepy")
    with pytest.raises(hilum.Unreadable, match=message):
        decode_frames(write_e2e(tmp_path / "volume.e2e", series_numbers, declared_frame_count))
