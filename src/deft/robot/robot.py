"""The contract between a dataset, a policy and a robot."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from deft.errors import require, require_choice, require_names

RotationForm = Literal["rot6d", "rotvec", "rpy", "xyzw", "wxyz"]
POSE_WIDTHS = {"rot6d": 9, "rotvec": 6, "rpy": 6, "xyzw": 7, "wxyz": 7}


@dataclass(frozen=True)
class Depth:
    """A camera's depth, aligned to its picture. A matrix that is empty here comes with each step."""

    column: str | None = None
    unit: Literal["m", "mm"] | None = None
    """Of a recording."""
    intrinsics: tuple[tuple[float, float, float], ...] = ()
    extrinsics: tuple[tuple[float, float, float, float], ...] = ()
    """From the camera to the world, in metres and OpenCV's axes."""


@dataclass(frozen=True)
class Camera:
    name: str
    size: tuple[int, int] | None = None
    """Height and width as recorded. Released checkpoints do not say."""
    column: str | None = None
    """Where a recording keeps it."""
    depth: Depth | None = field(default=None, repr=False)  # stored runs hold a digest of the repr


@dataclass(frozen=True)
class Group:
    """Numbers that belong together, such as one arm's joints."""

    name: str
    width: int
    labels: tuple[str, ...] = ()
    """One name for each number, where known."""
    column: str | None = None
    start: int = 0
    """Where a recording keeps the group: the column, and the first of its numbers."""


@dataclass(frozen=True)
class ActionGroup(Group):
    delta: bool = False
    """True for a step or a velocity, where zero means "stay"; false for a target."""
    relative_to: str | None = None
    """The state group that the model predicts offsets from. Callers always see absolute targets."""
    rotation: RotationForm | None = None
    """Set if the group is a pose: xyz, then a rotation in this form."""
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    max_step: tuple[float, ...] = ()
    """Limits that no action passes: each is absent, one number for all dimensions, or one for each."""


@dataclass(frozen=True)
class Robot:
    name: str
    cameras: tuple[Camera, ...]
    state: tuple[Group, ...]
    action: tuple[ActionGroup, ...]
    physics: tuple[Group, ...] = ()
    """Touch and force signals, named `sense.group`, such as `torque.arm`."""
    fps: float | None = None

    def __post_init__(self) -> None:
        require(self.state and self.action, f"Robot {self.name!r} needs at least one state and one action group.")
        state = widths(self.state)
        for group in self.action:
            for limit in (group.low, group.high, group.max_step):
                is_sound = len(limit) in (0, 1, group.width) and not np.isnan(limit).any()
                require(
                    is_sound, f"A limit of action {group.name!r} should be 1 or {group.width} numbers, got {limit}."
                )
            has_room = (
                np.less_equal(group.low or -np.inf, group.high or np.inf).all() and min(group.max_step, default=1) > 0
            )
            require(has_room, f"The limits of action {group.name!r} leave it no room.")
            if group.rotation:
                width = POSE_WIDTHS[group.rotation]
                require(group.width == width, f"Action {group.name!r} is {group.width} wide; such a pose is {width}.")
            if group.relative_to:
                require(not group.delta, f"Action {group.name!r} cannot be both a delta and relative to the state.")
                require(
                    state.get(group.relative_to) == group.width,
                    f"Action {group.name!r} ({group.width} wide) cannot be relative to state {group.relative_to!r}. "
                    f"The state's widths are {state}.",
                )

    def __str__(self) -> str:
        def meaning(group: Group) -> str:
            if not isinstance(group, ActionGroup):
                return ""
            if group.relative_to:
                return f" target, learned relative to {group.relative_to}"
            return " delta" if group.delta else " target"

        lines = [f"Robot {self.name!r}" + (f", {self.fps:g} steps a second" if self.fps else "")]
        lines += [
            f"  camera   {c.name} {'x'.join(map(str, c.size or ()))}{' with depth' * bool(c.depth)}"
            for c in self.cameras
        ]
        for kind in ("state", "action", "physics"):
            lines += [f"  {kind:8} {group.name} [{group.width}]{meaning(group)}" for group in getattr(self, kind)]
        return "\n".join(lines)

    @property
    def camera_names(self) -> list[str]:
        return [camera.name for camera in self.cameras]

    @property
    def depth_names(self) -> list[str]:
        return [camera.name for camera in self.cameras if camera.depth]

    def without_depth(self) -> "Robot":
        return replace(self, cameras=tuple(replace(camera, depth=None) for camera in self.cameras))

    def position_of(self, group: ActionGroup) -> str | None:
        """The state group that says where a group of targets is now, if there is one."""
        name = group.relative_to or {"action": "state"}.get(group.name, group.name)
        return name if not group.delta and widths(self.state).get(name) == group.width else None

    def require_signals_of(self, other: "Robot", source: object) -> None:
        """Refuse a recording or simulator `other` that does not give what this robot gives."""
        shared = [name for name in other.camera_names if name in self.camera_names]
        if len(shared) < len(self.cameras):
            require_names(f"cameras in {source}", other.camera_names, self.camera_names)
        flat = [name for name in self.depth_names if name not in other.depth_names]
        require(not flat, f"The policy needs the depth of {flat}, which {source} lacks.")
        for kind in ("state", "action"):
            ours, theirs = getattr(self, kind), {group.name: group for group in getattr(other, kind)}
            require_names(f"{kind} groups in {source}", theirs, widths(ours))
            for group in ours:
                twin, where = theirs[group.name], f"The {kind} {group.name!r} in {source}"
                require(twin.width == group.width, f"{where} is {twin.width} wide, expected {group.width}.")
                require(
                    not (twin.labels and group.labels) or twin.labels == group.labels,
                    f"{where} holds {list(twin.labels)}, expected {list(group.labels)}.",
                )
        require(
            not (self.fps and other.fps) or self.fps == other.fps,
            f"{source} runs at {other.fps} steps a second, expected {self.fps}.",
        )


def widths(groups: tuple[Group, ...]) -> dict[str, int]:
    return {group.name: group.width for group in groups}


def choose_robot(name: str | None, known: Sequence[str], source: object) -> str:
    """Never guessed: another robot's statistics would give plausible, wrong actions."""
    require(known, f"{source} describes no robot.")
    if name is None:
        require(
            len(known) == 1, f"{source} knows several robots. Choose one with robot= or --robot: {', '.join(known)}."
        )
        return known[0]
    require_choice("robot", name, known)
    return name
