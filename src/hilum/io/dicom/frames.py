"""The stored values of a DICOM file's frames, where the header may misstate their number or bit layout."""

from collections.abc import Iterator

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_fragments, get_frame
from pydicom.pixels import get_decoder, pixel_array

from hilum.io.dicom.attributes import get_number
from hilum.utils.errors import Unreadable

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_END_MARKER = b"\xff\xd9"  # of every kind of JPEG
_START_MARKERS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")  # JPEG and JPEG-LS, JPEG 2000, JP2


def check_transfer_syntax(syntax: uid.UID) -> None:
    """Check that the pixel data's encoding can be decoded.

    Raises:
        Unreadable: pydicom has no decoder for `syntax`, as for video and private syntaxes.
        ImportError: The decoder's library is not installed.
    """
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise Unreadable(f"its transfer syntax ({syntax.name}) is not supported; export it uncompressed") from None
    if not decoder.is_available:
        raise ImportError(f"No decoder for {syntax.name} is installed: {'; '.join(decoder.missing_dependencies)}")


def correct_frame_count(dataset: Dataset) -> int:
    """Set NumberOfFrames to the number of frames in the pixel data, if it is absent or smaller, and return it."""
    stated_count = max(int(get_number(dataset, "NumberOfFrames") or 1), 1)
    if dataset.file_meta.TransferSyntaxUID.is_compressed:
        frames = _split_encapsulated_frames(dataset)
        count = max(len(frames), stated_count)
        if count > stated_count:
            dataset.PixelData = encapsulate([b"".join(fragments) for fragments in frames])
            dataset.pop("ExtendedOffsetTable", None)
            dataset.pop("ExtendedOffsetTableLengths", None)
    else:
        count = _count_native_frames(dataset, stated_count)
    if count > 1 or "NumberOfFrames" in dataset:
        dataset.add_new("NumberOfFrames", "IS", min(count, 2**31 - 1))
    return count


def _split_encapsulated_frames(dataset: Dataset) -> list[list[bytes]]:
    """Group the fragments by their JPEG markers, since the offset table may be empty or as wrong as the count."""
    is_rle = dataset.file_meta.TransferSyntaxUID == uid.RLELossless  # one fragment a frame
    frames: list[list[bytes]] = []
    fragments = generate_fragments(dataset.PixelData)
    next(fragments, None)  # the offset table
    for fragment in filter(None, fragments):
        if not frames or is_rle or (fragment.startswith(_START_MARKERS) and _has_end_marker(frames[-1][-1])):
            frames.append([])
        frames[-1].append(fragment)
    return frames


def _has_end_marker(stream: bytes) -> bool:
    return _END_MARKER in stream.rstrip(b"\0")[-16:]


def _count_native_frames(dataset: Dataset, stated_count: int) -> int:
    data = next(dataset[keyword].value for keyword in PIXEL_KEYWORDS if keyword in dataset)
    frame_bits = dataset.Rows * dataset.Columns * dataset.SamplesPerPixel * dataset.BitsAllocated
    stated_length = (frame_bits * stated_count + 7) // 8
    if dataset.PhotometricInterpretation == "YBR_FULL_422" and len(data) != stated_length + stated_length % 2:
        frame_bits, stated_length = frame_bits * 2 // 3, stated_length * 2 // 3
    count, excess_bits = divmod(8 * len(data), frame_bits or 1)
    if count <= stated_count or not data[stated_length:].strip(b"\0"):
        return stated_count
    if excess_bits >= 16 and data[-(excess_bits // 8) :].strip(b"\0"):
        raise Unreadable(
            f"its header states {stated_count} frames, and its pixel data holds {8 * len(data) / frame_bits:.2f}"
        )
    return count


def read_stored_frames(dataset: Dataset, count: int) -> Iterator[np.ndarray]:
    """Yield the stored values of the first `count` frames, each (H, W) or (H, W, 3)."""
    stored_bits = dataset.get("BitsStored")
    high_bit = get_number(dataset, "HighBit")
    if "PixelData" in dataset and high_bit is not None and stored_bits <= high_bit < dataset.BitsAllocated:
        shift = int(high_bit) + 1 - stored_bits
        words = [_decode_frame(dataset, index, correct_unused_bits=False) for index in range(count)]
        if any(_is_high_aligned(frame, stored_bits, shift) for frame in words):
            unused_bits = 8 * words[0].itemsize - 1 - int(high_bit)
            return ((frame << unused_bits) >> (unused_bits + shift) for frame in words)
    return (_decode_frame(dataset, index) for index in range(count))


def _is_high_aligned(words: np.ndarray, stored_bits: int, shift: int) -> bool:
    """Some writers state a high HighBit and still store the values in the low bits."""
    exceeds_low_bits = int(words.max()) >= 2**stored_bits or int(words.min()) < -(2 ** (stored_bits - 1))
    return exceeds_low_bits or (bool(words.any()) and not (words & (2**shift - 1)).any())


def _decode_frame(dataset: Dataset, index: int, correct_unused_bits: bool = True) -> np.ndarray:
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax.is_compressed and syntax != uid.RLELossless:
        stream = get_frame(dataset.PixelData, index, number_of_frames=dataset.get("NumberOfFrames", 1))
        if not _has_end_marker(stream):  # some decoders fill such a stream with gray
            raise Unreadable("the file is truncated (its compressed pixels have no end marker)")
        if syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8:
            return imagecodecs.jpeg8_decode(stream)
    if correct_unused_bits:
        return pixel_array(dataset, index=index)
    return pixel_array(dataset, index=index, correct_unused_bits=False)
