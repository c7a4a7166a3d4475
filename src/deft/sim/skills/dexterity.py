"""Tasks for the two other bodies."""

import numpy as np

from deft.sim.skills.bodies import CLOSED, HAND, OPEN, PAIR
from deft.sim.skills.scene import COLOURS, HALF, geom, loose
from deft.sim.skills.task import HOVER, Action, Stages, Task, tray
from deft.sim.skills.world import apart


class Handover(Task):
    """Only the left arm reaches the bar, and only the right one the tray. The bar must change hands in the air."""

    body = PAIR
    max_steps = 80
    wobble = (0.004, 0.004, 0.002)
    choices = ()
    WORDINGS = (
        "hand the bar over and put it in the tray",
        "pass the bar to the right arm",
        "move the bar to the tray with both arms",
        "bring the bar across to the tray",
    )
    END = np.array([0.045, 0, 0])  # from the bar's middle to where it is held
    MEETING = np.array([0, 0, HOVER])

    def lay_out(self) -> None:
        random, looks = self.random, self.looks
        shape = looks.shape(("box", (0.075, 0.015, HALF)), ("box", (0.08, 0.02, HALF)), ("box", (0.07, 0.012, HALF)))
        place = random.uniform((-0.14, -0.12, HALF), (-0.09, 0.12, HALF))
        bar = loose("bar", place, geom(*shape, looks.tint(COLOURS[random.choice(list(COLOURS))]), mass=0.08))
        goal = tray("tray", random.uniform((0.11, -0.12), (0.14, 0.12)), looks.tint((0.7, 0.7, 0.7)))
        starts = (random.uniform((0.08, -0.12, 0.1), (0.18, 0.12, 0.14)) * (side, 1, 1) for side in (-1, 1))
        self.instruction, self._is_passed = self.say(self.WORDINGS), False
        self.build({"bar": bar, "tray": goal}, *starts)

    def after_step(self) -> None:
        self._is_passed |= self.is_lifted("bar") and self.world.holds("bar", self.body.arms[1])

    def stages(self) -> Stages:
        return [
            ("pick up the bar with the left arm", self.world.holds("bar", self.arm)),
            ("bring the bar to the middle", self.is_lifted("bar") and self._has_met()),
            ("take the bar with the right arm", self._is_passed),
            ("put the bar in the tray", self._is_passed and self.lies_in("bar", "tray")),
        ]

    def expert(self) -> Action:
        world, (left, right), bar = self.world, self.body.arms, self.world.at("bar")
        offer = left.command(self.MEETING - self.END, CLOSED)
        ready = right.command(self.MEETING + self.END + (0, 0, 0.06), OPEN)
        if world.holds("bar", right) or self.is_above("bar", "tray"):
            if not left.is_open(world.data):
                return left.command(self.hand, OPEN) | right.command(world.at(right.hand), CLOSED)
            return left.command((-0.12, 0, 0.14), OPEN) | self.put(world.at("tray") + self.END, right)
        if not world.holds("bar", left):
            return self.pick(bar - self.END) | ready
        if self._has_met():
            return offer | self.pick(bar + self.END, hover=HOVER + 0.06, arm=right)
        return (self.lift(HOVER) if self.hand[2] < 0.045 else offer) | ready

    def _has_met(self) -> bool:
        return apart(self.hand + self.END, self.MEETING) < 0.025 and self.hand[2] > HOVER - 0.02


class Cage(Task):
    """A ball rolls out from between two fingers, so the hand closes four around it."""

    body = HAND
    choices = ()
    max_steps = 60
    WORDINGS = (
        "put the ball in the tray",
        "carry the ball to the tray",
        "pick up the ball and set it on the tray",
        "move the ball onto the tray",
    )

    def lay_out(self) -> None:
        random, looks = self.random, self.looks
        shape = looks.shape(("sphere", (0.025,)), ("sphere", (0.028,)), ("ellipsoid", (0.028, 0.024, 0.022)))
        skin = geom(*shape, looks.tint(COLOURS[random.choice(list(COLOURS))]), mass=0.05, condim=6)
        ball = loose("ball", (*random.uniform((-0.15, -0.15), (0.15, 0)), shape[1][-1]), skin)
        goal = tray("tray", random.uniform((-0.14, 0.11), (0.14, 0.15)), looks.tint((0.7, 0.7, 0.7)))
        self.instruction = self.say(self.WORDINGS)
        self.build({"ball": ball, "tray": goal})

    def stages(self) -> Stages:
        return [
            ("move to the ball", self.is_over("ball")),
            ("pick up the ball", self.is_carried("ball", "tray")),
            ("put the ball in the tray", self.lies_in("ball", "tray")),
        ]

    def expert(self) -> Action:
        is_carried = self.is_carried("ball", "tray")
        return self.put(self.world.at("tray")) if is_carried else self.pick(self.world.at("ball"))
