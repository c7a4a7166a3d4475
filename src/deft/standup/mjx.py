"""The same control step in MJX, for a GPU."""

import copy
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deft.extras import import_extra
from deft.standup.physics import State
from deft.standup.tasks import Worlds

VARIED = (
    *("body_mass", "body_subtreemass", "body_inertia", "body_ipos", "body_pos", "body_quat", "body_invweight0"),
    *("dof_invweight0", "actuator_biasprm", "geom_friction", "geom_solref"),
)
ITERATIONS = 8  # a batch waits for its slowest robot


class Mjx:
    def __init__(self, worlds: Worlds, device: torch.device) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX leaves PyTorch no memory
        jax, mjx = import_extra("jax", "mjx"), import_extra("mujoco.mjx", "mjx")
        place, plain = jax.devices(device.type)[device.index or 0], copy.copy(worlds.scene.model)
        plain.opt.solver = mjx.SolverType.NEWTON.value
        plain.opt.iterations = plain.opt.ls_iterations = ITERATIONS
        shared, torso = mjx.put_model(plain, place), plain.body(worlds.scene.humanoid.torso).id
        blank = mjx.make_data(plain, place)

        def advance(own: dict[str, Any], guess: Any, qpos: Any, qvel: Any, controls: Any, pull: Any) -> Any:
            model, force = shared.tree_replace(own), blank.xfrc_applied.at[torso, 2].set(pull)

            def step(state: Any, control: Any) -> Any:
                data = blank.replace(qacc_warmstart=state[0], qpos=state[1], qvel=state[2])
                data = mjx.step(model, data.replace(ctrl=control, xfrc_applied=force))
                return (jax.numpy.nan_to_num(data.qacc_warmstart), data.qpos, data.qvel), data.sensordata

            with jax.default_matmul_precision("highest"):  # TF32 is too coarse for the solver
                state, sensors = jax.lax.scan(step, (guess, qpos, qvel), controls)
            return *state, sensors[-1].reshape(-1, 3)

        varied = {name: np.array([getattr(model, name) for model in worlds.models], np.float32) for name in VARIED}
        self._own, self._guess = jax.device_put((varied, np.zeros((len(worlds.models), plain.nv), np.float32)), place)
        self._advance, self._share = jax.jit(jax.vmap(advance)), jax.dlpack.from_dlpack

    def step(self, state: State, controls: Tensor, pull: Tensor) -> State:
        inputs = (self._share(x.contiguous()) for x in (state.qpos, state.qvel, controls, pull))
        self._guess, *results = self._advance(self._own, self._guess, *inputs)
        return State(*(torch.from_dlpack(x).clone() for x in results))  # JAX's arrays must not be written to
