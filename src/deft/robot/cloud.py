"""Point clouds of a fixed size. A point that is absent lies at `NOWHERE`, so no shape depends on data."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from deft.errors import require
from deft.robot.depth import View

NOWHERE = 1e3
TRUNCATION = 0.02  # metres from a measured surface, within which a view counts in full


@dataclass(frozen=True)
class Workspace:
    """A box in the world. Models work in the cube around it, which runs from -1 to 1."""

    low: tuple[float, float, float]
    high: tuple[float, float, float]

    def __post_init__(self) -> None:
        sides = np.subtract(self.high, self.low)
        require(((sides > 0) & (sides < 20)).all(), f"A workspace from {self.low} to {self.high} is no box in metres.")

    @property
    def half(self) -> float:
        return float(np.subtract(self.high, self.low).max() / 2)

    def to_cube(self, points: np.ndarray) -> np.ndarray:  # [..., 3]
        return ((points - np.add(self.low, self.high) / 2) / self.half).astype(np.float32)

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return (points * self.half + np.add(self.low, self.high) / 2).astype(np.float32)

    def cloud(self, views: View) -> Tensor:  # [B, V, ...] -> [B, V * h * w, 3]
        """All views' points in the cube. Holes, and what lies outside the box, are absent."""
        middle, reach = _box(self, views.depth.device)
        points = unproject(views) - middle
        is_there = (points.abs() <= reach).all(-1, keepdim=True) & (views.depth > 0)[..., None]
        return torch.where(is_there, points / self.half, NOWHERE).flatten(1, 3)

    def in_world(self, points: Tensor) -> Tensor:
        return points * self.half + _box(self, points.device)[0]


@functools.cache
def _box(workspace: Workspace, device: torch.device) -> tuple[Tensor, Tensor]:
    low, high = torch.tensor([workspace.low, workspace.high], dtype=torch.float32, device=device)
    return (low + high) / 2, (high - low) / 2


def unproject(view: View) -> Tensor:  # -> [..., h, w, 3] in the world
    """With no matrix product, which autocast would round to a centimetre."""
    depth, k, pose = view
    row, column = (torch.arange(side, device=depth.device) for side in depth.shape[-2:])
    x, y = ((place - k[..., i, 2:]) / k[..., i, i : i + 1] for i, place in enumerate((column, row)))
    right, down, forward, origin = pose[..., None, None, :3, :].unbind(-1)
    rays = x[..., None, :, None] * right + (y[..., None, None] * down + forward)
    return torch.addcmul(origin, rays, depth[..., None])


def world_points(view: View) -> np.ndarray:
    """The same, for arrays."""
    return unproject(View(*(torch.tensor(x, dtype=torch.float32) for x in view))).numpy()


def fuse_features(points: Tensor, views: View, maps: Tensor) -> Tensor:  # [B, N, 3], [B, V, C, h', w'] -> [B, N, C]
    """Each point's features from the views that see it, less from those that see a surface behind it."""
    depth, k, pose = views
    seen = ((points[:, None] - pose[:, :, None, :3, 3])[..., None] * pose[:, :, None, :3, :3]).sum(-2)  # [B, V, N, 3]
    z, (height, width) = seen[..., 2], depth.shape[-2:]
    places = [
        (seen[..., i] / z.clamp(min=1e-6) * k[..., i, i, None] + k[..., i, 2:] + 0.5) * 2 / side - 1
        for i, side in enumerate((width, height))
    ]
    grid = torch.stack(places, -1).flatten(0, 1)[:, None].clamp(-2, 2)

    def sample(planes: Tensor, **how: Any) -> Tensor:  # -> [B, V, N, C]
        found = F.grid_sample(planes.flatten(0, 1).float(), grid, align_corners=False, **how)
        return found[:, :, 0].mT.unflatten(0, depth.shape[:2])

    measured = sample(depth[:, :, None], mode="nearest")[..., 0]
    counts = (measured > 0) & (z > 0) & (measured - z > -TRUNCATION)
    weights = counts * ((TRUNCATION - (measured - z).abs()).clamp(max=0) / TRUNCATION).exp()
    total = (weights[..., None] * sample(maps, padding_mode="border")).sum(1)
    return total / counts.sum(1).clamp(min=1)[..., None]


def move_together(cloud: Tensor, poses: Tensor, shift: Tensor, yaw: Tensor) -> tuple[Tensor, Tensor]:
    """Turn a cloud [B, N, 3] and poses [B, 4, 4] about the cube's upright axis, then shift them by [B, 3].

    The shift is cut to keep each pose inside.
    """
    cos, sin = yaw.cos()[:, None], yaw.sin()[:, None]

    def turned(points: Tensor) -> Tensor:
        x, y, z = points.unbind(-1)
        return torch.stack([cos * x - sin * y, sin * x + cos * y, z], -1)

    axes, at = turned(poses[:, :3].mT).split([3, 1], 1)
    goal = (at + shift[:, None]).clamp(-0.98, 0.98)
    return turned(cloud) + (goal - at), torch.cat([torch.cat([axes, goal], 1).mT, poses[:, 3:]], 1)
