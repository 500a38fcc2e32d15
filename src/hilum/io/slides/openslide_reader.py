"""Opening the scanner formats that OpenSlide supports."""

import math
from functools import cache, partial
from pathlib import Path

import numpy as np
import openslide
import tifffile

from hilum.io.geometry import Region
from hilum.io.slides.color import convert_full_range_ycbcr
from hilum.io.slides.levels import (
    TILE_CACHE_BYTES,
    Level,
    Pyramid,
    check_slide_size,
    composite_on_white,
    create_tile_error,
)
from hilum.io.slides.multi_file import list_series_files
from hilum.io.slides.tiff import is_simple_svs, read_tiff_levels

_PROBE_STRIDE = 64  # pixels between the reads that locate a damaged tile


def open_with_openslide(path: Path, vendor: str) -> Pyramid:
    """Open a slide whose format `OpenSlide.detect_format` reports as `vendor`."""
    slide = openslide.OpenSlide(path)
    check_slide_size(*slide.dimensions)
    slide.set_cache(_get_tile_cache())
    levels = [
        Level(width, height, partial(_read_region, slide, path, level_index))
        for level_index, (width, height) in enumerate(slide.level_dimensions)
    ]
    if vendor == "aperio":
        tiff = tifffile.TiffFile(path)
        if is_simple_svs(tiff):  # the most common format, which hilum's TIFF reader reads several times faster
            levels = read_tiff_levels(tiff, labels=False)
    elif vendor == "dicom":
        levels = _apply_dicom_headers(slide, path, levels)

    properties = slide.properties
    x_mpp, y_mpp = (float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
    bounds = [properties.get(f"openslide.bounds-{name}", "") for name in Region._fields]
    patient_id = properties.get("dicom.PatientID")
    return Pyramid(
        levels,
        mpp=(x_mpp, y_mpp) if x_mpp and y_mpp else None,
        bounds=Region(*map(int, bounds)) if all(bounds) else None,
        header={"patient": patient_id} if patient_id else {},
        # `color_profile` would parse the profile, and raise for a damaged one.
        icc_profile=slide.read_region((0, 0), 0, (0, 0)).info.get("icc_profile"),
    )


@cache
def _get_tile_cache() -> openslide.OpenSlideCache:
    return openslide.OpenSlideCache(TILE_CACHE_BYTES)


def _read_region(
    slide: openslide.OpenSlide, path: Path, level_index: int, region: Region, is_ycbcr: bool = False
) -> np.ndarray:
    downsample = slide.level_downsamples[level_index]
    level0_origin = round(region.x * downsample), round(region.y * downsample)
    try:
        pixels = np.asarray(slide.read_region(level0_origin, level_index, region.size))
    except openslide.OpenSlideError as error:
        x, y = _locate_damaged_tile(path, level_index, region)
        raise create_tile_error(x, y, error) from None
    if is_ycbcr:
        pixels = np.dstack([convert_full_range_ycbcr(pixels), pixels[..., 3]])
    return composite_on_white(pixels)


def _locate_damaged_tile(path: Path, level_index: int, region: Region) -> tuple[int, int]:
    """Return level-0 (x, y). OpenSlide's error names no tile, and it leaves the handle unusable."""
    with openslide.OpenSlide(path) as slide:
        downsample = slide.level_downsamples[level_index]
        probe_counts = math.ceil(region.height / _PROBE_STRIDE), math.ceil(region.width / _PROBE_STRIDE)
        for row, column in np.ndindex(probe_counts):
            x = round((region.x + _PROBE_STRIDE * column) * downsample)
            y = round((region.y + _PROBE_STRIDE * row) * downsample)
            try:
                slide.read_region((x, y), level_index, (1, 1))
            except openslide.OpenSlideError:
                return x, y
    return round(region.x * downsample), round(region.y * downsample)


def _apply_dicom_headers(slide: openslide.OpenSlide, path: Path, levels: list[Level]) -> list[Level]:
    """Add each level's stated downsample and actual color space to the levels that OpenSlide reports."""
    from hilum.io.slides.dicom import read_dicom_level

    headers = {header.size: header for header in map(read_dicom_level, list_series_files(path)) if header}
    base_header = headers.get(levels[0].size)
    base_mpp = base_header.mpp if base_header else None
    updated_levels = []
    for level_index, level in enumerate(levels):
        if header := headers.get(level.size):
            downsample = None
            if header.mpp and base_mpp:
                downsample = header.mpp[0] / base_mpp[0], header.mpp[1] / base_mpp[1]
            read_region = partial(_read_region, slide, path, level_index, is_ycbcr=header.is_ycbcr_declared_rgb)
            level = level._replace(read=read_region, tile_size=header.tile_size, stated_downsample=downsample)
        updated_levels.append(level)
    return updated_levels
