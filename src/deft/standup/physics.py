"""One control step of a batch of robots, on MuJoCo's threads."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from deft.extras import import_extra
from deft.sim.render import import_mujoco
from deft.standup.scene import CONTROL_SECONDS
from deft.standup.tasks import Worlds


class State(NamedTuple):
    qpos: Tensor  # [N, 7 + J]
    qvel: Tensor  # [N, 6 + J]
    sensors: Tensor  # [N, S, 3]: as they were one physics step earlier


class Physics(Protocol):
    def step(self, state: State, controls: Tensor, pull: Tensor) -> State:
        """`controls` is [N, physics steps, J], and `pull` [N] lifts the torso. A robot that diverges becomes NaN."""


class Threads:
    def __init__(self, worlds: Worlds) -> None:
        mujoco, model, count = import_mujoco("standup"), worlds.scene.model, len(worlds.models)
        threads, steps = torch.get_num_threads(), round(CONTROL_SECONDS / model.opt.timestep)
        self._pool = import_extra("mujoco.rollout", "standup").Rollout(nthread=threads if threads > 1 else 0)
        self._models, self._data = worlds.models, [mujoco.MjData(model) for _ in range(threads)]
        self._inputs = int(mujoco.mjtState.mjSTATE_CTRL) | int(mujoco.mjtState.mjSTATE_XFRC_APPLIED)
        self._lift = model.nu + 6 * model.body(worlds.scene.humanoid.torso).id + 2
        self._start, self._guess = np.zeros((count, 1 + model.nq + model.nv)), np.zeros((count, model.nv))
        self._control = np.zeros((count, steps, model.nu + 6 * model.nbody))
        self._states = np.zeros((count, steps, self._start.shape[1]))
        self._sensors = np.zeros((count, steps, model.nsensordata))

    def step(self, state: State, controls: Tensor, pull: Tensor) -> State:
        (steps, joints), sizes = controls.shape[1:], [state.qpos.shape[1], state.qvel.shape[1]]
        self._start[:, 1:] = torch.cat([state.qpos, state.qvel], 1).numpy()
        self._control[..., :joints], self._control[..., self._lift] = controls.numpy(), pull.numpy()[:, None]
        self._pool.rollout(
            self._models,
            self._data,
            self._start,
            self._control,
            control_spec=self._inputs,
            skip_checks=True,
            nstep=steps,
            initial_warmstart=self._guess,
            state=self._states,
            sensordata=self._sensors,
        )
        last = self._states[:, -1]
        last[~np.isclose(last[:, 0], CONTROL_SECONDS)] = np.nan  # MuJoCo has stopped, and stood the robot back up
        speeds = self._states[:, -2:, -sizes[1] :]
        self._guess[:] = np.nan_to_num(speeds[:, 1] - speeds[:, 0]) * (steps / CONTROL_SECONDS)
        qpos, qvel = torch.from_numpy(last[:, 1:]).float().split(sizes, 1)
        return State(qpos, qvel, torch.from_numpy(self._sensors[:, -1]).float().unflatten(1, (-1, 3)))


def open_physics(worlds: Worlds, device: torch.device) -> Physics:
    if device.type == "cpu":
        return Threads(worlds)
    from deft.standup.mjx import Mjx

    return Mjx(worlds, device)
