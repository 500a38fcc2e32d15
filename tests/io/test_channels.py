"""Channels, color spaces and auxiliary images of TIFF files."""

from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import hilum
from hilum.inference.preprocessing import Preprocessing, preprocess_image
from hilum.io.image_source import ImageSource
from hilum.io.images import convert_array, decode_frames

PLANES = np.random.default_rng(0).integers(0, 65536, (5, 24, 32), np.uint16)
RED, GREEN, BLUE = -16776961, 16711935, 65535  # as OME writes them


@pytest.fixture
def path(tmp_path):
    return tmp_path / "field.tif"


def assert_planes(image, *indices):
    """Assert that the red, green and blue of `image`, or its gray, are these planes. None stands for black."""
    planes = [np.zeros_like(PLANES[0]) if index is None else PLANES[index] for index in indices]
    np.testing.assert_allclose(image, np.dstack(planes).squeeze() / 65535, atol=1e-4)


def write_ome(path, count, **channel_attributes):
    metadata = {"axes": "CYX", "Channel": channel_attributes}
    tifffile.imwrite(path, PLANES[:count], ome=True, photometric="minisblack", metadata=metadata)


@pytest.mark.parametrize("layout", ["contig", "separate"])
@pytest.mark.parametrize(
    ("photometric", "count", "expected"),
    [("rgb", 4, (0, 1, 2)), ("minisblack", 4, (0, 1, 2)), ("minisblack", 2, (0, 1, None))],
)
def test_an_unspecified_extra_sample_is_not_alpha(path, layout, photometric, count, expected):
    samples = PLANES[:count] if layout == "separate" else np.dstack(PLANES[:count])
    extra_samples = ["unspecified"] * (count - (3 if photometric == "rgb" else 1))
    tifffile.imwrite(path, samples, photometric=photometric, planarconfig=layout, extrasamples=extra_samples)
    assert_planes(hilum.read_image(path), *expected)


def test_declared_alpha_is_applied_once(path):
    samples = np.dstack(PLANES[:4])
    tifffile.imwrite(path, samples, photometric="rgb", extrasamples=["unassalpha"])
    np.testing.assert_allclose(hilum.read_image(path), samples[..., :3] / 65535 * samples[..., 3:] / 65535, atol=1e-4)
    assert_planes(hilum.read_image(path, channels=[3]), 3)
    tifffile.imwrite(path, samples, photometric="rgb", extrasamples=["assocalpha"])
    assert_planes(hilum.read_image(path), 0, 1, 2)


def test_the_last_channel_of_an_array_is_not_alpha():
    assert_planes(convert_array(np.dstack(PLANES[:4])).to_float(), 0, 1, 2)
    assert_planes(convert_array(np.dstack(PLANES[:2])).to_float(), 0, 1, None)


@pytest.mark.parametrize(
    ("count", "attributes", "expected"),
    [
        (3, {}, (0, 1, 2)),
        (3, {"Color": [BLUE, GREEN, RED]}, (2, 1, 0)),
        (2, {"Color": [BLUE, GREEN]}, (None, 1, 0)),
        (3, {"Color": [-1, -1, -1]}, (0, 1, 2)),
        (4, {"Color": [-16711681, BLUE, GREEN, RED]}, (3, 2, 1)),
    ],
)
def test_ome_channels_take_their_stated_color_or_else_their_order(path, count, attributes, expected):
    write_ome(path, count, **attributes)
    (frame,) = decode_frames(path)
    assert_planes(frame.to_float(), *expected)
    assert frame.frame_count == 1
    assert frame.unused_channels == max(count - 3, 0)


def test_imagej_channels_take_their_lookup_tables_and_labels(path):
    tables = [np.outer(color, np.arange(256)).astype(np.uint8) for color in ((0, 0, 1), (0, 1, 0))]
    metadata = {"axes": "CYX", "LUTs": tables, "Labels": ["DAPI", "FITC"]}
    tifffile.imwrite(path, PLANES[:2], imagej=True, metadata=metadata)
    assert_planes(hilum.read_image(path), None, 1, 0)
    assert_planes(hilum.read_image(path, channels="FITC"), 1)


@pytest.mark.parametrize(("kind", "axes"), [("imagej", "ZCYX"), ("ome", "ZCYX"), ("ome", "CZYX")])
def test_a_hyperstack_is_a_volume_of_composites(path, kind, axes):
    stack = PLANES[:4].reshape(2, 2, 24, 32)
    stack = stack if axes == "ZCYX" else stack.swapaxes(0, 1)
    tifffile.imwrite(path, stack, photometric="minisblack", metadata={"axes": axes}, **{kind: True})
    first, second = decode_frames(path)
    assert_planes(first.to_float(), 0, 1, None)
    assert_planes(second.to_float(), 2, 3, None)


@pytest.mark.parametrize(
    ("selection", "expected"), [("fitc", (1,)), ([4], (4,)), ("Cy5, 0", (3, 0, None)), (["2", "DAPI", 1], (2, 0, 1))]
)
def test_channels_are_selected_by_name_or_index(path, selection, expected):
    write_ome(path, 5, Name=["DAPI", "FITC", "TRITC", "Cy5", "Cy7"])
    assert_planes(hilum.read_image(path, channels=selection), *expected)


def test_a_color_of_a_png_can_be_selected(path):
    path.write_bytes(imagecodecs.png_encode(np.dstack(PLANES[:3])))
    assert_planes(hilum.read_image(path, channels="green"), 1)


def test_an_invalid_selection_names_the_option(path):
    write_ome(path, 2, Name=["DAPI", "FITC"])
    with pytest.raises(hilum.Unreadable, match=r"no channel 'Cy5'; choose with --channels from: 0 \(DAPI\), 1"):
        hilum.read_image(path, channels="Cy5")
    with pytest.raises(hilum.Refusal, match="at most 3"):
        hilum.read_image(path, channels="0,1,0,1")


def test_a_model_applies_its_stored_selection_by_name(path):
    write_ome(path, 2, Name=["DAPI", "FITC"])
    preprocessing = Preprocessing(size=32, detail=32, channels=1, stretch=True, channel_selection=("FITC",))
    expected = preprocess_image(ImageSource("field", PLANES[1]), replace(preprocessing, channel_selection=())).planes
    np.testing.assert_array_equal(preprocess_image(ImageSource("field", path), preprocessing).planes, expected)

    metadata = {"axes": "CYX", "Channel": {"Name": ["FITC", "DAPI"]}}
    tifffile.imwrite(path, PLANES[1::-1], ome=True, metadata=metadata)
    np.testing.assert_array_equal(preprocess_image(ImageSource("field", path), preprocessing).planes, expected)
    overridden = preprocess_image(ImageSource("field", path, channels=("DAPI",)), preprocessing)
    assert not np.array_equal(overridden.planes, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lzw"},
        {"compression": "zlib", "tile": (16, 16)},
        {"planarconfig": "separate"},
        {"compression": "jpeg"},
    ],
    ids=str,
)
def test_ycbcr_is_converted_to_rgb(path, options):
    expected = np.full((32, 32, 3), (200, 60, 140), np.uint8)
    samples = np.asarray(Image.fromarray(expected).convert("YCbCr"))
    samples = samples.transpose(2, 0, 1) if "planarconfig" in options else samples
    tifffile.imwrite(path, samples, photometric="ycbcr", subsampling=(1, 1), **options)
    np.testing.assert_allclose(hilum.read_image(path) * 255, expected, atol=3)


def test_subsampled_ycbcr_is_converted_to_rgb(path):
    luma, blue, red = Image.new("RGB", (1, 1), (200, 60, 140)).convert("YCbCr").getpixel((0, 0))
    tifffile.imwrite(path, np.zeros((16, 16, 3), np.uint8), photometric="ycbcr", subsampling=(1, 1))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["YCbCrSubSampling"].overwrite((2, 2))
        tiff.filehandle.seek(tiff.pages.first.dataoffsets[0])
        tiff.filehandle.write(bytes([luma] * 4 + [blue, red]) * 64)
    np.testing.assert_allclose(hilum.read_image(path) * 255, np.full((16, 16, 3), (200, 60, 140)), atol=3)


@pytest.mark.parametrize(
    ("name", "shape"), [("label", (8, 8)), ("label", (24, 32)), ("macro image", (64, 64)), ("Image0", (8, 8))]
)
def test_the_scan_of_an_ome_tiff_is_read_and_not_its_label(path, name, shape):
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(np.zeros((*shape, 3), np.uint8), metadata={"Name": name})
        writer.write(np.dstack(PLANES[:3]), photometric="rgb", metadata={"Name": "scan"})
    (frame,) = decode_frames(path)
    assert_planes(frame.to_float(), 0, 1, 2)


def test_a_leading_thumbnail_is_skipped(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(np.zeros((6, 8), np.uint8), subfiletype=1, metadata=None)
        writer.write(PLANES[0], metadata=None)
    assert_planes(hilum.read_image(path), 0)


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"ome": True}, {"ome": True, "photometric": "minisblack"}, {}], ids=str
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_volume_never_silently_loses_a_plane(path, options):
    tifffile.imwrite(path, PLANES[:4], **options)
    with pytest.raises(hilum.Unreadable, match=r"--channels.*Z axis"):
        ImageSource("stack", path).open_frames()
    (frame,), _ = ImageSource("stack", path, channels=("3",)).open_frames()
    assert_planes(frame.to_float(), 3)


def test_colored_channels_are_not_frames(path):
    write_ome(path, 4, Color=[RED, GREEN, BLUE, -16711681])
    (frame,), _ = ImageSource("field", path).open_frames()
    assert_planes(frame.to_float(), 0, 1, 2)


def test_imagej_slice_labels_do_not_describe_channels(path):
    tifffile.imwrite(path, PLANES, imagej=True, metadata={"Labels": [f"slice {index}" for index in range(5)]})
    frames, _ = ImageSource("stack", path).open_frames()
    np.testing.assert_array_equal([frame.pixels for frame in frames], PLANES)


@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_a_stain_that_is_declared_as_alpha_needs_a_selection(path, layout):
    planes = PLANES[:4] // 16
    tifffile.imwrite(
        path, planes if layout == "separate" else np.dstack(planes), photometric="rgb", planarconfig=layout
    )
    with pytest.raises(hilum.Unreadable, match=r"probably not alpha.*--channels"):
        hilum.read_image(path)
    np.testing.assert_allclose(hilum.read_image(path, channels="0,1,2"), np.dstack(planes[:3]) / 65535, atol=1e-6)
