"""Recordings, as episodes of named groups. Numbers and pictures are read when they are asked for."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from deft.data.depth import read_views
from deft.data.describe import Layout, describe, values
from deft.data.lerobot import LeRobotFiles
from deft.data.tables import Rows
from deft.errors import DeftError, require_choice
from deft.files import locate, reading
from deft.robot.depth import View
from deft.robot.robot import Camera, Group, Robot


@dataclass(frozen=True, eq=False)
class Episode:
    """Arrays are [T, d], in the robot's units."""

    robot: Robot
    rows: Rows
    read_instructions: Callable[[Rows], list[str]]

    def __len__(self) -> int:
        return self.rows.length

    def __repr__(self) -> str:
        return f"Episode({self.index}, {len(self)} steps)"

    @property
    def index(self) -> int:
        return self.rows.index

    @property
    def instructions(self) -> list[str]:
        """One for each step. A missing one is empty."""
        return self.read_instructions(self.rows)

    @property
    def state(self) -> dict[str, np.ndarray]:
        return self._signals(self.robot.state)

    @property
    def action(self) -> dict[str, np.ndarray]:
        return self._signals(self.robot.action)

    @property
    def physics(self) -> dict[str, np.ndarray]:
        return self._signals(self.robot.physics)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells episodes apart by their numbers, wherever they are stored and however they are numbered."""
        groups = *self.state.values(), *self.action.values()
        return hashlib.sha256(np.concatenate(groups, 1).tobytes()).hexdigest()[:16]

    def column(self, name: str) -> np.ndarray:
        """Any stored column, such as a success flag or a subtask label: [T, d] for numbers, and [T] for the rest."""
        return self.rows.column(name)

    def frames(self, camera: str, steps: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """uint8 [h, w, 3] for each step, or for these rising `steps`."""
        return self.rows.pictures(self._camera(camera).column or camera, steps)

    def views(self, camera: str, steps: np.ndarray | None = None) -> Iterator[View]:
        """The same for depth in metres, each with its calibration."""
        return read_views(self.rows, self._camera(camera), steps)

    def _camera(self, name: str) -> Camera:
        require_choice("camera", name, self.robot.camera_names)
        return self.robot.cameras[self.robot.camera_names.index(name)]

    def _signals(self, groups: tuple[Group, ...]) -> dict[str, np.ndarray]:
        with np.errstate(over="ignore"):
            return {group.name: values(self.rows, group).astype(np.float32) for group in groups}


@dataclass(frozen=True, eq=False)
class Dataset:
    root: Path
    robot: Robot
    episodes: list[Episode] = field(repr=False)
    damaged: dict[int, str] = field(default_factory=dict)
    """Episodes that were left out, with the reason."""

    def __len__(self) -> int:
        """In frames."""
        return sum(map(len, self.episodes))


def open_dataset(source: str | Path, robot: str | Path | Robot | None = None, *, skip_damaged: bool = False) -> Dataset:
    """Open a LeRobot dataset, from a folder or the Hub, without changing it.

    Args:
        source: The folder, or `owner/name[@revision]`.
        robot: A TOML file that overrides what is inferred; or a policy's `Robot`, which the recording must match.
        skip_damaged: List episodes whose tables cannot be read in `damaged`, instead of refusing the dataset.
    """
    layout = Layout.of(robot) if isinstance(robot, Robot) else Layout.read(Path(robot)) if robot else Layout()
    files, sound, damaged = LeRobotFiles(locate(source, "dataset")), [], {}
    for rows in files.episodes():
        try:
            rows.places()
            sound.append(rows)
        except DeftError as error:
            damaged[rows.index] = str(error)
    if damaged and not (skip_damaged and sound):
        raise DeftError(f"{next(iter(damaged.values()))} Damaged episodes: {spell(damaged)}.")
    found = describe(files, sound, layout)
    if isinstance(robot, Robot):
        robot.require_signals_of(found, source)
    reader = functools.partial(_instructions, files.tasks(), _instruction_column(files, sound[0]))
    return Dataset(files.root, found, [Episode(found, rows, reader) for rows in sound], damaged)


def spell(episodes: Collection[int], most: int = 8) -> str:
    """A list of episode numbers that fits in a line."""
    return ", ".join(map(str, list(episodes)[:most])) + f" and {len(episodes) - most} more" * (len(episodes) > most)


def _instructions(tasks: dict[int, str], column: str, rows: Rows) -> list[str]:
    with reading(f"The task list, for episode {rows.index} in {rows.file},"):
        return [tasks[i] or "" for i in rows.column(column)[:, 0].tolist()]


def _instruction_column(files: LeRobotFiles, episode: Rows) -> str:
    """GR00T's recordings name one. Their task list also holds labels such as "valid"."""
    with reading(files.root / "meta/modality.json"):
        stated = files.modality.get("annotation", {}).items()
        columns = [entry.get("original_key", f"annotation.{key}") for key, entry in stated if "task_description" in key]
    return next((column for column in columns if column in episode.numeric_columns()), "task_index")
