"""The base of the predictions of findings, classes and grades: a probability and a heat map for each class."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from hilum.inference.preprocessing import PreprocessedImage
from hilum.io.geometry import Region
from hilum.outputs.display_result import DisplayResult, ResultType, resize_to_file_pixels
from hilum.tasks.base import Prediction
from hilum.utils.errors import unknown_name_error


def normalize_to_uint8(maps: np.ndarray) -> np.ndarray:
    """Min-max scale each of the (K, h, w) `maps` to uint8. A constant map becomes all zeros."""
    maps = maps - maps.min(axis=(1, 2), keepdims=True)
    return np.rint(maps * 255 / maps.max(axis=(1, 2), keepdims=True).clip(1e-30)).astype(np.uint8)


@dataclass(frozen=True, eq=False, kw_only=True)
class HeatMapPrediction(Prediction):
    """One image's probabilities and heat maps.

    Attributes:
        image: The image's name.
        width: Of the file, in pixels.
        height: Of the file, in pixels.
        unfamiliar: Whether the out-of-distribution detector flagged the image.
        probabilities: By class name.
        region: The part of the file that the maps span.
        maps: An (h, w) uint8 map by class name, each scaled to 0..255.
        preview: A small uint8 copy of the region, if one was requested.
        logits: The (K,) network outputs before calibration, for a task that `calibrate` supports.
    """

    image: str
    width: int
    height: int
    unfamiliar: bool
    probabilities: dict[str, float]
    region: Region = field(repr=False)
    maps: dict[str, np.ndarray] = field(repr=False)
    preview: np.ndarray | None = field(default=None, repr=False)
    logits: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def from_outputs(
        cls,
        class_names: Sequence[str],
        probabilities: np.ndarray,
        maps: np.ndarray,
        preprocessed_image: PreprocessedImage,
        **other_fields: Any,
    ) -> Self:
        """Create a prediction from (K,) `probabilities` and a network's (K, h, w) `maps`."""
        height, width = preprocessed_image.shape
        return cls(
            width=width,
            height=height,
            probabilities=dict(zip(class_names, probabilities.tolist(), strict=True)),
            region=preprocessed_image.region,
            maps=dict(zip(class_names, normalize_to_uint8(maps), strict=True)),
            preview=preprocessed_image.preview,
            **other_fields,
        )

    def _create_display_result(self, result_type: ResultType, **other_fields: Any) -> DisplayResult:
        return DisplayResult(
            image=self.image,
            width=self.width,
            height=self.height,
            unfamiliar=self.unfamiliar,
            result_type=result_type,
            scores=self.probabilities,
            region=self.region,
            maps=self.maps,
            preview=self.preview,
            **other_fields,
        )

    def _get_full_size_map(self, name: str, noun: str) -> np.ndarray:
        """Return the (height, width) uint8 map of `name`. `noun` is what the error for an unknown name calls it."""
        if name not in self.maps:
            raise unknown_name_error(noun, name, self.maps)
        return resize_to_file_pixels(self.maps[name], self.region, (self.height, self.width))
