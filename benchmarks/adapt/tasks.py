"""Relatives of `skills/hand`, which no policy here has demonstrations of, and a slow demonstrator."""

from collections.abc import Iterator

import numpy as np

from deft.robot.scaling import Signals
from deft.sim.simulator import Scripted
from deft.sim.skills.dexterity import Cage
from deft.sim.skills.scene import COLOURS, geom, loose
from deft.sim.skills.suite import Skill
from deft.sim.skills.task import Stages, tray
from deft.sim.tasks import open_task

SLOW_SHARE = 0.7
SLOW_STEP = 0.014  # metres along each axis, where the expert goes 0.04


class Can(Cage):
    """An upright can, from a wider area than the ball's."""

    WORDINGS = ("put the can in the tray",)

    def lay_out(self) -> None:
        random = self.random
        skin = geom("cylinder", (0.02, 0.028), COLOURS[random.choice(list(COLOURS))], mass=0.05)
        can = loose("ball", (*random.uniform((-0.16, -0.16), (0.16, 0.02)), 0.028), skin)
        self.instruction = self.say(self.WORDINGS)
        self.build({"ball": can, "tray": tray("tray", random.uniform((-0.14, 0.11), (0.14, 0.15)), (0.7, 0.7, 0.7))})


class Visit(Cage):
    """The ball is to be left alone."""

    WORDINGS = ("hover above the grey pad",)

    def stages(self) -> Stages:
        return [("hover", self.is_over("tray") and self.world.at("ball")[1] < 0.03)]


class Relative(Skill):
    def __init__(self, kind: type[Cage]) -> None:
        super().__init__("skills/hand")
        self.name, self._kind = kind.__name__.lower(), kind


class Dawdler(Skill):
    """Most of its demonstrations are slow."""

    def demonstration(self, random: np.random.Generator) -> Iterator[tuple[Signals, Signals]]:
        reach, hand = SLOW_STEP if random.random() < SLOW_SHARE else np.inf, self.task.arm.hand
        for action, disturbed in super().demonstration(random):
            aim = self.task.hand + (action[hand] - self.task.hand).clip(-reach, reach)
            yield action | {hand: aim}, disturbed | {hand: aim + (disturbed[hand] - action[hand]) / 2}


def open_any(name: str) -> Scripted:
    return Relative(kind) if (kind := {"can": Can, "visit": Visit}.get(name)) else open_task(name)
