"""Running an ONNX network on the CPU with OpenVINO.

Each stream runs one image at a time. That is as fast as batching, and no output can depend on other images.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from hilum.inference.engine import Engine, NetworkInput, NetworkOutputs, Tag, to_network_arguments
from hilum.inference.onnx_files import LargeOnnxNetwork, OnnxNetwork
from hilum.utils.process_tuning import get_cpu_count

MIN_BF16_LAYER_WIDTH = 256
_MAX_DYNAMIC_SIZE_STREAMS = 4  # such inputs are large tiles, and each stream holds all of the network's feature maps


@cache
def _get_core() -> Any:
    import openvino

    return openvino.Core()


def get_native_precisions() -> list[str]:
    """Return the precisions that this processor has in hardware, fastest first. Emulated bf16 is slower than fp32."""
    has_bf16 = "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ["bf16", "mixed", "fp32"] if has_bf16 else ["fp32"]


def _convert_wide_layers_to_bf16(model: Any) -> None:
    """Wide linear layers are most of a transformer's work, but cause little of its rounding error."""
    from openvino import opset13

    for layer in model.get_ordered_ops():
        weights = layer.input_value(1).get_node() if layer.get_type_name() == "MatMul" else None
        if weights and weights.get_type_name() == "Constant" and min(weights.shape) >= MIN_BF16_LAYER_WIDTH:
            consumers = layer.output(0).get_target_inputs()
            for port in layer.inputs():
                port.replace_source_output(opset13.convert(port.get_source_output(), "bf16").output(0))
            layer.validate_and_infer_types()
            result = opset13.convert(layer.output(0), "f32").output(0)
            for port in consumers:
                port.replace_source_output(result)


class OpenVinoEngine(Engine):
    """Runs an ONNX network asynchronously on several CPU streams.

    Args:
        network: The ONNX file, or an exported network.
        precision: One of `get_native_precisions`.
        stream_count: How many inputs run at once. None means one per core.
    """

    def __init__(self, network: Path | OnnxNetwork, precision: str, stream_count: int | None = None) -> None:
        # OpenVINO maps a data file into memory, so that file must outlive the engine.
        self._large_network = network if isinstance(network, LargeOnnxNetwork) else None
        model = _get_core().read_model(self._large_network.path if self._large_network else network)
        # Read before compilation, which adds the names of fused tensors as aliases.
        self._output_names = [_get_declared_name(output) for output in model.outputs]
        if precision == "mixed":
            _convert_wide_layers_to_bf16(model)
        stream_count = stream_count or get_cpu_count()
        if any(port.partial_shape.is_dynamic for port in model.inputs):
            stream_count = min(stream_count, _MAX_DYNAMIC_SIZE_STREAMS)
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": get_cpu_count(),
            "ENABLE_CPU_PINNING": False,  # the decoding workers share these cores
        }
        self._compiled_model = _get_core().compile_model(model, "CPU", settings)
        self._max_pending_count = 2 * stream_count

    def run_inputs(self, inputs: Iterable[tuple[Tag, NetworkInput | None]]) -> Iterator[tuple[Tag, NetworkOutputs]]:
        pending: deque[tuple[Tag, Any]] = deque()
        idle_requests: list[Any] = []

        def wait_for_oldest() -> tuple[Tag, NetworkOutputs]:
            tag, request = pending.popleft()
            if request is None:
                return tag, {}
            request.wait()
            idle_requests.append(request)
            named_tensors = zip(self._output_names, request.output_tensors, strict=True)
            return tag, {name: tensor.data[0].copy() for name, tensor in named_tensors}

        for tag, network_input in inputs:
            request = None
            if network_input is not None:
                request = idle_requests.pop() if idle_requests else self._compiled_model.create_infer_request()
                request.start_async([view[None] for view in to_network_arguments(network_input)], share_inputs=False)
            pending.append((tag, request))
            if len(pending) >= self._max_pending_count:
                yield wait_for_oldest()
        while pending:
            yield wait_for_oldest()


def _get_declared_name(output: Any) -> str:
    """Return an output's name in the ONNX graph. OpenVINO names the result node `NAME/sink_port_0`."""
    return output.get_node().get_friendly_name().partition("/sink_port")[0]
