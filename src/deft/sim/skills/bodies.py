"""Three robots, made of hands on Cartesian slides: a gripper, a pair of them, and a hand with four fingers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.robot.scaling import Signals
from deft.sim.skills.scene import GHOST, Vector, geom, tag

FPS = 10
IMAGE_SIDE = 64
SPEED = 0.4  # m/s along each axis
SLACK = 0.015  # how far a servo's set point may lead a hand that is blocked
OPENING = 0.09
OPEN, CLOSED = -1.0, 1.0
LIGHT, DARK = (0.85, 0.85, 0.9), (0.08, 0.08, 0.1)
AXES = ("x", "y", "z")


def grip_force(effort: float) -> float:
    """Newtons on each finger. The scale is logarithmic, so that a light grip is set as finely as a firm one."""
    return 0.8 * 20**effort


def grip_effort(force: float) -> float:
    return float(np.log(force / 0.8) / np.log(20))


@dataclass(frozen=True)
class Arm(ABC):
    """Its action is where the hand should go. The servos are stiff, so its position says little about its load."""

    prefix: str = ""
    reach: tuple[float, float] = (-0.22, 0.22)
    """Along x."""

    @property
    def hand(self) -> str:
        return f"{self.prefix}hand"

    @property
    def camera(self) -> str:
        return f"{self.prefix}wrist"

    @property
    def bounds(self) -> tuple[Vector, Vector]:
        return (self.reach[0], -0.22, 0.02), (self.reach[1], 0.22, 0.24)

    @property
    @abstractmethod
    def fingers(self) -> tuple[Group, ActionGroup]:
        """As state, and as action."""

    @abstractmethod
    def command(self, target: Vector, grip: float) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def read_fingers(self, data: Any) -> np.ndarray: ...

    @abstractmethod
    def is_open(self, data: Any) -> bool: ...

    @abstractmethod
    def is_shut(self, data: Any) -> bool:
        """Closed on nothing."""

    @abstractmethod
    def _palm(self) -> tuple[str, str]:
        """Its content, and the sections of the model that go with it."""

    @abstractmethod
    def _drive_fingers(self, model: Any, data: Any, action: np.ndarray) -> None: ...

    def mjcf(self, tool: str) -> tuple[str, str]:
        """A body for the world, and the sections that go with it. The body's origin is between the fingertips."""
        palm, sections = self._palm()
        joints, servos = [], []
        for axis, direction, low, high in zip(AXES, np.eye(3), *self.bounds, strict=True):
            name, force = self.prefix + axis, (-15, 60) if axis == "z" else (-40, 40)
            joints.append(tag("joint", name=name, type="slide", axis=direction, armature=1))
            servos.append(
                tag("intvelocity", name=name, joint=name, kp=20_000, kv=300, actrange=(low, high), forcerange=force)
            )
        camera = tag("camera", name=self.camera, pos=(0, 0, 0.085), fovy=95)
        wrist = tag("body", tag("site", name=self.hand), camera, palm, tool)
        inertia = tag("inertial", pos=(0, 0, 0), mass=0.01, diaginertia=(1e-5,) * 3)
        return tag("body", *joints, inertia, wrist, name=self.hand), tag("actuator", *servos) + sections

    def position(self, data: Any) -> np.ndarray:
        return data.body(self.hand).xpos.copy()

    def put(self, model: Any, data: Any, position: Vector) -> None:
        for axis, value in zip(AXES, position, strict=True):
            data.joint(self.prefix + axis).qpos = value
        data.act[self._slides(model)[1]] = position

    def drive(self, model: Any, data: Any, action: Signals) -> None:
        """Each set point moves toward the target at a steady speed for one control step."""
        (controls, points), here = self._slides(model), self.position(data)
        data.act[points] = data.act[points].clip(here - SLACK, here + SLACK)
        data.ctrl[controls] = ((np.clip(action[self.hand], *self.bounds) - data.act[points]) * FPS).clip(-SPEED, SPEED)
        _, group = self.fingers
        self._drive_fingers(model, data, np.clip(action[group.name], group.low, group.high))

    def _slides(self, model: Any) -> tuple[slice, slice]:
        """Where its three servos are among the controls, and among the activations."""
        first = model.actuator(f"{self.prefix}x")
        return slice(first.id, first.id + 3), slice(first.actadr[0], first.actadr[0] + 3)


@dataclass(frozen=True)
class Gripper(Arm):
    """Two fingers that open for a grip under -0.5, and otherwise close with `grip_force`."""

    turn: float = 0
    """Degrees. At 0 the fingers close along x."""

    @property
    def fingers(self) -> tuple[Group, ActionGroup]:
        opening, grip = f"{self.prefix}opening", f"{self.prefix}grip"
        return Group(opening, 1, (opening,)), ActionGroup(grip, 1, (grip,), low=(OPEN,), high=(CLOSED,))

    def command(self, target: Vector, grip: float) -> dict[str, np.ndarray]:
        return {self.hand: np.clip(target, *self.bounds), f"{self.prefix}grip": np.array([grip])}

    def read_fingers(self, data: Any) -> np.ndarray:
        return np.clip(OPENING - 2 * data.joint(f"{self.prefix}finger0").qpos, 0, OPENING)

    def is_open(self, data: Any) -> bool:
        return self.read_fingers(data)[0] > 0.8 * OPENING

    def is_shut(self, data: Any) -> bool:
        return self.read_fingers(data)[0] < 0.02

    def _palm(self) -> tuple[str, str]:
        names, parts = [f"{self.prefix}finger{i}" for i in range(2)], []
        for name, side in zip(names, (-1, 1), strict=True):
            joint = tag("joint", name=name, type="slide", axis=(-side, 0, 0), range=(0, OPENING / 2), armature=0.3)
            pad = geom("box", (0.004, 0.02, 0.015), LIGHT, mass=0.005, friction=(1, 0.02, 0), condim=4, priority=2)
            stem = geom("box", (0.003, 0.005, 0.04), LIGHT, (0, 0, 0.055), **GHOST)
            skin = tag("site", name=name, type="box", size=(0.01, 0.025, 0.02))
            parts.append(tag("body", joint, pad, stem, skin, name=name, pos=(side * (OPENING / 2 + 0.004), 0, 0)))
        rail = geom("box", (0.052, 0.008, 0.005), DARK, (0, 0, 0.1), mass=0.005)
        sections = [
            tag("actuator", *(tag("velocity", name=name, joint=name, kv=100, forcerange=(-1, 1)) for name in names)),
            tag("equality", tag("joint", joint1=names[0], joint2=names[1], solref=(0.01, 1), solimp=(0.99, 0.99, 1))),
            tag("sensor", tag("force", site=self.hand), *(tag("touch", site=name) for name in names)),
        ]
        return tag("body", rail, *parts, euler=(0, 0, self.turn)), "".join(sections)

    def _drive_fingers(self, model: Any, data: Any, action: np.ndarray) -> None:
        first, closes = model.actuator(f"{self.prefix}finger0").id, action[0] > -0.5
        force = grip_force(action[0] if closes else CLOSED)
        data.ctrl[first : first + 2] = 0.3 if closes else -0.3
        model.actuator_forcerange[first : first + 2] = -force, force


@dataclass(frozen=True)
class Hand(Arm):
    """Four fingers with two joints each, which take angles in radians, inward from hanging straight."""

    JOINTS = tuple(f"finger{i}_{joint}" for i in range(4) for joint in ("base", "tip"))

    @property
    def fingers(self) -> tuple[Group, ActionGroup]:
        return Group("fingers", 8, self.JOINTS), ActionGroup("fingers", 8, self.JOINTS, low=(-1.0,), high=(1.2,))

    def command(self, target: Vector, grip: float) -> dict[str, np.ndarray]:
        angles = (-0.6, 0.6) if grip == OPEN else (0.0, 0.8)
        return {self.hand: np.clip(target, *self.bounds), "fingers": np.tile(angles, 4)}

    def read_fingers(self, data: Any) -> np.ndarray:
        return np.concatenate([data.joint(name).qpos for name in self.JOINTS])

    def is_open(self, data: Any) -> bool:
        return self.read_fingers(data)[::2].max() < -0.45

    def is_shut(self, data: Any) -> bool:
        return self.read_fingers(data)[::2].mean() > -0.05

    def _palm(self) -> tuple[str, str]:
        def link(name: str, pos: Vector, length: float, *more: str) -> str:
            joint = tag("joint", name=name, axis=(0, 1, 0), armature=0.001, damping=0.04)
            bone = geom("capsule", (0.006, length / 2), LIGHT, (0, 0, -length / 2), mass=0.005, conaffinity=0)
            return tag("body", joint, bone, *more, name=name, pos=pos)

        fingers = [
            tag("body", link(base, (0.03, 0, 0.07), 0.045, link(tip, (0, 0, -0.045), 0.04)), euler=(0, 0, 45 + 90 * i))
            for i, (base, tip) in enumerate(zip(self.JOINTS[::2], self.JOINTS[1::2], strict=True))
        ]
        palm = geom("cylinder", (0.034, 0.012), DARK, (0, 0, 0.088), mass=0.02)
        servos = (tag("position", name=name, joint=name, kp=0.8) for name in self.JOINTS)
        return palm + "".join(fingers), tag("actuator", *servos)

    def _drive_fingers(self, model: Any, data: Any, action: np.ndarray) -> None:
        first = model.actuator(self.JOINTS[0]).id
        data.ctrl[first : first + len(action)] = action


@dataclass(frozen=True)
class Body:
    name: str
    arms: tuple[Arm, ...]
    senses: tuple[Group, ...] = ()
    """In the order of the model's sensors."""

    def robot(self, side: int = IMAGE_SIDE) -> Robot:
        state, action = [], []
        for arm in self.arms:
            labels, (low, high) = tuple(arm.prefix + axis for axis in AXES), map(tuple, arm.bounds)
            state += [Group(arm.hand, 3, labels), arm.fingers[0]]
            action += [ActionGroup(arm.hand, 3, labels, low=low, high=high), arm.fingers[1]]
        cameras = tuple(Camera(name, (side, side)) for name in ("scene", *(arm.camera for arm in self.arms)))
        return Robot(self.name, cameras, tuple(state), tuple(action), self.senses, FPS)


GRIPPER = Body("skills-gripper", (Gripper(),), (Group("torque.wrist", 3), Group("tactile.fingers", 2)))
PAIR = Body("skills-pair", (Gripper("left_", (-0.22, -0.02), 90), Gripper("right_", (0.02, 0.22), 90)))
HAND = Body("skills-hand", (Hand(),))
