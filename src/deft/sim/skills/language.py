"""Tasks in which only the instruction says what goes where."""

import itertools
from typing import ClassVar

import numpy as np

from deft.sim.skills.scene import COLOURS
from deft.sim.skills.task import Action, Stages, Task, tray

SIDES = {"left": -0.13, "middle": 0, "right": 0.13}
WORDINGS = (
    "put the {thing} in the {place}",
    "move the {thing} to the {place}",
    "place the {thing} on the {place}",
    "take the {thing} to the {place}",
    "drop the {thing} into the {place}",
)


class Place(Task):
    """Three blocks and three trays. Lifting a block out of turn ends the episode."""

    max_steps = 60
    moves: ClassVar[int] = 1
    choices = (0, 2, 3, 5, 6, 8)
    swerve = (0.08, 0.08, 0)

    def lay_out(self) -> None:
        random, looks = self.random, self.looks
        blocks = {
            f"{colour} block": looks.block(f"{colour} block", xy, COLOURS[colour])
            for colour, xy in zip(random.permutation(list(COLOURS))[:3], self._scatter(), strict=True)
        }
        trays = {
            f"{side} tray": tray(
                f"{side} tray", random.uniform(-0.015, 0.015, 2) + np.array([x, 0.13]), looks.tint((0.7,) * 3)
            )
            for side, x in SIDES.items()
        }
        self._blocks = list(blocks)
        self._moves = list(zip(blocks, random.permutation(list(trays)).tolist(), strict=True))[: self.moves]
        clauses = (self.say(WORDINGS, thing=thing, place=place) for thing, place in self._moves)
        self.instruction = ", then ".join(clauses)
        self.build(dict(sorted(blocks.items())) | trays)

    def stages(self) -> Stages:
        stages, done = [], self._done()
        for i, (thing, place) in enumerate(self._moves):
            stages += [
                (f"move to the {thing}", i == done and self.is_over(thing)),
                (f"pick up the {thing}", i == done and self.is_carried(thing, place)),
                (f"put the {thing} in the {place}", i < done),
            ]
        return stages

    def has_failed(self) -> bool:
        return any(map(self.is_lifted, self._blocks[min(self._done() + 1, self.moves) :]))

    def expert(self) -> Action:
        thing, place = self._moves[min(self._done(), self.moves - 1)]
        return self.put(self.world.at(place)) if self.is_carried(thing, place) else self.pick(self.world.at(thing))

    def _done(self) -> int:
        return len(list(itertools.takewhile(lambda move: self.lies_in(*move), self._moves)))

    def _scatter(self) -> np.ndarray:
        """With room for open fingers around each."""
        while True:
            places = self.random.uniform((-0.16, -0.16), (0.16, 0.03), (3, 2))
            if all((np.abs(a - b) > (0.095, 0.065)).any() for a, b in itertools.combinations(places, 2)):
                return places


class Sequence(Place):
    max_steps = 160
    moves = 3
