"""95% confidence intervals."""

import math
from collections.abc import Sequence

import numpy as np

Z = 1.959964


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """For a success rate. Unlike the normal approximation, it holds near 0 and 1."""
    middle = successes + Z**2 / 2
    half = Z * math.sqrt(successes * (trials - successes) / trials + Z**2 / 4)
    return max(0.0, (middle - half) / (trials + Z**2)), min(1.0, (middle + half) / (trials + Z**2))


def around_mean(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's, for the mean of values that cannot be negative. One value gives none."""
    from scipy import stats

    if len(values) < 2:
        return None
    mean, half = float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return max(0.0, mean - half), mean + half
