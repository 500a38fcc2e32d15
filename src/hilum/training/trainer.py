"""The training loop of every recipe.

A step's samples, random numbers and learning rate depend only on the seed, the plan and the step number, so a run
that is killed mid-epoch resumes to the same weights. Several processes shard each batch, and DDP averages gradients.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from io import BytesIO
from itertools import chain, islice, tee
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from hilum.networks.devices import create_gradient_scaler, depthwise_in_fp32, deterministic_kernels, mixed_precision
from hilum.training.context import TrainingContext
from hilum.training.datasets import SampleKey, Tensors, TrainingDataset, copy_to_device, load_batches
from hilum.training.module import Batch, OptimizerConfig, TrainerConfig, TrainingModule
from hilum.training.step_budget import StepBudget
from hilum.utils.atomic_write import write_bytes
from hilum.utils.errors import Refusal
from hilum.utils.logging import create_progress_bar, logger

CHECKPOINT_INTERVAL_SECONDS = 10.0
_MAX_CHECKPOINT_TIME_FRACTION = 1 / 30
_MIN_SAMPLES_PER_PROCESS = 4  # for batch normalization

History = list[dict[str, float]]


@dataclass
class _TrainerState:
    loss_sum: torch.Tensor  # over the steps since the last validation
    summed_step_count: int = 0
    step: int = 0
    history: History = field(default_factory=list)
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def validations_since_best(self) -> int:
        """Of equal scores the later one wins, since it has had more training."""
        return int(np.argmax([metrics["score"] for metrics in reversed(self.history)] or [0]))


class _Step(NamedTuple):
    indices: np.ndarray  # of the samples of all processes
    micro_batches: list[list[SampleKey]]  # of this process
    torch_seed: int


class Trainer:
    """Trains one module within the job's time budget, with checkpoints and early stopping.

    Args:
        context: Supplies the device, the seed, the time budget and the checkpoint directory.
        config: The schedule.
        module: The network, its loss and its validation metrics.
    """

    def __init__(self, context: TrainingContext, config: TrainerConfig, module: TrainingModule) -> None:
        batch_size = max(
            config.batch_size, context.distributed.world_size * min(config.batch_size, _MIN_SAMPLES_PER_PROCESS)
        )
        if batch_size > config.batch_size:
            world_size = context.distributed.world_size
            logger.warning(f"With {world_size} processes the batch size is {batch_size}, not {config.batch_size}.")
        self._context = context
        self._config = replace(config, batch_size=batch_size)
        self._module = module
        self._network = module.network.to(context.device)
        self._optimizers = [
            OptimizerConfig(config.optimizer, context.distributed.wrap_ddp(config.compute_loss, config.parameters))
            for config in module.configure_optimizers()
        ]
        self._base_rates = [[group["lr"] for group in config.optimizer.param_groups] for config in self._optimizers]
        self._scaler = create_gradient_scaler(context.device)
        self._state = _TrainerState(torch.zeros((), device=context.device))
        self._checkpoint_path = context.work_directory / config.add_prefix("checkpoint.pt")

    def fit(self, dataset: TrainingDataset, indices: np.ndarray) -> History:
        """Train, and leave the network in evaluation mode with its best weights.

        Args:
            dataset: The source of the samples.
            indices: The (N,) dataset indices of one epoch.

        Returns:
            The epoch, the training loss and the metrics of each validation. NaN metrics are omitted.
        """
        context, state = self._context, self._load_checkpoint()
        steps, prefetched_steps = tee(self._generate_steps(indices))
        key_batches = chain.from_iterable(step.micro_batches for step in prefetched_steps)
        with (
            deterministic_kernels(context.device),
            depthwise_in_fp32(self._network),
            load_batches(dataset, key_batches, context.device) as batches,
        ):
            self._run_steps(steps, batches, len(indices))
        if context.distributed.is_main_process:
            self._save_checkpoint()
        self._network.load_state_dict(context.distributed.broadcast_result(lambda: state.best_weights))
        self._network.eval()
        return [{name: value for name, value in metrics.items() if not math.isnan(value)} for metrics in state.history]

    def _generate_steps(self, indices: np.ndarray) -> Iterator[_Step]:
        context, config = self._context, self._config
        steps_per_epoch = math.ceil(len(indices) / config.batch_size)
        batch_size = max(min(config.batch_size, len(indices)), context.distributed.world_size)
        micro_batch_size = config.micro_batch_size or batch_size
        epoch, first_batch_index = divmod(self._state.step, steps_per_epoch)
        while True:
            shuffled = indices[np.random.default_rng([context.seed, epoch]).permutation(len(indices))]
            for batch_index in range(first_batch_index, steps_per_epoch):
                # The last batch of an epoch wraps around, so that no step has only one or two samples.
                step_indices = shuffled.take(batch_index * config.batch_size + np.arange(batch_size), mode="wrap")
                seed_sequence = np.random.SeedSequence([context.seed, epoch, batch_index])
                sample_seeds = seed_sequence.spawn(1)[0].generate_state(batch_size, np.uint64)
                keys = list(
                    map(
                        SampleKey,
                        context.distributed.shard(step_indices).tolist(),
                        context.distributed.shard(sample_seeds).tolist(),
                    )
                )
                micro_batches = [
                    keys[start : start + micro_batch_size] for start in range(0, len(keys), micro_batch_size)
                ]
                yield _Step(
                    step_indices,
                    micro_batches,
                    int(seed_sequence.generate_state(context.distributed.world_size)[context.distributed.rank]),
                )
            epoch, first_batch_index = epoch + 1, 0

    def _run_steps(self, steps: Iterator[_Step], batches: Iterator[Tensors], sample_count: int) -> None:
        context, config, state = self._context, self._config, self._state
        steps_per_epoch = math.ceil(sample_count / config.batch_size)
        budget = StepBudget(context, config, self._module, sample_count, config.max_epochs * steps_per_epoch)
        warmup_steps = min(config.warmup_steps, budget.max_steps)
        step_durations: list[float] = []
        step_seconds = 0.0
        next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        self._network.train()
        with create_progress_bar("Training", total=budget.last_step, initial=state.step, unit="step") as progress_bar:
            while state.step < budget.last_step and state.validations_since_best < config.patience:
                start_time = time.monotonic()
                self._set_learning_rates(self._compute_rate_factor(warmup_steps, budget))
                state.loss_sum += self._run_step(next(steps), batches, budget)
                state.summed_step_count += 1
                state.step += 1
                if state.step <= warmup_steps or not step_durations:
                    self._get_mean_loss()  # synchronizes with a GPU, so that the duration is complete
                    step_durations.append(time.monotonic() - start_time)
                    step_seconds = float(np.median(step_durations[len(step_durations) // 2 :]))
                is_warm = state.step >= warmup_steps
                if is_warm and context.distributed.is_main_process:
                    budget.update_plan(state.step, step_seconds)
                context.time_budget.broadcast_plan()
                if state.step == budget.last_step or (is_warm and state.step % steps_per_epoch == 0):
                    metrics = self._run_validation(state.step / steps_per_epoch)
                    label, key = ("loss", "loss") if math.isnan(metrics["score"]) else ("validation", "score")
                    progress_bar.set_postfix({label: f"{metrics[key]:.3f}"}, refresh=False)
                if (now := time.monotonic()) >= next_checkpoint_time and context.distributed.is_main_process:
                    self._save_checkpoint()
                    min_interval = (time.monotonic() - now) / _MAX_CHECKPOINT_TIME_FRACTION
                    next_checkpoint_time = now + max(CHECKPOINT_INTERVAL_SECONDS, min_interval)
                progress_bar.total = budget.last_step
                progress_bar.update()

    def _compute_rate_factor(self, warmup_steps: int, budget: StepBudget) -> float:
        step, schedule = self._state.step, self._config.lr_schedule
        # The warm-up runs before the number of steps is planned, so it must not depend on that number.
        if step < warmup_steps:
            return schedule(step / budget.max_steps) if schedule else (step + 1) / warmup_steps
        step_count = budget.planned_steps or budget.max_steps
        if schedule:
            return schedule(step / step_count)
        return (1 + math.cos(math.pi * ((step - warmup_steps) / max(step_count - warmup_steps, 1)))) / 2

    def _set_learning_rates(self, factor: float) -> None:
        for config, base_rates in zip(self._optimizers, self._base_rates, strict=True):
            for group, base_rate in zip(config.optimizer.param_groups, base_rates, strict=True):
                group["lr"] = base_rate * factor

    def _run_step(self, step: _Step, batches: Iterator[Tensors], budget: StepBudget) -> torch.Tensor:
        """Step each optimizer on one batch, and return the last one's mean loss."""
        device = self._context.device
        torch.manual_seed(step.torch_seed)
        step_indices = copy_to_device(step.indices, device)
        split_indices = step_indices[self._context.distributed.rank :: self._context.distributed.world_size].split(
            list(map(len, step.micro_batches))
        )
        micro_batches: Iterable[Batch] = (
            Batch(tensors, indices, step_indices)
            for indices, tensors in zip(split_indices, islice(batches, len(split_indices)), strict=True)
        )
        if len(self._optimizers) > 1:
            micro_batches = list(micro_batches)
        for config in self._optimizers:
            loss = self._step_optimizer(config, step, micro_batches, budget)
        self._scaler.update()
        return self._context.distributed.all_reduce_mean(loss)

    def _step_optimizer(
        self, config: OptimizerConfig, step: _Step, micro_batches: Iterable[Batch], budget: StepBudget
    ) -> torch.Tensor:
        context, parameters = self._context, config.parameters
        config.optimizer.zero_grad()
        loss_sum = torch.zeros((), device=context.device)
        pending_count = sum(map(len, step.micro_batches))
        for micro_batch_index, batch in enumerate(micro_batches):
            start_time = time.monotonic()
            pending_count -= len(batch)
            defers_all_reduce = pending_count and isinstance(config.compute_loss, nn.parallel.DistributedDataParallel)
            with config.compute_loss.no_sync() if defers_all_reduce else nullcontext():  # type: ignore[attr-defined]
                with mixed_precision(context.device):
                    loss = config.compute_loss(batch) / (len(step.indices) / context.distributed.world_size)
                self._scaler.scale(loss).backward(inputs=parameters)
            loss_sum += loss.detach()
            # Check the time budget after each micro-batch: on a CPU one optimizer step can take minutes.
            if micro_batch_index and budget.planned_steps is None and context.device.type == "cpu":
                budget.validate_time_left((time.monotonic() - start_time) / len(batch), pending_count + len(batch))
        self._scaler.unscale_(config.optimizer)
        nn.utils.clip_grad_norm_(parameters, self._config.max_gradient_norm)
        self._scaler.step(config.optimizer)
        return loss_sum

    def _get_mean_loss(self) -> float:
        loss = float(self._state.loss_sum) / self._state.summed_step_count
        if not math.isfinite(loss):
            raise Refusal(f"Training diverged: the loss is {loss}. Lower the learning rate with --set rate=X.")
        return loss

    def _run_validation(self, epoch: float) -> dict[str, float]:
        state = self._state
        loss = self._get_mean_loss()
        self._network.eval()
        metrics = {"loss": loss, **self._context.distributed.broadcast_result(self._module.compute_validation_metrics)}
        self._network.train()
        state.history.append({"epoch": round(epoch, 3)} | {name: round(value, 5) for name, value in metrics.items()})
        state.loss_sum.zero_()
        state.summed_step_count = 0
        if self._config.keep_last or state.validations_since_best == 0:
            weights = self._network.state_dict()
            state.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        return state.history[-1]

    def _save_checkpoint(self) -> None:
        checkpoint = {
            "state": vars(self._state),
            "network": self._network.state_dict(),
            "optimizers": [config.optimizer.state_dict() for config in self._optimizers],
            "scaler": self._scaler.state_dict(),
        }
        buffer = BytesIO()  # given a path, torch.save reports a full disk as a RuntimeError
        torch.save(checkpoint, buffer)
        write_bytes(self._checkpoint_path, buffer.getvalue())

    def _load_checkpoint(self) -> _TrainerState:
        if self._checkpoint_path.exists():
            checkpoint = torch.load(self._checkpoint_path, "cpu", weights_only=True)
            self._network.load_state_dict(checkpoint["network"])
            for config, optimizer_state in zip(self._optimizers, checkpoint["optimizers"], strict=True):
                config.optimizer.load_state_dict(optimizer_state)
            self._scaler.load_state_dict(checkpoint["scaler"])
            self._state = _TrainerState(**checkpoint["state"])
            self._state.loss_sum = self._state.loss_sum.to(self._context.device)
            logger.info(f"Resuming from step {self._state.step:,}.")
        return self._state
