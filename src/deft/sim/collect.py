"""Demonstrations from the scripted experts."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deft.data.writer import Recording, write_dataset
from deft.errors import DeftError, require
from deft.progress import progress
from deft.robot.depth import View
from deft.sim.lanes import in_lanes
from deft.sim.simulator import Scripted
from deft.sim.tasks import open_task

ATTEMPTS = 20
MAX_LANES = 4


def collect(
    task: str | Sequence[str] | Mapping[str, int],
    out: str | Path,
    episodes: int = 50,
    seed: int = 0,
    depth: bool = False,
) -> Path:
    """Write `episodes` successful demonstrations of each task as a LeRobot dataset. A mapping gives each its count."""
    counts = task if isinstance(task, Mapping) else dict.fromkeys([task] if isinstance(task, str) else task, episodes)
    require(counts, "Name at least one task.")
    require(seed >= 0, f"The seed must not be negative, got {seed}.")
    robots = {}
    for name, count in counts.items():
        require(count > 0, f"Ask for at least one episode, not {count}.")
        with open_task(name, depth) as simulator:
            robots[name] = simulator.robot
    bodies = ", ".join(f"{name} has {robot.name!r}" for name, robot in robots.items())
    require(len(set(robots.values())) == 1, f"A dataset holds one robot, but {bodies}. Collect them separately.")

    def recordings() -> Iterator[Recording]:
        with progress("Collecting demonstrations", sum(counts.values())) as report:
            found = (
                recording for name, count in counts.items() for recording in _demonstrations(name, count, seed, depth)
            )
            for done, recording in enumerate(found, 1):
                report(done)
                yield recording

    write_dataset(Path(out), simulator.robot, recordings())
    return Path(out)


def _demonstrations(task: str, count: int, seed: int, depth: bool) -> Iterator[Recording]:
    lanes, make = min(os.cpu_count() or 1, MAX_LANES), functools.partial(open_task, task, depth)
    return in_lanes(make, lambda simulator, i: demonstrate(simulator, seed, i), range(count), lanes)


def demonstrate(simulator: Scripted, seed: int, episode: int) -> Recording:
    for attempt in range(episode * ATTEMPTS, (episode + 1) * ATTEMPTS):
        simulator.reset("demonstration", seed, attempt)
        seen, actions, labels = [], [], []
        for action, disturbed in simulator.demonstration(np.random.default_rng([seed, attempt])):
            seen.append(simulator.observe())
            labels.append(simulator.labels())
            actions.append(action)
            status = simulator.step(disturbed)
            if status.succeeded:
                images, state, physics, *views = (
                    stack_steps([observation.get(kind, {}) for observation in seen])
                    for kind in ("images", "state", "physics", *View._fields)
                )
                depth = {name: View(*(part[name] for part in views)) for name in views[0]}
                signals = state, stack_steps(actions), physics
                return Recording(seen[0]["instruction"], images, *signals, stack_steps(labels), depth)
            if status.has_failed:
                break
    versions = " and ".join(simulator.packages)
    raise DeftError(f"The expert failed {simulator.name} {ATTEMPTS} times in a row. Check the versions of {versions}.")


def stack_steps(steps: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}
