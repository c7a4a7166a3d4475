"""Closed-loop evaluation in the simulator."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from deft.errors import require
from deft.evaluate.intervals import wilson
from deft.progress import progress
from deft.runtime.policy import Policy, load
from deft.sim.tasks import MAX_STEPS, Simulator


@dataclass(frozen=True)
class Rollout:
    succeeded: bool
    actions: list[dict[str, np.ndarray]]
    latencies: list[float]
    """Of each `act`, in seconds."""


@dataclass(frozen=True)
class TaskScore:
    task: str
    episodes: int
    successes: int
    success_rate: float
    interval: tuple[float, float]
    """95%, Wilson's."""
    outcomes: list[bool]
    latency_ms: dict[str, float]
    settings: dict[str, object]


def evaluate_task(
    policy: Policy | str | Path, task: str, episodes: int = 50, seed: int = 0, replan: int | None = None
) -> TaskScore:
    """Run `episodes` from start states that no demonstration has, planning anew every `replan` steps."""
    policy = policy if isinstance(policy, Policy) else load(policy)
    require(episodes > 0, f"Ask for at least one episode, not {episodes}.")
    replan, outcomes, latencies = _replan(policy, replan), [], []
    with Simulator(task) as simulator, progress(f"Evaluating {task}", episodes) as report:
        for episode in range(episodes):
            rollout = roll_out(policy, simulator, seed, episode, replan)
            outcomes.append(rollout.succeeded)
            latencies += rollout.latencies
            report(episode + 1, f"{sum(outcomes)} of {episode + 1} succeeded")
    settings = {
        "seed": seed,
        "replan": replan,
        "max_steps": MAX_STEPS,
        "device": str(policy.device),
        "dtype": policy.dtype,
    }
    return TaskScore(
        task,
        episodes,
        sum(outcomes),
        sum(outcomes) / episodes,
        wilson(sum(outcomes), episodes),
        outcomes,
        {f"p{percent}": 1000 * float(np.percentile(latencies, percent)) for percent in (50, 99)},
        settings | {name: version(name) for name in ("deft-vla", "torch", "metaworld", "mujoco")},
    )


def roll_out(policy: Policy, simulator: Simulator, seed: int, episode: int, replan: int | None = None) -> Rollout:
    policy.robot.require_signals_of(simulator.robot, f"the task {simulator.name}")
    simulator.reset("evaluation", seed, episode)
    replan, cameras = _replan(policy, replan), policy.robot.camera_names
    session, actions, latencies = policy.session(seed=seed * 1_000_003 + episode), [], []
    for step in range(MAX_STEPS):
        if step % replan == 0:
            observation, began = simulator.observe(cameras), time.perf_counter()
            chunk = session.act(observation, step)
            latencies.append(time.perf_counter() - began)
        elif policy.window.reach:
            session.observe(simulator.observe(cameras), step)
        actions.append({name: rows[step % replan] for name, rows in chunk.items()})
        if simulator.step(actions[-1]):
            return Rollout(True, actions, latencies)
    return Rollout(False, actions, latencies)


def film(policy: Policy, simulator: Simulator, seed: int, episode: int, every: int) -> Iterator[np.ndarray]:
    """Pictures of an episode that `evaluate_task` scored: the same start, noise and actions."""
    actions = roll_out(policy, simulator, seed, episode).actions
    simulator.reset("evaluation", seed, episode)
    for step, action in enumerate(actions):
        if step % every == 0:
            yield simulator.picture()
        simulator.step(action)
    yield simulator.picture()


def _replan(policy: Policy, steps: int | None) -> int:
    horizon = policy.window.horizon
    require(steps is None or 0 < steps <= horizon, f"Replan every 1 to {horizon} steps, not {steps}.")
    return steps or max(1, horizon // 2)
