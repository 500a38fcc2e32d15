"""File format detection by signature, shared by every reader."""

from enum import StrEnum
from pathlib import Path

from hilum.utils.errors import Unreadable

SIGNATURE_LENGTH = 132  # bytes: a DICOM preamble and its prefix


class FileFormat(StrEnum):
    """The formats that have a signature. Text, XML and JSON are `UNKNOWN`."""

    DICOM = "dicom"
    TIFF = "tiff"
    PNG = "png"
    JPEG = "jpeg"
    BMP = "bmp"
    PDF = "pdf"
    HEIDELBERG_VOL = "vol"
    HEIDELBERG_E2E = "e2e"
    OLYMPUS_VSI = "vsi"
    UNKNOWN = "unknown"


_PREFIXES = {
    FileFormat.DICOM: (b"\x02\x00", b"\x08\x00", b"\x00\x08"),  # the first tag's group, in files with no preamble
    FileFormat.TIFF: (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    FileFormat.PNG: (b"\x89PNG",),
    FileFormat.JPEG: (b"\xff\xd8",),
    FileFormat.PDF: (b"%PDF-",),
    FileFormat.HEIDELBERG_VOL: (b"HSF-OCT", b"ep-v"),  # eyepy writes the second
    FileFormat.HEIDELBERG_E2E: (b"CMDb",),
}
_VSI_VOLUME_HEADER = b"\x18\x00IS"  # follows the TIFF header


def read_signature(path: Path) -> bytes:
    """Read the first `SIGNATURE_LENGTH` bytes of a file.

    Raises:
        Unreadable: The file is empty or cannot be opened.
    """
    try:
        with path.open("rb") as file:
            signature = file.read(SIGNATURE_LENGTH)
    except OSError as error:
        raise Unreadable(f"cannot open it ({error.strerror})") from None
    except ValueError as error:  # a NUL character in the path
        raise Unreadable(f"cannot open it ({error})") from None
    if not signature:
        raise Unreadable("the file is empty")
    return signature


def detect_file_format(source: Path | bytes) -> FileFormat:
    """Detect a file's format from its content.

    The extension counts only for `.vsi`, which is a valid TIFF file that holds previews of a slide.

    Args:
        source: A path, or at least the first `SIGNATURE_LENGTH` bytes of a file.

    Raises:
        Unreadable: `source` is a path to a file that is empty or cannot be opened.
    """
    signature = read_signature(source) if isinstance(source, Path) else source
    if signature[128:132] == b"DICM":  # first, because the preamble may hold a TIFF header
        return FileFormat.DICOM
    if isinstance(source, Path) and source.suffix.lower() == ".vsi":
        return FileFormat.OLYMPUS_VSI
    if signature.startswith(b"II*\0") and signature[8:12] == _VSI_VOLUME_HEADER:
        return FileFormat.OLYMPUS_VSI
    if signature.startswith(b"BM") and signature[15:18] == bytes(3):  # the header size; text may start with "BM" too
        return FileFormat.BMP
    for file_format, prefixes in _PREFIXES.items():
        if signature.startswith(prefixes):
            return file_format
    return FileFormat.UNKNOWN
