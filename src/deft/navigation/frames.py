"""What a robot gives the team, and what it gets back. The world's z is up from the floor, in metres and radians."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from deft.errors import require
from deft.robot.depth import Calibration, View, in_metres, require_calibration
from deft.settings import POSITIVE, require_ranges, setting

COLUMNS = 160  # of depth that are mapped; at 5 m they lie a cell apart


@dataclass(frozen=True)
class Body:
    """A robot that is round enough to turn on the spot."""

    radius: float = setting(0.18, "With whatever it carries.", **POSITIVE, below=1)
    stride: float = setting(0.25, "Of one step forward.", 0.1, 1)
    turn: float = setting(math.pi / 6, "Of one step to the side.", 0.05, 0.8)
    camera_ahead: float = setting(0.0, "Of its middle.", -1, 1)
    range: float = setting(5.0, "Depth from here on only shows that the way there is free.", 1, 20)

    def __post_init__(self) -> None:
        require_ranges(self)


@dataclass(frozen=True)
class Frame:
    picture: np.ndarray  # uint8 [h, w, 3]
    depth: np.ndarray  # [h, w] in metres; 0 and NaN are holes
    intrinsics: np.ndarray  # [3, 3]
    extrinsics: np.ndarray  # [4, 4]: the camera, in OpenCV's axes, to the world that all robots share
    masks: Mapping[str, np.ndarray] = field(default_factory=dict)
    """bool [h, w] for each thing that was looked for. An empty mask counts against it, and a missing one does not."""

    @property
    def view(self) -> View:
        return View(self.depth, self.intrinsics, self.extrinsics)

    def pose(self, body: Body) -> np.ndarray:  # -> x, y, heading
        heading = math.atan2(self.extrinsics[1, 2], self.extrinsics[0, 2])
        return np.append(self.extrinsics[:2, 3] - body.camera_ahead * direction(heading), heading)

    def checked(self, name: str) -> "Frame":
        """And thinned."""
        size, k, pose = self.depth.shape, np.asarray(self.intrinsics, float), np.asarray(self.extrinsics, float)
        require(
            self.picture.shape == (*size, 3) and self.picture.dtype == np.uint8 and len(size) == 2,
            f"{name} has a {self.picture.dtype} picture of {self.picture.shape}, and depth of {size}. "
            "They should be uint8 [h, w, 3] and [h, w], aligned.",
        )
        require(all(mask.shape == size for mask in self.masks.values()), f"The masks of {name} should be {size} too.")
        require_calibration(Calibration(k, pose), size, name)
        require(
            pose[2, 1] < -0.5 and 0.1 < pose[2, 3] < 2.5,
            f"The camera of {name} should be upright and 0.1 to 2.5 m above the floor. Its z is {pose[2, 3]:.2f}, and "
            f"down in its picture is {pose[:3, 1].round(2)}. Extrinsics start from its optical frame.",
        )
        small, every = View(self.depth, k, pose).thinned(COLUMNS), max(1, size[1] // COLUMNS)
        masks = {thing: mask[::every, ::every].astype(bool) for thing, mask in self.masks.items()}
        return replace(Frame(self.picture[::every, ::every], *small, masks), depth=in_metres(small.depth, "m", name))


@dataclass(frozen=True)
class Motion:
    """One step. With neither number, stand still."""

    forward: float = 0
    turn: float = 0
    """To the left."""
    has_found: bool = False
    """This robot stands by the target, and the search is over."""


def direction(heading: np.ndarray | float) -> np.ndarray:  # -> [..., 2]
    return np.stack([np.cos(heading), np.sin(heading)], -1)


def bearing(pose: np.ndarray, points: np.ndarray) -> np.ndarray:  # [..., 2] -> [...] from -pi to pi
    return (np.arctan2(points[..., 1] - pose[1], points[..., 0] - pose[0]) - pose[2] + np.pi) % (2 * np.pi) - np.pi
