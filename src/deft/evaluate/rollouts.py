"""Closed-loop evaluation in a simulator."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np

from deft.data.video import write_video
from deft.errors import require
from deft.evaluate.foreign import Translated
from deft.evaluate.intervals import wilson
from deft.evaluate.page import write_page
from deft.evaluate.plans import Plan, draw_plans, log_plans
from deft.extras import import_extra
from deft.files import new_file, parse, read_json, write_json
from deft.jobs import claim
from deft.progress import progress
from deft.runtime.chunk import Chunk
from deft.runtime.policy import Policy, load
from deft.runtime.remote import RemotePolicy, RemoteSession, is_address
from deft.sim.lanes import in_lanes
from deft.sim.libero import Libero
from deft.sim.simulator import Scripted, Simulator
from deft.sim.tasks import open_task

SHOWN = 50  # episodes on the page


@dataclass(frozen=True)
class Rollout:
    succeeded: bool
    progress: float
    latencies: list[float]
    """Of each `act`, in seconds."""
    subtasks: list[bool] = field(default_factory=list)
    """Of each plan that named its subtask, whether the simulator calls it that too."""
    steps: int | None = None


@dataclass(frozen=True)
class TaskScore:
    task: str
    episodes: int
    successes: int
    success_rate: float
    interval: tuple[float, float]
    """95%, Wilson's."""
    progress: float
    """The mean share of the task's stages that were reached. With one stage, it is the success rate."""
    outcomes: list[bool]
    latency_ms: dict[str, float]
    settings: dict[str, object]
    subtask_accuracy: float | None = None
    """Over all plans, if the policy writes subtasks and the task has labels for them."""
    steps_to_finish: float | None = None
    """The mean over the successes."""


def evaluate_task(
    policy: Policy | RemotePolicy | str | Path,
    task: str | Callable[[], Simulator],
    episodes: int = 50,
    seed: int = 0,
    replan: int | None = None,
    workers: int = 1,
    out: str | Path | None = None,
    delay: int = 0,
    rtc: bool = True,
    rerun: bool = False,
) -> TaskScore:
    """Run `episodes` from start states that no demonstration has.

    The arguments are those of `deft eval`, but `task` may also be a function that makes a `Simulator`.
    """
    require(episodes > 0 and workers > 0, f"Ask for at least one episode and one worker, not {episodes} and {workers}.")
    require(seed >= 0, f"The seed must not be negative, got {seed}.")
    if isinstance(policy, str | Path):
        policy = RemotePolicy(str(policy)) if is_address(policy) else load(policy)
    if rerun:
        require(
            out and isinstance(policy, Policy) and policy.robot.depth_names,
            "--rerun needs --out and a local 3D policy.",
        )
        import_extra("rerun", "view")
    make = functools.partial(_open, task, policy) if isinstance(task, str) else task
    with make() as probe:
        name = task if isinstance(task, str) else probe.name
        policy.robot.require_signals_of(probe.robot, f"the task {name}")
        replan = policy.window.interval(
            replan if replan is not None else probe.replan and min(probe.replan, policy.window.horizon)
        )
    longest = min(replan, policy.window.horizon - replan)
    require(0 <= delay <= longest, f"With a plan every {replan} steps, the delay is 0 to {longest}, not {delay}.")
    settings = {
        "seed": seed,
        "replan": replan,
        "delay": delay,
        "rtc": rtc,
        "max_steps": probe.max_steps,
        "device": str(policy.device),
        "dtype": policy.dtype,
    }
    settings |= {package: version(package) for package in ("deft-vla", "torch", *probe.packages)}

    def run(simulator: Simulator, episode: int) -> Rollout:
        if not out:
            return roll_out(policy, simulator, seed, episode, replan, None, delay, rtc)
        result = Path(out, f"episode-{episode:04}.json")
        if not result.exists():
            rollout = roll_out(policy, simulator, seed, episode, replan, result.with_suffix(".mp4"), delay, rtc, rerun)
            with new_file(result) as draft:
                write_json(draft, asdict(rollout))
        return parse(Rollout, read_json(result), result)

    rollouts: list[Rollout] = []
    job = (
        claim(Path(out), settings | {"task": name, "policy": policy.source}, "eval.json")
        if out
        else contextlib.nullcontext()
    )
    with job, progress(f"Evaluating {name}", episodes) as report:
        for rollout in in_lanes(make, run, range(episodes), workers):
            rollouts.append(rollout)
            report(len(rollouts), f"{sum(r.succeeded for r in rollouts)} of {len(rollouts)} succeeded")
    outcomes, latencies = [r.succeeded for r in rollouts], np.concatenate([r.latencies for r in rollouts])
    latency = {f"p{percent}": 1000 * float(np.percentile(latencies, percent)) for percent in (50, 99)}
    won, reached = sum(outcomes), float(np.mean([r.progress for r in rollouts]))
    named = [is_right for rollout in rollouts for is_right in rollout.subtasks]
    accuracy = sum(named) / len(named) if named else None
    pace = float(np.mean(steps)) if (steps := [r.steps for r in rollouts if r.succeeded and r.steps]) else None
    score = TaskScore(
        name, episodes, won, won / episodes, wilson(won, episodes), reached, outcomes, latency, settings, accuracy, pace
    )
    if out:
        shown, has_plans = np.argsort(outcomes, stable=True)[:SHOWN].tolist(), Path(out, "episode-0000.png").exists()
        write_page(Path(out), "evaluate/episodes.html", score=score, shown=shown, has_plans=has_plans)
    return score


def roll_out(
    policy: Policy | RemotePolicy,
    simulator: Simulator,
    seed: int,
    episode: int,
    replan: int | None = None,
    video: Path | None = None,
    delay: int = 0,
    rtc: bool = True,
    rerun: bool = False,
) -> Rollout:
    """Each chunk but the first arrives `delay` steps late. An error is raised, never counted as a failed episode."""
    simulator.reset("evaluation", seed, episode)
    replan, session = policy.window.interval(replan), policy.session(seed * 1_000_003 + episode)
    cameras, (steps_a_picture, video_fps) = policy.robot.camera_names, simulator.filming
    latencies, pictures, subtasks, plans = [], [], [], []
    coming: dict[int, tuple[int, Chunk]] = {}  # by the step at which it arrives: the step it was planned at, and it
    with contextlib.closing(session) if isinstance(session, RemoteSession) else contextlib.nullcontext():
        for step in range(simulator.max_steps):
            if video and step % steps_a_picture == 0:
                pictures.append(simulator.picture())
            if step % replan == 0:
                seen, late, began = simulator.observe(cameras), delay * (step > 0), time.perf_counter()
                coming[step + late] = step, session.act(seen, step, delay=late * rtc)
                latencies.append(time.perf_counter() - began)
                if video and (spatial := coming[step + late][1].spatial):
                    plans.append(Plan(step, seen, spatial))
                said = coming[step + late][1].subtask
                if (
                    said is not None
                    and isinstance(simulator, Scripted)
                    and (label := simulator.labels().get("subtask"))
                ):
                    subtasks.append(said == label)
            elif policy.window.looks_at(step, replan):
                session.observe(simulator.observe(cameras), step)
            if step in coming:
                planned, chunk = coming.pop(step)
            status = simulator.step({name: rows[step - planned] for name, rows in chunk.items()})
            if status.is_over:
                break
    if video:
        write_video(video, pictures + [simulator.picture()] * (video_fps // 2), video_fps)
    if video and plans:
        draw_plans(video.with_suffix(".png"), plans)
        if rerun:
            log_plans(video.with_suffix(".rrd"), plans)
    return Rollout(status.succeeded, status.progress, latencies, subtasks, step + 1)


def _open(task: str, policy: Policy | RemotePolicy) -> Simulator:
    is_foreign = task.startswith("libero/")
    return (
        Translated(Libero(task.removeprefix("libero/")), policy.robot)
        if is_foreign
        else open_task(task, bool(policy.robot.depth_names))
    )
