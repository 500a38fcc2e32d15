"""What a recipe passes to the `Trainer`: the module to optimize and the schedule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn


@dataclass(frozen=True)
class Batch:
    """One micro-batch, on the training device."""

    tensors: tuple[torch.Tensor, ...]  # the dataset's arrays, each stacked along a new first axis
    indices: torch.Tensor  # (B,) dataset indices of these samples
    step_indices: torch.Tensor  # dataset indices of the whole optimizer step, over all micro-batches and processes

    def __len__(self) -> int:
        return len(self.indices)


LossFunction = Callable[[Batch], torch.Tensor]


class OptimizerConfig(NamedTuple):
    """An optimizer and the loss that it minimizes."""

    optimizer: torch.optim.Optimizer
    compute_loss: LossFunction

    @property
    def parameters(self) -> list[nn.Parameter]:
        groups = self.optimizer.param_groups
        return [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]


class TrainingModule(ABC):
    """A network with its loss, its optimizer and its validation metrics.

    Attributes:
        network: The layers that the `Trainer` switches to training mode, checkpoints and restores.
    """

    network: nn.Module

    @abstractmethod
    def create_optimizer(self) -> torch.optim.Optimizer:
        """Called once `network` is on the training device."""

    @abstractmethod
    def compute_loss(self, batch: Batch) -> torch.Tensor:
        """Return the loss summed over the samples of `batch`. Runs under autocast."""

    @abstractmethod
    def estimate_finalization_seconds(self, seconds_per_sample: float) -> float:
        """Estimate the time from the last validation to the end of the command.

        Args:
            seconds_per_sample: The measured time of a forward and backward pass for one sample.
        """

    def compute_validation_metrics(self) -> Mapping[str, float]:
        """Return a `score` (higher is better) and any other metrics. With NaN, the last weights are kept."""
        return {"score": math.nan}

    def configure_optimizers(self) -> list[OptimizerConfig]:
        """Return the optimizers in the order in which they step on each batch. The last one's loss is logged."""
        return [OptimizerConfig(self.create_optimizer(), self.compute_loss)]


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """The schedule of one training stage.

    Attributes:
        max_epochs: A time budget or early stopping may end training sooner.
        batch_size: Samples per optimizer step, over all processes.
        warmup_steps: The first steps, which are timed for the budget. The default schedule ramps up over them.
        micro_batch_size: Samples per forward pass; gradients accumulate. None means the whole batch.
        patience: Validations without improvement before early stopping.
        max_gradient_norm: Gradients are clipped to this global L2 norm.
        lr_schedule: Maps the fraction of steps done to a learning-rate factor. None means warm-up and cosine decay.
        keep_last: Keep the last weights rather than those with the best validation score.
        name: Prefixes the checkpoint file and the plan.json keys in a recipe with several stages.
        time_fraction: The fraction of the remaining training time that this stage may use.
    """

    max_epochs: int
    batch_size: int
    warmup_steps: int
    micro_batch_size: int | None = None
    patience: float = math.inf
    max_gradient_norm: float = 10.0
    lr_schedule: Callable[[float], float] | None = None
    keep_last: bool = False
    name: str = ""
    time_fraction: float = 1.0

    def add_prefix(self, key: str) -> str:
        return f"{self.name}_{key}" if self.name else key


def constant_schedule(progress: float) -> float:
    """An `lr_schedule` that leaves the learning rate unchanged."""
    return 1.0


def warmup_cosine_schedule(progress: float, warmup_fraction: float = 0.08) -> float:
    """An `lr_schedule` whose warm-up scales with the number of steps."""
    warmup_factor = min(0.1 + 0.9 * progress / warmup_fraction, 1.0)
    return warmup_factor * (1 + math.cos(math.pi * progress)) / 2
