"""DICOM slide metadata that OpenSlide ignores: each level's pixel spacing, and the color space of its tiles."""

import mmap
import warnings
from pathlib import Path
from typing import NamedTuple

import pydicom
from pydicom.encaps import generate_fragments
from pydicom.filereader import read_partial

from hilum.io.slides.color import detect_jpeg_color_space
from hilum.utils.errors import Unreadable

_PER_FRAME_GROUPS_TAG = 0x52009230  # slow to parse, with an item for each tile
_ENCAPSULATED_PIXEL_DATA = b"\xe0\x7f\x10\x00OB\x00\x00\xff\xff\xff\xff"
_MICRONS_PER_MM = 1000


class DicomLevel(NamedTuple):
    """The header of one level's file.

    Attributes:
        size: Width and height of the total pixel matrix.
        tile_size: Width and height of a frame.
        mpp: Microns per pixel along x and y, or None.
        is_ycbcr_declared_rgb: OpenSlide returns this level's Y, Cb and Cr as R, G and B.
    """

    size: tuple[int, int]
    tile_size: tuple[int, int]
    mpp: tuple[float, float] | None
    is_ycbcr_declared_rgb: bool


def read_dicom_level(path: Path) -> DicomLevel | None:
    """Read the header of a slide's file, or return None for a label, overview or thumbnail.

    Raises:
        Unreadable: Its tiles are RGB and its header declares YCbCr, which OpenSlide decodes irreversibly.
    """
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        header = read_partial(file, stop_when=lambda tag, *_: tag >= _PER_FRAME_GROUPS_TAG, force=True)
        if "VOLUME" not in (header.get("ImageType") or ()):
            return None
        color_space = None
        if header.file_meta.get("TransferSyntaxUID") == pydicom.uid.JPEGBaseline8Bit:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                offset = content.find(_ENCAPSULATED_PIXEL_DATA, file.tell())
            if offset >= 0:
                file.seek(offset + len(_ENCAPSULATED_PIXEL_DATA))
                fragments = generate_fragments(file)
                next(fragments, None)  # the basic offset table
                color_space = detect_jpeg_color_space(next(fragments, b""))
        is_declared_rgb = header.PhotometricInterpretation == "RGB"
        if color_space == "rgb" and not is_declared_rgb:
            raise Unreadable(
                f"its JPEG tiles are RGB, but its PhotometricInterpretation is {header.PhotometricInterpretation}; "
                "set it to RGB, or convert the slide again"
            )
        return DicomLevel(
            (int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)),
            (int(header.Columns), int(header.Rows)),
            _get_mpp(header),
            is_declared_rgb and color_space == "ycbcr",
        )


def read_dicom_calibration(path: Path) -> tuple[tuple[float, float] | None, bytes | None]:
    """Return the microns per pixel (x, y) and the ICC profile of a single-frame image. Either may be None."""
    with warnings.catch_warnings(action="ignore"):
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        datasets = [header, *header.get("OpticalPathSequence", [])]
        return _get_mpp(header), next((item.ICCProfile for item in datasets if item.get("ICCProfile")), None)


def _get_mpp(header: pydicom.Dataset) -> tuple[float, float] | None:
    """ImagerPixelSpacing is not used: it is measured at the camera's sensor, after magnification."""
    groups = [*header.get("SharedFunctionalGroupsSequence", []), *header.get("PerFrameFunctionalGroupsSequence", [])]
    datasets = [*(item for group in groups for item in group.get("PixelMeasuresSequence", [])), header]
    for dataset in datasets:
        for keyword in ("PixelSpacing", "NominalScannedPixelSpacing"):
            try:
                row_spacing, column_spacing = (float(value) for value in dataset.get(keyword))
            except (TypeError, ValueError):  # absent, empty or malformed
                continue
            if row_spacing > 0 and column_spacing > 0:
                return column_spacing * _MICRONS_PER_MM, row_spacing * _MICRONS_PER_MM
    return None
