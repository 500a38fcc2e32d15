"""Inference with PyTorch: on a GPU, or on a CPU for a network that has no ONNX file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Generic

import torch
from torch import nn

from hilum.inference.engine import Engine, NetworkInput, NetworkOutputs, Tag, to_tuple
from hilum.networks.devices import autocast_to, scale_images, stack_on_host

CUDA_FP16 = "cuda-fp16"  # the key in a model's `precisions` that permits fp16 autocast on a GPU
_MAX_PIXELS_PER_BATCH = {"cpu": 4 * 224**2, "mps": 32 * 224**2, "cuda": 64 * 224**2}


@dataclass(frozen=True)
class _PendingBatch(Generic[Tag]):
    """A batch whose outputs may still be in transit from the device."""

    inputs: list[tuple[Tag, NetworkInput | None]]
    output_groups: list[dict[str, torch.Tensor]]
    copied_event: torch.cuda.Event | None

    def wait_for_results(self) -> Iterator[tuple[Tag, NetworkOutputs]]:
        if self.copied_event:
            self.copied_event.synchronize()
        # Copied, so that a retained result holds neither its whole batch nor pinned memory.
        outputs = (
            {name: values.copy() for name, values in zip(group, row, strict=True)}
            for group in self.output_groups
            for row in zip(*(tensor.numpy() for tensor in group.values()), strict=True)
        )
        for tag, network_input in self.inputs:
            yield tag, {} if network_input is None else next(outputs)


class TorchEngine(Engine):
    """Runs a network that returns a named tuple of tensors.

    On CUDA, one batch runs while the host reads the next and consumes the previous one's results.

    Args:
        network: It is moved to `device` and set to evaluation mode at each `run`.
        device: Where the network runs.
        autocast_dtype: The reduced precision to use, or None for fp32.
    """

    def __init__(self, network: nn.Module, device: torch.device, autocast_dtype: torch.dtype | None = None) -> None:
        self._network = network
        self._device = device
        self._autocast_dtype = autocast_dtype

    def run_inputs(self, inputs: Iterable[tuple[Tag, NetworkInput | None]]) -> Iterator[tuple[Tag, NetworkOutputs]]:
        self._network.to(self._device).eval()
        pending: list[_PendingBatch[Tag]] = []
        max_pending_count = 1 if self._device.type == "cuda" else 0
        remaining_inputs, batch_size = iter(inputs), 1
        while batch := list(islice(remaining_inputs, batch_size)):
            images = [network_input for _, network_input in batch if network_input is not None]
            if images:
                first_view = to_tuple(images[0])[0]
                pixel_count = first_view.size // min(first_view.shape)
                batch_size = max(_MAX_PIXELS_PER_BATCH[self._device.type] // pixel_count, 1)
            groups = groupby(images, lambda image: (to_tuple(image)[0].shape, to_tuple(image)[0].dtype))
            output_groups = [self._run_network(list(group)) for _, group in groups]
            event = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
            pending.append(_PendingBatch(batch, output_groups, event))
            if len(pending) > max_pending_count:
                yield from pending.pop(0).wait_for_results()
        for last_batch in pending:
            yield from last_batch.wait_for_results()

    @torch.inference_mode()
    def _run_network(self, images: list[NetworkInput]) -> dict[str, torch.Tensor]:
        device = self._device
        is_asynchronous = device.type == "cuda"
        views = zip(*map(to_tuple, images), strict=True)
        tensors = [stack_on_host(arrays, device).to(device, non_blocking=is_asynchronous) for arrays in views]
        if not isinstance(images[0], tuple):
            tensors = [scale_images(tensors[0])]
        with autocast_to(self._autocast_dtype, device):
            outputs = self._network(*tensors)
        return {
            name: values.float().to("cpu", non_blocking=is_asynchronous) for name, values in outputs._asdict().items()
        }
