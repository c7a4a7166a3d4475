"""Tasks whose answer can be felt and not seen."""

import numpy as np

from deft.sim.skills.bodies import CLOSED, DARK, OPEN, grip_effort
from deft.sim.skills.scene import GHOST, fixed, geom
from deft.sim.skills.task import GRASP, Action, Stages, Task
from deft.sim.skills.world import apart

GRAVITY = 9.81


class Plug(Task):
    """The socket lies 15 to 35 mm off the centre of a cloth cover. Its rim slopes, so it pushes the plug inward."""

    max_steps = 32
    wobble = (0.008, 0.008, 0)
    choices = ()
    WORDINGS = ("plug it in", "insert the plug", "push the plug into the socket", "find the socket and plug in")
    LENGTH, HOLE, MOUTH, SLOPE = 0.09, 0.012, 0.03, np.radians(25)

    def lay_out(self) -> None:
        random, looks = self.random, self.looks
        centre, angle = random.uniform(-0.07, 0.07, 2), random.uniform(0, 2 * np.pi)
        socket = centre + random.uniform(0.015, 0.035) * np.array([np.cos(angle), np.sin(angle)])
        shape = looks.shape(("box", (0.11, 0.11, 0.035)), ("cylinder", (0.12, 0.035)))
        cover = fixed("cover", (*centre, 0.035), geom(*shape, looks.tint((0.55, 0.2, 0.6)), **GHOST))
        plug = geom("capsule", (0.008, 0.035), looks.tint((1, 0.6, 0.1)), (0, 0, 0.043 - self.LENGTH), mass=0.005)
        rim = "".join(self._slab(turn) for turn in np.arange(12) * np.pi / 6)
        self.instruction, self._has_felt = self.say(self.WORDINGS), False
        start = random.uniform((-0.12, -0.12, 0.17), (0.12, 0.12, 0.2))
        self.build({"cover": cover, "socket": fixed("socket", (*socket, 0), rim)}, start, tool=plug, grip=CLOSED)

    def after_step(self) -> None:
        self._has_felt |= bool(self.world.touches("socket", self.arm))

    def stages(self) -> Stages:
        tip, is_centred = self.hand[2] - self.LENGTH, apart(self.hand, self.world.at("socket")) < self.HOLE
        return [
            ("lower the plug into the cover", self._has_felt),
            ("feel for the socket", is_centred and tip < self.MOUTH),
            ("push the plug home", is_centred and tip < 0.012),
        ]

    def expert(self) -> Action:
        hand, cover, socket = self.hand, self.world.at("cover"), self.world.at("socket")
        if self._has_felt:
            toward = (socket - hand)[:2] * min(1, 0.012 / max(apart(hand, socket), 1e-9))
            return self.arm.command((*hand[:2] + toward, self.LENGTH + 0.003), CLOSED)
        is_aligned = apart(hand, cover) < 0.035
        return self.arm.command((*cover[:2], self.LENGTH + (0.003 if is_aligned else 0.08)), CLOSED)

    def _slab(self, turn: float) -> str:
        """One twelfth of the rim, whose top's inner edge bounds the hole."""
        out, side, up = np.array([np.cos(turn), np.sin(turn), 0]), (-np.sin(turn), np.cos(turn), 0), np.eye(3)[2]
        cos, sin = np.cos(self.SLOPE), np.sin(self.SLOPE)
        along, normal = out * cos + up * sin, up * cos - out * sin
        centre = out * self.HOLE + up * self.MOUTH + 0.03 * along - 0.004 * normal
        return geom("box", (0.03, 0.02, 0.004), DARK, centre, xyaxes=(*along, *side), condim=1, priority=1)


class Fragile(Task):
    """Parcels look alike and weigh 0.15 to 1.5 kg. Each breaks under 2.2 times the grip that just holds it.

    Sliding one to the mat tells its weight, through friction.
    """

    max_steps = 60
    wobble = (0.004, 0.005, 0.002)
    choices = ()
    WORDINGS = (
        "slide the parcel to the mat and lift it gently",
        "lift the parcel without crushing it",
        "weigh the parcel and pick it up",
        "raise the fragile parcel with care",
    )
    STRENGTH, MARGIN, PACE = 2.2, 1.5, 0.02

    def lay_out(self) -> None:
        random, looks = self.random, self.looks
        mass = 0.15 * 10 ** random.uniform()
        self._least, self._steps_held, self._is_lost = mass * GRAVITY / 2, 0, False
        place = random.uniform((0.12, -0.12), (0.16, 0.1))
        parcel = looks.block("parcel", place, (1, 0.75, 0.55), mass=mass, friction=0.35, priority=1)
        mat = fixed("mat", (0, 0, 0), geom("box", (0.045, 0.17, 0.001), looks.tint((0.1, 0.4, 0.4)), **GHOST))
        self.instruction = self.say(self.WORDINGS)
        self.build({"parcel": parcel, "mat": mat})

    def after_step(self) -> None:
        squeeze = self.world.forces[:, -2:].min()  # by both fingers, for the whole step: a knock does no harm
        self._steps_held += self.world.holds("parcel", self.arm)
        has_slipped = self._steps_held > 0 and self.hand[2] - self.world.at("parcel")[2] > 0.035
        self._is_lost |= has_slipped or squeeze > self.STRENGTH * self._least

    def stages(self) -> Stages:
        return [
            ("move to the parcel", self._is_around()),
            ("slide the parcel to the mat", abs(self.world.at("parcel")[0]) < 0.045),
            ("grip the parcel", self.world.holds("parcel", self.arm)),
            ("lift the parcel", self.is_lifted("parcel", 0.09)),
        ]

    def has_failed(self) -> bool:
        return self._is_lost

    def expert(self) -> Action:
        hand, parcel, grip = self.hand, self.world.at("parcel"), grip_effort(self.MARGIN * self._least)
        if self._steps_held > 1:
            rise = self.PACE * (0.4 if hand[2] < 0.035 else 1)  # a jerk would shake it loose
            return self.arm.command(hand + np.array([0, 0, rise]), grip)
        if not self._is_around():
            return self.pick(parcel) | {"grip": np.array([OPEN])}
        return self.arm.command((max(0, hand[0] - self.PACE), parcel[1], GRASP), grip if hand[0] < 0.012 else OPEN)

    def _is_around(self) -> bool:
        return bool((np.abs(self.hand - self.world.at("parcel")) < (0.036, 0.025, 0.016)).all())
