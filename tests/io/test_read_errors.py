"""Format detection, inputs that a task cannot take, program errors, and the state of the user's process."""

import subprocess
import sys
from importlib import import_module

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from support.dicom_files import create_dataset, save_dataset

import hilum
from hilum.inference.preprocessing import Preprocessing, preprocess_image
from hilum.io.file_format import FileFormat, detect_file_format
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.intensity import IntensityScale
from hilum.tasks.anomalies.preprocessing import FramePreprocessor
from hilum.utils.read_errors import convert_read_errors
from hilum.utils.worker_pool import WorkerPool

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)


@pytest.mark.parametrize("file_format", ["png", "jpeg", "bmp", "tiff", "pdf"])
def test_the_content_determines_the_format(tmp_path, file_format):
    Image.fromarray(PIXELS).save(tmp_path / "image.dcm", format=file_format)
    assert detect_file_format(tmp_path / "image.dcm") is FileFormat(file_format)


def test_ambiguous_signatures_are_resolved():
    assert detect_file_format(b"II*\0".ljust(128, b"\0") + b"DICM") is FileFormat.DICOM
    assert detect_file_format(b"BMI,age,sex,weight,height\n") is FileFormat.UNKNOWN


@pytest.mark.parametrize("name", ["slide.vsi", "SLIDE.VSI"])
def test_an_olympus_preview_is_refused(tmp_path, name):
    tifffile.imwrite(tmp_path / name, PIXELS)
    with pytest.raises(hilum.Unreadable, match=r"Olympus .* OME-TIFF"):
        ImageSource(name, tmp_path / name).open_image()


def write_aperio(directory, width=2560):
    pixels = np.tile(PIXELS, (1, width // 64))
    tifffile.imwrite(directory / "slide", pixels, description="Aperio Image Library|MPP = 0.5", metadata=None)
    return directory / "slide"


def write_tiled(directory, width=2560):
    pixels = np.tile(PIXELS, (1, width // 64))
    tifffile.imwrite(directory / "slide", pixels, tile=(64, 64), resolution=(2500, 2500), resolutionunit="CENTIMETER")
    return directory / "slide"


def write_pyramid(directory):
    pixels = np.tile(PIXELS, (1, 40))
    with tifffile.TiffWriter(directory / "slide", ome=True) as writer:
        writer.write(pixels, tile=(64, 64), subifds=1)
        writer.write(pixels[::2, ::2], tile=(64, 64), subfiletype=1)
    return directory / "slide"


def write_dicom_slide(directory):
    return save_dataset(create_dataset(PIXELS, SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage), directory)


@pytest.mark.parametrize("write_slide", [write_aperio, write_tiled, write_pyramid, write_dicom_slide])
def test_a_slide_is_refused_as_one_image_unless_it_has_a_rectangle(tmp_path, write_slide):
    path = write_slide(tmp_path)
    with pytest.raises(hilum.Unreadable, match=r"whole slide.*tissue task"):
        preprocess_image(ImageSource("slide", path), Preprocessing(size=32, detail=32, channels=3, stretch=True))
    assert ImageSource("slide", path, Region(0, 0, 32, 32)).open_image()[1] == (0, 0, 32, 32)


@pytest.mark.parametrize("write_patch", [write_aperio, write_tiled])
@pytest.mark.parametrize("width", [64, 512, 2048])
def test_a_patch_with_slide_metadata_is_not_a_slide(tmp_path, write_patch, width):
    image, _ = ImageSource("patch", write_patch(tmp_path, width)).open_image()
    assert image.pixels.shape == (64, width)


def test_a_small_real_slide_is_refused_as_one_image(shared):
    with pytest.raises(hilum.Unreadable, match="whole slide"):
        ImageSource("slide", shared / "formats/slides/CMU-1-Small-Region.svs").open_image()


@pytest.mark.parametrize("frame_count", [1, 5])
def test_anomalies_fail_a_file_of_another_bit_depth(frame_count):
    scale = IntensityScale({"uint8": (0, 255), "uint16": (0, 65535)}, own_values=False, types=["uint8"])
    preprocessor = FramePreprocessor(Preprocessing(size=32, detail=32, channels=1, stretch=False, scale=scale))
    volume = np.stack([PIXELS] * frame_count).squeeze()
    assert len(preprocessor.preprocess_file(ImageSource("8 bits", volume)).frames) == frame_count
    with pytest.raises(hilum.Unreadable, match="not on the model's scale"):
        preprocessor.preprocess_file(ImageSource("12 bits", volume.astype(np.uint16) * 16))


@pytest.mark.parametrize("error_type", [ImportError, TypeError, AttributeError, NameError, KeyError, RuntimeError])
def test_a_defect_in_a_reader_is_not_a_damaged_file(tmp_path, monkeypatch, error_type):
    def raise_error(*_):
        raise error_type("defect")

    (tmp_path / "image.png").write_bytes(imagecodecs.png_encode(PIXELS))
    monkeypatch.setattr("hilum.io.images.apply_orientation", raise_error)
    with pytest.raises(error_type, match="defect"):
        hilum.read_image(tmp_path / "image.png")


def test_a_missing_library_is_not_a_damaged_file(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "image.tif", PIXELS)
    monkeypatch.delitem(sys.modules, "hilum.io.tiff_images", raising=False)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(ImportError, match="tifffile"):
        hilum.read_image(tmp_path / "image.tif")


@pytest.mark.parametrize(
    ("photometric", "tag", "value", "dtype"),
    [
        ("ycbcr", "YCbCrSubSampling", (2, 0), "H"),
        ("palette", "ColorMap", b"none", "B"),
        ("minisblack", "StripByteCounts", "text", "s"),
    ],
)
def test_a_malformed_tiff_tag_is_not_a_program_error(tmp_path, photometric, tag, value, dtype):
    options = {"ycbcr": {"subsampling": (1, 1)}, "palette": {"colormap": np.zeros((3, 256), np.uint16)}}
    pixels = np.dstack([PIXELS] * 3) if photometric == "ycbcr" else PIXELS
    tifffile.imwrite(tmp_path / "image.tif", pixels, photometric=photometric, **options.get(photometric, {}))
    with tifffile.TiffFile(tmp_path / "image.tif", mode="r+") as tiff:
        tiff.pages.first.tags[tag].overwrite(value, dtype=dtype)
    with pytest.raises(hilum.Unreadable, match="damaged"):
        hilum.read_image(tmp_path / "image.tif")


def test_a_lack_of_memory_is_not_a_damaged_file():
    with pytest.raises(hilum.Unreadable, match="not enough memory"), convert_read_errors():
        raise MemoryError


def test_a_program_error_in_a_worker_stops_the_job():
    with WorkerPool(1) as pool, pytest.raises(ModuleNotFoundError, match="no_such_library"):
        list(pool.map(import_module, ["no_such_library"]))


def test_an_image_over_pillows_limit_is_read(tmp_path, monkeypatch):
    Image.fromarray(PIXELS).save(tmp_path / "image.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert hilum.read_image(tmp_path / "image.jpg").shape == PIXELS.shape
    assert Image.MAX_IMAGE_PIXELS == 10


USER_SCRIPT = """
import ctypes, gc
from PIL import Image

limits = Image.MAX_IMAGE_PIXELS, gc.get_threshold()
import hilum
import cv2, numpy

assert cv2.imencode(".png", numpy.zeros((64, 64), numpy.uint8))[0]  # aborts if gdcm was loaded before NumPy
from hilum.utils.process_tuning import keep_freed_memory

assert hilum.read_image("image.dcm").shape == (64, 64)
assert (Image.MAX_IMAGE_PIXELS, gc.get_threshold()) == limits
ctypes.CDLL = None  # any call of mallopt would fail
keep_freed_memory()
"""


def test_a_users_process_keeps_its_settings_and_may_have_a_dl_directory(tmp_path):
    (tmp_path / "dl").mkdir()
    save_dataset(create_dataset(PIXELS), tmp_path)
    result = subprocess.run(
        [sys.executable, "-c", USER_SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
