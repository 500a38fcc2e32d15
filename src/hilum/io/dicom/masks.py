"""The DICOM pixels that are not part of the image: padding (PS3.3 C.7.5.1.1.2) and shutters (C.7.6.11)."""

from typing import NamedTuple

import cv2
import numpy as np
from pydicom import Dataset

from hilum.io.dicom.attributes import find_frame_attributes, get_number, get_numbers, get_values

_MAX_COORDINATE = 2**20
_RECTANGLE_KEYWORDS = (
    "ShutterLeftVerticalEdge",
    "ShutterRightVerticalEdge",
    "ShutterUpperHorizontalEdge",
    "ShutterLowerHorizontalEdge",
)


class Shutter(NamedTuple):
    """A display shutter."""

    mask: np.ndarray  # (H, W) bool: the hidden pixels
    brightness: float  # in 0..1, which replaces them


def find_padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    """Return the (H, W) mask of the padding pixels, or None if there are none or no others."""
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
    value = _get_padding_value(dataset, f"{prefix}PixelPaddingValue", stored)
    if value is None:
        return None
    limit = _get_padding_value(dataset, f"{prefix}PixelPaddingRangeLimit", stored)
    low, high = sorted([value, value if limit is None else limit])
    mask = (stored >= low) & (stored <= high)
    return mask if mask.any() and not mask.all() else None


def _get_padding_value(dataset: Dataset, keyword: str, stored: np.ndarray) -> float | None:
    value = get_number(dataset, keyword)
    if value is None or stored.dtype.kind == "f":
        return value
    # Writers confuse the value representations US and SS.
    word = int(value) % 2**16
    return word - 2**16 if stored.dtype.kind == "i" and word >= 2**15 else word


def keep_edge_components(mask: np.ndarray) -> np.ndarray:
    """Return the connected parts of an (H, W) mask that touch the image's edge."""
    _, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    edge_labels = np.unique(np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]))
    return np.isin(labels, edge_labels[edge_labels > 0])


def find_shutter(dataset: Dataset, frame_index: int, shape: tuple[int, ...]) -> Shutter | None:
    """Return a frame's shutter. A shape that is incomplete or hides the whole image is ignored."""
    attributes = find_frame_attributes(dataset, frame_index, "FrameDisplayShutterSequence")
    openings = [_draw_opening(str(name), attributes, dataset, shape) for name in get_values(attributes, "ShutterShape")]
    usable = [opening for opening in openings if opening is not None and opening.sum() > min(shape[:2])]
    if not usable:
        return None
    visible = np.logical_and.reduce(usable)
    if visible.all() or not visible.any():
        return None
    presentation_value = get_number(attributes, "ShutterPresentationValue") or 0
    return Shutter(~visible, min(max(presentation_value / 65535, 0), 1))


def _draw_opening(name: str, attributes: Dataset, dataset: Dataset, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the (H, W) mask of the pixels that one shutter shape leaves visible. Coordinates start at 1."""
    rows, columns = np.ogrid[1 : shape[0] + 1, 1 : shape[1] + 1]
    if name == "RECTANGULAR":
        edges = [edge for keyword in _RECTANGLE_KEYWORDS for edge in get_numbers(attributes, keyword)]
        if len(edges) == 4:
            left, right, top, bottom = edges
            return (columns >= left) & (columns <= right) & (rows >= top) & (rows <= bottom)
    if name == "CIRCULAR":
        center = get_numbers(attributes, "CenterOfCircularShutter")
        radius = get_number(attributes, "RadiusOfCircularShutter")  # in pixel widths
        if len(center) == 2 and radius:
            return ((rows - center[0]) * _get_aspect_ratio(dataset)) ** 2 + (columns - center[1]) ** 2 <= radius**2
    if name == "POLYGONAL":
        coordinates = get_numbers(attributes, "VerticesOfThePolygonalShutter")
        if len(coordinates) >= 6 and len(coordinates) % 2 == 0:
            vertices = np.clip(coordinates, -_MAX_COORDINATE, _MAX_COORDINATE).reshape(-1, 2)[:, ::-1] - 1
            return cv2.fillPoly(np.zeros(shape[:2], np.uint8), [vertices.astype(np.int32)], (1,)).astype(bool)
    return None


def _get_aspect_ratio(dataset: Dataset) -> float:
    """Return a pixel's height divided by its width."""
    for keyword in ("PixelSpacing", "ImagerPixelSpacing", "PixelAspectRatio"):
        sizes = get_numbers(dataset, keyword)
        if len(sizes) == 2 and min(sizes) > 0:
            return sizes[0] / sizes[1]
    return 1.0
