"""Latency on this machine, through the calls that a robot makes."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deft.errors import require
from deft.evaluate.stages import Stage, time_stages
from deft.evaluate.timing import Budget, Timing, timed
from deft.models.families import PRETRAINED, family_of, find_preset
from deft.models.family import Corpus
from deft.models.model import Config
from deft.nn.weights import fill
from deft.progress import progress
from deft.robot.depth import DepthRule
from deft.robot.robot import ActionGroup, Camera, Depth, Group, Robot
from deft.robot.scaling import Scale, Scaling
from deft.runtime.checkpoint import open_checkpoint
from deft.runtime.devices import DTYPES, choose_device, choose_dtype, staging_device
from deft.runtime.policy import Policy, load

INSTRUCTION = "pick up the red mug by its handle and put it on the small plate to the left of the sink"
JOINTS = 7
TORQUES = 48


@dataclass(frozen=True)
class Latency:
    """Times run from uint8 pictures on the host to actions on the host."""

    model: str
    random_weights: bool
    device: str
    dtype: str
    cameras: list[tuple[int, int]]
    frames: int
    horizon: int
    first_action_s: float
    """From the start of loading."""
    whole_window: Timing
    control_loop: Timing
    """From the newest frame, the earlier ones having been given to `observe`."""
    observe: Timing
    stages: dict[str, Stage]
    """Of a whole window."""
    loop_stages: dict[str, Stage]
    sessions: int
    chunks_per_second: float
    """With that many sessions in a batch."""
    peak_gpu_gb: float | None


def bench(
    model: str | Path | Config,
    *,
    robot: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    cameras: int = 3,
    size: tuple[int, int] = (256, 256),
    horizon: int | None = None,
    modules: Sequence[str] = (),
    sessions: int = 1,
    calls: int = 300,
    seconds: float = 20,
) -> Latency:
    """Time a checkpoint, or a preset with random weights. The arguments are those of `deft bench`."""
    require(min(cameras, sessions, calls, seconds) > 0, "Cameras, sessions, calls and seconds must all be positive.")
    began, budget = time.perf_counter(), Budget(calls, seconds)
    config = find_preset(model) if isinstance(model, str | Path) else model
    if isinstance(model, str) and model in PRETRAINED:
        config = open_checkpoint(model, or_vlm=True).config(None)
    require(config or not (horizon or modules), "A checkpoint's horizon and modules are fixed. Give them for a preset.")
    if config:
        policy = random_policy(config, [size] * cameras, horizon, modules, device, dtype)
    else:
        policy = load(str(model), robot=robot, device=device, dtype=dtype)
    sizes = [camera.size or size for camera in policy.robot.cameras]
    window = random_observation(policy, sizes)
    whole = functools.partial(policy.session(0).act, window)
    whole()
    first_action = time.perf_counter() - began

    with progress("Timing", 4) as report:
        whole_window = budget.measure(lambda: timed(whole))
        report(1)
        control_loop, observe = _time_control_loop(policy, window, budget)
        peak = torch.cuda.max_memory_reserved(policy.device) / 1e9 if policy.device.type == "cuda" else None
        report(2)
        batch = functools.partial(policy.act_batch, [policy.session(i) for i in range(sessions)], [window] * sessions)
        batched = budget.measure(lambda: timed(batch)) if sessions > 1 else whole_window
        report(3)
        stages, loop_stages = time_stages(policy, window, Budget(calls, seconds / 4))
    where = torch.cuda.get_device_name(policy.device) if peak else f"{policy.device}, {torch.get_num_threads()} threads"
    return Latency(
        str(model) if isinstance(model, str | Path) else "custom",
        config is not None,
        where,
        policy.dtype,
        sizes,
        len(policy.window.frames),
        policy.window.horizon,
        first_action,
        whole_window,
        control_loop,
        observe,
        stages,
        loop_stages,
        sessions,
        1000 * sessions / batched.p50_ms,
        peak,
    )


def random_policy(
    config: Config,
    sizes: Sequence[tuple[int, int]],
    horizon: int | None = None,
    modules: Sequence[str] = (),
    device: str | None = None,
    dtype: str | None = None,
) -> Policy:
    """For timing alone: a made-up robot, and weights that were never trained."""
    where = choose_device(device)
    dtype = choose_dtype(dtype, where)
    family, cameras = family_of(config), tuple(Camera(f"camera{i}", size) for i, size in enumerate(sizes))
    physics = (Group("torque.joints", TORQUES),) * ("physics" in modules)
    robot = Robot("random", cameras, (Group("joints", JOINTS),), (ActionGroup("joints", JOINTS),), physics, fps=30)
    settings: dict[str, Any] = {"horizon": horizon} | ({"modules": modules} if modules else {})
    if isinstance(config.images, DepthRule):
        robot, settings = _with_depth(robot), settings | ({"thing": "mug"} if family.name == "ppi" else {})
    scales = (
        {g.name: Scale.between(-np.ones(g.width), np.ones(g.width)) for g in kind}
        for kind in (robot.state, robot.action, physics)
    )
    scaling = Scaling(robot, next(scales), next(scales), next(scales))
    config = family.with_settings(config, [robot], settings)
    walks = np.random.default_rng(0).normal(0, 0.03, (200, config.window.horizon, JOINTS)).cumsum(1)
    moves = {group.name: walks[:, -1, : group.width] for group in robot.state}
    config, tokenizer = family.fit(
        config, Corpus([scaling], [INSTRUCTION], lambda: [walks], lambda: [(moves, moves)]), None
    )
    model = family.model(family.blank(config), tokenizer, scaling)
    shapes = {name: tensor.shape for name, tensor in model.network.state_dict().items()}
    # Drawing billions of numbers takes longer than all the rest, so each matrix repeats a random stretch.
    stretch = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).to(where, DTYPES[dtype])

    def random(name: str) -> torch.Tensor:
        shape, count = shapes[name], shapes[name].numel()
        return (
            stretch.repeat(math.ceil(count / len(stretch)))[:count].view(shape) if len(shape) > 1 else torch.ones(shape)
        )

    fill(model.network.to(DTYPES[dtype]), random, "random weights", staging_device(where, dtype))
    return Policy(model, where, dtype)


def _with_depth(robot: Robot) -> Robot:
    cameras = [replace(camera, depth=Depth()) for camera in robot.cameras]
    state, action = (
        (Group("hand", 6), Group("grip", 1)),
        (ActionGroup("hand", 6, rotation="rotvec"), ActionGroup("grip", 1)),
    )
    return replace(robot, cameras=tuple(cameras), state=state, action=action)


def random_observation(policy: Policy, sizes: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """With whole windows."""
    random, robot, window = np.random.default_rng(0), policy.robot, policy.window
    shapes = {name: (len(window.frames), *size, 3) for name, size in zip(robot.camera_names, sizes, strict=True)}
    spatial: dict[str, Any] = {}
    if robot.depth_names:  # a wall through the middle of the workspace
        middle = policy.model.config.workspace.to_world(np.zeros(3))
        pose, spatial = np.eye(4), {"thing": middle[None], "depth": {}, "intrinsics": {}, "extrinsics": {}}
        pose[:3, 3] = middle - (0, 0, 0.5)
        for name, (height, width) in zip(robot.camera_names, sizes, strict=True):
            spatial["depth"][name], spatial["extrinsics"][name] = random.uniform(0.48, 0.52, (height, width)), pose
            spatial["intrinsics"][name] = [[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]]
    return spatial | {
        "images": {name: random.integers(256, size=shape, dtype=np.uint8) for name, shape in shapes.items()},
        "state": {group.name: random.uniform(-1, 1, group.width) for group in robot.state},
        "physics": {group.name: random.uniform(-1, 1, (len(window.physics), group.width)) for group in robot.physics},
        "instruction": INSTRUCTION,
    }


def _time_control_loop(policy: Policy, window: dict[str, Any], budget: Budget) -> tuple[Timing, Timing]:
    newest = window | {kind: {name: x[-1] for name, x in window[kind].items()} for kind in ("images", "physics")}
    session, steps, observing = policy.session(0), itertools.count(1), []
    interval = policy.window.memory_stride or policy.window.horizon
    session.act(newest, 0)

    def plan() -> float:
        while (step := next(steps)) % interval:
            observe: Callable[[], None] = functools.partial(
                session.observe, newest, step, act_at=step + -step % interval
            )
            observing.append(timed(observe))
        session.wait()  # on a robot, these frames came whole control periods ago
        return timed(lambda: session.act(newest, step))

    return budget.measure(plan), Timing.of(observing or [timed(lambda: session.observe(newest, next(steps)))])
