"""Working out a recording's `Robot`, from its own files and from what the user overrides."""

import itertools
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from deft.data.depth import describe_depth
from deft.data.lerobot import LeRobotFiles
from deft.data.tables import Rows
from deft.errors import DeftError, require, require_choice
from deft.files import parse, read_toml, reading
from deft.robot.robot import ActionGroup, Camera, Depth, Group, Robot, RotationForm

COLUMNS = {"state": ("observation.state", "state"), "action": ("action", "actions")}
SENSES = {"tactile": r"(?i)tactile|touch", "torque": r"(?i)^(?!.*(tactile|touch)).*(effort|torque|force|wrench)"}
SAMPLED_EPISODES = 16
DELTA_LABEL = r"(?i)(^|[._\W])(vel|velocity|delta|d[xyz]|d(roll|pitch|yaw))($|[._\W\d])"


@dataclass(frozen=True)
class Slice:
    """Numbers `start` up to `end` of a column. The other fields are `ActionGroup`'s."""

    column: str | None = None
    start: int = 0
    end: int | None = None
    delta: bool = False
    relative_to: str | None = None
    rotation: RotationForm | None = None
    low: float | tuple[float, ...] = ()
    high: float | tuple[float, ...] = ()
    max_step: float | tuple[float, ...] = ()


@dataclass(frozen=True)
class Layout:
    """The content of a robot file. Whatever it leaves out is inferred."""

    name: str | None = None
    fps: float | None = None
    cameras: dict[str, str] | None = None
    state: dict[str, Slice] | None = None
    action: dict[str, Slice] | None = None
    physics: dict[str, Slice] | None = None
    depth: dict[str, Depth] = field(default_factory=dict)
    """By camera."""

    @staticmethod
    def read(path: Path) -> "Layout":
        return parse(Layout, read_toml(path), path)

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
        cameras, depth = (
            {c.name: c.column or c.name for c in robot.cameras},
            {c.name: c.depth for c in robot.cameras if c.depth},
        )
        return Layout(None, None, cameras, state, action, physics, depth)


def describe(files: LeRobotFiles, episodes: list[Rows], layout: Layout) -> Robot:
    """Judges by the first episode, and by a few more whether actions follow the state."""
    first, episodes = episodes[0], episodes[:: -(-len(episodes) // SAMPLED_EPISODES)]
    with reading(f"the description in {files.root / 'meta'}"):
        state = _groups(files, first, "state", layout.state or _slices(files, "state") or {"state": Slice()})
        slices = layout.action or _slices(files, "action") or _split_deltas(files, first)
        groups = _groups(files, first, "action", slices)
        action = [ActionGroup(*vars(group).values(), *_meaning(slices[group.name])) for group in groups]
        physics = _groups(
            files, first, "physics", _senses(files, first, state) if layout.physics is None else layout.physics
        )
        return Robot(
            layout.name or files.info.get("robot_type") or "robot",
            _cameras(files, episodes, layout.cameras, layout.depth),
            state,
            tuple(action if layout.action else (_anchor(group, state, episodes) for group in action)),
            physics,
            float(layout.fps or files.info["fps"]),
        )


def values(episode: Rows, group: Group) -> np.ndarray:  # [T, d]
    found = episode.column(group.column or "")[:, group.start : group.start + group.width]
    require(
        found.shape[1] == group.width, f"Episode {episode.index} in {episode.file} lacks numbers of {group.column}."
    )
    return found


def _meaning(source: Slice | ActionGroup) -> tuple[Any, ...]:
    limits = (x if isinstance(x, tuple) else (x,) for x in (source.low, source.high, source.max_step))
    return source.delta, source.relative_to, source.rotation, *limits


def _groups(files: LeRobotFiles, episode: Rows, kind: str, slices: dict[str, Slice]) -> tuple[Group, ...]:
    groups, columns = [], episode.numeric_columns()
    for name, part in slices.items():
        column = part.column or next((c for c in COLUMNS.get(kind, ()) if c in columns), kind)
        require(
            column in columns,
            f"{files.root} has no column {column!r} of numbers for {kind} {name!r}. "
            f"Name one in a robot file: {', '.join(columns)}.",
        )
        width = episode.column(column).shape[1]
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
    pairs = np.concatenate([np.stack([values(e, group), values(e, twin)], 1) for e in episodes], dtype=float)
    targets, reached = pairs[np.isfinite(pairs).all((1, 2))].transpose(1, 0, 2)
    follows = np.abs(targets - reached).sum() < np.abs(targets - targets.sum(0) / max(1, len(targets))).sum()
    return replace(group, relative_to=twin.name) if follows else group


def _senses(files: LeRobotFiles, episode: Rows, state: tuple[Group, ...]) -> dict[str, Slice]:
    """As `modality.json` states them; or else columns, state groups and runs of state labels that are named so."""
    found: dict[str, Slice] = {}
    for sense, pattern in SENSES.items():
        named = {
            key.removeprefix("observation."): Slice(key)
            for key in episode.numeric_columns()
            if key.startswith("observation.") and re.search(pattern, key) and key not in {g.column for g in state}
        }
        for group in state:
            start, names = group.start, [f"{group.name} {label}" for label in group.labels or [""] * group.width]
            for is_sensed, run in itertools.groupby(bool(re.search(pattern, name)) for name in names):
                end = start + len(list(run))
                if is_sensed:
                    named[f"{group.name}_{start:02}" if group.name in named else group.name] = Slice(
                        group.column, start, end
                    )
                start = end
        for name, part in sorted((_slices(files, sense) or named).items()):
            found[f"{sense}.{name}"] = replace(part, column=part.column or f"observation.{sense}")
    return found


def _cameras(
    files: LeRobotFiles, episodes: list[Rows], named: dict[str, str] | None, depths: dict[str, Depth]
) -> tuple[Camera, ...]:
    columns = [key for key, feature in files.features.items() if _is_colour(key, feature)]
    if named is None and "video" in files.modality:
        stated = files.modality["video"].items()
        named = {name: entry.get("original_key", f"observation.images.{name}") for name, entry in stated}
    if named is None:
        named = {re.sub(r"^observation\.(images?\.)?", "", column): column for column in columns}
    cameras = []
    for name, column in named.items():
        require_choice(f"camera column in {files.root}:", column, columns)
        camera = Camera(name, _picture_size(episodes, column), column)
        cameras.append(
            replace(camera, depth=describe_depth(camera, files.features, episodes, depths.get(name, Depth())))
        )
    for name in depths:
        require_choice("camera under [depth]:", name, named)
    return tuple(cameras)


def _picture_size(episodes: list[Rows], column: str) -> tuple[int, int]:
    """Of the first picture that decodes. The declared shape is often wrong."""
    for episode in episodes:
        try:
            height, width, _ = next(episode.pictures(column, np.zeros(1, int))).shape
            return height, width
        except DeftError as error:
            failure = error
    raise failure


def _is_colour(key: str, feature: dict[str, Any]) -> bool:
    info = feature.get("info") or feature.get("video_info") or {}
    is_depth = info.get("is_depth_map") or info.get("video.is_depth_map") or "depth" in key.split(".")[-1].split("_")
    return feature["dtype"] in ("image", "video") and not is_depth
