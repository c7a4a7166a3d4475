"""What defines a task, and the moves that experts share. An instance is one episode."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from deft.sim.skills.bodies import CLOSED, GRIPPER, OPEN, Arm, Body
from deft.sim.skills.scene import GHOST, Looks, Vector, fixed, geom
from deft.sim.skills.world import World, apart

Action = dict[str, np.ndarray]
Stages = list[tuple[str, bool]]
HOVER = 0.08  # a hand this high clears what stands on the table
GRASP = 0.022
TRAY = 0.045  # half its side


class Task(ABC):
    body: ClassVar[Body] = GRIPPER
    max_steps: ClassVar[int]
    show: ClassVar[int] = 0
    """The first steps, in which the robot is locked. So it cannot use its pose to note what it sees."""
    wobble: ClassVar[Vector] = (0.007, 0.007, 0.003)
    """The deviation of the pushes on a demonstrating hand."""
    choices: ClassVar[tuple[int, ...]] = (0,)
    """The stages that begin with a choice of where to go."""
    roaming: ClassVar[tuple[Vector, Vector]] = (-0.17, -0.16, 0.08), (0.17, 0.1, 0.1)
    """The box in which a demonstrating hand is led astray at a choice."""
    swerve: ClassVar[Vector | None] = None
    """If set, the hand instead aims up to this far beside its goal, which shows how to correct a near miss."""

    instruction: str
    world: World
    things: list[str]
    """The bodies whose poses and boxes are recorded."""

    def __init__(self, random: np.random.Generator, looks: Looks) -> None:
        self.random, self.looks, self.arm, self.step = random, looks, self.body.arms[0], 0
        self.lay_out()

    @abstractmethod
    def lay_out(self) -> None:
        """Set the instruction, and `build` the scene."""

    @abstractmethod
    def stages(self) -> Stages:
        """Each subtask in order, and whether it holds now. The last is success."""

    @abstractmethod
    def expert(self) -> Action: ...

    def has_failed(self) -> bool:
        return False

    def after_step(self) -> None:  # noqa: B027 (optional)
        """Move what the scene itself moves, and note what has happened."""

    def build(
        self, things: dict[str, str], *starts: Vector, scenery: str = "", tool: str = "", grip: float = OPEN
    ) -> None:
        starts = starts or (self.random.uniform((-0.16, -0.16, 0.09), (0.16, 0.14, 0.13)),)
        self.things = list(things)
        self.world = World(self.body, [self.looks.room(), scenery, *things.values()], starts, tool, grip)

    def say(self, wordings: Sequence[str], **words: str) -> str:
        return wordings[int(self.random.integers(len(wordings)))].format(**words)

    @property
    def hand(self) -> np.ndarray:
        return self.world.at(self.arm.hand)

    def is_over(self, name: str) -> bool:
        return apart(self.hand, self.world.at(name)) < 0.03

    def is_lifted(self, name: str, height: float = 0.04) -> bool:
        return self.world.at(name)[2] > height and self.world.holds(name, self.arm)

    def is_above(self, name: str, tray: str) -> bool:
        return np.abs(self.world.at(name) - self.world.at(tray))[:2].max() < TRAY

    def is_carried(self, name: str, tray: str) -> bool:
        """Held, or just let go where it belongs."""
        return self.world.holds(name, self.arm) or self.is_above(name, tray)

    def lies_in(self, name: str, tray: str) -> bool:
        is_free = not any(self.world.touches(name, arm) for arm in self.body.arms)
        return self.is_above(name, tray) and self.world.is_on_table(name) and is_free

    def pick(self, at: np.ndarray, lead: Vector = (0, 0), hover: float = HOVER, arm: Arm | None = None) -> Action:
        """Toward grasping at a point, which will have moved by `lead` after this step."""
        arm = arm or self.arm
        hand, aim, low = self.world.at(arm.hand), at[:2] + lead, max(at[2], GRASP)
        is_aligned = apart(hand, at) < 0.016 + 0.5 * max(0, hand[2] - hover + 0.01)
        is_down, is_open = hand[2] < low + 0.012, arm.is_open(self.world.data)
        has_missed = not is_open and arm.is_shut(self.world.data)
        if is_aligned and is_down and not has_missed:
            return arm.command((*aim, low), CLOSED)
        if is_aligned and (is_open or is_down):
            return arm.command((*aim, low), OPEN)
        is_stuck = hand[2] < hover - 0.035 and apart(hand, at) > 0.03  # it would sweep things along
        return arm.command((*(hand[:2] if is_stuck else aim), hover), OPEN)

    def lift(self, height: float, arm: Arm | None = None) -> Action:
        arm = arm or self.arm
        return arm.command((*self.world.at(arm.hand)[:2], height), CLOSED)

    def put(self, at: np.ndarray, arm: Arm | None = None) -> Action:
        """Toward setting down what the hand holds."""
        arm = arm or self.arm
        hand = self.world.at(arm.hand)
        if apart(hand, at) < 0.025:
            return arm.command((*at[:2], 0.035), OPEN if hand[2] < 0.05 else CLOSED)
        return self.lift(HOVER, arm) if hand[2] < 0.045 else arm.command((*at[:2], HOVER), CLOSED)


def tray(name: str, xy: Vector, colour: Vector) -> str:
    return fixed(name, (*xy, 0), geom("box", (TRAY, TRAY, 0.002), colour, **GHOST))
