"""The suite as Gymnasium environments. Importing this module registers them."""

import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from deft.robot.robot import Group
from deft.sim.skills.bodies import FPS, IMAGE_SIDE
from deft.sim.skills.suite import NAMES, Skill


class SkillEnv(gymnasium.Env):
    """Without `depth`, observations are what `Session.act` takes. The reward is the gain in progress."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012

    def __init__(self, task: str, side: int = IMAGE_SIDE, depth: bool = False, render_mode: str | None = None) -> None:
        self.skill, self._has_depth, self.render_mode = Skill(task, side), depth, render_mode
        robot = self.skill.robot
        seen = {
            "images": {name: spaces.Box(0, 255, (side, side, 3), np.uint8) for name in robot.camera_names},
            "depth": {name: spaces.Box(0, 5, (side, side)) for name in robot.camera_names if depth},
            "state": _vectors(robot.state, 10),
            "physics": _vectors(robot.physics, 1e4),
        }
        self.observation_space = spaces.Dict(
            {kind: spaces.Dict(parts) for kind, parts in seen.items() if parts}
            | {"instruction": spaces.Text(256, charset=string.ascii_lowercase + " ,")}
        )
        self.action_space = spaces.Dict(
            {g.name: spaces.Box(*(np.full(g.width, x, np.float32) for x in (g.low, g.high))) for g in robot.action}
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.skill.start(np.random.default_rng(self.np_random.integers(2**63)))
        self._progress = 0.0
        return self._observe(), self._info(False)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        status = self.skill.step(action)
        reward, self._progress = status.progress - self._progress, status.progress
        is_late = self.skill.task.step >= self.skill.max_steps
        return self._observe(), reward, status.is_over, is_late, self._info(status.succeeded)

    def render(self) -> Any:
        return self.skill.picture() if self.render_mode else None

    def close(self) -> None:
        self.skill.close()

    def _observe(self) -> dict[str, Any]:
        return {kind: part for kind, part in self.skill.observe(depth=self._has_depth).items() if part}

    def _info(self, succeeded: bool) -> dict[str, Any]:
        calibration = {name: camera._asdict() for name, camera in self.skill.calibration().items()}
        return {"is_success": succeeded, "progress": self._progress, "calibration": calibration}


def _vectors(groups: tuple[Group, ...], limit: float) -> dict[str, Any]:
    return {group.name: spaces.Box(-limit, limit, (group.width,)) for group in groups}


for _name in NAMES:
    gymnasium.register(_name, f"{__name__}:SkillEnv", kwargs={"task": _name})
