"""Repeating a measurement."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from deft.runtime.devices import finish


@dataclass(frozen=True)
class Timing:
    p50_ms: float
    p99_ms: float
    calls: int

    @staticmethod
    def of(seconds: Sequence[float]) -> "Timing":
        p50, p99 = (1000 * np.percentile(seconds, [50, 99])).tolist()
        return Timing(p50, p99, len(seconds))


@dataclass(frozen=True)
class Budget:
    """So many calls, after a third as many to warm up. A slow machine gets as many as fit in `seconds`."""

    calls: int
    seconds: float

    def measure(self, once: Callable[[], float]) -> Timing:
        """`once` returns the seconds that count."""
        warm_up = _repeat(once, max(1, self.calls // 3), self.seconds / 3)
        is_too_slow_to_repeat = len(warm_up) == 1 and warm_up[0] > self.seconds
        return Timing.of(warm_up if is_too_slow_to_repeat else _repeat(once, self.calls, self.seconds))


def timed(work: Callable[[], object], device: torch.device | None = None) -> float:
    """In seconds. With a `device`, until it has finished too."""
    began = time.perf_counter()
    work()
    if device:
        finish(device)
    return time.perf_counter() - began


def _repeat(once: Callable[[], float], calls: int, seconds: float) -> list[float]:
    deadline, times = time.perf_counter() + seconds, [once()]
    while len(times) < calls and time.perf_counter() < deadline:
        times.append(once())
    return times
