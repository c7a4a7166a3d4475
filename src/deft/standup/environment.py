"""A batch of humanoids that try to stand up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deft.standup.humanoid import Humanoid
from deft.standup.physics import State, open_physics
from deft.standup.rewards import Body, Effort, Rewards
from deft.standup.scene import CONTROL_SECONDS, Detail, build_scene
from deft.standup.senses import FRAMES, Insight, frame_of, per_number
from deft.standup.tasks import GROUND_FRICTION, TASKS, Worlds, draw_worlds, lying, rising

FINAL_BOUND = 0.25
MAX_DELAY = 0.02  # seconds
MAX_SPEED = 300.0
GRAVITY = 9.81


class Outcome(NamedTuple):
    body: Body
    rewards: Tensor  # [N, groups]
    is_broken: Tensor  # [N]: the physics has diverged, and the robot must be restarted


class Environment:
    """Episodes end when the caller says so. It also sets each robot's `pull`, a share of its weight, and `bound`."""

    def __init__(self, worlds: Worlds, device: torch.device, random: np.random.Generator) -> None:
        scene, count, joints = worlds.scene, len(worlds.tasks), worlds.scene.model.nu
        self.worlds, self.device, self.random = worlds, device, random
        self.physics, self.rewards = open_physics(worlds, device), Rewards(worlds, device)
        self.insight, self.generator = Insight(worlds, device), torch.Generator(device)
        self.generator.manual_seed(int(random.integers(1 << 62)))
        self.kp, self.limit = self.tensor(scene.values("kp")), self.tensor(scene.values("torque"))
        self.kd = self.tensor([-model.actuator_biasprm[:, 2] for model in worlds.models])
        self.weight = float(GRAVITY * scene.model.body_mass.sum())
        self.scale, self.noise = (self.tensor(per_number(field, joints)) for field in ("scale", "noise"))
        self.ends = self.tensor(np.arange(1, round(CONTROL_SECONDS / scene.model.opt.timestep) + 1))
        self.pull, self.bound = self.tensor(np.zeros(count)), self.tensor(np.full(count, FINAL_BOUND))
        self.gain, self.offset = torch.zeros(2, count, joints, device=device)
        self.share_new = torch.zeros(count, len(self.ends), 1, device=device)
        """How much of each physics step comes after the action's delay."""
        self.actions = torch.zeros(count, 3, joints, device=device)
        self.history = torch.zeros(count, FRAMES, len(self.scale), device=device)
        self.everyone = torch.arange(count, device=device)
        self.state = self._settle(np.tile(scene.model.qpos0, (count, 1)), 1)

    def tensor(self, x: object) -> Tensor:
        return torch.tensor(np.asarray(x), dtype=torch.float32, device=self.device)

    def fallen(self) -> State:
        """A new start for each robot: it is dropped with its motors idle."""
        return self._settle(lying(self.worlds, self.random), [task.idle_steps for task in self.worlds.tasks])

    def crouched(self) -> State:
        return self._settle(rising(self.worlds, self.random), 1)

    def restart(self, rows: Tensor, state: State) -> None:
        """`state` is that of the `rows` alone."""
        for whole, part in zip(self.state, state, strict=True):
            whole[rows] = part
        spread = self._uniform(3, len(rows), len(self.kp))
        self.gain[rows] = self.kp * (1 + 0.15 * spread[0]) * (1 + 0.1 * spread[1])
        self.offset[rows] = 0.05 * self.limit * spread[2]
        delay = torch.randint(5, (len(rows), 1), generator=self.generator, device=self.device) / 4 * MAX_DELAY
        self.share_new[rows] = (self.ends - delay * len(self.ends) / CONTROL_SECONDS).clamp(0, 1)[..., None]
        self.actions[rows] = 0
        self.history = self.history.index_fill(0, rows, 0)  # not in place: callers keep what `observe` gave them

    def observe(self, body: Body | None = None) -> tuple[Tensor, Tensor]:
        """Call it once before each step. Returns the actor's input and the critics'."""
        body = body or self.insight.read(self.state)
        frame = frame_of(body, self.actions[:, 0], self.bound)
        sensed = torch.addcmul(frame, self.noise, self._uniform(*frame.shape)) * self.scale
        self.history = torch.cat([self.history[:, 1:], sensed[:, None]], 1)
        secrets = self.insight.secrets(self.state, body, self.pull)
        return self.history.flatten(1), torch.cat([frame * self.scale, secrets], 1)

    def step(self, action: Tensor) -> Outcome:
        """The PD target is each joint's present angle plus `bound` times its action."""
        before, is_prone = self.state, self.rewards.is_prone > 0
        self.actions = torch.cat([action[:, None], self.actions[:, :2]], 1)
        reach = self.bound[:, None, None] * torch.lerp(self.actions[:, 1:2], self.actions[:, :1], self.share_new)
        controls = torch.addcmul(self.offset[:, None], self.gain[:, None], reach)
        is_upright = 1 - 2 * before.qpos[:, 4:6].square().sum(1) > 0.8
        state = self.physics.step(before, controls, self.weight * self.pull * (is_upright | is_prone))
        is_broken = ~(state.qvel.abs().amax(1) < MAX_SPEED)
        self.state = State(*(x.nan_to_num() for x in state))
        body = self.insight.read(self.state)
        torque = (controls[:, -1] - self.kd * body.speeds).clamp(-self.limit, self.limit)
        effort = Effort(self.actions, reach[:, -1], torque, (body.speeds - before.qvel[:, 6:]) / CONTROL_SECONDS)
        return Outcome(body, self.rewards(body, effort).masked_fill(is_broken[:, None], 0), is_broken)

    def _settle(self, poses: np.ndarray, steps: int | list[int]) -> State:
        qpos, waits = self.tensor(poses), np.broadcast_to(steps, len(poses))
        idle, no_pull = torch.zeros(len(poses), len(self.ends), len(self.kp), device=self.device), 0 * self.pull
        kept = state = self.physics.step(State(qpos, 0 * qpos[:, 1:], qpos), idle, no_pull)
        for step in range(1, waits.max()):
            state, is_idle = self.physics.step(state, idle, no_pull), torch.tensor(step < waits, device=self.device)
            for whole, part in zip(kept, state, strict=True):
                whole[is_idle] = part[is_idle]
        return kept

    def _uniform(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(-1, 1, generator=self.generator)


def open_environment(
    humanoid: Humanoid,
    detail: Detail,
    tasks: Sequence[str],
    device: torch.device,
    random: np.random.Generator,
    ground_friction: float = GROUND_FRICTION,
    is_hard: bool = False,
) -> Environment:
    """With a robot for each of `tasks`."""
    own = [TASKS[task] for task in tasks]
    parts = tuple(dict.fromkeys(["floor", *(task.part for task in own)]))
    scene = build_scene(humanoid, detail, parts, forces=any(task.extent[1] for task in own))
    return Environment(draw_worlds(scene, own, random, ground_friction, is_hard), device, random)
