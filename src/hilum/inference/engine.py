"""The interface of the engines that run a network."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import TypeVar

import numpy as np

from hilum.utils.process_tuning import get_cpu_count

Tag = TypeVar("Tag")
NetworkOutputs = dict[str, np.ndarray]
# A (C, H, W) image in uint8 or in 0..1, or several (H, W, C) views of one location on a slide.
NetworkInput = np.ndarray | tuple[np.ndarray, ...]

_MIN_BULK_IMAGE_COUNT = 200  # a CPU finishes fewer images before PyTorch has loaded


class EngineMode(Enum):
    """What an engine is optimized for."""

    LATENCY = auto()  # all cores work on one input
    THROUGHPUT = auto()  # one stream per core
    BULK = auto()  # as THROUGHPUT, but `--device auto` selects a GPU if there is one

    @classmethod
    def from_image_count(cls, image_count: int) -> "EngineMode":
        """Choose the mode for a job of so many small images."""
        if image_count >= _MIN_BULK_IMAGE_COUNT:
            return cls.BULK
        return cls.THROUGHPUT if image_count >= 2 * get_cpu_count() else cls.LATENCY


class Engine(ABC):
    """Runs one network on a stream of inputs."""

    @abstractmethod
    def run_inputs(self, inputs: Iterable[tuple[Tag, NetworkInput | None]]) -> Iterator[tuple[Tag, NetworkOutputs]]:
        """Yield each tag with the outputs for its input, in order, without a batch axis. None gives no outputs."""


def to_tuple(network_input: NetworkInput) -> tuple[np.ndarray, ...]:
    """Return the views of an input. A plain image is one view."""
    return network_input if isinstance(network_input, tuple) else (network_input,)


def scale_image(image: np.ndarray) -> np.ndarray:
    """Convert a uint8 image to float32 in 0..1. Other dtypes pass through."""
    return image * np.float32(1 / 255) if image.dtype == np.uint8 else image


def to_network_arguments(network_input: NetworkInput) -> tuple[np.ndarray, ...]:
    """Return the arrays that the network receives. A network of several views scales them itself."""
    return network_input if isinstance(network_input, tuple) else (scale_image(network_input),)


def run_and_stack(engine: Engine, images: Iterable[NetworkInput], excluded_output: str | None = None) -> NetworkOutputs:
    """Run N images, and return each output except `excluded_output` as one (N, ...) array."""
    stacks = defaultdict(list)
    for _, outputs in engine.run_inputs((None, image) for image in images):
        for name in outputs.keys() - {excluded_output}:
            stacks[name].append(outputs[name].copy())
    return {name: np.stack(values) for name, values in stacks.items()}
