"""What fp8 does to the actions, on a user's own recording."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deft.data.dataset import open_dataset
from deft.evaluate.recorded import plan_along
from deft.progress import progress
from deft.runtime.policy import Policy, load

MAX_CHUNKS = 100


@dataclass(frozen=True)
class Drift:
    """Mean absolute differences from bfloat16's actions, in the robot's units."""

    fp8: float
    """With the same noise."""
    other_seed: float
    """bfloat16 again, with other noise: the spread that the policy has anyway."""


def fp8_drift(
    checkpoint: str | Path, data: str | Path, robot: str | None = None, device: str | None = None
) -> dict[str, Drift]:
    """For each action group, over the recording's first chunks. Only one precision is in memory at a time."""
    options: dict[str, Any] = {"robot": robot, "device": device}
    first, reseeded, rounded = (
        _actions(load(checkpoint, dtype=dtype, **options), data, seed)
        for dtype, seed in (("bfloat16", 0), ("bfloat16", 1), ("fp8", 0))
    )
    return {
        name: Drift(*(float(np.abs(run[name] - x).mean()) for run in (rounded, reseeded))) for name, x in first.items()
    }


def _actions(policy: Policy, data: str | Path, seed: int) -> dict[str, np.ndarray]:
    episodes, chunks = open_dataset(data, policy.robot).episodes, []
    plans = (chunk for episode in episodes for _, chunk in plan_along(policy, [episode], seed)[0])
    with progress(f"Acting in {policy.dtype}", MAX_CHUNKS) as report:
        for chunk in itertools.islice(plans, MAX_CHUNKS):
            chunks.append(chunk)
            report(len(chunks))
    return {name: np.stack([chunk[name] for chunk in chunks]) for name in chunks[0]}
