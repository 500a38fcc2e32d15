"""Where PyTorch runs, at what precision, and how arrays reach it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import numpy as np
import torch
from torch import nn
from torch.utils import deterministic

from hilum.inference.openvino_engine import get_native_precisions
from hilum.utils.errors import Refusal, unknown_name_error


def find_device(requested_name: str) -> torch.device:
    """Resolve `--device`. `auto` is the first available of CUDA, MPS and the CPU."""
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if requested_name == "auto":
        return torch.device(next(name for name, is_available in availability.items() if is_available))
    if requested_name not in availability:
        raise unknown_name_error("device", requested_name, ["auto", *availability])
    if not availability[requested_name]:
        raise Refusal(f"PyTorch finds no {requested_name} device on this machine. Use --device cpu.")
    return torch.device(requested_name)


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return bf16 where the hardware has it, fp16 on other CUDA devices, and otherwise None."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and "bf16" in get_native_precisions() else None


def autocast_to(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager[object]:
    """Return an autocast context, which is disabled if `dtype` is None."""
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", dtype, enabled=dtype is not None)


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """Return the autocast context for training on `device`."""
    return autocast_to(get_autocast_dtype(device), device)


def create_gradient_scaler(device: torch.device) -> torch.amp.GradScaler:
    """Return a scaler that is enabled only for fp16, whose small gradients would underflow."""
    return torch.amp.GradScaler(device.type, enabled=get_autocast_dtype(device) == torch.float16)


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Select deterministic CUDA kernels, so that a seed gives the same model. CPU kernels already are."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    fills_memory = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=True)
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        deterministic.fill_uninitialized_memory = fills_memory  # type: ignore[attr-defined]


def stack_on_host(arrays: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    """Stack `arrays` along a new first axis, in pinned memory if `device` can copy from it asynchronously."""
    if device.type != "cuda":
        return torch.from_numpy(np.stack(arrays))
    dtype = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
    tensor = torch.empty((len(arrays), *arrays[0].shape), dtype=dtype, pin_memory=True)
    np.stack(arrays, out=tensor.numpy())
    return tensor


def scale_images(images: torch.Tensor) -> torch.Tensor:
    """Convert uint8 images to float32 in 0..1, as `scale_image` does. Other dtypes pass through."""
    return images * (1 / 255) if images.dtype == torch.uint8 else images


@contextmanager
def depthwise_in_fp32(network: nn.Module) -> Iterator[None]:
    """On a CPU, strided or wide depthwise layers have no fast gradient in bf16: it takes up to 100 times as long."""
    was_enabled = []

    def disable_autocast(_: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        was_enabled.append(torch.is_autocast_enabled("cpu"))
        torch.set_autocast_enabled("cpu", False)
        return inputs[0].float() if was_enabled[-1] else inputs[0]

    def restore_autocast(_: nn.Module, __: object, maps: torch.Tensor) -> torch.Tensor:
        torch.set_autocast_enabled("cpu", mixed := was_enabled.pop())
        return maps.bfloat16() if mixed else maps

    with ExitStack() as hooks:
        for layer in network.modules():
            is_depthwise = isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1
            if is_depthwise and (layer.stride, layer.kernel_size) != ((1, 1), (3, 3)):
                hooks.enter_context(layer.register_forward_pre_hook(disable_autocast))
                hooks.enter_context(layer.register_forward_hook(restore_autocast))
        yield
