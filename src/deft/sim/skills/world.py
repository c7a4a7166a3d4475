"""One episode's physics, and the questions that tasks ask of it."""

from collections.abc import Sequence

import numpy as np

from deft.robot.scaling import Signals
from deft.sim.render import import_mujoco
from deft.sim.skills.bodies import FPS, Arm, Body
from deft.sim.skills.scene import TIMESTEP, Vector, scene

READINGS = 4  # of the force sensors, in a control step
FULL_SCALE = 50  # newtons, at which they saturate
SETTLING_STEPS = 3


class World:
    def __init__(self, body: Body, things: Sequence[str], starts: Sequence[Vector], tool: str, grip: float) -> None:
        self.body, self._mujoco = body, import_mujoco("skills")
        arms, sections = zip(*(arm.mjcf(tool) for arm in body.arms), strict=True)
        self.model = self._mujoco.MjModel.from_xml_string(scene([*things, *arms], sections))
        self.data = self._mujoco.MjData(self.model)
        self.rest: dict[str, np.ndarray] = {}
        """The action that keeps the robot where it began."""
        for arm, start in zip(body.arms, starts, strict=True):
            arm.put(self.model, self.data, start)
            self.rest |= arm.command(start, grip)
        self.refresh()
        self._forces = np.zeros((READINGS, self.model.nsensordata))
        for _ in range(SETTLING_STEPS):
            self.advance(self.rest)
        self._tare = self._forces[-1].copy()

    @property
    def forces(self) -> np.ndarray:  # [readings, sensors]
        """Newtons during the last control step, less the hand's own weight."""
        return self._forces - self._tare

    def advance(self, action: Signals) -> None:
        for arm in self.body.arms:
            arm.drive(self.model, self.data, action)
        for reading in self._forces:
            self._mujoco.mj_step(self.model, self.data, round(1 / FPS / TIMESTEP / READINGS))
            reading[:] = self.data.sensordata.clip(-FULL_SCALE, FULL_SCALE)
        self.refresh()

    def refresh(self) -> None:
        """Bring positions and contacts up to date. A step leaves those from before it."""
        self._mujoco.mj_forward(self.model, self.data)
        self._touching = self.model.geom_bodyid[self.data.contact.geom].tolist()

    def at(self, name: str) -> np.ndarray:
        return self.data.body(name).xpos.copy()

    def move(self, name: str, position: Vector, velocity: Vector = (0,) * 6) -> None:
        """Set a loose thing upright at a place, as a person would."""
        joint = self.data.joint(name)
        joint.qpos, joint.qvel = (*position, 1, 0, 0, 0), velocity

    def touches(self, name: str, arm: Arm) -> int:
        """How many of the arm's links do."""
        thing, root = self.model.body(name).id, self.model.body(arm.hand).id
        others = {a + b - thing for a, b in self._touching if thing in (a, b)}
        return sum(self.model.body_rootid[other] == root for other in others)

    def is_on_table(self, name: str) -> bool:
        thing = self.model.body(name).id
        return [0, thing] in self._touching or [thing, 0] in self._touching

    def holds(self, name: str, arm: Arm) -> bool:
        return self.touches(name, arm) >= 2 and not arm.is_open(self.data)

    def corners(self, name: str) -> np.ndarray:  # -> [points, 3]
        """Of the boxes around a thing's parts, in the world."""
        body = self.model.body(name)
        geoms = slice(body.geomadr[0], body.geomadr[0] + body.geomnum[0])
        local = self.model.geom_aabb[geoms, None, :3] + self.model.geom_aabb[geoms, None, 3:] * _CUBE
        turned = local @ self.data.geom_xmat[geoms].reshape(-1, 3, 3).mT
        return (turned + self.data.geom_xpos[geoms, None]).reshape(-1, 3)


_CUBE = np.array([(x, y, z) for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)])


def apart(a: np.ndarray, b: Vector) -> float:
    """The distance across the table."""
    return float(np.hypot(a[0] - b[0], a[1] - b[1]))
