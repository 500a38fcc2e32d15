"""Scaling a published recipe to a time limit, by choosing among presets of cheaper settings."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hilum.networks.devices import depthwise_in_fp32, mixed_precision
from hilum.training.context import TrainingContext
from hilum.training.recipe import SettingsT
from hilum.utils.errors import Refusal
from hilum.utils.logging import logger

Preset = Mapping[str, Any]  # values by setting name

_PLAN_KEY = "preset"
_PROBE_PASS_COUNT = 3  # the first also allocates memory and selects kernels
_ENGINE_TO_PYTORCH_TIME_RATIO = 0.7  # on a CPU, where OpenVINO extracts the features
_EXTRACTION_TIME_FRACTION = 0.6  # the head's training gets the rest
_MAX_REQUIRED_IMAGE_COUNT = 4000  # for more training images, a subsample is preferable to a cheaper preset


def select_preset(
    context: TrainingContext,
    settings: SettingsT,
    presets: Sequence[Preset],
    estimate_seconds: Callable[[SettingsT], float],
) -> SettingsT:
    """Return `settings` if they fit the time limit, and else with the first preset that does, or with the last.

    The choice is saved in plan.json as `preset`, where 1 means `settings` and 2 the first of `presets`.

    Args:
        context: Supplies the time budget.
        settings: As the user gave them. No preset changes a field of their `model_fields_set`.
        presets: In descending order of cost.
        estimate_seconds: Estimates the least time in which a candidate learns and is scored, by a timed probe.

    Raises:
        Refusal: The `preset` of a given plan is out of range.
    """
    budget = context.time_budget
    if not budget.has_limit and budget.get_count(_PLAN_KEY) is None:
        return settings
    updates = [
        {name: value for name, value in preset.items() if name not in settings.model_fields_set}
        for preset in [{}, *presets]
    ]
    candidates = [settings.model_copy(update=update) for update in updates]

    def find_preset_number() -> int:
        # From the cheapest upward, since one probe of the paper's settings can take minutes on a CPU.
        for index in reversed(range(len(candidates) - 1)):
            is_distinct = candidates[index].model_dump() != candidates[index + 1].model_dump()
            if is_distinct and estimate_seconds(candidates[index]) > budget.seconds_left:
                return index + 2
        return 1

    # The fits of one comparison share the choice, so that its trials differ only in the varied settings.
    fixed_values = {name: getattr(settings, name) for preset in presets for name in preset}
    sharing_key = (_PLAN_KEY, type(settings), repr(updates), repr(fixed_values))
    number = budget.get_or_compute(_PLAN_KEY, lambda: context.shared_objects.get(sharing_key) or find_preset_number())
    if number > len(candidates):
        raise Refusal(f"The plan has {_PLAN_KEY}={number}, but this recipe and these settings have {len(candidates)}.")
    context.shared_objects[sharing_key] = number
    if update := updates[number - 1]:
        assignments = " ".join(f"{name}={str(value).lower()}" for name, value in update.items())
        logger.warning(f"To fit the time limit, the recipe is scaled down to {assignments}.")
    torch.manual_seed(context.seed)  # the initial weights must not depend on how many probes ran
    return candidates[number - 1]


def measure_sample_seconds(context: TrainingContext, network: nn.Module, *inputs: torch.Tensor) -> float:
    """Measure one sample's forward pass, and its backward pass through any trainable parameters, in seconds.

    Args:
        context: Supplies the device, and the number of processes that share the work.
        network: A disposable network, whose first output has the gradient.
        inputs: One batch of the network's arguments.
    """
    context.move_to_device(network)
    network.train(any(parameter.requires_grad for parameter in network.parameters()))
    batch = [tensor.to(context.device) for tensor in inputs]
    min_seconds = math.inf
    with depthwise_in_fp32(network):
        for _ in range(_PROBE_PASS_COUNT):
            start_time = time.monotonic()
            with mixed_precision(context.device):
                loss = network(*batch)[0].float().mean()
            if loss.requires_grad:
                loss.backward()
            loss.item()  # synchronizes with a GPU
            min_seconds = min(min_seconds, time.monotonic() - start_time)
    return min_seconds / len(batch[0]) / context.distributed.world_size


def estimate_frozen_backbone_seconds(context: TrainingContext, extractor: nn.Module, size: int) -> float:
    """Estimate the time of a run that trains a head on a frozen `extractor`'s features of `size` px images."""
    is_cpu = context.device.type == "cpu"
    images = torch.rand(1 if is_cpu else 16, 1, size, size)
    forward_seconds = measure_sample_seconds(context, extractor.requires_grad_(False), images)
    if is_cpu:
        forward_seconds *= _ENGINE_TO_PYTORCH_TIME_RATIO
    image_count = min(len(context.train_indices), _MAX_REQUIRED_IMAGE_COUNT) + len(context.val_indices)
    extraction_seconds = image_count * forward_seconds
    return extraction_seconds / _EXTRACTION_TIME_FRACTION + context.estimate_finalization_seconds(forward_seconds)
