"""Parsing of the OME, ImageJ and scanner metadata that describe a TIFF file's images and channels."""

import re
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from hilum.io.channels import Channel, Color
from hilum.io.xml_parser import parse_xml

_AUXILIARY_NAME = re.compile(r"(slide[ _]?)?(label|macro|overview|thumbnail|preview)([ _]?image)?", re.IGNORECASE)
_SCANNER_FLAGS = {"svs", "ndpi", "scn", "bif", "philips"}
_MAX_FIELD_LENGTH = 2048  # pixels; a larger tiled pyramid is a slide
_MAX_TILED_FIELD_LENGTH = 8192  # pixels; no microscope camera gives more
_MAX_FIELD_MICRONS = 2000  # a tiled image at microscopic resolution that spans more is a slide
_MAX_MICROSCOPIC_MPP = 10
_MICRONS_PER_UNIT = {tifffile.RESUNIT.INCH: 25400, tifffile.RESUNIT.CENTIMETER: 10_000}


def is_integer_tuple(values: object, minimum: int) -> bool:
    """Return whether a tag's value is a tuple of integers that are all at least `minimum`."""
    return isinstance(values, tuple) and all(isinstance(value, int) and value >= minimum for value in values)


def check_page(page: Any) -> None:
    """Raise `ValueError` if a tag that the readers compute with is invalid. tifffile returns values of any type."""
    dimensions = page.imagewidth, page.imagelength, page.samplesperpixel, page.bitspersample
    if not is_integer_tuple(dimensions, minimum=1) or page.dtype is None:
        raise ValueError("the TIFF's size or sample type is invalid")
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and np.ndim(page.colormap) != 2:
        raise ValueError("the TIFF's palette is missing or invalid")


def is_auxiliary_name(name: str) -> bool:
    """Return whether an image's name marks it as a slide's label, overview or thumbnail."""
    return bool(_AUXILIARY_NAME.fullmatch(name.strip()))


def read_ome_images(tiff: tifffile.TiffFile) -> list[Element]:
    """Return the OME `Image` elements, which are in the order of `tiff.series`."""
    if not tiff.is_ome or tiff.series[0].kind != "ome":
        return []
    return parse_xml((tiff.ome_metadata or "").encode()).findall("{*}Image")


def read_ome_pixel_size(image: Element) -> str | None:
    """Return an OME image's pixel width as written, in the file's unit."""
    pixels = image.find("{*}Pixels")
    return None if pixels is None else pixels.get("PhysicalSizeX")


def read_channels(tiff: tifffile.TiffFile, ome_image: Element | None, count: int) -> list[Channel]:
    """Return `count` channel descriptions, which are empty where the file states none."""
    if ome_image is not None:
        channels = [
            Channel(element.get("Name") or element.get("Fluor") or "", _parse_ome_color(element.get("Color")))
            for element in ome_image.findall("{*}Pixels/{*}Channel")
        ]
    else:
        channels = _read_imagej_channels(tiff.imagej_metadata or {}, count)
    return channels if len(channels) == count else [Channel()] * count


def _parse_ome_color(text: str | None) -> Color | None:
    """OME stores RGBA as one signed 32-bit integer."""
    if not text or not re.fullmatch(r"-?\d{1,10}", text):
        return None
    red, green, blue, _ = (int(text) % 2**32).to_bytes(4, "big")
    return red / 255, green / 255, blue / 255


def _read_imagej_channels(metadata: dict[str, Any], count: int) -> list[Channel]:
    labels = metadata.get("Labels")
    tables = metadata.get("LUTs")
    # There is one label for each plane. In a volume they name slices, not channels.
    names = [str(label).split("\n")[0].strip() for label in labels[:count]] if isinstance(labels, list) else []
    colors: list[Color | None] = [None] * count
    if isinstance(tables, list) and [np.shape(table) for table in tables] == [(3, 256)] * count:
        colors = [(table[0, -1] / 255, table[1, -1] / 255, table[2, -1] / 255) for table in tables]
    elif metadata.get("mode") == "composite":  # ImageJ's default lookup tables
        colors[:3] = [(1, 0, 0), (0, 1, 0), (0, 0, 1)][:count]
    if len(names) != count:
        names = [""] * count
    return [Channel(name, color) for name, color in zip(names, colors, strict=True)]


def is_whole_slide(tiff: tifffile.TiffFile, page: Any, ome_image: Element | None) -> bool:
    """Return whether the image that starts at `page` is a scanned slide and not one field of view."""
    longer_length = max(page.imagewidth, page.imagelength)
    is_single_image = len(tiff.pages) == 1 and not page.subifds
    if is_single_image and longer_length <= _MAX_FIELD_LENGTH:  # a patch keeps the metadata of its slide
        return False
    if _SCANNER_FLAGS & tiff.pages.first.flags:
        return True
    if not page.is_tiled:
        return False
    has_levels = any(series.is_pyramidal for series in tiff.series)
    if longer_length > (_MAX_FIELD_LENGTH if has_levels else _MAX_TILED_FIELD_LENGTH):
        return True
    mpp = _read_mpp(page, ome_image)
    return mpp is not None and mpp <= _MAX_MICROSCOPIC_MPP and longer_length * mpp > _MAX_FIELD_MICRONS


def _read_mpp(page: Any, ome_image: Element | None) -> float | None:
    pixels = None if ome_image is None else ome_image.find("{*}Pixels")
    if pixels is not None and pixels.get("PhysicalSizeX") and pixels.get("PhysicalSizeXUnit", "µm") == "µm":
        return float(pixels.attrib["PhysicalSizeX"])
    if "XResolution" in page.tags and page.resolutionunit in _MICRONS_PER_UNIT and page.resolution[0]:
        return float(_MICRONS_PER_UNIT[page.resolutionunit] / page.resolution[0])
    return None
