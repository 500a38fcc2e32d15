"""Data-parallel training under torchrun or Slurm. Usually there is only one process.

All processes run the same recipe. Only the main process reads the clock, validates and writes files.
"""

import atexit
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import distributed, nn

from hilum.utils.errors import Refusal, summarize_exception
from hilum.utils.logging import logger

ValueT = TypeVar("ValueT")
# Rank, world size and local rank. Slurm sets its second variable only for tasks that srun started.
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
_DEFAULT_PORT = 29500
_SLURM_PORTS = range(20000, 29000)  # below Linux's ephemeral ports
_RENDEZVOUS_TIMEOUT = timedelta(minutes=20)
_COLLECTIVE_TIMEOUT = timedelta(days=7)  # the others wait while the main process scores; a death is detected at once


@dataclass(frozen=True)
class DistributedContext:
    """This process's position in the process group, and the group's collective operations.

    Every process must call the same collectives in the same order. With one process they do nothing.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        """Read the launcher's variables. Without MASTER_ADDR no connection was requested, so each process is alone."""
        if "MASTER_ADDR" not in os.environ:
            return cls()
        for rank, world_size, local_rank in _LAUNCHER_VARIABLES:
            if rank in os.environ and world_size in os.environ:
                return cls(int(os.environ[rank]), int(os.environ[world_size]), int(os.environ.get(local_rank, 0)))
        return cls()

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def broadcast_result(self, function: Callable[[], ValueT]) -> ValueT:
        """Call `function` in the main process only, and return its result in every process."""
        objects: list[Any] = [function() if self.is_main_process else None]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]

    def all_gather(self, value: ValueT) -> list[ValueT]:
        """Return every process's `value`, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        """Wait until every process has called this."""
        self.all_gather(None)

    def shard(self, values: np.ndarray) -> np.ndarray:
        """Return this process's part of `values`."""
        return values[self.rank :: self.world_size]

    def all_reduce_mean(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the mean of `tensor` over the processes. `tensor` is overwritten."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor / self.world_size

    def wrap_ddp(
        self, compute_loss: Callable[..., torch.Tensor], parameters: list[nn.Parameter]
    ) -> Callable[..., torch.Tensor]:
        """Wrap a loss function so that its gradients in `parameters` are averaged over the processes."""
        if self.world_size == 1:
            return compute_loss
        return nn.parallel.DistributedDataParallel(_LossModule(compute_loss, parameters), find_unused_parameters=True)

    @contextmanager
    def local_main_process_first(self) -> Iterator[None]:
        """Let one process per machine run the block first, so that it fills that machine's cache for the others."""
        if self.local_rank:
            self.barrier()
        yield
        if not self.local_rank:
            self.barrier()

    @contextmanager
    def join_process_group(self, device: torch.device) -> Iterator[None]:
        """Connect to the other processes, and limit logging to the main process for the duration of the block."""
        if self.world_size == 1:
            yield
            return
        log_level = logger.level
        logger.setLevel(log_level if self.is_main_process else logging.ERROR)
        try:
            if not distributed.is_initialized():
                self._initialize_process_group(device)
            yield
        except BaseException as error:
            _destroy_process_group()  # which makes the others' collectives fail
            if isinstance(error, distributed.DistError) or (type(error) is RuntimeError and "gloo" in str(error)):
                raise Refusal(
                    f"Process {self.rank} has lost the others ({summarize_exception(error)}). "
                    "See their messages, and run the command again: it resumes."
                ) from None
            raise
        finally:
            logger.setLevel(log_level)

    def _initialize_process_group(self, device: torch.device) -> None:
        logger.info(f"Training with {self.world_size} processes.")
        os.environ.setdefault("MASTER_PORT", str(choose_port()))
        if device.type == "cuda":
            torch.cuda.set_device(self.local_rank % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
        store, _, _ = next(distributed.rendezvous("env://", self.rank, self.world_size, timeout=_RENDEZVOUS_TIMEOUT))
        distributed.init_process_group(
            backend, timeout=_COLLECTIVE_TIMEOUT, world_size=self.world_size, rank=self.rank, store=store
        )
        atexit.register(_destroy_process_group)


def choose_port() -> int:
    """Return a rendezvous port that all processes of a Slurm step share, and other steps on the node do not."""
    job_id, step_id = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_STEP_ID", "0")
    if not (job_id.isdecimal() and step_id.isdecimal()):
        return _DEFAULT_PORT
    return _SLURM_PORTS[(int(job_id) + 1009 * int(step_id)) % len(_SLURM_PORTS)]


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        with suppress(RuntimeError):
            distributed.destroy_process_group()


class _LossModule(nn.Module):
    """DDP hooks into a module's `forward`, whereas a loss function may call any part of its network."""

    def __init__(self, compute_loss: Callable[..., torch.Tensor], parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.trained_parameters = nn.ParameterList(parameters)
        self._compute_loss = compute_loss

    def forward(self, batch: object) -> torch.Tensor:
        return self._compute_loss(batch)
