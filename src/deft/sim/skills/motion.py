"""Tasks in which one picture does not say where a thing is going."""

import numpy as np

from deft.sim.skills.bodies import CLOSED, DARK, FPS, LIGHT, OPEN
from deft.sim.skills.scene import COLOURS, GHOST, UNSEEN, geom, loose, tag
from deft.sim.skills.task import HOVER, Action, Stages, Task

WATCH = 4  # steps before an expert uses a velocity, which no robot can see at once


class Conveyor(Task):
    """The belt is a ring, since on a straight one the block's place would tell its direction and speed."""

    max_steps = 36
    swerve = (0.08, 0.08, 0)
    WORDINGS = (
        "pick the block off the conveyor",
        "grab the moving block",
        "take the block from the belt",
        "catch the block as it passes",
    )

    def lay_out(self) -> None:
        random, looks = self.random, self.looks
        angle, radius = random.uniform(0, 2 * np.pi), random.uniform(0.11, 0.14)
        self._spin = random.choice([-1, 1]) * random.uniform(0.08, 0.18) / radius
        belt = tag(
            "body",
            tag("joint", name="belt", axis=(0, 0, 1), armature=1e4),  # a flywheel: nothing here can slow it
            geom("box", (0.18, 0.18, 0.02), DARK, (0, 0, -0.017), group=UNSEEN, contype=0),
            geom("cylinder", (0.175, 0.001), looks.tint((0.12, 0.12, 0.14)), (0, 0, 0.002), **GHOST),
        )
        hub = geom("cylinder", (0.075, 0.001), looks.tint((0.45, 0.45, 0.45)), (0, 0, 0.003), **GHOST)
        place = radius * np.array([np.cos(angle), np.sin(angle)])
        block = looks.block("block", place, COLOURS[random.choice(list(COLOURS))], above=0.003)
        self.instruction = self.say(self.WORDINGS)
        self.build({"block": block}, scenery=belt + hub)
        self.world.data.joint("belt").qvel = self._spin

    def stages(self) -> Stages:
        return [
            ("follow the block", self.is_over("block")),
            ("pick up the block", self.world.holds("block", self.arm)),
            ("lift the block", self.is_lifted("block", 0.07)),
        ]

    def expert(self) -> Action:
        block = self.world.at("block")
        if self.world.holds("block", self.arm):
            return self.lift(0.12)
        if self.step < WATCH:
            return self.arm.command((*block[:2], HOVER), OPEN)
        ahead = complex(*block[:2]) * (np.exp(1.15j * self._spin / FPS) - 1)  # the servos lag by 0.15 steps
        return self.pick(block, (ahead.real, ahead.imag))


class Ball(Task):
    """A roof hides the end of the ball's path, so it cannot be met by chasing it."""

    max_steps = 24
    wobble = (0.015, 0.003, 0.002)
    WORDINGS = ("stop the ball", "block the rolling ball", "meet the ball with the paddle", "keep the ball in play")
    START, LINE, HEIGHT = 0.2, -0.18, 0.07
    roaming = (-0.15, LINE, HEIGHT), (0.15, LINE, HEIGHT)

    def lay_out(self) -> None:
        random, looks = self.random, self.looks
        (first, self._last), self._speed = random.uniform(-0.17, 0.17, 2), random.uniform(0.2, 0.26)
        _, (radius,) = looks.shape(("sphere", (0.02,)), ("sphere", (0.017,)), ("sphere", (0.023,)))
        colour = looks.tint(COLOURS[random.choice(list(COLOURS))])
        ball = loose("ball", (first, self.START, radius), geom("sphere", (radius,), colour, mass=0.05))
        roof = geom("box", (0.25, 0.075, 0.001), looks.tint((0.15, 0.15, 0.2)), (0, -0.085, 0.048), **GHOST)
        paddle = geom("box", (0.025, 0.004, 0.025), LIGHT, (0, 0, -0.04), mass=0.005, condim=1, priority=1)
        self.instruction = self.say(self.WORDINGS)
        start = (random.uniform(-0.05, 0.05), self.LINE, self.HEIGHT)
        self.build({"ball": ball}, start, scenery=roof, tool=paddle, grip=CLOSED)
        across = (self._last - first) * self._speed / (self.START - self.LINE - radius)
        rolling = (across, -self._speed, 0, self._speed / radius, across / radius, 0)
        self.world.move("ball", (first, self.START, radius), rolling)

    def stages(self) -> Stages:
        is_near = self.world.at("ball")[1] < self.LINE + 0.07
        is_stopped = self.world.data.joint("ball").qvel[1] > -0.4 * self._speed
        return [
            ("move into the ball's path", is_near and abs(self.hand[0] - self._last) < 0.07),
            ("stop the ball", is_near and is_stopped),
        ]

    def has_failed(self) -> bool:
        return self.world.at("ball")[1] < self.LINE - 0.04

    def expert(self) -> Action:
        return self.arm.command((self._last * (self.step >= WATCH), self.LINE, self.HEIGHT), CLOSED)
