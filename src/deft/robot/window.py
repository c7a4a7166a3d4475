"""Which moments a policy looks at and predicts. Training and control both read this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from deft.errors import require
from deft.robot.depth import View


@dataclass(frozen=True)
class Window:
    """Offsets are control steps from now, oldest first. Before an episode's start, its first step stands in."""

    horizon: int
    """Actions in a chunk."""
    frames: tuple[int, ...] = (0,)
    memory: tuple[int, ...] = (0,)
    """Where each remembered set of frames ends. The last is the present one."""
    physics: tuple[int, ...] = ()
    physics_future: tuple[int, ...] = ()

    @property
    def reach(self) -> int:
        """The most steps that the policy looks back."""
        return -min(self.frames[0] + self.memory[0], *self.physics, 0)

    @property
    def memory_stride(self) -> int:
        """Steps between remembered moments; 0 without any."""
        return -self.memory[-2] if len(self.memory) > 1 else 0

    def looks_at(self, step: int, interval: int) -> bool:
        """Whether any plan needs this step, if plans are made at multiples of `interval`."""
        offsets = (*self.physics, *(moment + frame for moment in self.memory for frame in self.frames))
        return any((step - offset) % interval == 0 for offset in offsets)

    def interval(self, steps: int | None) -> int:
        """Steps between plans: as asked, or half a chunk."""
        require(steps is None or 0 < steps <= self.horizon, f"Replan every 1 to {self.horizon} steps, not {steps}.")
        return steps or max(1, self.horizon // 2)


@dataclass(frozen=True)
class Samples:
    """B moments of a recording, each seen through a `Window`, in the robot's own units."""

    images: dict[str, np.ndarray]  # uint8 [B, K, F, h, w, 3]; K counts `Window.memory`
    instructions: list[str]  # B * K of them
    state: dict[str, np.ndarray]  # [B, d]
    action: dict[str, np.ndarray]  # [B, H, d]
    action_valid: np.ndarray  # bool [B, H]: false past the episode's end
    physics: dict[str, np.ndarray]  # [B, L + future, d]
    future_valid: np.ndarray  # bool [B, future]
    is_new: np.ndarray  # bool [B, K]: false where a set of frames repeats the one before, as an episode starts
    left: np.ndarray  # [B]: the episode's actions from this one on
    subtasks: Sequence[str] = ()
    boxes: Sequence[np.ndarray | None] = ()
    """Of the thing that each subtask names, in the first camera: left, top, right and bottom, from 0 to 1."""
    views: Mapping[str, View] = field(default_factory=dict)  # [B, ...]
    keyposes: Mapping[str, np.ndarray] = field(default_factory=dict)  # [B, K, d]: the actions at the next keyframes
    is_direct: np.ndarray | None = None  # bool [B]: whether the first of them is reached in a straight line
    tracks: np.ndarray | None = None  # [B, 1 + K, Q, 3]: a thing's points as the episode begins, and at each of them


def spaced(count: int, stride: int) -> tuple[int, ...]:
    return tuple(range(-(count - 1) * stride, 1, stride))
