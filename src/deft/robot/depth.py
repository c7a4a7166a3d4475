"""Depth pictures with their calibration. Lengths are metres, and a depth of 0 is a hole."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from deft.errors import require
from deft.robot.images import SquareRule

METRES = {"m": 1.0, "mm": 0.001}
NEAREST, FARTHEST = 0.02, 20.0  # for a picture's median depth
PLANE = "{}/depth"  # among a sample's pictures: millimetres, as uint8 [h, w, 2]


class Calibration(NamedTuple):
    """A pinhole camera in OpenCV's axes: x right, y down, z forward. Pixel centres are at whole numbers."""

    intrinsics: np.ndarray  # [3, 3]
    extrinsics: np.ndarray  # [4, 4]: camera to world, in metres

    def project(self, points: np.ndarray) -> np.ndarray:  # [..., 3] in the world -> [..., 2] as column, row
        seen = (points - self.extrinsics[:3, 3]) @ self.extrinsics[:3, :3] @ self.intrinsics.T
        return seen[..., :2] / np.maximum(seen[..., 2:], 1e-6)


class View(NamedTuple):
    """Arrays or tensors, with any first axes."""

    depth: Any  # float32 [..., h, w], along the camera's axis
    intrinsics: Any  # [..., 3, 3]
    extrinsics: Any  # [..., 4, 4]

    def thinned(self, columns: int) -> "View":
        """One picture's every few pixels, as arrays. At least this many `columns` are left."""
        every = max(1, self.depth.shape[1] // columns)
        return View(self.depth[::every, ::every], self.intrinsics / [[every], [every], [1]], self.extrinsics)


@dataclass(frozen=True)
class DepthRule(SquareRule):
    """The rule of a model that also takes depth. Pictures are stretched, and their intrinsics with them."""

    def shrink(self, depth: np.ndarray) -> np.ndarray:  # [h, w]
        """A mean of near and far would be a point in the air."""
        return cv2.resize(depth, (self.side, self.side), interpolation=cv2.INTER_NEAREST_EXACT)

    def view(self, view: View) -> View:
        return View(self.shrink(view.depth), stretched(view.intrinsics, view.depth.shape, self.side), view.extrinsics)


def stack_views(views: Iterable[View], axis: int = 0) -> View:
    return View(*(np.stack(parts, axis, dtype=np.float32) for parts in zip(*views, strict=True)))


def as_observed(views: Mapping[str, View]) -> dict[str, dict[str, Any]]:
    """Under an observation's keys."""
    return {kind: {name: getattr(view, kind) for name, view in views.items()} for kind in View._fields if views}


def stretched(intrinsics: np.ndarray, size: tuple[int, ...], side: int) -> np.ndarray:  # [..., 3, 3]
    y, x = side / np.array(size)
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]], np.float32) @ intrinsics


def in_metres(depth: np.ndarray, unit: str, name: str) -> np.ndarray:  # [h, w] -> float32
    """NaN, infinity and negative values become holes."""
    with np.errstate(over="ignore"):
        depth = np.nan_to_num(depth.astype(np.float32), posinf=0, neginf=0).clip(0) * np.float32(METRES[unit])
    if len(some := (sample := depth[:: len(depth) // 32 + 1, :: len(depth) // 32 + 1])[sample > 0]):
        median = np.median(some)
        require(
            NEAREST <= median <= FARTHEST,
            f"The depth of {name} has a median of {median:.4g} m when read as {unit}, so it is in other units.",
        )
    return depth


def in_millimetres(depth: np.ndarray) -> np.ndarray:  # -> uint16; past 65 m is a hole
    return np.rint(1000 * depth * (depth < 65.5)).astype(np.uint16)


def require_calibration(calibration: Calibration, size: tuple[int, ...], name: str) -> None:
    """The matrices may have any first axes. `size` is the picture's."""
    (k, pose), (height, width) = calibration, size
    require(k.shape[-2:] == (3, 3), f"The intrinsics of {name} should be a 3x3 matrix, not {list(k.shape)}.")
    require(pose.shape[-2:] == (4, 4), f"The extrinsics of {name} should be a 4x4 matrix, not {list(pose.shape)}.")
    is_centred = np.abs(k[..., :2, 2] / (width, height) - 0.5) < 0.2
    require(
        is_centred.all() and (k[..., [0, 1], [0, 1]] > width / 20).all() and np.allclose(k[..., 2, :], (0, 0, 1)),
        f"The intrinsics of {name} do not fit its {height}x{width} picture. They are [[fx, 0, cx], [0, fy, cy], "
        "[0, 0, 1]], in pixels of that size.",
    )
    turn = pose[..., :3, :3]
    is_rigid = np.allclose(turn @ turn.mT, np.eye(3), atol=0.01) and np.allclose(pose[..., 3, :], (0, 0, 0, 1))
    require(
        is_rigid and np.isfinite(pose).all() and (np.linalg.det(turn) > 0).all(),
        f"The extrinsics of {name} are no rotation and shift. They take camera to world, and end in 0, 0, 0, 1.",
    )
