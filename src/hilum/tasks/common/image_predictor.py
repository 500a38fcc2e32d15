"""Running a network over inputs that are one image each."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from hilum.inference.engine import NetworkOutputs
from hilum.inference.preprocessing import PreprocessedImage, preprocess_image
from hilum.io.image_source import ImageSource
from hilum.tasks.base import InputResult, LoadedModel, PredictionT_co, PredictOptions, Predictor
from hilum.utils.errors import Unreadable
from hilum.utils.logging import create_progress_bar, logger
from hilum.utils.worker_pool import MapFunction, map_in_process


class ImagePredictor(Predictor[PredictionT_co]):
    """Preprocesses images in the worker pool, and runs the engine on each.

    The network must have an `embedding` output, from which the out-of-distribution detector flags an image.
    """

    @abstractmethod
    def decode_outputs(
        self, name: str, image: PreprocessedImage, outputs: NetworkOutputs, unfamiliar: bool
    ) -> PredictionT_co:
        """Convert one image's network outputs to its prediction.

        Args:
            name: The image's name in the results.
            image: Its size, the region that the network saw, and any preview.
            outputs: The network's outputs, without a batch axis.
            unfamiliar: Whether the out-of-distribution detector flagged the image.
        """

    def predict_sources(
        self, sources: Sequence[ImageSource], options: PredictOptions
    ) -> Iterator[InputResult[PredictionT_co]]:
        preprocessing = self.model.config.preprocessing
        read_image = partial(preprocess_image, preprocessing=preprocessing, preview=options.include_previews)
        # The workers start here, so that they decode while the engine loads.
        images = get_map_function(self.model, sources)(read_image, sources)
        inputs = (
            ((source, image), None if isinstance(image, Unreadable) else image.planes)
            for source, image in zip(create_progress_bar("Predicting", sources, unit="image"), images, strict=True)
        )
        has_warned_about_channels = False
        for (source, image), outputs in self.get_engine(len(sources), options).run_inputs(inputs):
            if isinstance(image, Unreadable):
                yield InputResult.from_error(source, image)
                continue
            if image.unused_channels and not has_warned_about_channels:
                has_warned_about_channels = True
                logger.warning(
                    f"{source.name} has more channels than a model takes, so it omits {image.unused_channels} of "
                    "them, and possibly some of other inputs. Select up to 3 with --channels."
                )
            unfamiliar = self.model.ood_detector.is_unfamiliar(outputs["embedding"])
            yield InputResult(source, [self.decode_outputs(source.name, image, outputs, unfamiliar)])


def get_map_function(model: LoadedModel, sources: Sequence[ImageSource]) -> MapFunction:
    """Return the `map` of the model's worker pool, or an in-process one if no source needs a decoder."""
    if all(isinstance(source.content, np.ndarray) for source in sources):
        return map_in_process
    return model.worker_pool.map
