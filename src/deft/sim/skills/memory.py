"""Tasks whose answer was shown seconds ago. There are three choices, and one try."""

import numpy as np

from deft.sim.skills.scene import COLOURS, GHOST, HALF, fixed, geom, loose, tag
from deft.sim.skills.task import Action, Stages, Task
from deft.sim.skills.world import apart

SIDES = ("left", "middle", "right")


class Choice(Task):
    show = 40
    max_steps = 80
    roaming = (-0.15, -0.08, 0.09), (0.15, 0.12, 0.12)

    def choose(self) -> np.ndarray:
        """Draws the row of three and the answer. Returns a start for the hand, behind the row."""
        centre = self.random.uniform((-0.015, -0.08), (0.015, 0))
        self.row, self.answer = centre + np.outer([-0.135, 0, 0.135], [1, 0]), int(self.random.integers(3))
        return self.random.uniform((-0.12, 0.1, 0.12), (0.12, 0.16, 0.15))


class Box(Choice):
    """The block is last seen at step 22. Each box is closed by a cloth that the block and the fingers pass through."""

    WORDINGS = (
        "fetch the block from its box",
        "take the block back out",
        "bring me the hidden block",
        "get the block out of the box",
    )
    HEIGHT = 0.045

    def lay_out(self) -> None:
        start, looks, top = self.choose(), self.looks, self.HEIGHT / 2
        card, cloth = looks.tint((0.6, 0.45, 0.3)), looks.tint((0.75, 0.65, 0.5))
        parts = [geom("box", (0.064, 0.044, top), cloth, (0, 0, top), **GHOST)]
        for side in (-1, 1):
            parts.append(geom("box", (0.001, 0.045, top), card, (0.065 * side, 0, top)))
            parts.append(geom("box", (0.065, 0.001, top), card, (0, 0.045 * side, top)))
        boxes = {f"{s} box": fixed(f"{s} box", (*xy, 0), *parts) for s, xy in zip(SIDES, self.row, strict=True)}
        self._source = (self.random.uniform(-0.1, 0.1), -0.17)
        block = looks.block("block", self._source, COLOURS[self.random.choice(list(COLOURS))])
        self.instruction = self.say(self.WORDINGS)
        self.build({"block": block} | boxes, start)

    def after_step(self) -> None:
        if self.step <= 24:
            box = self.row[self.answer]
            path = np.array([(*self._source, HALF), (*self._source, 0.08), (*box, 0.08), (*box, 0.05), (*box, HALF)])
            self.world.move("block", [np.interp(self.step, (0, 2, 7, 21, 24), axis) for axis in path.T])

    def stages(self) -> Stages:
        is_free = self.step >= self.show
        return [
            (f"move to the {SIDES[self.answer]} box", is_free and self.is_over("block")),
            ("pick up the block", self.world.holds("block", self.arm)),
            ("lift the block", self.is_lifted("block", 0.08)),
        ]

    def has_failed(self) -> bool:
        wrong = np.delete(self.row, self.answer, 0)
        return self.hand[2] < self.HEIGHT and any(apart(self.hand, box) < 0.05 for box in wrong)

    def expert(self) -> Action:
        holds = self.world.holds("block", self.arm)
        return self.lift(0.13) if holds else self.pick(self.world.at("block"), hover=0.09)


class Shell(Choice):
    """Three like cups come down, one over a ball. Then the middle one trades places with a neighbour."""

    WORDINGS = (
        "lift the cup that hides the ball",
        "find the ball",
        "show me where the ball is",
        "pick up the cup with the ball under it",
    )
    CUPS = ("first cup", "second cup", "third cup")
    MIDDLE = 0.022  # of a cup's height

    def lay_out(self) -> None:
        start, looks = self.choose(), self.looks
        shape = looks.shape(("cylinder", (0.024, self.MIDDLE)), ("box", (0.021, 0.021, self.MIDDLE)))
        cup = geom(*shape, looks.tint((0.1, 0.6, 0.9)), mass=0.1)
        cups = {name: loose(name, (*xy, self.MIDDLE), cup) for name, xy in zip(self.CUPS, self.row, strict=True)}
        shell = geom("sphere", (0.018,), looks.tint((1, 0.4, 0)), **GHOST)
        ball = tag("body", shell, name="ball", mocap="true", pos=(0, 0, 0.018))
        self._traded, self._cup = (1, self.random.choice([0, 2])), self.CUPS[self.answer]
        self.instruction = self.say(self.WORDINGS)
        self.build(cups | {"ball": ball}, start)
        self.after_step()

    def after_step(self) -> None:
        if self.step > self.show:
            return
        places, pair = self.row.copy(), list(self._traded)
        angle, centre = np.interp(self.step, (16, 36), (0, np.pi)), places[pair].mean(0)
        places[pair] = centre + np.outer(places[pair, 0] - centre[0], (np.cos(angle), np.sin(angle)))
        for name, xy in zip(self.CUPS, places, strict=True):
            self.world.move(name, (*xy, np.interp(self.step, (12, 16), (0.14, self.MIDDLE))))
        self.world.data.mocap_pos[0, :2] = places[self.answer]

    def stages(self) -> Stages:
        return [
            ("move to the cup that hides the ball", self.step >= self.show and self.is_over(self._cup)),
            ("pick up the cup", self.world.holds(self._cup, self.arm)),
            ("lift the cup", self.is_lifted(self._cup, 0.07)),
        ]

    def has_failed(self) -> bool:
        return any(self.world.holds(cup, self.arm) for cup in self.CUPS if cup != self._cup)

    def expert(self) -> Action:
        return self.lift(0.12) if self.world.holds(self._cup, self.arm) else self.pick(self.world.at(self._cup))
