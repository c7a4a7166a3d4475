"""LIBERO's suites, by the conventions that published scores use."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np

from deft.errors import require, require_choice
from deft.sim.render import import_mujoco

STEP_LIMITS = {"spatial": 220, "object": 280, "goal": 300, "10": 520, "90": 400}
SETTLING_STEPS = 10
ENVIRONMENT_SEED = 7  # openpi's and vla-eval's; it moves objects even with a stored start state
SIDE = 256


class Libero:
    """Episode e is task `e % tasks` from its stored start state `e // tasks`. It speaks as openpi's client does."""

    replan = 5
    packages = ("hf-libero", "robosuite", "mujoco")

    def __init__(self, suite: str) -> None:
        suite = suite.removeprefix("libero_")
        require_choice("LIBERO suite", suite, STEP_LIMITS)
        settings = Path(os.environ.get("LIBERO_CONFIG_PATH", "~/.libero")).expanduser() / "config.yaml"
        import_mujoco()
        require(importlib.util.find_spec("libero"), "LIBERO is not installed. Run: pip install hf-libero")
        # Without this file, importing LIBERO waits for an answer on standard input.
        require(settings.exists(), 'LIBERO is not set up. Run once: python -c "import libero.libero"')
        self.name, self.max_steps = f"libero/{suite}", STEP_LIMITS[suite]
        self._suite = importlib.import_module("libero.libero.benchmark").get_benchmark_dict()[f"libero_{suite}"]()
        self._env: Any = None

    def reset(self, episode: int) -> None:
        """No seed moves the start states, which are the benchmark's."""
        from libero.libero.envs import OffScreenRenderEnv

        start, task = divmod(episode, self._suite.n_tasks)
        starts = self._suite.get_task_init_states(task)
        require(start < len(starts), f"{self.name} has {len(starts) * self._suite.n_tasks} episodes.")
        self.close()
        self._instruction = self._suite.get_task(task).language
        scene = self._suite.get_task_bddl_file_path(task)
        self._env = OffScreenRenderEnv(bddl_file_name=scene, camera_heights=SIDE, camera_widths=SIDE)
        self._env.seed(ENVIRONMENT_SEED)
        self._env.reset()
        self._env.set_init_state(starts[start])
        for _ in range(SETTLING_STEPS):
            self.step(np.array([0, 0, 0, 0, 0, 0, -1]))

    def observe(self) -> dict[str, Any]:
        seen = self._seen
        *axis, w = seen["robot0_eef_quat"]
        sine = np.sqrt(max(0, 1 - w * w))
        turn = np.array(axis) * 2 * np.arccos(np.clip(w, -1, 1)) / (sine or np.inf)  # w keeps its sign, as in the data
        return {
            "observation/image": self.picture(),
            "observation/wrist_image": seen["robot0_eye_in_hand_image"][::-1, ::-1],
            "observation/state": np.concatenate([seen["robot0_eef_pos"], turn, seen["robot0_gripper_qpos"]]),
            "prompt": self._instruction,
        }

    def step(self, action: np.ndarray) -> bool:
        require(action.shape == (7,), f"LIBERO takes 7 numbers a step, and the policy gives {len(action)}.")
        self._seen, _, is_done, _ = self._env.step(action.tolist())
        return bool(is_done)

    def picture(self) -> np.ndarray:
        return np.ascontiguousarray(self._seen["agentview_image"][::-1, ::-1])

    def close(self) -> None:
        if self._env:
            self._env.close()
        self._env = None
