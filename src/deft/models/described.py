"""Released checkpoints whose robot is described in their authors' code, and not in their files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from deft.errors import require, require_choice
from deft.files import parse, read_toml, reading
from deft.models.model import Model
from deft.models.stored import Stored
from deft.robot.robot import ActionGroup, Camera, Group, Robot, widths
from deft.robot.scaling import Scale, Scaling, split


@dataclass(frozen=True)
class Description:
    cameras: tuple[str, ...]
    """In the order in which the model takes them."""
    state: dict[str, int]
    action: dict[str, int]
    """Groups and their widths, in the order of the vectors."""
    horizon: int
    relative: tuple[str, ...] = ()
    """Actions that the model gives as offsets from the state of the same name."""
    statistics: str | None = None
    """Which set, if the checkpoint has several."""
    state_in_prompt: bool = True
    head: Literal["serial", "tokens"] | None = None

    def robot(self, name: str) -> Robot:
        for group in self.relative:
            require_choice("relative action", group, self.action)
        return Robot(
            name,
            tuple(map(Camera, self.cameras)),
            tuple(Group(*pair) for pair in self.state.items()),
            tuple(ActionGroup(n, w, relative_to=n if n in self.relative else None) for n, w in self.action.items()),
        )


def libero(horizon: int, **more: Any) -> Description:
    state, action = ({"eef_pos": 3, "eef_rot": 3, "gripper": width} for width in (2, 1))
    return Description(("image", "wrist_image"), state, action, horizon, **more)


class Described(Stored):
    """Its `robot` may also be a TOML file that holds a `Description`."""

    descriptions: dict[str, Description]
    no_robot = "Describe the robot in a TOML file, as docs/families.md shows, and give that as robot= or --robot."

    def load(self, robot: str | None, device: torch.device, dtype: torch.dtype) -> Model:
        if robot and (path := Path(robot)).suffix.lower() == ".toml":
            with reading(path):
                robot, content = path.stem, read_toml(path)
            self.descriptions[robot] = parse(Description, content, path)
        self.robots = list(self.descriptions) or self.robots
        return super().load(robot, device, dtype)


def split_scaling(robot: Robot, state: Scale, action: Scale) -> Scaling:
    """From scales of the whole vectors. Those may be padded, but with nothing else than zeros."""

    def parts(kind: str, whole: Scale, sizes: dict[str, int]) -> dict[str, Scale]:
        width = sum(sizes.values())
        fits = len(whole.center) >= width and np.allclose([whole.center[width:], whole.spread[width:]], 0, atol=1e-5)
        require(fits, f"The {kind} of {robot.name!r} is {width} wide, and its statistics are {len(whole.center)}.")
        center, spread, low, high = (split(x, sizes) for x in (whole.center, whole.spread, whole.low, whole.high))
        return {n: replace(whole, center=center[n], spread=spread[n], low=low[n], high=high[n]) for n in sizes}

    return Scaling(robot, parts("state", state, widths(robot.state)), parts("action", action, widths(robot.action)))


def unclipped(center: np.ndarray, spread: np.ndarray) -> Scale:
    return Scale(center, spread, -np.ones_like(center), np.ones_like(center), False, False)
