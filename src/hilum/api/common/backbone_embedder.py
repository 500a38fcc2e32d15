"""Embedding images with a published backbone that no model was trained on."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from hilum.api.common.embeddings import EmbeddedImage, read_backbone_input
from hilum.inference.engine import Engine, EngineMode
from hilum.inference.openvino_engine import OpenVinoEngine
from hilum.io.image_source import ImageSource
from hilum.networks.devices import find_device
from hilum.networks.embedding_network import EmbeddingNetwork, get_published_size
from hilum.networks.pretrained_weights import PretrainedWeights
from hilum.networks.torch_engine import TorchEngine
from hilum.training.export import to_onnx
from hilum.utils.errors import Failure, Unreadable
from hilum.utils.logging import create_progress_bar
from hilum.utils.worker_pool import WorkerPool


class BackboneEmbedder:
    """Runs a backbone in fp32 on whole images, or on the rectangles that a table gives.

    Args:
        weights: Published weights.
        size: The side of the network's input, in pixels. None means the publisher's.
        device: `auto`, `cpu`, `cuda` or `mps`.
    """

    def __init__(self, weights: PretrainedWeights, size: int | None, device: str) -> None:
        self.size = size or get_published_size(weights)
        self._device = find_device(device)
        self._network = EmbeddingNetwork(weights, self.size)

    def embed_sources(self, sources: Sequence[ImageSource], pool: WorkerPool) -> Iterator[EmbeddedImage | Failure]:
        """Yield one result per source, in order, with its preview."""
        images = pool.map(partial(read_backbone_input, size=self.size), sources)
        inputs = (
            ((source, image), None if isinstance(image, Unreadable) else image[0])
            for source, image in zip(create_progress_bar("Embedding", sources, unit="image"), images, strict=True)
        )
        for (source, image), outputs in self._create_engine(len(sources)).run_inputs(inputs):
            if isinstance(image, Unreadable):
                yield Failure(source.name, str(image))
            else:
                yield EmbeddedImage(source, outputs["embedding"], preview=image[1])

    def _create_engine(self, image_count: int) -> Engine:
        """OpenVINO repays the export only on a large job."""
        if self._device.type == "cpu" and EngineMode.from_image_count(image_count) is EngineMode.BULK:
            return OpenVinoEngine(to_onnx(self._network, np.zeros((3, self.size, self.size), np.uint8)), "fp32")
        return TorchEngine(self._network, self._device)
