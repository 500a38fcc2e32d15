"""The time limit, converted once into counts of work. The counts are saved, so a resumed run gives the same model."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import PositiveInt, TypeAdapter

from hilum.training.distributed import DistributedContext
from hilum.utils.atomic_write import write_json
from hilum.utils.errors import Refusal, format_count

EXPORT_CHECK_IMAGE_COUNT = 32  # on which each engine must agree with PyTorch
OOD_REFERENCE_IMAGE_COUNT = 600  # to which the out-of-distribution detector is fitted
TRAINING_TO_FORWARD_RATIO = 3  # the time of a forward and backward pass, over that of a forward pass

_EXPORT_FIXED_SECONDS = 13.5  # tracing, compiling and writing the report
_EXPORT_FORWARD_PASSES = 4 * EXPORT_CHECK_IMAGE_COUNT + 60  # PyTorch and three precisions, and the example images
_SCORING_FIXED_SECONDS = 0.5
_STUDY_FIXED_SECONDS = 1.0  # the tables, the figures and the model card
_SCORING_OVERHEAD_FACTOR = 1.1
_POSTPROCESSING_SECONDS = 0.003  # per image
_RETRY_SAFETY_FACTOR = 1.3  # on the shortfall, in the limit that a refusal suggests


def estimate_export_seconds(forward_seconds: float) -> float:
    """Estimate the time to export and check a network that takes `forward_seconds` for one image."""
    return _EXPORT_FIXED_SECONDS + _STUDY_FIXED_SECONDS + _EXPORT_FORWARD_PASSES * forward_seconds


def estimate_scoring_seconds(image_count: int, forward_seconds: float, decode_seconds: float) -> float:
    """Estimate the time to score `image_count` images, given the network's and the decoder's time for one."""
    seconds_per_image = _SCORING_OVERHEAD_FACTOR * forward_seconds + decode_seconds + _POSTPROCESSING_SECONDS
    return _SCORING_FIXED_SECONDS + image_count * seconds_per_image


def read_plan(path: Path) -> dict[str, int]:
    """Read the counts in a plan.json."""
    try:
        return TypeAdapter(dict[str, PositiveInt]).validate_json(path.read_bytes())
    except ValueError:
        raise Refusal(f"{path} is not a plan. Give the plan.json of an earlier run.") from None


class TimeBudget:
    """A deadline, and the plan: named counts, such as steps or images, that were chosen to meet it.

    Only the main process reads the clock. The others receive its counts.

    Args:
        plan_path: Where the plan is saved.
        minutes: The limit, or None for no limit.
        start_time: When the command began, by `time.monotonic`.
        initial_counts: Another run's plan, to repeat that run.
        distributed: The processes that train together. None means this one alone.
        option_name: The option that set `minutes`, for error messages.
    """

    def __init__(
        self,
        plan_path: Path,
        minutes: float | None,
        start_time: float,
        initial_counts: Mapping[str, int] | None = None,
        distributed: DistributedContext | None = None,
        option_name: str = "--minutes",
    ) -> None:
        self.distributed = distributed or DistributedContext()
        self.deadline = start_time + 60 * minutes if minutes else math.inf
        self._plan_path = plan_path
        self._minutes = minutes
        self._option_name = option_name
        self._counts = dict(initial_counts or {})

    @property
    def has_limit(self) -> bool:
        """Whether the user set a time limit."""
        return math.isfinite(self.deadline)

    @property
    def seconds_left(self) -> float:
        """The time to the deadline. It is infinite in all but the main process."""
        return self.deadline - time.monotonic() if self.distributed.is_main_process else math.inf

    def load_plan(self) -> None:
        """Load the counts that an interrupted run saved, if there are any."""
        self._counts = self.distributed.broadcast_result(
            lambda: read_plan(self._plan_path) if self._plan_path.exists() else self._counts
        )

    def broadcast_plan(self) -> None:
        """Send the main process's counts to the others."""
        self._counts = self.distributed.broadcast_result(lambda: self._counts)

    def get_count(self, name: str) -> int | None:
        """Return a count, or None if it has not been chosen."""
        return self._counts.get(name)

    def set_counts(self, **counts: int) -> None:
        """Add counts to the plan, and save it."""
        self._counts |= counts
        if self.distributed.is_main_process:
            write_json(self._plan_path, self._counts)

    def get_or_compute(self, name: str, compute_count: Callable[[], int]) -> int:
        """Return the saved count `name`, or compute it in the main process and save it."""
        count = self.distributed.broadcast_result(lambda: self._counts.get(name) or compute_count())
        self.set_counts(**{name: count})
        return count

    def insufficient_time_error(self, required_seconds: float) -> Refusal:
        """Create the error for a job that needs `required_seconds` from now, with a limit that would suffice."""
        assert self._minutes
        minutes = math.ceil(self._minutes + _RETRY_SAFETY_FACTOR * (required_seconds - self.seconds_left) / 60)
        return Refusal(
            f"{self._option_name} {self._minutes:g} is too short to train on this cohort and score it on this machine. "
            f"Give it at least {format_count(minutes, 'minute')}, "
            "or choose a smaller network with --backbone or --set size=N."
        )
