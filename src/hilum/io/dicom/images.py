"""Decoding DICOM images as a viewer displays them."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.pixels import apply_color_lut

from hilum.io.decoded_image import (
    WHOLE_SLIDE_FAILURE,
    DecodedImage,
    check_decoded_size,
    check_image_size,
    get_max_decoded_size,
    get_white_value,
)
from hilum.io.dicom.attributes import get_optional
from hilum.io.dicom.display import render_grayscale
from hilum.io.dicom.frames import PIXEL_KEYWORDS, check_transfer_syntax, correct_frame_count, read_stored_frames
from hilum.io.dicom.masks import Shutter, find_shutter
from hilum.utils.errors import Unreadable

_HEADER_KEYWORDS = {"patient": "PatientID", "sex": "PatientSex", "age": "PatientAge", "view": "ViewPosition"}
_FILE_META_GROUP = 2
_MAX_DEFLATE_RATIO = 1032
_INFLATE_CHUNK_SIZE = 2**14  # bytes


def read_stored_dicom(path: Path, all_frames: bool, allow_slide: bool = True) -> tuple[Dataset, list[np.ndarray], int]:
    """Return a file's dataset, the stored values of all its frames or of the first, and its frame count."""
    _check_inflated_size(path)
    dataset = pydicom.dcmread(path, force=True)
    if not any(keyword in dataset for keyword in PIXEL_KEYWORDS):
        modality = dataset.get("Modality") or "unknown"
        raise Unreadable(f"this DICOM file (modality {modality}) holds no pixels: it is not an image, or is truncated")
    if not allow_slide and get_optional(dataset, "SOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage:
        raise Unreadable(WHOLE_SLIDE_FAILURE)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = _infer_transfer_syntax(dataset)
    _check_required_attributes(dataset)
    check_transfer_syntax(dataset.file_meta.TransferSyntaxUID)
    frame_count = correct_frame_count(dataset)
    decoded_count = frame_count if all_frames else 1
    check_image_size(dataset.Columns, dataset.Rows, decoded_count)
    return dataset, list(read_stored_frames(dataset, decoded_count)), frame_count


def decode_dicom(path: Path, all_frames: bool, allow_slide: bool = True) -> list[DecodedImage]:
    """Decode all frames of a DICOM file, or only the first. See `images.decode_frames`."""
    dataset, stored_frames, frame_count = read_stored_dicom(path, all_frames, allow_slide)
    shutters = [find_shutter(dataset, index, stored.shape) for index, stored in enumerate(stored_frames)]
    if stored_frames[0].ndim == 3:
        images = [_render_rgb(stored, dataset) for stored in stored_frames]
    elif dataset.PhotometricInterpretation == "PALETTE COLOR":
        images = _render_palette(stored_frames, dataset)
    else:
        images = render_grayscale(dataset, stored_frames, [shutter.mask if shutter else None for shutter in shutters])
    header = _extract_header(dataset)
    return [
        replace(image, pixels=_apply_shutter(image.pixels, shutter), frame_count=frame_count, header=header)
        for image, shutter in zip(images, shutters, strict=True)
    ]


def _infer_transfer_syntax(dataset: Dataset) -> uid.UID:
    is_implicit_vr, is_little_endian = dataset.original_encoding
    if is_implicit_vr:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian


def _extract_header(dataset: Dataset) -> dict[str, str]:
    texts = {name: str(dataset.get(keyword) or "").strip() for name, keyword in _HEADER_KEYWORDS.items()}
    return {name: text for name, text in texts.items() if text}


def _check_required_attributes(dataset: Dataset) -> None:
    keywords = ["Rows", "Columns", "SamplesPerPixel", "BitsAllocated"]
    if "PixelData" in dataset or "BitsStored" in dataset:  # float pixel data needs no BitsStored
        keywords.append("BitsStored")
    for keyword in keywords:
        value = dataset.get(keyword)
        if not isinstance(value, int) or value <= 0:
            raise ValueError(f"{keyword} is missing or invalid")
    if not isinstance(dataset.file_meta.TransferSyntaxUID, uid.UID):
        raise ValueError("TransferSyntaxUID is invalid")
    if not all(isinstance(dataset[keyword].value, bytes) for keyword in PIXEL_KEYWORDS if keyword in dataset):
        raise ValueError("the pixel data is empty")


def _check_inflated_size(path: Path) -> None:
    """pydicom inflates a whole deflated file, to as much as a thousand times its size, before it reads a tag."""
    if path.stat().st_size * _MAX_DEFLATE_RATIO <= get_max_decoded_size():
        return
    with path.open("rb") as file:
        read_preamble(file, force=True)
        file_meta = read_dataset(
            file, is_implicit_VR=False, is_little_endian=True, stop_when=lambda tag, *_: tag.group != _FILE_META_GROUP
        )
        if file_meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
            return
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        byte_count = 0
        while not inflater.eof and (chunk := file.read(_INFLATE_CHUNK_SIZE)):
            byte_count += len(inflater.decompress(chunk))
            check_decoded_size(byte_count)


def _render_rgb(stored: np.ndarray, dataset: Dataset) -> DecodedImage:
    if stored.dtype == np.uint8:
        return DecodedImage(stored)
    return DecodedImage((stored / (2**dataset.BitsStored - 1)).astype(np.float32))


def _render_palette(stored_frames: list[np.ndarray], dataset: Dataset) -> list[DecodedImage]:
    frames = [apply_color_lut(stored, dataset)[..., :3] for stored in stored_frames]
    if frames[0].dtype == np.uint16:
        index_dtype = stored_frames[0].dtype
        limits = np.iinfo(index_dtype)
        indices = np.arange(max(limits.min, -(2**15)), min(limits.max + 1, 2**16)).astype(index_dtype)
        if apply_color_lut(indices, dataset)[..., :3].max() <= 255:  # 8-bit entries in 16-bit words
            frames = [frame.astype(np.uint8) for frame in frames]
    return [DecodedImage(frame) for frame in frames]


def _apply_shutter(pixels: np.ndarray, shutter: Shutter | None) -> np.ndarray:
    if shutter is None:
        return pixels
    masked = pixels.copy()
    masked[shutter.mask] = shutter.brightness * get_white_value(pixels)
    return masked
