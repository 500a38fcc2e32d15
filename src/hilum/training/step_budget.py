"""Fitting the steps of one training stage into the time budget."""

from dataclasses import dataclass

from hilum.training.context import TrainingContext
from hilum.training.module import TrainerConfig, TrainingModule
from hilum.utils.logging import logger

_SAFETY_FACTOR = 0.9  # later steps may be slower than the timed ones
_TRAINING_TO_VALIDATION_RATIO = 2.5  # a forward pass is a third of a step, plus loading


@dataclass(frozen=True)
class StepBudget:
    """Chooses the number of steps once, and records it in plan.json so that a resumed run repeats it."""

    context: TrainingContext
    config: TrainerConfig
    module: TrainingModule
    sample_count: int
    max_steps: int

    @property
    def planned_steps(self) -> int | None:
        """The length of the learning-rate schedule, or None until the warm-up steps have been timed."""
        return self.context.time_budget.get_count(self.config.add_prefix("steps"))

    @property
    def last_step(self) -> int:
        return self._early_last_step or self.planned_steps or self.max_steps

    @property
    def _early_last_step(self) -> int | None:
        return self.context.time_budget.get_count(self.config.add_prefix("last_step"))

    def validate_time_left(self, seconds_per_sample: float, pending_sample_count: int = 0) -> None:
        """Refuse a budget that cannot cover `pending_sample_count` samples and finalization."""
        required_seconds = pending_sample_count * seconds_per_sample + self._estimate_final_seconds(seconds_per_sample)
        if self.context.time_budget.seconds_left < 0.8 * required_seconds:  # the estimate is conservative
            warmup_seconds = self.config.warmup_steps * self.config.batch_size * seconds_per_sample
            raise self.context.time_budget.insufficient_time_error(required_seconds + warmup_seconds)

    def update_plan(self, step: int, step_seconds: float) -> None:
        """Plan the number of steps, or record an earlier last step if the machine has slowed since."""
        budget, config = self.context.time_budget, self.config
        batch_size = min(config.batch_size, self.sample_count)
        seconds_per_sample = step_seconds * self.context.distributed.world_size / batch_size
        final_seconds = self._estimate_final_seconds(seconds_per_sample)
        spare_seconds = budget.seconds_left - final_seconds
        if self.planned_steps is None:
            self.validate_time_left(seconds_per_sample)
            validations_per_step = batch_size / self.sample_count
            step_seconds += validations_per_step * self._estimate_validation_seconds(seconds_per_sample)
            remaining_steps = max(_SAFETY_FACTOR * config.time_fraction * spare_seconds / step_seconds, 0)
            budget.set_counts(**{config.add_prefix("steps"): int(min(self.max_steps, step + remaining_steps))})
        elif spare_seconds < -0.1 * final_seconds and step < self.planned_steps and not self._early_last_step:
            logger.warning(f"The machine has slowed: stopping at step {step + 1:,} of {self.planned_steps:,}.")
            budget.set_counts(**{config.add_prefix("last_step"): step + 1})

    def _estimate_validation_seconds(self, seconds_per_sample: float) -> float:
        return len(self.context.val_indices) * seconds_per_sample / _TRAINING_TO_VALIDATION_RATIO

    def _estimate_final_seconds(self, seconds_per_sample: float) -> float:
        validation_seconds = self._estimate_validation_seconds(seconds_per_sample)
        return validation_seconds + self.module.estimate_finalization_seconds(seconds_per_sample)
