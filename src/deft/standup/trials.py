"""`deft standup eval` and `play`: the full model, with no help."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deft.data.video import write_video
from deft.errors import require, require_choice
from deft.evaluate.intervals import wilson
from deft.files import new_file
from deft.progress import progress
from deft.sim.render import FreeView, Renderer, import_mujoco
from deft.standup.checkpoint import load_controller
from deft.standup.environment import Environment, open_environment
from deft.standup.scene import CONTROL_SECONDS, Detail
from deft.standup.tasks import GROUND_FRICTION, TASKS, steps_in

SECONDS = 5  # the drop included
STOOD, FELL = 0.7, 0.5
MAX_EPISODES = 10_000
PICTURE = 480


@dataclass(frozen=True)
class StandUpScore:
    task: str
    episodes: int
    successes: int
    success_rate: float
    interval: tuple[float, float]
    upright: float
    """The share that succeed and end with the head up as well, which the paper's rule does not ask."""
    seconds_to_stand: float | None
    """The median, from the first action."""
    action_change: float
    """From one step to the next: the root mean square over joints, of a range of -1 to 1."""
    joint_acceleration: float
    """The root mean square, in rad/s^2."""


class Trace(NamedTuple):
    """Each is [steps, N, ...]."""

    qpos: Tensor
    height: Tensor
    head: Tensor
    speeds: Tensor
    actions: Tensor


def has_stood(height: Tensor) -> Tensor:  # [steps, N], for a robot of the G1's size -> [N]
    """The paper's rule. A height of NaN fails it."""
    since = (height > STOOD).cumsum(0) > 0
    return since[-1] & (~since | (height >= FELL)).all(0) & ~height.isnan().any(0)


def evaluate_standup(
    model: str | Path | None = None,
    task: str = "ground",
    episodes: int = 250,
    *,
    seed: int = 0,
    robot: str | Path | None = None,
    ground_friction: float = GROUND_FRICTION,
) -> StandUpScore:
    """Each episode has a robot of its own, with random masses, gains and delay."""
    require(0 < episodes <= MAX_EPISODES, f"episodes must be 1 to {MAX_EPISODES}, got {episodes}.")
    require(0 <= ground_friction <= 10, f"ground_friction must be 0 to 10, got {ground_friction}.")
    return _score(task, *_attempt(model, robot, "full", task, episodes, seed, ground_friction))


def play_standup(
    out: str | Path,
    model: str | Path | None = None,
    task: str = "ground",
    *,
    seed: int = 0,
    robot: str | Path | None = None,
) -> StandUpScore:
    """Film one episode to `out`, an MP4."""
    require(Path(out).suffix.lower() == ".mp4", f"The video's name should end in .mp4, got {out}.")
    with new_file(Path(out)) as draft:
        environment, trace = _attempt(model, robot, "drawn", task, 1, seed, GROUND_FRICTION)
        mujoco, world, size = import_mujoco("standup"), environment.worlds.models[0], environment.rewards.size
        data, poses = mujoco.MjData(world), trace.qpos[::2, 0].numpy()
        renderer = Renderer(world, data)

        def draw(pose: np.ndarray) -> np.ndarray:
            data.qpos[:] = pose
            mujoco.mj_forward(world, data)
            return renderer.draw(FreeView((pose[0], pose[1], 0.6 * size), 2.4 * size, 125, -28), PICTURE, PICTURE)

        try:
            write_video(draft, map(draw, poses), 1 / (2 * CONTROL_SECONDS))
        finally:
            renderer.close()
    return _score(task, environment, trace)


@torch.no_grad()
def _attempt(
    model: str | Path | None,
    robot: str | Path | None,
    detail: Detail,
    task: str,
    count: int,
    seed: int,
    friction: float,
) -> tuple[Environment, Trace]:
    require_choice("task", task, TASKS)
    require(seed >= 0, f"seed must be at least 0, got {seed}.")
    controller, random = load_controller(model, robot), np.random.default_rng([seed, 1])  # training draws from others
    humanoid, layers = controller.scene.humanoid, controller.actor.plain()
    environment = open_environment(humanoid, detail, [task] * count, torch.device("cpu"), random, friction)
    environment.restart(environment.everyone, environment.fallen())
    steps, rows, body = steps_in(SECONDS) - TASKS[task].idle_steps, [], None
    with progress("Standing up", steps) as report:
        for step in range(steps):
            action = controller.actor.drive(layers, environment.observe(body)[0]).tanh()
            body, _, is_broken = environment.step(action)
            rows.append(
                (environment.state.qpos, body.height.masked_fill(is_broken, torch.nan), body.head, body.speeds, action)
            )
            report(step + 1)
    return environment, Trace(*map(torch.stack, zip(*rows, strict=True)))


def _score(task: str, environment: Environment, trace: Trace) -> StandUpScore:
    height, head = trace.height / environment.rewards.size, trace.head / environment.rewards.size
    stood = has_stood(height)
    successes, count, waits = int(stood.sum()), len(stood), (height > STOOD).byte().argmax(0)[stood] + 1
    return StandUpScore(
        *(task, count, successes, successes / count, wilson(successes, count)),
        int((stood & (head[-1] > 1)).sum()) / count,
        CONTROL_SECONDS * int(waits.median()) if successes else None,
        trace.actions.diff(dim=0).square().mean().sqrt().item(),
        trace.speeds.diff(dim=0).square().mean().sqrt().item() / CONTROL_SECONDS,
    )
