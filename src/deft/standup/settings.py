"""How a humanoid is trained. Each setting is also a flag of `deft standup train`."""

from dataclasses import dataclass
from typing import Literal

from deft.errors import require
from deft.settings import POSITIVE, SHARE, UP_TO_ONE, require_ranges, setting

TaskName = Literal["ground", "prone", "platform", "wall", "slope"]


@dataclass(frozen=True)
class Settings:
    task: tuple[TaskName, ...] = setting(("ground",), "How it lies. Several give one policy. By default ground.")
    minutes: float | None = setting(None, "How long to train. By default 60.", **POSITIVE)
    steps: int | None = setting(None, "Or for this many control steps, over all robots.", 1)
    seed: int = setting(0, "Decides the robots, their starts and the first weights.")
    robots: int | None = setting(None, "Simulated side by side. By default 256, or 4,096 on a GPU.", 8, 131_073)
    pull: float = setting(0.6, "The most that helps it up, as a share of its weight. By default 0.6.", **SHARE)
    bound: float = setting(0.5, "The first action bound of a new policy, which falls to 0.25. By default 0.5.", 0.25, 4)
    crouched: float = setting(0.2, "The share of episodes that start on their feet. By default 0.2.", **SHARE)
    full_model: float = setting(0.1, "The last share of the run, which has all collision shapes.", **UP_TO_ONE)
    refine: bool = setting(False, "For a --model that mostly stands: harder robots, more units, smaller steps.")
    without: tuple[Literal["l2c2", "critics"], ...] = setting((), "Parts to turn off. Without critics, one is left.")

    def __post_init__(self) -> None:
        require_ranges(self)
        require(self.task, "Name at least one task.")
        require(self.minutes is None or self.steps is None, "Give minutes or steps, not both.")
