"""Masks as binary Segmentation objects, and heat maps as fractional ones."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import product
from typing import Any

import numpy as np
from highdicom import AlgorithmIdentificationSequence, PixelMeasuresSequence
from highdicom.color import CIELabColor
from highdicom.seg import Segmentation, SegmentDescription
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from hilum.io.dicom.headers import MANUFACTURER
from hilum.io.geometry import Region
from hilum.outputs.dicom.geometry import copy_pixel_geometry, read_image_plane
from hilum.outputs.dicom.source_instance import RESEARCH_NOTICE, SEGMENTATION_SERIES, SOFTWARE_VERSION, SourceInstance
from hilum.outputs.dicom.values import create_private_code, read_text
from hilum.outputs.display_result import DisplayResult, Mask, resize_to_file_pixels

_MAX_SLIDE_MASK_SIZE = 4096  # pixels
_TILE_SIZE = 256  # pixels
_DEFAULT_SLICE_THICKNESS = 0.001  # millimeters
_HEAT_MAP_COLORS = [(255, 80, 0), (255, 220, 0), (255, 0, 200)]
_TISSUE_CATEGORY = Code("85756007", "SCT", "Tissue")
_ABNORMAL_CATEGORY = Code("49755003", "SCT", "Morphologically abnormal structure")
_SLIDE_POSITION_KEYWORDS = ("FrameOfReferenceUID", "ImageOrientationSlide", "TotalPixelMatrixOriginSequence")
_SLIDE_KEYWORDS = (
    *_SLIDE_POSITION_KEYWORDS,
    "SOPClassUID",
    "TotalPixelMatrixColumns",
    "TotalPixelMatrixRows",
    "NumberOfFrames",
    "SharedFunctionalGroupsSequence",
    "ContainerIdentifier",
    "SpecimenDescriptionSequence",
    "IssuerOfTheContainerIdentifierSequence",
    "ContainerTypeCodeSequence",
)


def create_segmentation(source: SourceInstance, results: Sequence[DisplayResult]) -> Dataset | None:
    """Encode the mask or heat maps of one file's results.

    Returns:
        The object, or None if no familiar image has a mask or a relevant heat map.
    """
    familiar_results = [result for result in results if not result.unfamiliar]
    if not familiar_results:
        return None
    first_result = familiar_results[0]
    if first_result.mask:
        return _encode_mask(source, first_result, first_result.mask)
    labels = list(first_result.maps)
    if not first_result.result_type.has_absolute_maps:  # a relative map is meaningless for a label that is absent
        labels = [label for label in labels if label in first_result.select_pictured_labels()]
    return _encode_heat_maps(source, familiar_results, labels) if labels else None


def _encode_heat_maps(source: SourceInstance, results: Sequence[DisplayResult], labels: list[str]) -> Dataset:
    segments = [
        _describe_segment(index + 1, label, _ABNORMAL_CATEGORY, _HEAT_MAP_COLORS[index])
        for index, label in enumerate(labels)
    ]
    # highdicom builds the object around a placeholder frame. It accepts fractional maps only as floats, which costs
    # seconds for a radiograph, and it rejects a volume whose frames have no position.
    placeholder = np.zeros((1, 1, 1, len(labels)), np.uint8)
    dataset = _create_untiled(source, results[0], placeholder, "FRACTIONAL", segments, fractional_type="OCCUPANCY")
    groups_by_label = dict(zip(labels, dataset.PerFrameFunctionalGroupsSequence, strict=True))
    frames = list(product(labels, results))
    dataset.PerFrameFunctionalGroupsSequence = [
        _copy_functional_groups(groups_by_label[label], result.frame) for label, result in frames
    ]
    dataset.NumberOfFrames = len(frames)
    dataset.Rows = results[0].height
    dataset.Columns = results[0].width
    dataset.PixelData = b"".join(result.get_full_size_map(label).tobytes() for label, result in frames)
    return dataset


def _copy_functional_groups(groups: Dataset, source_frame: int | None) -> Dataset:
    groups = deepcopy(groups)
    if source_frame:
        groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber = source_frame
    return groups


def _encode_mask(source: SourceInstance, result: DisplayResult, mask: Mask) -> Dataset:
    segments = []
    segment_numbers = np.zeros(256, np.uint8)  # by mask value
    for number, (label, value) in enumerate(mask.values.items(), 1):
        segments.append(_describe_segment(number, label, _TISSUE_CATEGORY, mask.colors[label]))
        segment_numbers[value] = number
    label_map = segment_numbers[mask.pixels]
    if "TotalPixelMatrixColumns" not in source.dataset:
        return _create_untiled(source, result, _resample_label_map(label_map, result, scale=1), "BINARY", segments)
    mask_scale = mask.pixels.shape[1] / result.region.width
    scale = min(mask_scale, _MAX_SLIDE_MASK_SIZE / max(result.width, result.height), 1)
    return _create_tiled(source, _resample_label_map(label_map, result, scale), segments)


def _resample_label_map(label_map: np.ndarray, result: DisplayResult, scale: float) -> np.ndarray:
    """Return a (1, H, W) label map that spans the whole file, at `scale` times its resolution."""
    shape = max(round(result.height * scale), 1), max(round(result.width * scale), 1)
    x, y, width, height = (round(value * scale) for value in result.region)
    region = Region(x, y, max(width, 1), max(height, 1)).clip_to_shape(shape)
    return resize_to_file_pixels(label_map, region, shape, is_label_map=True)[None]


def _create_untiled(
    source: SourceInstance,
    result: DisplayResult,
    pixels: np.ndarray,
    segmentation_type: str,
    segments: list[SegmentDescription],
    **options: Any,
) -> Dataset:
    """Create a segmentation on the pixel grid of the source."""
    header = deepcopy(source.header)
    header.Rows, header.Columns = pixels.shape[1:3]
    if not result.frame:
        header.update(read_image_plane(source.dataset))
    dataset = _create_dataset(source, header, pixels, segmentation_type, segments, omit_empty_frames=False, **options)
    if "PixelSpacing" not in header:  # highdicom copies it only together with a position in the patient
        copy_pixel_geometry(source.dataset, dataset)
    return dataset


def _create_tiled(source: SourceInstance, pixels: np.ndarray, segments: list[SegmentDescription]) -> Dataset:
    """Create a segmentation that spans a whole slide, at a lower resolution."""
    header = _build_slide_header(source)
    measures = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    physical_shape = np.array([header.TotalPixelMatrixRows, header.TotalPixelMatrixColumns]) * measures.PixelSpacing
    pixel_spacing = (physical_shape / pixels.shape[1:]).tolist()
    return _create_dataset(
        source,
        header,
        pixels,
        "BINARY",
        segments,
        pixel_measures=PixelMeasuresSequence(pixel_spacing, measures.get("SliceThickness") or _DEFAULT_SLICE_THICKNESS),
        tile_pixel_array=True,
        tile_size=(_TILE_SIZE, _TILE_SIZE),
    )


def _build_slide_header(source: SourceInstance) -> Dataset:
    header = deepcopy(source.header)
    for keyword in _SLIDE_KEYWORDS:
        if keyword in source.dataset:
            header.add(source.dataset[keyword])
    if not all(header.get(keyword) for keyword in _SLIDE_POSITION_KEYWORDS):
        source.warnings.append("the source has no position on the slide, so the mask has its own frame of reference")
        origin = Dataset()
        origin.XOffsetInSlideCoordinateSystem = 0
        origin.YOffsetInSlideCoordinateSystem = 0
        header.TotalPixelMatrixOriginSequence = [origin]
        header.FrameOfReferenceUID = source.derive_uid("frame")
        header.ImageOrientationSlide = [0, 1, 0, 1, 0, 0]
    header.DimensionOrganizationType = "TILED_FULL"
    header.NumberOfOpticalPaths = 1
    return header


def _create_dataset(
    source: SourceInstance,
    header: Dataset,
    pixels: np.ndarray,
    segmentation_type: str,
    segments: list[SegmentDescription],
    **options: Any,
) -> Dataset:
    header.LossyImageCompression = "01" if read_text(source.dataset, "LossyImageCompression") == "01" else "00"
    dataset = Segmentation(
        [header],
        pixels,
        segmentation_type,
        segments,
        content_label="RESEARCH",
        content_description=RESEARCH_NOTICE,
        **source.get_instance_arguments(SEGMENTATION_SERIES),
        **options,
    )
    if "ImagePositionPatient" not in header:
        dataset.PatientOrientation = None
    return dataset


def _describe_segment(number: int, label: str, category: Code, color: Sequence[int]) -> SegmentDescription:
    code = create_private_code(label)
    algorithm = AlgorithmIdentificationSequence(MANUFACTURER, codes.DCM.ArtificialIntelligence, SOFTWARE_VERSION)
    display_color = CIELabColor.from_rgb(*map(int, color))
    return SegmentDescription(number, code.meaning, category, code, "AUTOMATIC", algorithm, display_color=display_color)
