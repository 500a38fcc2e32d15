"""The DICOM grayscale pipeline (PS3.3 C.11): modality LUT, VOI, then polarity."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from hilum.io.decoded_image import DecodedImage, stretch_to_full_range
from hilum.io.dicom.attributes import (
    find_frame_attributes,
    get_items,
    get_number,
    get_numbers,
    get_optional,
    get_values,
)
from hilum.io.dicom.masks import find_padding, keep_edge_components
from hilum.utils.errors import Unreadable

_MAX_SAMPLES = 4096
_LOOKUP_CHUNK_SIZE = 2**14  # pixels; with larger chunks, glibc unmaps and maps the temporary arrays for every file
_MIN_CONTRAST = 0.1  # of the display range; 12 bits displayed as 16 reach 0.06
_MAX_CLIPPED_FRACTION = 0.8
_MAX_CLIPPED_FRACTION_OF_SECTION = 0.999
_SECTIONAL_MODALITIES = ("CT", "MR", "PT", "NM")  # a window that hides most of the image is normal
_XRAY_MODALITIES = ("CR", "DX", "MG", "RF", "XA", "RG", "IO", "PX")
_QUANTITATIVE_MODALITIES = ("GM", "SM", "XC", "OP", "OPT", "PT", "NM")  # low intensity is a measurement


@dataclass(frozen=True)
class _Window:
    center: float
    width: float
    function: str

    def to_brightness(self, values: np.ndarray) -> np.ndarray:
        center, width = self.center, self.width
        if self.function == "SIGMOID":
            return 0.5 + 0.5 * np.tanh(2 * (values - center) / width)
        if self.function != "LINEAR_EXACT":
            center, width = center - 0.5, max(width - 1, 1e-9)
        return np.clip((values - center) / width + 0.5, 0, 1)


@dataclass(frozen=True)
class _LookupTable:
    first_input: int
    bit_count: int
    entries: bytes  # float64

    def map_values(self, values: np.ndarray) -> np.ndarray:
        first = self.first_input
        if first >= 2**15 and values.max() < first:  # a negative start, written as unsigned
            first -= 2**16
        return np.frombuffer(self.entries).take(np.rint(values - first).astype(np.intp), mode="clip")

    def to_brightness(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(self.map_values(values) / (2**self.bit_count - 1), 1)


@dataclass(frozen=True)
class _Rescale:
    slope: float
    intercept: float

    def map_values(self, values: np.ndarray) -> np.ndarray:
        return values * self.slope + self.intercept


_Voi = _Window | _LookupTable


class _Frame(NamedTuple):
    stored: np.ndarray  # (H, W)
    padding: np.ndarray | None  # (H, W) bool
    visible: np.ndarray  # the stored values outside padding and shutter, in any shape
    modality_transform: _Rescale | _LookupTable
    voi_candidates: tuple[_Voi, ...]  # in order of preference


def render_grayscale(
    dataset: Dataset, stored_frames: Sequence[np.ndarray], shutter_masks: Sequence[np.ndarray | None]
) -> list[DecodedImage]:
    """Render (H, W) stored values as a viewer displays them.

    Padding and shuttered pixels take no part in any range. A window or VOI LUT that leaves no image in any of
    the frames that share it is skipped.
    """
    frames = [
        _describe_frame(dataset, index, stored, shutter_mask)
        for index, (stored, shutter_mask) in enumerate(zip(stored_frames, shutter_masks, strict=True))
    ]
    groups = defaultdict(list)
    for frame in frames:
        groups[frame.voi_candidates].append(frame)
    selected_vois = {candidates: _select_voi(dataset, candidates, group) for candidates, group in groups.items()}
    return [_render_frame(dataset, frame, selected_vois[frame.voi_candidates]) for frame in frames]


class UnwindowedFrame(NamedTuple):
    """A frame with all its L levels, to which a viewer can apply any window.

    Attributes:
        codes: (H, W) or (H, W, 3) unsigned indices of the levels.
        values: (L,) each level in the modality's units, such as Hounsfield units.
        brightness: (L,) each level in 0..1, as the file asks to be displayed.
    """

    codes: np.ndarray
    values: np.ndarray
    brightness: np.ndarray


def quantize_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return uint16 codes, and the (L,) value of each code. Integers that span up to 16 bits lose nothing."""
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all():
        raise Unreadable("some of its pixels are not finite numbers")
    if values.dtype.kind in "iu" and int(high) - int(low) < 2**16:
        # Both operands wrap around to 16 bits, which leaves their difference unchanged.
        return np.subtract(values, low, dtype=np.uint16, casting="unsafe"), np.arange(int(low), int(high) + 1.0)
    codes = np.rint((values.astype(np.float64) - low) * (65535 / (float(high) - float(low) or 1)))
    return codes.astype(np.uint16), np.linspace(float(low), float(high), 2**16)


def read_unwindowed_frame(
    dataset: Dataset, index: int, stored: np.ndarray, shutter_mask: np.ndarray | None
) -> UnwindowedFrame:
    """Describe one frame's (H, W) stored values. Padding and shuttered pixels are kept, and take no part in a range."""
    frame = _describe_frame(dataset, index, stored, shutter_mask)
    voi = _select_voi(dataset, frame.voi_candidates, [frame])
    codes, levels = quantize_values(stored)
    visible_levels = levels if frame.visible is stored else levels.clip(frame.visible.min(), frame.visible.max())
    brightness = _apply_pipeline(dataset, frame, voi, visible_levels).pixels
    return UnwindowedFrame(codes, frame.modality_transform.map_values(levels), brightness)


def _describe_frame(dataset: Dataset, index: int, stored: np.ndarray, shutter_mask: np.ndarray | None) -> _Frame:
    padding = find_padding(stored, dataset)
    masks = [mask for mask in (padding, shutter_mask) if mask is not None]
    visible = stored[~np.logical_or.reduce(masks)] if masks else stored
    transform = _read_modality_transform(dataset, index)
    # A window is in rescaled units, so it means nothing if the rescale is malformed.
    candidates = _read_voi_candidates(dataset, index, transform, stored) if transform else ()
    return _Frame(stored, padding, visible if visible.size else stored, transform or _Rescale(1, 0), candidates)


def _read_modality_transform(dataset: Dataset, index: int) -> _Rescale | _LookupTable | None:
    """Return None if the rescale attributes are present and malformed."""
    attributes = find_frame_attributes(dataset, index, "PixelValueTransformationSequence")
    if tables := _read_lookup_tables(attributes, "ModalityLUTSequence", dataset):
        return tables[0]
    keywords = "RescaleSlope", "RescaleIntercept"
    slope, intercept = (get_number(attributes, keyword) for keyword in keywords)
    for keyword, number in zip(keywords, (slope, intercept), strict=True):
        if number is None and keyword in attributes and _holds_text(attributes, keyword):
            return None
    return _Rescale(slope or 1, intercept or 0)


def _holds_text(attributes: Dataset, keyword: str) -> bool:
    value = attributes.get_item(keyword).value
    return bool(value.strip(b" \0") if isinstance(value, bytes) else str(value or "").strip())


def _read_voi_candidates(
    dataset: Dataset, index: int, transform: _Rescale | _LookupTable, stored: np.ndarray
) -> tuple[_Voi, ...]:
    attributes = find_frame_attributes(dataset, index, "FrameVOILUTSequence")
    function = str(get_optional(attributes, "VOILUTFunction") or "LINEAR")
    is_fractional = stored.dtype.kind == "f" or (isinstance(transform, _Rescale) and abs(transform.slope) < 1)
    windows = []
    centers = get_numbers(attributes, "WindowCenter")
    widths = get_numbers(attributes, "WindowWidth")
    for center, width in zip(centers, widths, strict=False):
        # LINEAR assumes whole numbers: it subtracts 1 from the width, which leaves a narrow window no ramp.
        is_exact = function != "SIGMOID" and is_fractional and width < 2
        if width >= 1 or (width > 0 and is_fractional):
            windows.append(_Window(center, width, "LINEAR_EXACT" if is_exact else function))
    return *windows, *_read_lookup_tables(attributes, "VOILUTSequence", dataset)


def _read_lookup_tables(attributes: Dataset, keyword: str, dataset: Dataset) -> list[_LookupTable]:
    """Return the tables of a LUT sequence, without the items that lack a descriptor or data."""
    tables = []
    for item in get_items(attributes, keyword):
        descriptor = [int(number) for number in get_numbers(item, "LUTDescriptor")]
        data = get_values(item, "LUTData")
        if len(descriptor) != 3 or not 0 < descriptor[2] <= 32 or not data:
            continue
        stated_length, first_input, bit_count = descriptor
        length = stated_length % 2**16 or 2**16
        if isinstance(data[0], bytes):
            word = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
            dtype = np.dtype(word if len(data[0]) >= 2 * length else "u1")
            entries = np.frombuffer(data[0], dtype, len(data[0]) // dtype.itemsize)
        else:
            entries = np.array(get_numbers(item, "LUTData"))
        if len(entries) > 1:
            tables.append(_LookupTable(first_input, bit_count, entries[:length].astype(np.float64).tobytes()))
    return tables


def _select_voi(dataset: Dataset, candidates: Sequence[_Voi], frames: Sequence[_Frame]) -> _Voi | None:
    for voi in candidates:
        is_usable = any(_preserves_content(dataset, frame, voi) for frame in frames)
        if is_usable or all(frame.visible.min() == frame.visible.max() for frame in frames):
            return voi
    return None


def _preserves_content(dataset: Dataset, frame: _Frame, voi: _Voi) -> bool:
    """Return whether `voi` displays the frame's content, and does not clip or flatten nearly all of it."""
    flat = frame.visible.ravel()
    stride = len(flat) // _MAX_SAMPLES | 1  # odd, so that the samples do not all lie in a few columns
    samples = flat[::stride].astype(np.float64)
    low, high = samples.min(), samples.max()
    if low == high:  # at most a few small objects, which the samples missed
        samples = np.array([flat.min(), flat.max()], np.float64)
    # Backgrounds and markers lie at the extremes, and a good window may clip them.
    inner = samples[(samples > low) & (samples < high)]
    values = frame.modality_transform.map_values(inner if len(inner) > max(len(samples) / 20, 16) else samples)
    displayed = voi.to_brightness(values)
    if np.ptp(displayed) < _MIN_CONTRAST:
        is_ramp = np.ptp(displayed) > 0 and 0 < np.median(displayed) < 1
        return bool(is_ramp and _is_deliberately_dim(dataset, frame, voi))
    is_sectional = get_optional(dataset, "Modality") in _SECTIONAL_MODALITIES
    is_black = displayed <= displayed.min() + 0.5 / 255
    is_white = displayed >= displayed.max() - 0.5 / 255
    for is_clipped in (is_black, is_white):
        if is_clipped.mean() > (_MAX_CLIPPED_FRACTION_OF_SECTION if is_sectional else _MAX_CLIPPED_FRACTION):
            # Air and collimation are flat. Clipped anatomy spans more values than what remains.
            clipped_low, clipped_high = np.percentile(values[is_clipped], [10, 90])
            return bool(not is_sectional and clipped_high - clipped_low <= np.ptp(values[~is_clipped]))
    return True


def _is_deliberately_dim(dataset: Dataset, frame: _Frame, voi: _Voi) -> bool:
    """Return whether low contrast is the measurement: `voi` spans the detector's range, and the signal is weak."""
    modality = get_optional(dataset, "Modality")
    bit_count = dataset.get("BitsStored") or 16
    if modality in _XRAY_MODALITIES or (bit_count >= 16 and modality not in _QUANTITATIVE_MODALITIES):
        return False
    max_stored_value = 2.0**bit_count - 1 if frame.stored.dtype.kind == "u" else 2.0 ** (bit_count - 1) - 1
    detector_values = frame.modality_transform.map_values(np.linspace(0, max_stored_value, 64))
    return bool(np.ptp(voi.to_brightness(detector_values)) > 0.5)


def _render_frame(dataset: Dataset, frame: _Frame, voi: _Voi | None) -> DecodedImage:
    stored = frame.stored
    low, high = frame.visible.min(), frame.visible.max()
    if frame.visible is not stored:
        stored = stored.clip(low, high)
    if stored.dtype.kind == "f" or stored.itemsize > 2:
        image = _apply_pipeline(dataset, frame, voi, stored.astype(np.float64))
        pixels = image.pixels.astype(np.float32)
    else:  # one table over the stored range costs far less than the pipeline on every pixel
        levels = np.arange(int(low), int(high) + 1)
        image = _apply_pipeline(dataset, frame, voi, levels.astype(np.float64))
        table = np.zeros(2**16, np.uint16)
        table[levels] = np.rint(image.pixels * 65535)  # negative levels wrap around
        pixels = _apply_table(table, stored)
    if frame.padding is not None:
        darkest_value = pixels.min()
        if pixels[frame.padding].max() > darkest_value:
            # Saturated metal or bone may equal a bright padding value, but only padding reaches the edge.
            pixels[keep_edge_components(frame.padding)] = darkest_value
    return replace(image, pixels=pixels)


def _apply_table(table: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Return `table[stored]`, in chunks so that NumPy's 64-bit copy of the indices stays in the processor's cache."""
    indices = stored.ravel()
    pixels = np.empty(stored.size, table.dtype)
    for start in range(0, len(indices), _LOOKUP_CHUNK_SIZE):
        chunk = slice(start, start + _LOOKUP_CHUNK_SIZE)
        table.take(indices[chunk], out=pixels[chunk], mode="wrap")
    return pixels.reshape(stored.shape)


def _apply_pipeline(dataset: Dataset, frame: _Frame, voi: _Voi | None, stored_values: np.ndarray) -> DecodedImage:
    """Convert stored values to brightness in 0..1."""
    values = frame.modality_transform.map_values(stored_values)
    if not np.isfinite(values).all():
        raise Unreadable("some of its pixels are not finite numbers")
    image = DecodedImage(voi.to_brightness(values)) if voi else stretch_to_full_range(values)
    # MONOCHROME1 files state INVERSE to describe the same inversion, not a second one.
    if dataset.PhotometricInterpretation == "MONOCHROME1" or get_optional(dataset, "PresentationLUTShape") == "INVERSE":
        max_stored_value = 2**dataset.BitsStored - 1 if frame.stored.dtype.kind == "u" else -1
        return image.invert_pixels(max_stored_value)
    return image
