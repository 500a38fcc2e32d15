"""DICOM files with padding, shutters, or a header that misstates the pixels."""

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from support.dicom_files import create_dataset, create_item, create_lut_sequence, save_dataset

import hilum
from hilum.inference.preprocessing import Preprocessing, preprocess_image
from hilum.io.image_source import ImageSource
from hilum.io.images import decode_frames

RAMP = np.linspace(1000, 3000, 48 * 64).reshape(48, 64).round().astype(np.uint16)
STRETCHED_RAMP = (RAMP - 1000) / 2000
VOLUME = np.stack([np.roll(RAMP, 9 * index, axis=0) for index in range(4)])


@pytest.fixture
def render_dicom(tmp_path):
    return lambda *arguments, **attributes: hilum.read_image(
        save_dataset(create_dataset(*arguments, **attributes), tmp_path)
    )


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def read_volume(dataset, directory):
    return np.stack([frame.to_float() for frame in decode_frames(save_dataset(dataset, directory))])


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    ("dtype", "fill", "representation", "value", "limit"),
    [
        ("u2", 0, "US", 0, None),
        ("u2", 4095, "US", 4095, None),
        ("u2", 4000, "US", 4095, 3900),
        ("i2", -2000, "SS", -2000, None),
        ("i2", -2000, "US", 2**16 - 2000, None),
    ],
)
def test_padding_is_black_and_outside_the_range(tmp_path, photometric, dtype, fill, representation, value, limit):
    dataset = create_dataset(np.pad(RAMP.astype(dtype), 8, constant_values=fill), photometric)
    dataset.add_new("PixelPaddingValue", representation, value)
    if limit:
        dataset.add_new("PixelPaddingRangeLimit", representation, limit)
    expected = STRETCHED_RAMP if photometric == "MONOCHROME2" else 1 - STRETCHED_RAMP
    assert_close(read_volume(dataset, tmp_path)[0], np.pad(expected, 8))


def test_saturated_anatomy_with_the_padding_value_stays_white(tmp_path):
    stored = np.pad(RAMP, 8, constant_values=4095)
    stored[30, 30] = 4095
    dataset = create_dataset(stored)
    dataset.add_new("PixelPaddingValue", "US", 4095)
    image = read_volume(dataset, tmp_path)[0]
    assert image[0, 0] == 0
    assert image[30, 30] == 1


@pytest.mark.parametrize(
    "attributes",
    [
        {"WindowCenter": 40, "WindowWidth": 400},
        {"WindowCenter": 20000, "WindowWidth": 4000},
        {"WindowCenter": 0.5, "WindowWidth": 0.9},
        {"WindowCenter": 0, "WindowWidth": 1},
        {"WindowCenter": 2000, "WindowWidth": 0},
        {"WindowCenter": 32768, "WindowWidth": 65536},
        {"WindowCenter": 128, "WindowWidth": 256, "VOILUTFunction": "SIGMOID"},
        {"VOILUTSequence": create_lut_sequence(np.arange(4096), bit_count=16)},
        {"VOILUTSequence": create_lut_sequence(np.zeros(4096), bit_count=12)},
        {"VOILUTSequence": create_lut_sequence(np.arange(256), bit_count=8)},
    ],
    ids=lambda attributes: "-".join(str(value)[:8] for value in attributes.values()),
)
def test_a_voi_that_hides_the_content_is_ignored(render_dicom, attributes):
    assert_close(render_dicom(RAMP, Modality="DX", **attributes), STRETCHED_RAMP)


def test_the_first_usable_window_applies(render_dicom):
    image = render_dicom(RAMP, WindowCenter=[40, 2000.5], WindowWidth=[400, 4001])
    assert_close(image, RAMP / 4000)


def test_a_narrow_ct_window_is_kept(render_dicom):
    image = render_dicom(RAMP, Modality="CT", WindowCenter=2900.5, WindowWidth=81)
    assert_close(image, np.clip((RAMP - 2860.0) / 80, 0, 1))


@pytest.mark.parametrize("keyword", ["ModalityLUTSequence", "VOILUTSequence"])
@pytest.mark.parametrize("elements", [(), ("LUTDescriptor",), ("LUTDescriptor", "LUTData")])
def test_an_empty_lut_item_is_skipped(render_dicom, keyword, elements):
    item = Dataset()
    for element in elements:
        item.add_new(element, "US", None)
    assert_close(render_dicom(RAMP, **{keyword: [item]}), STRETCHED_RAMP)


@pytest.mark.parametrize("keyword", ["WindowCenter", "WindowWidth", "RescaleSlope", "RescaleIntercept"])
@pytest.mark.parametrize("text", [b"1234,5", b"NaN   ", b"auto  "])
def test_a_malformed_number_skips_its_step(tmp_path, keyword, text):
    attributes = {"WindowCenter": 2000, "WindowWidth": 4000, keyword: "1234.5"}
    path = save_dataset(create_dataset(RAMP, **attributes), tmp_path)
    path.write_bytes(path.read_bytes().replace(b"1234.5", text, 1))
    assert_close(hilum.read_image(path), STRETCHED_RAMP)


@pytest.mark.parametrize("stated_count", [None, 0, 1, 3])
@pytest.mark.parametrize("syntax", [None, uid.RLELossless, uid.JPEG2000Lossless], ids=["native", "RLE", "JPEG 2000"])
def test_frames_beyond_the_stated_count_are_read(tmp_path, syntax, stated_count):
    dataset = create_dataset(VOLUME)
    if syntax:
        dataset.compress(syntax)
    if stated_count is None:
        del dataset.NumberOfFrames
    else:
        dataset.NumberOfFrames = stated_count
    assert_close(read_volume(dataset, tmp_path), (VOLUME - 1000) / 2000)


@pytest.mark.parametrize("frame_count", [1, 4])
def test_fragments_of_one_frame_are_not_frames(tmp_path, frame_count):
    frames = (VOLUME[:frame_count] // 16).astype(np.uint8)
    dataset = create_dataset(frames[0], WindowCenter=128, WindowWidth=256)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    streams = [imagecodecs.jpeg8_encode(frame, 100) for frame in frames]
    dataset.PixelData = encapsulate(streams, fragments_per_frame=3, has_bot=False)
    np.testing.assert_allclose(read_volume(dataset, tmp_path) * 255, frames, atol=2)


@pytest.mark.parametrize(("stated_count", "byte_count"), [(5, VOLUME.nbytes), (1, VOLUME.nbytes - 1000)])
def test_a_partial_or_missing_frame_is_a_failure(tmp_path, stated_count, byte_count):
    dataset = create_dataset(VOLUME, NumberOfFrames=stated_count, PixelData=VOLUME.tobytes()[:byte_count])
    with pytest.raises(hilum.Unreadable, match=r"truncated|frames"):
        read_volume(dataset, tmp_path)


@pytest.mark.parametrize("dtype", ["u2", "i2"])
@pytest.mark.parametrize(("high_bit", "shift"), [(15, 4), (13, 2), (15, 0)])
def test_stored_bits_are_read_below_the_high_bit(render_dicom, dtype, high_bit, shift):
    stored = RAMP.astype(dtype) - (2000 if dtype == "i2" else 0)
    assert_close(render_dicom(stored << shift, BitsStored=12, HighBit=high_bit), STRETCHED_RAMP)


@pytest.mark.parametrize(
    ("bit_count", "dtype", "factor"), [(16, "<u2", 257), (16, "<u2", 1), (8, "<u2", 1), (8, "u1", 1)]
)
def test_palette_entries_span_their_real_range(tmp_path, bit_count, dtype, factor):
    indices = (RAMP // 16).astype(np.uint8)
    palette = np.stack([np.arange(256), 255 - np.arange(256), np.full(256, 200)], axis=1)
    dataset = create_dataset(indices, "PALETTE COLOR")
    for color, entries in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        dataset.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [256, 0, bit_count])
        dataset.add_new(f"{color}PaletteColorLookupTableData", "OW", (entries * factor).astype(dtype).tobytes())
    assert_close(read_volume(dataset, tmp_path)[0], palette[indices] / 255)


RECTANGLE = {
    "ShutterLeftVerticalEdge": 11,
    "ShutterRightVerticalEdge": 50,
    "ShutterUpperHorizontalEdge": 6,
    "ShutterLowerHorizontalEdge": 40,
}
CIRCLE = {"CenterOfCircularShutter": [24, 32], "RadiusOfCircularShutter": 20}
ROWS, COLUMNS = np.mgrid[1:49, 1:65]
IN_RECTANGLE = (ROWS >= 6) & (ROWS <= 40) & (COLUMNS >= 11) & (COLUMNS <= 50)
IN_CIRCLE = np.hypot(ROWS - 24, COLUMNS - 32) <= 20


@pytest.mark.parametrize(
    ("attributes", "visible"),
    [
        ({"ShutterShape": "RECTANGULAR", **RECTANGLE}, IN_RECTANGLE),
        ({"ShutterShape": "CIRCULAR", **CIRCLE}, IN_CIRCLE),
        ({"ShutterShape": ["RECTANGULAR", "CIRCULAR"], **RECTANGLE, **CIRCLE}, IN_RECTANGLE & IN_CIRCLE),
        ({"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [6, 11, 6, 50, 40, 50, 40, 11]}, IN_RECTANGLE),
        ({"ShutterShape": "RECTANGULAR", **dict.fromkeys(RECTANGLE, 0)}, ROWS > 0),
        ({"ShutterShape": "CIRCULAR"}, ROWS > 0),
    ],
    ids=["rectangle", "circle", "both", "polygon", "zero edges", "incomplete"],
)
def test_shuttered_pixels_are_black_and_outside_the_range(render_dicom, attributes, visible):
    stored = np.where(visible, RAMP, 4095).astype(np.uint16)
    expected = (stored - float(RAMP[visible].min())) / np.ptp(RAMP[visible])
    assert_close(render_dicom(stored, **attributes), expected * visible)


def test_a_shutter_in_a_functional_group_has_its_presentation_value(render_dicom):
    shutter = create_item(ShutterShape="RECTANGULAR", ShutterPresentationValue=65535, **RECTANGLE)
    image = render_dicom(RAMP, SharedFunctionalGroupsSequence=[create_item(FrameDisplayShutterSequence=[shutter])])
    assert (image[~IN_RECTANGLE] == 1).all()


@pytest.mark.parametrize("value", [0, 1234])
def test_a_constant_image_is_a_failure(tmp_path, value):
    path = save_dataset(create_dataset(np.full_like(RAMP, value)), tmp_path)
    with pytest.raises(hilum.Unreadable, match="blank"):
        preprocess_image(ImageSource("image", path), Preprocessing(32, 32, 1, stretch=True))


@pytest.mark.parametrize("syntax", [uid.MPEG4HP41, "1.2.3.4"])
def test_an_unsupported_transfer_syntax_is_named(tmp_path, syntax):
    dataset = create_dataset(RAMP, PixelData=encapsulate([bytes(100)]))
    dataset["PixelData"].is_undefined_length = True
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(tmp_path / "video.dcm", implicit_vr=False, little_endian=True, enforce_file_format=True)
    with pytest.raises(hilum.Unreadable, match=r"transfer syntax .* is not supported"):
        hilum.read_image(tmp_path / "video.dcm")
