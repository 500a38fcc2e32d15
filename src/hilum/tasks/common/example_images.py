"""Thumbnails of the best and worst examples in a report. A task only selects the rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from hilum.inference.model_config import ModelConfig
from hilum.inference.preprocessing import preprocess_image
from hilum.io.image_source import ImageSource
from hilum.outputs.overlays import draw_with_legend
from hilum.outputs.viewer_data import to_jpeg_uri
from hilum.tasks.base import Prediction
from hilum.utils.errors import Unreadable
from hilum.utils.worker_pool import WorkerPool

_THUMBNAIL_SCALE = 0.6  # relative to a preview


class ExampleSelection(NamedTuple):
    """A row that a report illustrates."""

    section: str  # the heading under which it appears, such as a class name
    title: str  # why it was selected, such as "Best"
    row_index: int
    map_name: str  # the heat map to draw
    true_boxes: np.ndarray | tuple[()] = ()  # (B, 4) in the file's pixels


class RenderedExample(NamedTuple):
    """An example as a template receives it."""

    title: str
    prediction: Prediction
    picture: str  # a data URI


def read_thumbnails(config: ModelConfig, sources: Sequence[ImageSource]) -> Iterator[np.ndarray | None]:
    """Yield a uint8 thumbnail of the region that the model sees, or None for a file that is no longer readable."""
    read_image = partial(preprocess_image, preprocessing=config.preprocessing, preview=True)
    with WorkerPool() as pool:
        for image in pool.map(read_image, sources):
            if isinstance(image, Unreadable) or image.preview is None:
                yield None
                continue
            height, width = (max(round(_THUMBNAIL_SCALE * length), 1) for length in image.preview.shape[:2])
            yield cv2.resize(image.preview, (width, height), interpolation=cv2.INTER_AREA)


def render_examples(
    config: ModelConfig,
    sources: Sequence[ImageSource],
    predictions: Sequence[Prediction],
    selections: Sequence[ExampleSelection],
) -> dict[str, list[RenderedExample]]:
    """Draw each selected row's heat map and boxes on its thumbnail.

    Args:
        config: The scored model.
        sources: The N scored images.
        predictions: One per source.
        selections: The rows to draw. One whose file is no longer readable is omitted.

    Returns:
        The examples of each section, in the order of `selections`.
    """
    thumbnails = read_thumbnails(config, [sources[selection.row_index] for selection in selections])
    sections: dict[str, list[RenderedExample]] = {}
    for selection, thumbnail in zip(selections, thumbnails, strict=True):
        if thumbnail is None:
            continue
        prediction = predictions[selection.row_index]
        picture = draw_with_legend(prediction.to_display_result(), selection.map_name, thumbnail, selection.true_boxes)
        example = RenderedExample(selection.title, prediction, to_jpeg_uri(picture))
        sections.setdefault(selection.section, []).append(example)
    return sections
