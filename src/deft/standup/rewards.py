"""HoST's rewards, in four groups. Each has its own critic."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deft.standup.scene import CONTROL_SECONDS
from deft.standup.tasks import Worlds

GROUPS = "task", "style", "regularisation", "standing"
MARKERS = (0, 0), (0.2, 0), (-0.15, 0), (0.035, 0.1), (0.035, -0.1)  # on a sole


class Body(NamedTuple):
    """Heights are above the floor. Pairs are the left, then the right."""

    angles: Tensor  # [N, J]
    speeds: Tensor  # [N, J]
    gravity: Tensor  # [N, 3], in the pelvis's frame, as are the next two
    spin: Tensor  # [N, 3]
    velocity: Tensor  # [N, 3]
    height: Tensor  # [N]
    head: Tensor  # [N]: above the feet
    foot_heights: Tensor  # [N, 2]
    hips: Tensor  # [N, 2, 3]: from the pelvis along the world's axes, as are the next two
    knees: Tensor  # [N, 2, 3]
    feet: Tensor  # [N, 2, 3]
    soles: Tensor  # [N, 2, 3, 3]: each foot's x, y and z axis
    forces: Tensor | None  # [N, 2, 3]: at the ankles, along those axes


class Effort(NamedTuple):
    actions: Tensor  # [N, 3, J]: the newest first
    reach: Tensor  # [N, J]: the PD target less the angle
    torque: Tensor  # [N, J]
    acceleration: Tensor  # [N, J]


def tolerance(x: Tensor, enough: float, margin: float, there: float) -> Tensor:
    """1 from `enough` on, and `there` at `margin` below it."""
    return there ** ((enough - x).clamp(min=0) / margin).square()


class Rewards:
    def __init__(self, worlds: Worlds, device: torch.device) -> None:
        def tensor(x: object) -> Tensor:
            return torch.tensor(np.asarray(x), dtype=torch.float32, device=device)

        scene, model = worlds.scene, worlds.scene.model
        self.size, self.opposite = scene.humanoid.size, torch.tensor(scene.opposite, device=device)
        self.rising, self.standing, self.target = tensor([task.heights for task in worlds.tasks]).T * self.size
        self.is_prone = tensor([task.is_prone for task in worlds.tasks])
        self.is_seated = tensor(worlds.ramp + worlds.block > 0)
        self.is_uneven = tensor(worlds.ramp + worlds.block + worlds.slope > 0)
        self.weights = tensor([[1 if task.is_prone else 2.5, 1, 0.1, 1] for task in worlds.tasks])  # [N, groups]
        """Of each group's standardised advantage."""
        self.flip, self.markers = tensor(scene.flip), tensor(MARKERS).T * 10
        self.comfort, self.together = tensor(np.sort(scene.angles("comfort"))).T, tensor(scene.values("together"))
        is_knee, is_hip_pitch = (tensor(np.equal(scene.kinds, kind)) for kind in ("knee", "hip_pitch"))
        penalty = tensor(scene.values("penalty")).maximum(10 * is_knee * self.is_uneven[:, None])
        self.penalty = penalty / (1 + tensor(scene.opposite != np.arange(model.nu)))  # once for a pair
        self.is_hip_pitch, self.is_thigh = is_hip_pitch, tensor([k.startswith(("hip", "knee")) for k in scene.kinds])
        self.is_upper, self.pose = tensor(~np.isnan(scene.values("target"))), tensor(scene.pose("target"))
        low, high = np.where(model.jnt_limited[1:], model.jnt_range[1:].T, [[-np.pi], [np.pi]])
        self.middle, self.half_range = tensor((low + high) / 2), tensor(0.9 * (high - low) / 2)
        self.top_speed = 0.9 * tensor(scene.values("speed"))

    def __call__(self, body: Body, effort: Effort) -> Tensor:  # -> [N, groups]
        task = tolerance(-body.gravity[:, 2], 0.99, 1, 0.05) * tolerance(body.head / self.size, 1, 1, 0.1)
        is_up, is_tall = body.height > self.rising, body.height > self.standing
        steady = (-2 * body.spin[:, :2].square().sum(1)).exp()
        lopsided = (body.angles - body.angles[:, self.opposite] * self.flip).square() @ self.is_thigh
        symmetry = (-lopsided / 2).exp()  # each pair counts twice, and its variance is half its squared difference
        style = self._style(body, is_up, is_tall) + (1 + 24 * self.is_prone) * steady * is_up
        standing = self._standing(body) + 10 * steady + 10 * self.is_prone * symmetry
        others = style + self.is_seated * symmetry, -self._cost(body, effort), standing * is_tall
        return torch.stack([task, *(CONTROL_SECONDS * group for group in others)], 1)

    def _style(self, body: Body, is_up: Tensor, is_tall: Tensor) -> Tensor:
        angles, feet, size = body.angles, body.feet, self.size
        is_out, is_far = (angles < self.comfort[0]) | (angles > self.comfort[1]), angles.abs() > self.together
        is_awkward = is_out | is_out[:, self.opposite] | (is_far & is_far[:, self.opposite])
        total = -(is_awkward * self.penalty).sum(1) - 10 * ((feet[:, 0] - feet[:, 1]).norm(dim=1) > 0.9 * size)
        beneath = (-2 * (feet[..., :2] / size).square().sum(2).clamp(min=0.3)).exp() * (body.foot_heights < 0.3 * size)
        total += 2.5 * beneath.sum(1) * is_tall
        shanks, thighs = (
            tolerance((limb[..., 2] / limb.norm(dim=2)).mean(1), 0.8, 1, 0.1) * is_up
            for limb in (body.knees - feet, body.hips - body.knees)
        )
        is_flat = (body.soles[:, :, :2, 2] @ self.markers).var(2).mean(1) < 0.05
        is_folded = (angles.abs() * self.is_hip_pitch).amax(1) > 1.7
        total += torch.lerp(10 * shanks + 20 * is_flat, 10 * thighs - 10 * is_folded, self.is_prone)
        if body.forces is not None:
            force = (body.forces[..., None] * body.soles).sum(2)
            # A swinging foot's own inertia is no stumble.
            has_stumbled = (force[..., :2].norm(dim=2) > (3 * force[..., 2].abs()).clamp(min=30 * size**3)).any(1)
            total -= 25 * self.is_uneven * has_stumbled
        return total

    def _cost(self, body: Body, effort: Effort) -> Tensor:
        change = effort.actions[:, :2] - effort.actions[:, 1:]
        return (
            2.5e-7 * effort.acceleration.square()
            + 0.01 * (change[:, 0].square() + (change[:, 0] - change[:, 1]).square())
            + 2.5e-6 * effort.torque.square()
            + 1e-3 * body.speeds.square()
            + 2.5e-4 * effort.reach.square()
            + 2.5e-5 * (effort.torque * body.speeds).abs()
            + 100 * ((body.angles - self.middle).abs() - self.half_range).clamp(min=0)
            + (body.speeds.abs() - self.top_speed).clamp(0, 1)
        ).sum(1)

    def _standing(self, body: Body) -> Tensor:
        errors = (
            5 * body.velocity[:, :2].square().sum(1),
            5 * body.gravity[:, :2].square().sum(1),
            20 * (body.height - self.target).abs() / self.size,
            0.1 * (body.angles - self.pose).square() @ self.is_upper,
        )
        step = (body.foot_heights[:, 0] - body.foot_heights[:, 1]).abs() / self.size
        return 10 * (-torch.stack(errors)).exp().sum(0) + 2.5 * (-20 * step.clamp(min=0.02)).exp()
