"""A metric together with the resamples from which its confidence interval is read."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class Statistic:
    """A metric under each patient weighting of one `Bootstrap`.

    Attributes:
        samples: (1 + RESAMPLE_COUNT,) the observed value, then the value in each resample. NaN if it is undefined.
        shift_down: (RESAMPLE_COUNT,) how far a worst-case pseudo-patient lowers each resample.
        shift_up: (RESAMPLE_COUNT,) how far a best-case pseudo-patient raises each resample.
        patient_mask: (P,) the patients whose number limits the metric's precision. None for a constant.
        exact_interval: The closed form of the interval, where there is one.
        paired_shift_factor: The fraction of the shifts that a paired difference keeps. The default is the minimum
            at which a difference of proportions with no discordant patient still has over 90% coverage.
    """

    samples: np.ndarray
    shift_down: np.ndarray
    shift_up: np.ndarray
    patient_mask: np.ndarray | None = None
    exact_interval: tuple[float, float] | None = None
    paired_shift_factor: float = 0.7

    @classmethod
    def from_bounds(cls, samples: np.ndarray, lower: np.ndarray, upper: np.ndarray, patient_mask: np.ndarray) -> Self:
        """Create a statistic from its (RESAMPLE_COUNT,) values with a worst-case and a best-case pseudo-patient."""
        return cls(samples, (samples[1:] - lower).clip(0), (upper - samples[1:]).clip(0), patient_mask)

    @classmethod
    def from_constant(cls, value: float) -> Self:
        """Create a statistic with no sampling variance, and so no interval. NaN gives an undefined metric."""
        return cls(np.full(1 + RESAMPLE_COUNT, float(value)), np.zeros(RESAMPLE_COUNT), np.zeros(RESAMPLE_COUNT))

    @property
    def value(self) -> float:
        """The value in the observed cohort."""
        return float(self.samples[0])

    @property
    def is_defined(self) -> bool:
        """Whether the observed cohort has a value."""
        return not np.isnan(self.samples[0])

    @property
    def has_interval(self) -> bool:
        """Whether a confidence interval can be reported."""
        return self.is_defined and self.patient_mask is not None and not np.isnan(self.shift_down).any()

    def drop_interval(self) -> Self:
        """Return a copy that has no interval, nor does any mean or difference that includes it."""
        nan_shifts = np.full(RESAMPLE_COUNT, np.nan)
        return replace(self, shift_down=nan_shifts, shift_up=nan_shifts, exact_interval=None)

    def __truediv__(self, divisor: int) -> "Statistic":
        return Statistic(self.samples / divisor, self.shift_down / divisor, self.shift_up / divisor, self.patient_mask)

    def __sub__(self, other: "Statistic") -> "Statistic":
        """Return the paired difference. Both statistics must come from one `Bootstrap`."""
        masks = [mask for mask in (self.patient_mask, other.patient_mask) if mask is not None]
        factor = self.paired_shift_factor if len(masks) == 2 else 1.0
        return Statistic(
            self.samples - other.samples,
            factor * (self.shift_down + other.shift_up),
            factor * (self.shift_up + other.shift_down),
            np.any(masks, axis=0) if masks else None,
        )


UNDEFINED = Statistic.from_constant(np.nan)
