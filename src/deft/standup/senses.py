"""What the actor and the critics are shown, and what each number becomes in a mirror."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deft.standup.physics import State
from deft.standup.rewards import Body
from deft.standup.scene import AXIAL, Scene
from deft.standup.tasks import Worlds

FRAMES = 6
POLAR = -AXIAL


class Part(NamedTuple):
    name: str
    width: int | None
    """None for one number a joint."""
    scale: float
    noise: float
    """The half-width of uniform noise, before scaling."""
    emphasis: float
    """A factor on the actor's first weights, so that it learns quickest from what keeps it balanced."""


FRAME = (
    Part("angular_velocity", 3, 0.25, 0.2, 4),
    Part("gravity", 3, 1, 0.05, 6),
    Part("joint_angles", None, 1, 0.01, 1.5),
    Part("joint_velocities", None, 0.05, 1.5, 3),
    Part("last_action", None, 1, 0, 0.5),
    Part("action_bound", 1, 1, 0.025, 1),
)
ANGLES_FROM = 6


class Mirror(NamedTuple):
    """The mirror image of `x` is `x[order] * signs`."""

    order: np.ndarray
    signs: np.ndarray

    @staticmethod
    def of(*parts: "Mirror | np.ndarray") -> "Mirror":
        """Of parts side by side. An array is the signs of numbers that keep their places."""
        mirrors = [part if isinstance(part, Mirror) else Mirror(np.arange(len(part)), part) for part in parts]
        starts = np.cumsum([0, *(len(mirror.order) for mirror in mirrors)])
        orders = [mirror.order + start for mirror, start in zip(mirrors, starts, strict=False)]
        return Mirror(np.concatenate(orders), np.concatenate([mirror.signs for mirror in mirrors]))

    @staticmethod
    def pair(signs: np.ndarray) -> "Mirror":
        """Of two halves that change places."""
        return Mirror(np.roll(np.arange(2 * len(signs)), len(signs)), np.tile(signs, 2))


def per_number(field: str, joints: int) -> np.ndarray:  # -> [frame]
    return np.concatenate([np.full(part.width or joints, getattr(part, field), np.float32) for part in FRAME])


def frame_of(body: Body, action: Tensor, bound: Tensor) -> Tensor:  # -> [N, frame], before noise and scaling
    return torch.cat([body.spin, body.gravity, body.angles, body.speeds, action, bound[:, None]], 1)


def frame_mirror(joints: Mirror) -> Mirror:
    return Mirror.of(AXIAL, POLAR, joints, joints, joints, np.ones(1))


def joint_mirror(scene: Scene) -> Mirror:
    return Mirror(scene.opposite, scene.flip)


class Insight:
    """Reads a robot's state, and tells the critics what no robot could sense."""

    MIRROR = Mirror.of(POLAR, Mirror.pair(POLAR), Mirror.pair(np.ones(2)), np.ones(5), POLAR, np.ones(5))
    KNOWABLE = np.r_[np.ones(15), np.zeros(3), np.ones(3), np.zeros(5)]
    """The secrets that its own senses could tell a robot: its speed, feet, height and centre of mass."""

    def __init__(self, worlds: Worlds, device: torch.device) -> None:
        is_prone = [task.is_prone for task in worlds.tasks]
        lasting = np.c_[5 * worlds.offset, worlds.friction, 4 * worlds.slope, worlds.ramp, 2 * worlds.block, is_prone]
        self.lasting, self.rise, self.is_seated = (
            torch.tensor(x, dtype=torch.float32, device=device)
            for x in (lasting, np.tan(worlds.slope), worlds.ramp + worlds.block > 0)
        )

    def read(self, state: State) -> Body:
        qpos, qvel, sensors = state
        pelvis, axes, points = qpos[:, None, :3], _axes(qpos[:, 3:7]), sensors[:, :7]
        places = torch.cat([pelvis, points[:, 5:]], 1)
        heights = places[..., 2] + self.rise[:, None] * places[..., 0]
        hips, knees, feet = (points[:, 1:] - pelvis).split(2, 1)
        return Body(
            *(qpos[:, 7:], qvel[:, 6:], -axes[..., 2], qvel[:, 3:6], (axes * qvel[:, None, :3]).sum(2)),
            *(heights[:, 0], points[:, 0, 2] - points[:, 5:, 2].mean(1), heights[:, 1:], hips, knees, feet),
            sensors[:, 7:13].unflatten(1, (2, 3)),
            sensors[:, 13:] if sensors.shape[1] > 13 else None,
        )

    def secrets(self, state: State, body: Body, pull: Tensor) -> Tensor:
        """In the order of `MIRROR`. `pull` is a share of the weight."""
        axes = _axes(state.qpos[:, 3:7])
        feet = 3 * (body.feet[:, :, None] * axes[:, None]).sum(3).flatten(1)
        soles = torch.stack([4 * body.foot_heights, body.soles[:, :, 2, 2]], 2).flatten(1)
        place = state.qpos[:, 0] * self.is_seated, axes[:, 0, 0] * (self.is_seated + self.rise > 0)
        others = 2 * torch.stack([2 * body.height - 1, body.head - 0.6, pull, *place], 1)
        return torch.cat([body.velocity, feet, soles, others, self.lasting], 1)


def _axes(quaternion: Tensor) -> Tensor:  # [N, 4] -> [N, 3, 3]: a body's x, y and z axis in the world
    w, v = quaternion[:, :1, None], quaternion[:, None, 1:]
    units = torch.eye(3, device=v.device)[None]
    turn = 2 * torch.linalg.cross(v, units)
    return units + w * turn + torch.linalg.cross(v, turn)
