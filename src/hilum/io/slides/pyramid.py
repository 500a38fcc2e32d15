"""Opening a slide of any format as a `Pyramid`."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import tifffile

from hilum.io.decoded_image import check_image_size
from hilum.io.file_format import FileFormat, detect_file_format
from hilum.io.image_source import ImageSource
from hilum.io.images import convert_array, decode_image, open_with_pillow
from hilum.io.slides.levels import Level, Pyramid, check_slide_size, composite_on_white, to_label_values
from hilum.io.slides.openslide_reader import open_with_openslide
from hilum.io.slides.tiff import find_main_series, has_alpha, is_raw_ycbcr, read_tiff_levels, read_tiff_mpp
from hilum.utils.atomic_write import atomic_write
from hilum.utils.disk_cache import DiskCache
from hilum.utils.errors import Refusal, Unreadable
from hilum.utils.hashing import compute_hash
from hilum.utils.read_errors import convert_read_errors

MAX_UNTILED_PIXELS = 2048**2  # a larger untiled image is first converted to a tiled TIFF in the cache
_MIN_FREE_DISK_BYTES = 2**20
_MICRONS_PER_INCH = 25400


def open_pyramid(source: ImageSource, labels: bool = False) -> Pyramid:
    """Open a slide, an ordinary image or an array. Tiles are decoded only when a level is read.

    Args:
        source: The input.
        labels: Read a file as a label image, with one class value per pixel, and not as RGB.

    Raises:
        Unreadable: The file is damaged, has an unsupported layout, or exceeds a limit.
    """
    if source.channels:
        raise Unreadable("--channels does not apply to slides, which are read as RGB; remove it")
    if isinstance(source.content, np.ndarray):
        array = source.content
        is_rgba = array.ndim == 3 and array.shape[2] == 4
        return _wrap_array(composite_on_white(array if is_rgba else convert_array(array).pixels))
    path = source.content
    file_format = detect_file_format(path)
    with convert_read_errors():
        vendor = None if labels else openslide.OpenSlide.detect_format(path)
        if vendor not in (None, "generic-tiff"):
            return open_with_openslide(path, vendor)
        if path.suffix.lower() == ".mrxs":  # the file itself is a JPEG preview
            raise Unreadable(
                f"its data directory {path.stem!r} is missing or incomplete; copy it beside the .mrxs file"
            )
        if file_format is FileFormat.TIFF:
            return _open_tiff(path, labels)
        if file_format in (FileFormat.PNG, FileFormat.JPEG):
            return _open_png_or_jpeg(path, file_format, labels)
        if labels:
            raise Unreadable("a label image must be a PNG or TIFF file")
        return _open_single_frame(path, file_format)


def _wrap_array(pixels: np.ndarray) -> Pyramid:
    height, width = pixels.shape[:2]
    return Pyramid([Level(width, height, lambda region: pixels[region.slices])])


def _open_single_frame(path: Path, file_format: FileFormat) -> Pyramid:
    """Open an ordinary DICOM image, or any other file that is decoded whole."""
    image = decode_image(path)
    if image.frame_count > 1:
        raise Unreadable(f"it holds {image.frame_count} frames and is not a DICOM slide that OpenSlide reads")
    pyramid = replace(_wrap_array(composite_on_white(image.pixels)), header=image.header)
    if file_format is not FileFormat.DICOM:
        return pyramid
    from hilum.io.slides.dicom import read_dicom_calibration

    mpp, icc_profile = read_dicom_calibration(path)
    return replace(pyramid, mpp=mpp, icc_profile=icc_profile)


def _open_tiff(path: Path, labels: bool) -> Pyramid:
    tiff = tifffile.TiffFile(path)
    series_index = find_main_series(tiff)
    series = tiff.series[series_index]
    page = series.keyframe
    check_slide_size(page.imagewidth, page.imagelength)
    is_first_page = series_index == 0 and len(series) == 1
    if is_first_page and _needs_libvips(page):
        pyramid = _open_with_libvips(path, FileFormat.TIFF, labels)
    else:
        pyramid = Pyramid(read_tiff_levels(tiff, labels, series_index))
    return replace(pyramid, mpp=read_tiff_mpp(tiff, series_index), icc_profile=page.iccprofile)


def _needs_libvips(page: Any) -> bool:
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
        return False
    if page.samplesperpixel in (2, 4) and page.extrasamples and not has_alpha(page):
        return False  # libvips would interpret the extra sample as alpha
    if is_raw_ycbcr(page):
        return page.is_subsampled  # tifffile does not decode subsampled chroma; libvips converts no other YCbCr
    return not page.is_tiled and page.imagewidth * page.imagelength > MAX_UNTILED_PIXELS


def _open_png_or_jpeg(path: Path, file_format: FileFormat, labels: bool) -> Pyramid:
    if labels and file_format is FileFormat.JPEG:
        raise Unreadable("JPEG compression changes the values of a label image; save it as PNG")
    with open_with_pillow(path, file_format) as image:
        if labels and image.mode in ("P", "1"):  # libvips would return the colors, not the palette indices
            check_image_size(*image.size)
            return _wrap_array(np.asarray(image).astype(np.uint8))
        if "progressive" in image.info or "interlace" in image.info:  # these cannot be decoded row by row
            check_image_size(*image.size)
        else:
            check_slide_size(*image.size)
        x_dpi, y_dpi = map(float, image.info.get("dpi", (0, 0)))
        icc_profile = image.info.get("icc_profile")
    mpp = (_MICRONS_PER_INCH / x_dpi, _MICRONS_PER_INCH / y_dpi) if x_dpi > 0 and y_dpi > 0 else None
    return replace(_open_with_libvips(path, file_format, labels), mpp=mpp, icc_profile=icc_profile)


def _open_with_libvips(path: Path, file_format: FileFormat, labels: bool) -> Pyramid:
    """Open a PNG, a JPEG or a stripped TIFF, which can only be decoded sequentially."""
    import pyvips

    pyvips.cache_set_max(0)  # its cache is keyed by the file name alone
    if file_format is FileFormat.JPEG:
        image = pyvips.Image.jpegload(str(path), access="sequential", fail_on="warning")
    elif file_format is FileFormat.PNG:
        image = pyvips.Image.pngload(str(path), access="sequential", fail_on="error")
    else:
        image = pyvips.Image.tiffload(str(path), access="sequential", fail_on="error")
    if image.interpretation == "cmyk":
        image = image.colourspace("srgb")
    try:
        if image.width * image.height <= MAX_UNTILED_PIXELS:
            pixels = image.numpy()
            return _wrap_array(to_label_values(pixels) if labels else composite_on_white(pixels))
        cache_key = compute_hash(ImageSource(path.name, path).get_version(), labels)
        tiled_path = _get_or_create_tiled_copy(image, cache_key, labels)
    except pyvips.Error as error:
        detail = " ".join(error.detail.split())[:200]
        raise Unreadable(f"the file is truncated or damaged ({detail})") from None
    return Pyramid(read_tiff_levels(tifffile.TiffFile(tiled_path), labels))


def _get_or_create_tiled_copy(image: Any, cache_key: str, labels: bool) -> Path:
    cache = DiskCache()
    tiled_path = cache.get_path(cache_key, ".tif")
    if tiled_path.exists():
        return tiled_path
    if image.hasalpha() and not labels:
        image = image.flatten(background=65535 if image.format == "ushort" else 255)
    with atomic_write(tiled_path) as temporary_path:
        try:
            image.tiffsave(
                str(temporary_path), tile=True, pyramid=not labels, bigtiff=True, compression="deflate", level=1
            )
        except Exception as error:  # libvips raises one exception type for read errors and write errors
            is_disk_full = shutil.disk_usage(tiled_path.parent).free < _MIN_FREE_DISK_BYTES
            if is_disk_full or "write error" in str(error).lower():
                cache_directory = tiled_path.parents[1]
                raise Refusal(f"{cache_directory}: the disk is full. Free some space, or set HILUM_CACHE.") from None
            raise
    cache.add_usage(tiled_path.stat().st_size)
    return tiled_path
