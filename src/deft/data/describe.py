"""Working out a recording's `Robot`, from its own files and from what the user overrides."""

import itertools
import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from deft.data.lerobot import LeRobotFiles, Rows
from deft.errors import require, require_choice
from deft.files import parse, reading
from deft.robot.robot import ActionGroup, Camera, Group, Robot

COLUMNS = {"state": ("observation.state", "state"), "action": ("action", "actions")}
SENSES = {"torque": r"effort|torque|force|wrench", "tactile": r"tactile|touch"}
DELTA_LABEL = r"(?i)(^|[._\W])(vel|velocity|delta|d[xyz]|d(roll|pitch|yaw))($|[._\W\d])"


@dataclass(frozen=True)
class Slice:
    """Numbers `start` up to `end` of a column. The other fields are `ActionGroup`'s."""

    column: str | None = None
    start: int = 0
    end: int | None = None
    delta: bool = False
    relative_to: str | None = None
    rotation: Literal["rot6d", "rotvec"] | None = None


@dataclass(frozen=True)
class Layout:
    """The content of a robot file. Whatever it leaves out is inferred."""

    name: str | None = None
    fps: float | None = None
    cameras: dict[str, str] | None = None
    state: dict[str, Slice] | None = None
    action: dict[str, Slice] | None = None
    physics: dict[str, Slice] | None = None

    @staticmethod
    def read(path: Path) -> "Layout":
        with reading(path):
            return parse(Layout, tomllib.loads(path.read_text("utf-8-sig")), path)

    @staticmethod
    def of(robot: Robot) -> "Layout":
        """Read a recording as the one that `robot` came from was read."""
        if not robot.state[0].column:
            return Layout()
        state, action, physics = (
            {
                g.name: Slice(g.column, g.start, g.start + g.width, *_meaning(g) if isinstance(g, ActionGroup) else ())
                for g in groups
            }
            for groups in (robot.state, robot.action, robot.physics)
        )
        return Layout(None, None, {c.name: c.column or c.name for c in robot.cameras}, state, action, physics)


def describe(files: LeRobotFiles, episodes: list[Rows], layout: Layout) -> Robot:
    first = episodes[0]
    with reading(f"the description in {files.root / 'meta'}"):
        state = _groups(files, first, "state", layout.state or _slices(files, "state") or {"state": Slice()})
        slices = layout.action or _slices(files, "action") or _split_deltas(files, first)
        groups = _groups(files, first, "action", slices)
        action = [ActionGroup(*vars(group).values(), *_meaning(slices[group.name])) for group in groups]
        physics = _groups(files, first, "physics", _senses(files, first) if layout.physics is None else layout.physics)
        for group, episode in itertools.product((*state, *action, *physics), episodes):
            require(
                group.column in episode.columns and values(episode, group).shape[1] == group.width,
                f"Episode {episode.index} in {episode.file} lacks numbers of {group.column}.",
            )
        return Robot(
            layout.name or files.info.get("robot_type") or "robot",
            _cameras(files, first, layout.cameras),
            state,
            tuple(action if layout.action else (_anchor(group, state, episodes) for group in action)),
            physics,
            float(layout.fps or files.info["fps"]),
        )


def values(episode: Rows, group: Group) -> np.ndarray:  # [T, d]
    return episode.columns[group.column or ""][:, group.start : group.start + group.width]


def _meaning(source: Slice | ActionGroup) -> tuple[Any, ...]:
    return source.delta, source.relative_to, source.rotation


def _groups(files: LeRobotFiles, episode: Rows, kind: str, slices: dict[str, Slice]) -> tuple[Group, ...]:
    groups = []
    for name, part in slices.items():
        column = part.column or next((c for c in COLUMNS.get(kind, ()) if c in episode.columns), kind)
        require(
            column in episode.columns,
            f"{files.root} has no column {column!r} of equally long rows for {kind} {name!r}. "
            f"Name one in a robot file: {', '.join(episode.columns)}.",
        )
        width = episode.columns[column].shape[1]
        end = width if part.end is None else part.end
        require(0 <= part.start < end <= width, f"The {kind} {name!r} takes {part.start}:{end} of {width} in {column}.")
        labels = _labels(files.features.get(column, {}).get("names"))
        groups.append(
            Group(name, end - part.start, labels[part.start : end] * (len(labels) == width), column, part.start)
        )
    return tuple(groups)


def _labels(names: object) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = list(names.values())
    if isinstance(names, list):
        return tuple(label for part in names for label in _labels(part))
    return (names,) if isinstance(names, str) else ()


def _slices(files: LeRobotFiles, section: str) -> dict[str, Slice]:
    return {
        name: Slice(part.get("original_key"), part["start"], part["end"], delta=not part.get("absolute", True))
        for name, part in files.modality.get(section, {}).items()
    }


def _split_deltas(files: LeRobotFiles, episode: Rows) -> dict[str, Slice]:
    """One group, unless its labels show that it mixes velocities with targets."""
    (whole,) = _groups(files, episode, "action", {"action": Slice()})
    runs = [(delta, len(list(run))) for delta, run in itertools.groupby(whole.labels, _is_delta)]
    if len(runs) < 2:
        return {"action": Slice(delta=any(delta for delta, _ in runs))}
    slices, start = {}, 0
    for delta, width in runs:
        name = whole.labels[start] if width == 1 else "velocity" if delta else "target"
        slices[f"{name}_{start}" if name in slices else name] = Slice(None, start, start + width, delta)
        start += width
    return slices


def _is_delta(label: str) -> bool:
    return bool(re.search(DELTA_LABEL, label))


def _anchor(group: ActionGroup, state: tuple[Group, ...], episodes: list[Rows]) -> ActionGroup:
    """Targets that stay near the state are learned as offsets from it, which takes far fewer demonstrations."""
    twin = next((s for s in state if s.name == {"action": "state"}.get(group.name, group.name)), None)
    if group.delta or not twin or twin.width != group.width:
        return group
    targets, reached = (np.concatenate([values(e, g) for e in episodes], dtype=float) for g in (group, twin))
    follows = np.abs(targets - reached).mean() < np.abs(targets - targets.mean(0)).mean()
    return replace(group, relative_to=twin.name) if follows else group


def _senses(files: LeRobotFiles, episode: Rows) -> dict[str, Slice]:
    found = {}
    for sense, pattern in SENSES.items():
        columns = [key for key in episode.columns if key.startswith("observation.") and re.search(pattern, key)]
        stated = _slices(files, sense)
        for name, part in (stated or {key.split(".", 1)[1]: Slice(key) for key in columns}).items():
            found[f"{sense}.{name}"] = replace(part, column=part.column or f"observation.{sense}")
    return found


def _cameras(files: LeRobotFiles, episode: Rows, named: dict[str, str] | None) -> tuple[Camera, ...]:
    columns = [key for key, feature in files.features.items() if _is_colour(key, feature)]
    if named is None and "video" in files.modality:
        stated = files.modality["video"].items()
        named = {name: entry.get("original_key", f"observation.images.{name}") for name, entry in stated}
    if named is None:
        named = {re.sub(r"^observation\.(images?\.)?", "", column): column for column in columns}
    cameras = []
    for name, column in named.items():
        require_choice(f"camera column in {files.root}:", column, columns)
        height, width, _ = next(episode.pictures(column)).shape  # the declared shape is often wrong
        cameras.append(Camera(name, (height, width), column))
    return tuple(cameras)


def _is_colour(key: str, feature: dict[str, Any]) -> bool:
    info = feature.get("info") or feature.get("video_info") or {}
    is_depth = info.get("is_depth_map") or info.get("video.is_depth_map") or "depth" in key.split(".")[-1].split("_")
    return feature["dtype"] in ("image", "video") and not is_depth
