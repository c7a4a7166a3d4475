"""Closed-loop evaluation in a simulator."""

import contextlib
import functools
import time
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from deft.data.video import write_video
from deft.errors import require
from deft.evaluate.intervals import wilson
from deft.files import new_file, parse, read_json, write_json
from deft.jobs import claim
from deft.progress import progress
from deft.runtime.keys import Translation, translate
from deft.runtime.policy import Policy, load
from deft.runtime.remote import RemotePolicy, RemoteSession, is_address
from deft.sim.lanes import in_lanes
from deft.sim.libero import Libero
from deft.sim.tasks import Simulator

STEPS_A_PICTURE = 3
VIDEO_FPS = 14


@dataclass(frozen=True)
class Rollout:
    succeeded: bool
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
    policy: Policy | RemotePolicy | str | Path,
    task: str,
    episodes: int = 50,
    seed: int = 0,
    replan: int | None = None,
    workers: int = 1,
    out: str | Path | None = None,
) -> TaskScore:
    """Run `episodes` from start states that no demonstration has. The arguments are those of `deft eval`."""
    require(episodes > 0 and workers > 0, f"Ask for at least one episode and one worker, not {episodes} and {workers}.")
    require(seed >= 0, f"The seed must not be negative, got {seed}.")
    if isinstance(policy, str | Path):
        policy = RemotePolicy(str(policy)) if is_address(policy) else load(policy)
    make = (
        functools.partial(Libero, task.removeprefix("libero/"))
        if task.startswith("libero/")
        else functools.partial(Simulator, task)
    )
    with contextlib.closing(make()) as probe:
        if isinstance(probe, Simulator):
            policy.robot.require_signals_of(probe.robot, f"the task {task}")
        replan = policy.window.interval(
            replan if replan is not None else probe.replan and min(probe.replan, policy.window.horizon)
        )
    settings = {
        "seed": seed,
        "replan": replan,
        "max_steps": probe.max_steps,
        "device": str(policy.device),
        "dtype": policy.dtype,
    }
    settings |= {name: version(name) for name in ("deft-vla", "torch", *probe.packages)}

    def run(simulator: Simulator | Libero, episode: int) -> Rollout:
        if not out:
            return roll_out(policy, simulator, seed, episode, replan)
        result = Path(out, f"episode-{episode:04}.json")
        if not result.exists():
            rollout = roll_out(policy, simulator, seed, episode, replan, result.with_suffix(".mp4"))
            with new_file(result) as draft:
                write_json(draft, asdict(rollout))
        return parse(Rollout, read_json(result), result)

    rollouts: list[Rollout] = []
    job = (
        claim(Path(out), settings | {"task": task, "policy": policy.source}, "eval.json")
        if out
        else contextlib.nullcontext()
    )
    with job, progress(f"Evaluating {task}", episodes) as report:
        for rollout in in_lanes(make, run, range(episodes), workers):
            rollouts.append(rollout)
            report(len(rollouts), f"{sum(r.succeeded for r in rollouts)} of {len(rollouts)} succeeded")
    outcomes, latencies = [r.succeeded for r in rollouts], np.concatenate([r.latencies for r in rollouts])
    latency = {f"p{percent}": 1000 * float(np.percentile(latencies, percent)) for percent in (50, 99)}
    successes = sum(outcomes)
    return TaskScore(
        task, episodes, successes, successes / episodes, wilson(successes, episodes), outcomes, latency, settings
    )


def roll_out(
    policy: Policy | RemotePolicy,
    simulator: Simulator | Libero,
    seed: int,
    episode: int,
    replan: int | None = None,
    video: Path | None = None,
) -> Rollout:
    """An error is raised, never counted as a failed episode."""

    def sense() -> Translation:
        if isinstance(simulator, Libero):
            return translate(simulator.observe(), policy.robot)
        return Translation(simulator.observe(policy.robot.camera_names))

    simulator.reset("evaluation", seed, episode)
    replan, session = policy.window.interval(replan), policy.session(seed * 1_000_003 + episode)
    latencies, pictures, succeeded = [], [], False
    with contextlib.closing(session) if isinstance(session, RemoteSession) else contextlib.nullcontext():
        for step in range(simulator.max_steps):
            if video and step % STEPS_A_PICTURE == 0:
                pictures.append(simulator.picture())
            if (row := step % replan) == 0:
                seen, began = sense(), time.perf_counter()
                chunk = session.act(seen.observation, step)
                latencies.append(time.perf_counter() - began)
            elif policy.window.reach:
                session.observe(sense().observation, step)
            if isinstance(simulator, Libero):
                succeeded = simulator.step(seen.actions(chunk)[row])
            else:
                succeeded = simulator.step({name: rows[row] for name, rows in chunk.items()})
            if succeeded:
                break
    if video:
        write_video(video, pictures + [simulator.picture()] * (VIDEO_FPS // 2), VIDEO_FPS)
    return Rollout(succeeded, latencies)
