"""Demonstrations from the scripted experts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from deft.data.writer import Recording, write_dataset
from deft.errors import DeftError, require
from deft.progress import progress
from deft.sim.lanes import in_lanes
from deft.sim.tasks import TASKS, Simulator, find_task

WOBBLE = 0.3
PATIENCE = 100  # steps; an expert that needs more has fumbled
ATTEMPTS = 20
MAX_LANES = 4


def collect(task: str | Sequence[str] | Mapping[str, int], out: str | Path, episodes: int = 50, seed: int = 0) -> Path:
    """Write `episodes` successful demonstrations of each task as a LeRobot dataset. A mapping gives each its count."""
    counts = task if isinstance(task, Mapping) else dict.fromkeys([task] if isinstance(task, str) else task, episodes)
    require(seed >= 0, f"The seed must not be negative, got {seed}.")
    for name, count in counts.items():
        find_task(name)
        require(count > 0, f"Ask for at least one episode, not {count}.")

    def recordings() -> Iterator[Recording]:
        with progress("Collecting demonstrations", sum(counts.values())) as report:
            found = (recording for name, count in counts.items() for recording in _demonstrations(name, count, seed))
            for done, recording in enumerate(found, 1):
                report(done)
                yield recording

    write_dataset(Path(out), Simulator.robot, recordings())
    return Path(out)


def _demonstrations(task: str, count: int, seed: int) -> Iterator[Recording]:
    lanes = min(os.cpu_count() or 1, MAX_LANES)
    return in_lanes(lambda: Simulator(task), lambda simulator, i: _demonstrate(simulator, seed, i), range(count), lanes)


def _demonstrate(simulator: Simulator, seed: int, episode: int) -> Recording:
    """The hand is pushed off course while the expert's own action is recorded, which teaches how to recover."""
    for attempt in range(episode * ATTEMPTS, (episode + 1) * ATTEMPTS):
        simulator.reset("demonstration", seed, attempt)
        seen, actions = [], []
        for push in np.random.default_rng([seed, attempt]).normal(
            0, WOBBLE, (PATIENCE if simulator.name in TASKS else simulator.max_steps, 3)
        ):
            seen.append(simulator.observe())
            actions.append(action := simulator.expert_action())
            if simulator.step(action | {"move": action["move"] + push}):
                images, state = (_stack([observation[kind] for observation in seen]) for kind in ("images", "state"))
                return Recording(simulator.task.instruction, images, state, _stack(actions))
    raise DeftError(
        f"The expert failed {simulator.name} {ATTEMPTS} times in a row. Is Meta-World's version the locked one?"
    )


def _stack(steps: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}
