"""What the 3D policies share: cameras with depth, a workspace, and hands."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from deft.assist.locate import locate
from deft.errors import require
from deft.models.family import Corpus, Family
from deft.models.model import Config, Model, Query
from deft.robot.cloud import NOWHERE, Workspace
from deft.robot.depth import View, stack_views
from deft.robot.hands import Hand, hands_of
from deft.robot.robot import Robot
from deft.robot.scaling import Scale, Scaling

C = TypeVar("C", bound=Config)
MARGIN = 0.06  # metres around all that was demonstrated


@dataclass(frozen=True, eq=False)
class SpatialModel(Model):
    """The config has a `workspace`."""

    def __post_init__(self) -> None:
        require(self.hands and self.robot.fps, f"A 3D policy needs the control rate, and {self.robot.name!r} has none.")

    @functools.cached_property
    def hands(self) -> list[Hand]:
        return hands_of(self.robot)

    @property
    @abstractmethod
    def keyframes(self) -> tuple[int, int]:
        """How many it learns at once, and the least that an episode has."""

    def find_thing(self, picture: np.ndarray, view: View) -> np.ndarray:  # -> [n, 3] in the world
        return locate(picture, view, self.config.thing, self.config.detector, self.config.segmenter)

    def with_depth(self, query: Query, views: Mapping[str, View], tracks: np.ndarray | None) -> Query:
        thing = None if tracks is None else torch.from_numpy(self.config.workspace.to_cube(tracks[:, 0]))
        return query._replace(views=self.views(views), thing=thing)

    def views(self, views: Mapping[str, View]) -> View:
        stacked = View(*map(torch.from_numpy, stack_views((views[name] for name in self.robot.camera_names), 1)))
        box = self.config.workspace
        thinned = View(stacked.depth[:4, :, ::4, ::4], stacked.intrinsics[:4] / 4, stacked.extrinsics[:4])
        require(
            (box.cloud(thinned) != NOWHERE).any(),
            f"No camera sees a point in the workspace, from {np.round(box.low, 2)} to {np.round(box.high, 2)}. "
            "Depth may be all holes, or the extrinsics may not take camera to world, in metres and OpenCV's axes.",
        )
        return stacked

    def grip(self, hand: Hand) -> Scale:
        """From -1 to 1 over all that was demonstrated."""
        return self.scaling.action[hand.grip]


class SpatialFamily(Family[C]):
    def scaling(self, config: C, robot: Robot, fit: Callable[[Robot, bool], Scaling]) -> Scaling:
        """Of absolute targets. Cameras without depth are left out."""
        cameras = tuple(camera for camera in robot.cameras if camera.depth)
        require(
            cameras,
            f"{self.name} models need depth, and no camera of {robot.name!r} has any. "
            "Record it (`deft collect --depth`), or name its column in a robot file.",
        )
        hands_of(robot := replace(robot, cameras=cameras))
        fitted = fit(replace(robot, action=tuple(replace(group, relative_to=None) for group in robot.action)), True)
        return replace(fitted, robot=replace(fitted.robot, action=robot.action))

    def only_robot(self, corpus: Corpus) -> Robot:
        require(len(corpus.scalings) == 1, f"A {self.name} model learns one robot at a time.")
        return corpus.scalings[0].robot


def stated_workspace(corners: Sequence[Any]) -> Workspace | None:
    require(len(corners) in (0, 6), f"A workspace is the least x, y and z and then the most, not {corners}.")
    return Workspace(tuple(corners[:3]), tuple(corners[3:])) if corners else None


def demonstrated_workspace(scaling: Scaling) -> Workspace:
    scales = [scaling.action[hand.pose.name] for hand in hands_of(scaling.robot)]
    ends = np.array([(scale.center + side * scale.spread)[:3] for scale in scales for side in (-1, 1)])
    return Workspace(tuple((ends.min(0) - MARGIN).tolist()), tuple((ends.max(0) + MARGIN).tolist()))


def colours(images: Sequence[Tensor]) -> Tensor:  # uint8 [B, 1, h, w, 3] for each camera -> [B, V * h * w, 3]
    return torch.cat(list(images), 1).flatten(1, 3)
