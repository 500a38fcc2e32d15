"""Exporting a network to ONNX, and checking that each engine's outputs agree with PyTorch's."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from hilum.inference.engine import Engine, NetworkInput, NetworkOutputs, run_and_stack, to_network_arguments
from hilum.inference.onnx_files import ONNX_DATA_FILE, ONNX_FILE, LargeOnnxNetwork, OnnxNetwork
from hilum.inference.openvino_engine import MIN_BF16_LAYER_WIDTH, OpenVinoEngine, get_native_precisions
from hilum.networks.torch_engine import CUDA_FP16, TorchEngine
from hilum.utils.logging import logger

TOLERANCE = 0.02  # the largest difference in probability between any engine and fp32 PyTorch
MAX_EMBEDDED_WEIGHT_BYTES = 1_500_000_000  # protobuf's limit is 2 GiB, and tracing adds constants
_CENTERING_IMAGE_COUNT = 8
_CPU = torch.device("cpu")


def to_onnx(network: nn.Module, example: NetworkInput, has_dynamic_input_size: bool = False) -> OnnxNetwork:
    """Trace `network`, which moves to the CPU, for a batch of one.

    Args:
        network: Returns a named tuple, whose field names become the output names.
        example: An input, without a batch axis.
        has_dynamic_input_size: Leave the height and width of each (H, W, C) view free.
    """
    network.cpu().eval()
    tensors = tuple(torch.from_numpy(view[None]) for view in to_network_arguments(example))
    input_names = ["image", *(f"context{index}" for index in range(1, len(tensors)))]
    # The tracing exporter takes a second or two. The dynamo exporter would take much of a short run.
    options: dict[str, Any] = {"input_names": input_names, "dynamo": False}
    if has_dynamic_input_size:
        options["dynamic_axes"] = {name: {1: f"{name}_height", 2: f"{name}_width"} for name in input_names}
    is_large = sum(tensor.nbytes for tensor in network.state_dict().values()) > MAX_EMBEDDED_WEIGHT_BYTES
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        options["output_names"] = list(network(*tensors)._fields)
        model = _trace_network(network, tensors, options, is_large)
    for node in model.graph.node:  # these fields may quote source paths
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    if not is_large:
        return model.SerializeToString()
    large_network = LargeOnnxNetwork()
    onnx.save_model(model, large_network.path, save_as_external_data=True, location=ONNX_DATA_FILE)
    return large_network


def _trace_network(
    network: nn.Module, tensors: tuple[torch.Tensor, ...], options: dict[str, Any], is_large: bool
) -> onnx.ModelProto:
    if not is_large:
        buffer = BytesIO()
        torch.onnx.export(network, tensors, buffer, **options)  # type: ignore[arg-type]
        return onnx.load_model_from_string(buffer.getvalue())
    with TemporaryDirectory(prefix="hilum-") as directory:  # over the limit, PyTorch writes one file per tensor
        path = str(Path(directory, ONNX_FILE))
        torch.onnx.export(network, tensors, path, **options)
        return onnx.load_model(path)


def _measure_wide_layer_inputs(network: nn.Module, images: Sequence[NetworkInput]) -> dict[nn.Linear, torch.Tensor]:
    """Return the mean input of each linear layer that the `mixed` precision runs in bf16."""
    batch_means: dict[Any, list[torch.Tensor]] = {}

    def record_mean(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        batch_means.setdefault(layer, []).append(inputs[0].flatten(0, -2).mean(0))

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear) and min(layer.weight.shape) >= MIN_BF16_LAYER_WIDTH:
                hooks.enter_context(layer.register_forward_pre_hook(record_mean))
        run_and_stack(TorchEngine(network, _CPU), images)
    return {layer: torch.stack(means).mean(0) for layer, means in batch_means.items()}


@contextmanager
def _center_wide_layers(network: nn.Module, images: Sequence[NetworkInput]) -> Iterator[None]:
    """Compute `W x` as `W (x - mean) + W mean`, which is the same function with less bf16 rounding error."""
    with ExitStack() as hooks:
        for layer, mean in _measure_wide_layer_inputs(network, images).items():
            offset = layer.weight.detach() @ mean
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs, mean=mean: inputs[0] - mean))
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output, offset=offset: output + offset))
        yield


def is_within_tolerance(errors: np.ndarray) -> bool:
    """Return whether a sample's (N,) errors are so far within `TOLERANCE` that other images' should be too."""
    is_typically_small = np.quantile(errors, 0.9) <= 0.3 * TOLERANCE
    return bool(errors.max() <= TOLERANCE * (0.75 if is_typically_small else 0.5))


def export_network(
    network: nn.Module,
    images: Sequence[NetworkInput],
    compute_probabilities: Callable[[NetworkOutputs], np.ndarray],
    *,
    check_cuda: bool = False,
    has_dynamic_input_size: bool = False,
) -> tuple[OnnxNetwork, dict[str, float]]:
    """Export `network`, and find the precisions at which it agrees with fp32 PyTorch.

    Args:
        network: As for `to_onnx`.
        images: The inputs that agreement is checked on.
        compute_probabilities: Maps the stacked outputs to the values that must agree.
        check_cuda: Also check fp16 autocast on the GPU.
        has_dynamic_input_size: As for `to_onnx`.

    Returns:
        The exported network, and each accepted precision with its largest error.
    """
    content = to_onnx(network, images[0], has_dynamic_input_size)
    expected = compute_probabilities(run_and_stack(TorchEngine(network, _CPU), images))
    max_errors: dict[str, float] = {}

    def check_precision(precision: str, engine: Engine) -> None:
        differences = np.abs(compute_probabilities(run_and_stack(engine, images)) - expected)
        errors = differences.reshape(len(images), -1).max(axis=1)
        if is_within_tolerance(errors):
            max_errors[precision] = round(float(errors.max()), 6)
        elif precision == "fp32":
            logger.warning(f"OpenVINO differs from PyTorch by {errors.max():.3f}, so PyTorch will run this model.")

    for precision in get_native_precisions():
        if precision == "mixed":
            if "bf16" in max_errors:  # it is faster, and runs on the same processors
                continue
            with _center_wide_layers(network, images[:_CENTERING_IMAGE_COUNT]):
                content = to_onnx(network, images[0], has_dynamic_input_size)
        check_precision(precision, OpenVinoEngine(content, precision))
    if check_cuda:
        check_precision(CUDA_FP16, TorchEngine(network, torch.device("cuda"), torch.float16))
    return content, max_errors
