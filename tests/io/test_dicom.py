"""The DICOM grayscale pipeline, truncated files, and agreement with DCMTK on real files."""

import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate, get_frame
from support.common import SHARED, read_rows
from support.dicom_files import create_dataset, create_item, create_lut_sequence, save_dataset

import hilum
from hilum.io.images import decode_image

STORED = np.array([[0, 1000, 2000], [2500, 3000, 4095]], np.uint16)
REFERENCE_TABLE = SHARED / "formats/dicom.csv"
REFERENCE_ROWS = read_rows(REFERENCE_TABLE) if REFERENCE_TABLE.exists() else []


def render_dicom(tmp_path, stored=STORED, photometric="MONOCHROME2", **attributes):
    return hilum.read_image(save_dataset(create_dataset(stored, photometric, **attributes), tmp_path))


def assert_close(image, expected):
    np.testing.assert_allclose(image, expected, atol=1e-4)


def test_with_no_window_the_range_is_stretched(tmp_path):
    assert_close(
        render_dicom(tmp_path, ModalityLUTSequence=[], VOILUTSequence=[], WindowCenter=None, WindowWidth=None),
        STORED / 4095,
    )


def test_the_first_window_applies_after_the_rescale(tmp_path):
    signed = np.array([[-600, -50, 0, 50, 600]], np.int16)
    image = render_dicom(
        tmp_path, signed, RescaleSlope=2, RescaleIntercept=10, WindowCenter=[10.5, 9], WindowWidth=[401, 9]
    )
    assert_close(image, [[0, 0.25, 0.5, 0.75, 1]])


def test_sigmoid_and_linear_exact_windows_follow_the_standard(tmp_path):
    window = {"WindowCenter": 2000, "WindowWidth": 2000}
    centered = STORED - 2000.0
    assert_close(render_dicom(tmp_path, VOILUTFunction="SIGMOID", **window), 1 / (1 + np.exp(-4 * centered / 2000)))
    assert_close(render_dicom(tmp_path, VOILUTFunction="LINEAR_EXACT", **window), np.clip(centered / 2000 + 0.5, 0, 1))


def test_nonlinear_modality_and_voi_luts_are_applied_in_order(tmp_path):
    curve = np.rint((np.arange(4096) / 4095) ** 2 * 4095)
    assert_close(render_dicom(tmp_path, ModalityLUTSequence=create_lut_sequence(curve)), curve[STORED] / 4095)
    assert_close(render_dicom(tmp_path, VOILUTSequence=create_lut_sequence(curve, bit_count=12)), curve[STORED] / 4095)
    both = render_dicom(
        tmp_path,
        ModalityLUTSequence=create_lut_sequence(curve),
        VOILUTSequence=create_lut_sequence(curve, bit_count=12),
    )
    assert_close(both, curve[curve[STORED].astype(int)] / 4095)


def test_a_lut_clamps_outside_its_range_and_may_start_below_zero(tmp_path):
    signed = np.array([[-9, -1, 0, 1, 9]], np.int16)
    assert_close(
        render_dicom(tmp_path, signed, VOILUTSequence=create_lut_sequence([0, 51, 255], first_input=-1, bit_count=8)),
        [[0, 0, 0.2, 1, 1]],
    )


@pytest.mark.parametrize(
    ("photometric", "shape"), [("MONOCHROME1", None), ("MONOCHROME1", "INVERSE"), ("MONOCHROME2", "INVERSE")]
)
def test_polarity_is_inverted_once(tmp_path, photometric, shape):
    assert_close(render_dicom(tmp_path, photometric=photometric, PresentationLUTShape=shape), 1 - STORED / 4095)


def test_a_window_in_a_functional_group_is_applied(tmp_path):
    groups = [create_item(FrameVOILUTSequence=[create_item(WindowCenter=1000.5, WindowWidth=2001)])]
    assert_close(render_dicom(tmp_path, SharedFunctionalGroupsSequence=groups), np.clip(STORED / 2000, 0, 1))


def test_a_truncated_file_is_unreadable(tmp_path):
    render_dicom(tmp_path, np.zeros((50, 50), np.uint16))
    content = (tmp_path / "image.dcm").read_bytes()
    for length in (140, 300, len(content) // 2, len(content) - 10):
        (tmp_path / "image.dcm").write_bytes(content[:length])
        with pytest.raises(hilum.Unreadable, match="truncated"):
            hilum.read_image(tmp_path / "image.dcm")


@pytest.mark.parametrize("row", REFERENCE_ROWS, ids=lambda row: row["file"])
def test_real_files_match_the_dcmtk_rendering(shared, row):
    path = shared / "formats/dicom" / row["file"]
    if not row["mean_grey"]:
        with pytest.raises(hilum.Unreadable, match="no pixels"):
            hilum.read_image(path)
        return
    image = hilum.read_image(path)
    assert image.shape[:2] == (int(row["rows"]), int(row["columns"]))
    luma = image if image.ndim == 2 else image @ [0.299, 0.587, 0.114]
    assert luma.mean() * 255 == pytest.approx(float(row["mean_grey"]), abs=1)


@pytest.mark.parametrize("name", ["RG2_JPLY_fixed.dcm", "RG3_J2KI.dcm", "MR_small_jpeg_ls_lossless.dcm"])
def test_a_truncated_stream_in_a_complete_file_is_unreadable(shared, tmp_path, name):
    dataset = pydicom.dcmread(shared / "formats/dicom" / name)
    stream = get_frame(dataset.PixelData, 0, number_of_frames=1)
    dataset.PixelData = encapsulate([stream[: len(stream) // 2]])
    dataset.save_as(tmp_path / name)
    with pytest.raises(hilum.Unreadable, match="truncated"):
        hilum.read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("stored", "inverted"), [(STORED, 65535 - STORED), (STORED.view("i2"), -1 - STORED.view("i2"))]
)
def test_either_polarity_has_the_same_stored_values(tmp_path, stored, inverted):
    for pixels, photometric in ((stored, "MONOCHROME2"), (inverted, "MONOCHROME1")):
        render_dicom(tmp_path, pixels, photometric)
        np.testing.assert_allclose(decode_image(tmp_path / "image.dcm").to_stored_values(), stored, atol=0.1)


def test_a_deflated_file_is_rejected_before_it_is_inflated_beyond_the_limit(tmp_path, monkeypatch):
    dataset = create_dataset(np.zeros((512, 512), np.uint16))
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    path = save_dataset(dataset, tmp_path)
    assert hilum.read_image(path).shape == (512, 512)
    monkeypatch.setattr("hilum.io.decoded_image.MAX_PIXEL_COUNT", 60_000)
    with pytest.raises(hilum.Unreadable, match="unpacks to more"):
        hilum.read_image(path)
