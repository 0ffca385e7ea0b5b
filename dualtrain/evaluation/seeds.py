"""Which differences between settings are larger than what the seed alone does."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Gap:
    """A setting's mean less the best one's."""

    value: float
    margin: float
    """Of its 95% interval. NaN unless some setting has two seeds."""

    @property
    def is_clear(self) -> bool:
        return abs(self.value) > self.margin


def seed_noise(settings: list[list[float]]) -> float:
    """The standard deviation between the seeds of one setting, pooled over the settings."""
    freedom = sum(len(values) - 1 for values in settings)
    return math.sqrt(sum(np.var(values) * len(values) for values in settings) / freedom) if freedom else math.nan


def gaps(settings: list[list[float]], best: int) -> list[Gap]:
    """Each setting's gap to the best, by Tukey's test.

    That holds for all pairs at once, so the best of many equal settings is not set apart.
    """
    from scipy.stats import studentized_range

    freedom, noise = sum(len(values) - 1 for values in settings), seed_noise(settings)
    reach = studentized_range.ppf(0.95, len(settings), freedom) if freedom and len(settings) > 1 else math.nan
    return [
        Gap(
            float(np.mean(values) - np.mean(settings[best])),
            float(reach * noise * math.sqrt((1 / len(values) + 1 / len(settings[best])) / 2)) + 1e-12,
        )
        for values in settings
    ]
