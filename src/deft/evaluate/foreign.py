"""A simulator that speaks as a well-known client does, behind the policy's own names."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from deft.robot.robot import Robot
from deft.robot.scaling import Signals
from deft.runtime.keys import translate
from deft.sim.libero import Libero
from deft.sim.simulator import Simulator, Split, Status


class Translated(Simulator):
    def __init__(self, libero: Libero, robot: Robot) -> None:
        self._libero, self.robot, self.name = libero, robot, libero.name
        self.max_steps, self.replan, self.packages = libero.max_steps, libero.replan, libero.packages

    def reset(self, split: Split, seed: int, episode: int) -> None:
        self._libero.reset(episode)

    def observe(self, cameras: Iterable[str] | None = None) -> dict[str, Any]:
        self._translation = translate(self._libero.observe(), self.robot)
        return self._translation.observation

    def step(self, action: Signals) -> Status:
        return Status(float(self._libero.step(self._translation.actions(action))))

    def picture(self) -> np.ndarray:
        return self._libero.picture()

    def close(self) -> None:
        self._libero.close()
