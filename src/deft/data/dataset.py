"""Recordings, as episodes of named groups."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from deft.data.describe import Layout, describe, values
from deft.data.lerobot import LeRobotFiles, Rows
from deft.errors import require, require_choice
from deft.files import locate, reading
from deft.robot.robot import Group, Robot


@dataclass(frozen=True, eq=False)
class Episode:
    """Arrays are [T, d], in the robot's units."""

    robot: Robot = field(repr=False)
    rows: Rows = field(repr=False)
    instructions: list[str] = field(repr=False)
    """One for each step."""

    def __len__(self) -> int:
        return len(self.instructions)

    def __repr__(self) -> str:
        return f"Episode({self.index}, {len(self)} steps, {self.instructions[0]!r})"

    @property
    def index(self) -> int:
        return self.rows.index

    @property
    def state(self) -> dict[str, np.ndarray]:
        return self._signals(self.robot.state)

    @property
    def action(self) -> dict[str, np.ndarray]:
        return self._signals(self.robot.action)

    @property
    def physics(self) -> dict[str, np.ndarray]:
        return self._signals(self.robot.physics)

    @property
    def fingerprint(self) -> str:
        """Tells episodes apart by their numbers, wherever they are stored and however they are numbered."""
        groups = *self.state.values(), *self.action.values()
        return hashlib.sha256(np.concatenate(groups, 1).tobytes()).hexdigest()[:16]

    def frames(self, camera: str) -> Iterator[np.ndarray]:  # uint8 [h, w, 3] for each step
        require_choice("camera", camera, self.robot.camera_names)
        return self.rows.pictures(self.robot.cameras[self.robot.camera_names.index(camera)].column or camera)

    def require_finite(self) -> None:
        for group in (*self.robot.state, *self.robot.action, *self.robot.physics):
            steps, columns = np.nonzero(~np.isfinite(values(self.rows, group)))
            if len(steps):
                where = f"{group.column}[{group.start + columns[0]}] at step {steps[0]} of episode {self.index}"
                require(False, f"{self.rows.file}: {where} is NaN or infinite.")

    def _signals(self, groups: tuple[Group, ...]) -> dict[str, np.ndarray]:
        return {group.name: values(self.rows, group).astype(np.float32) for group in groups}


@dataclass(frozen=True, eq=False)
class Dataset:
    root: Path
    robot: Robot
    episodes: list[Episode] = field(repr=False)

    def __len__(self) -> int:
        """In frames."""
        return sum(map(len, self.episodes))


def open_dataset(source: str | Path, robot: str | Path | Robot | None = None) -> Dataset:
    """Open a LeRobot dataset, from a folder or the Hub, without changing it.

    `robot` is a TOML file that overrides what is inferred, or a policy's `Robot`, which the recording must then match.
    """
    layout = Layout.of(robot) if isinstance(robot, Robot) else Layout.read(Path(robot)) if robot else Layout()
    files = LeRobotFiles(locate(source, "dataset"))
    stored, tasks = files.episodes(), files.tasks()
    found = describe(files, stored, layout)
    if isinstance(robot, Robot):
        robot.require_signals_of(found, source)
    column = _instruction_column(files, stored[0])
    episodes = []
    for rows in stored:
        with reading(f"The task list of {files.root}, for episode {rows.index},"):
            episodes.append(Episode(found, rows, [tasks[i] or "" for i in rows.columns[column][:, 0].tolist()]))
    return Dataset(files.root, found, episodes)


def _instruction_column(files: LeRobotFiles, episode: Rows) -> str:
    """GR00T's recordings name one. Their task list also holds labels such as "valid"."""
    stated = files.modality.get("annotation", {}).items()
    columns = [entry.get("original_key", f"annotation.{key}") for key, entry in stated if "task_description" in key]
    return next((column for column in columns if column in episode.columns), "task_index")
