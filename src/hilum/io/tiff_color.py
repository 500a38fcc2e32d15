"""Conversion of a TIFF page's samples from its color space to gray or RGB."""

import math
from typing import Any

import cv2
import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

from hilum.io.decoded_image import check_image_size, get_white_value
from hilum.io.tiff_metadata import is_integer_tuple
from hilum.utils.errors import Unreadable

JPEG_COMPRESSIONS = {COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
_BT601_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_LAB_SIGN_BITS = np.array([0, 128, 128], np.uint8)  # TIFF stores a* and b* signed, and OpenCV offsets them by 128


def read_page_samples(page: Any) -> np.ndarray:
    """Return a page's samples, in the layout that `page.axes` states."""
    if _needs_ycbcr_conversion(page.keyframe) and page.keyframe.is_subsampled:
        return _read_subsampled_page(page)  # tifffile cannot unpack subsampled chroma
    return page.asarray()


def convert_color_space(samples: np.ndarray, page: Any) -> tuple[np.ndarray, bool]:
    """Convert (H, W, S) samples to (H, W, C) intensities, and return whether the first three are RGB."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = page.colormap.T if page.colormap.max() > 255 else page.colormap.T.astype(np.uint8)
        indices = samples[..., 0]
        if indices.max() >= len(palette):
            raise ValueError("the TIFF's palette is too short")
        return palette[indices.astype(np.intp)], True
    if _needs_ycbcr_conversion(page):
        return _convert_ycbcr_to_rgb(samples, page), True
    if page.photometric == PHOTOMETRIC.SEPARATED and samples.shape[2] >= 4:
        transmittance = 1 - samples[..., :4] / np.float32(get_white_value(samples))
        return np.rint(255 * transmittance[..., :3] * transmittance[..., 3:]).astype(np.uint8), True
    if page.photometric == PHOTOMETRIC.CIELAB and samples.shape[2] >= 3:
        if samples.dtype != np.uint8:
            raise Unreadable("CIELAB of more than 8 bits is not supported; save it as RGB")
        return cv2.cvtColor(samples[..., :3] ^ _LAB_SIGN_BITS, cv2.COLOR_Lab2RGB), True
    return scale_bit_depth(samples, page), page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)


def scale_bit_depth(samples: np.ndarray, page: Any) -> np.ndarray:
    """Convert samples to floats in 0..1 if BitsPerSample is smaller than their dtype."""
    if samples.dtype.kind == "u" and page.bitspersample < 8 * samples.itemsize:
        return samples / (2**page.bitspersample - 1)
    return samples


def _needs_ycbcr_conversion(page: Any) -> bool:
    is_converted_by_codec = page.compression in JPEG_COMPRESSIONS and page.planarconfig == PLANARCONFIG.CONTIG
    return page.photometric == PHOTOMETRIC.YCBCR and page.samplesperpixel >= 3 and not is_converted_by_codec


def _read_subsampled_page(page: Any) -> np.ndarray:
    """Unpack the blocks of luma samples, each followed by one Cb and one Cr (TIFF 6.0, section 21)."""
    keyframe = page.keyframe
    subsampling = keyframe.subsampling or (2, 2)
    if not (is_integer_tuple(subsampling, minimum=1) and is_integer_tuple(keyframe.chunks, minimum=1)):
        raise ValueError("the TIFF's subsampling or tile size is invalid")
    if keyframe.planarconfig != PLANARCONFIG.CONTIG or keyframe.bitspersample != 8 or keyframe.predictor != 1:
        raise Unreadable("this layout of subsampled YCbCr is not supported; save it as RGB")
    block_width, block_height = subsampling
    chunk_height, chunk_width = keyframe.chunks[:2]
    check_image_size(chunk_width, chunk_height)
    block_bytes = block_width * block_height + 2
    block_columns = math.ceil(chunk_width / block_width)
    chunk_bytes = math.ceil(chunk_height / block_height) * block_columns * block_bytes
    chunk_columns = math.ceil(keyframe.imagewidth / chunk_width)
    decompress = tifffile.TIFF.DECOMPRESSORS[keyframe.compression]

    pixels = np.zeros((keyframe.imagelength, keyframe.imagewidth, 3), np.uint8)
    for data, index in page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts):
        chunk_row, chunk_column = divmod(index, chunk_columns)
        top, left = chunk_row * chunk_height, chunk_column * chunk_width
        target = pixels[top : top + chunk_height, left : left + chunk_width]
        block_rows = math.ceil(len(target) / block_height)
        blocks = np.frombuffer(decompress(data, out=chunk_bytes), np.uint8, block_rows * block_columns * block_bytes)
        blocks = blocks.reshape(block_rows, block_columns, block_bytes)
        luma_blocks = blocks[..., :-2].reshape(block_rows, block_columns, block_height, block_width)
        luma = luma_blocks.swapaxes(1, 2).reshape(block_rows * block_height, -1)
        chroma = blocks[..., -2:].repeat(block_height, axis=0).repeat(block_width, axis=1)
        target[:] = np.dstack([luma, chroma])[: target.shape[0], : target.shape[1]]
    return pixels


def _convert_ycbcr_to_rgb(pixels: np.ndarray, page: Any) -> np.ndarray:
    """Convert (H, W, 3) YCbCr samples with the page's coefficients and reference range (TIFF 6.0, section 21)."""
    white = get_white_value(pixels)
    midpoint = (white + 1) / 2
    red_weight, green_weight, blue_weight = _read_rationals(page, "YCbCrCoefficients", _BT601_LUMA_WEIGHTS)
    reference = _read_rationals(page, "ReferenceBlackWhite", (0, white, midpoint, white, midpoint, white))
    offsets = reference[::2]
    ranges = reference[1::2] - offsets
    if not ranges.all() or not green_weight:
        raise ValueError("the TIFF's YCbCr parameters are invalid")
    scaled = (pixels[..., :3] - offsets) * (np.array([white, midpoint - 1, midpoint - 1], np.float32) / ranges)
    luma = scaled[..., 0]
    red = luma + scaled[..., 2] * (2 - 2 * red_weight)
    blue = luma + scaled[..., 1] * (2 - 2 * blue_weight)
    green = (luma - red_weight * red - blue_weight * blue) / green_weight
    return np.rint(np.dstack([red, green, blue])).clip(0, white).astype(pixels.dtype)


def _read_rationals(page: Any, tag_name: str, default: tuple[float, ...]) -> np.ndarray:
    values = np.asarray(page.tags.valueof(tag_name, ()), np.float32).ravel()
    numerators, denominators = values[::2], values[1::2]
    if len(values) != 2 * len(default) or not denominators.all():
        return np.array(default, np.float32)
    return numerators / denominators
