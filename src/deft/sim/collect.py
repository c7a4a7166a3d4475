"""Demonstrations from the scripted experts."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from deft.data.writer import Recording, write_dataset
from deft.errors import require, require_choice
from deft.progress import progress
from deft.sim.tasks import MAX_STEPS, TASKS, Simulator

WOBBLE = 0.3


def collect(task: str | Sequence[str] | Mapping[str, int], out: str | Path, episodes: int = 50, seed: int = 0) -> Path:
    """Write `episodes` successful demonstrations of each task as a LeRobot dataset. A mapping gives each its count."""
    counts = task if isinstance(task, Mapping) else dict.fromkeys([task] if isinstance(task, str) else task, episodes)
    for name, count in counts.items():
        require_choice("task", name, TASKS)
        require(count > 0, f"Ask for at least one episode, not {count}.")

    def recordings() -> Iterator[Recording]:
        done = itertools.count(1)
        with progress("Collecting demonstrations", sum(counts.values())) as report:
            for name, count in counts.items():
                with Simulator(name) as simulator:
                    attempts = (_demonstrate(simulator, seed, episode) for episode in itertools.count())
                    for recording in itertools.islice(filter(None, attempts), count):
                        report(next(done))
                        yield recording

    write_dataset(Path(out), Simulator.robot, recordings())
    return Path(out)


def _demonstrate(simulator: Simulator, seed: int, episode: int) -> Recording | None:
    """The hand is pushed off course while the expert's own action is recorded, which teaches how to recover."""
    simulator.reset("demonstration", seed, episode)
    random, seen, actions = np.random.default_rng([seed, episode]), [], []
    for step in range(MAX_STEPS // 3):
        if step % 4 == 0:
            push = random.normal(0, WOBBLE, 3)
        seen.append(simulator.observe())
        actions.append(action := simulator.expert_action())
        if simulator.step(action | {"move": action["move"] + push}):
            images, state = (_stack([observation[kind] for observation in seen]) for kind in ("images", "state"))
            return Recording(simulator.task.instruction, images, state, _stack(actions))
    return None


def _stack(steps: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}
