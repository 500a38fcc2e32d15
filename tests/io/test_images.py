"""Decoding of PNG, JPEG and TIFF files, cropping, and downsampling."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

import hilum
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.resizing import downsample_to_uint8

RNG = np.random.default_rng(0)
GRAY8 = RNG.integers(0, 256, (20, 30), np.uint8)
RGB8 = RNG.integers(0, 256, (20, 30, 3), np.uint8)
RGB16 = RNG.integers(0, 65536, (20, 30, 3), np.uint16)


def encode_tiff(pixels):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack")
    return buffer.getvalue()


@pytest.mark.parametrize("pixels", [GRAY8, RGB8, RGB16, RGB16[..., 0].copy()], ids=["L", "RGB", "RGB16", "L16"])
@pytest.mark.parametrize("encode", [imagecodecs.png_encode, encode_tiff])
def test_lossless_files_are_decoded_exactly_regardless_of_extension(tmp_path, pixels, encode):
    (tmp_path / "scan.jpg").write_bytes(encode(pixels))
    image = hilum.read_image(tmp_path / "scan.jpg")
    assert image.dtype == np.float32
    np.testing.assert_allclose(image, pixels / np.iinfo(pixels.dtype).max, atol=1e-7)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("mode", "displayed_mode"), [("P", "RGB"), ("1", "L"), ("LA", "L"), ("RGBA", "RGB")])
def test_palette_bilevel_and_opaque_alpha_modes_agree_with_pillow(tmp_path, suffix, mode, displayed_mode):
    image = Image.fromarray(RGB8).convert(mode)
    image.save(tmp_path / f"scan.{suffix}")
    np.testing.assert_allclose(
        hilum.read_image(tmp_path / f"scan.{suffix}") * 255, image.convert(displayed_mode), atol=1
    )


def test_transparency_is_composited_over_black(tmp_path):
    Image.fromarray(np.array([[[200, 255], [200, 51], [200, 0]]], np.uint8)).save(tmp_path / "scan.png")
    np.testing.assert_allclose(hilum.read_image(tmp_path / "scan.png") * 255, [[200, 40, 0]], atol=1)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_agrees_with_pillow(tmp_path, suffix, orientation):
    path = tmp_path / f"scan.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB8).save(path, exif=exif)
    with Image.open(path) as image:
        np.testing.assert_allclose(hilum.read_image(path) * 255, ImageOps.exif_transpose(image), atol=0.01)


def test_miniswhite_and_planar_tiffs_are_decoded(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB16[..., 0], photometric="miniswhite")
    tifffile.imwrite(tmp_path / "b.tif", RGB8.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    np.testing.assert_allclose(hilum.read_image(tmp_path / "a.tif"), 1 - RGB16[..., 0] / 65535, atol=1e-6)
    np.testing.assert_allclose(hilum.read_image(tmp_path / "b.tif"), RGB8 / 255, atol=1e-6)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize("kept_fraction", [0.02, 0.5, 0.98])
def test_a_truncated_file_is_unreadable(tmp_path, suffix, kept_fraction):
    path = tmp_path / f"scan.{suffix}"
    Image.fromarray(RNG.integers(0, 256, (200, 200), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(hilum.Unreadable, match="truncated"):
        hilum.read_image(path)


@pytest.mark.parametrize(
    ("content", "reason"), [(b"", "empty"), (b"dear colleague", "not a PNG"), (None, "cannot open")]
)
def test_a_file_that_is_not_an_image_fails_with_the_reason(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "scan.png").write_bytes(content)
    with pytest.raises(hilum.Unreadable, match=f"scan.png: .*{reason}"):
        hilum.read_image(tmp_path / "scan.png")


def test_too_many_pixels_are_refused_from_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr("hilum.io.decoded_image.MAX_PIXEL_COUNT", GRAY8.size - 1)
    Image.fromarray(GRAY8).save(tmp_path / "huge.png")
    with pytest.raises(hilum.Unreadable, match="over the limit"):
        hilum.read_image(tmp_path / "huge.png")


def test_a_stack_is_rejected_as_a_single_image(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([GRAY8] * 5))
    with pytest.raises(hilum.Unreadable, match="5 frames"):
        ImageSource("stack", tmp_path / "stack.tif").open_image()


def test_a_crop_is_clipped_to_the_image():
    assert ImageSource("a", GRAY8, Region(-5, 10, 20, 50)).open_image()[1] == (0, 10, 15, 10)
    with pytest.raises(hilum.Unreadable, match="outside"):
        ImageSource("a", GRAY8, Region(30, 0, 5, 5)).open_image()


def test_12_bit_data_in_uint16_downsamples_like_8_bit_data():
    gray12 = GRAY8.astype(np.uint16) * 16
    np.testing.assert_allclose(
        downsample_to_uint8(gray12, 32, stretch=True), downsample_to_uint8(GRAY8, 32, stretch=True), atol=1
    )
    assert downsample_to_uint8(gray12, 32, stretch=False).max() == 16
