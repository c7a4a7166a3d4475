"""Keeping served episodes as a LeRobot dataset."""

import itertools
import shutil
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from deft.data.dataset import open_dataset
from deft.data.outcomes import COLUMNS
from deft.data.writer import Recording, write_dataset
from deft.errors import require
from deft.files import require_empty
from deft.progress import console
from deft.robot.depth import stack_views
from deft.robot.robot import Camera, Robot
from deft.runtime.observation import Reading, check, check_actions
from deft.runtime.policy import Policy

MAX_BYTES = 2e9  # of pictures in unfinished episodes; past it, the longest is cut in two


@dataclass(frozen=True)
class _Step:
    reading: Reading
    action: dict[str, np.ndarray]
    is_corrected: bool


class Recorder:
    """Each episode is safe on the disk as it ends, under `episodes/`. Closing joins them into `dataset/`."""

    def __init__(self, folder: Path, policy: Policy, fps: float | None) -> None:
        require(fps or policy.robot.fps, "The checkpoint does not know its robot's rate. Give --record-fps.")
        left = _episodes(folder)  # by a server that was killed
        if not left or (folder / "dataset").exists():
            require_empty(folder)
        self._folder, self._policy, self._robot = folder, policy, replace(policy.robot, fps=fps or policy.robot.fps)
        self._open: dict[Hashable, list[_Step]] = {}
        self._writer, self._numbers, self._bytes = (
            ThreadPoolExecutor(1),
            itertools.count(int(left[-1].name) + 1 if left else 0),
            0,
        )
        self._sizes: tuple[Camera, ...] | None = None
        if left:
            found = open_dataset(left[0]).robot
            self._robot.require_signals_of(found, folder)
            require(found.fps == self._robot.fps, f"{folder} was recorded at {found.fps:g} steps a second.")
            sizes = {camera.name: camera.size for camera in found.cameras}
            self._sizes = tuple(replace(camera, size=sizes[camera.name]) for camera in self._robot.cameras)

    def add(self, name: Hashable, observation: Mapping[str, Any], action: Any, is_corrected: bool) -> None:
        """One step, with the action that the robot really took."""
        robot, config = self._robot, self._policy.model.config
        reading = check(observation, robot, config.window, config.images, to_act=True)
        require(reading.physics or not robot.physics, "A recorded step needs its physics.")
        step = _Step(reading, check_actions(action, robot, 1), is_corrected)
        sizes = tuple(replace(camera, size=reading.images[camera.name].shape[1:3]) for camera in robot.cameras)
        self._sizes = self._sizes or sizes
        require(sizes == self._sizes, f"The recording's cameras are {self._sizes}, not {sizes}.")
        self._open.setdefault(name, []).append(step)
        self._bytes += _size(step)
        if self._bytes > MAX_BYTES:
            self.finish(max(self._open, key=lambda other: len(self._open[other])), None)

    def finish(self, name: Hashable, success: bool | None) -> None:
        if steps := self._open.pop(name, None):
            self._bytes -= sum(map(_size, steps))
            folder = self._folder / "episodes" / f"{next(self._numbers):06}"
            self._writer.submit(self._write, folder, steps, success).add_done_callback(_report)

    def close(self) -> None:
        for name in list(self._open):
            self.finish(name, None)
        self._writer.shutdown()
        if episodes := _episodes(self._folder):
            write_dataset(self._folder / "dataset", self._recorded_robot(), map(_read, episodes))
            shutil.rmtree(self._folder / "episodes")

    def _recorded_robot(self) -> Robot:
        return replace(self._robot, cameras=self._sizes or ())

    def _write(self, folder: Path, steps: list[_Step], success: bool | None) -> None:
        def newest(rows: Iterator[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
            found = list(rows)
            return {name: np.stack([np.atleast_2d(row[name])[-1] for row in found]) for name in found[0]}

        is_last = np.arange(len(steps)) == len(steps) - 1
        labels = (
            np.array([step.is_corrected for step in steps]),
            is_last & bool(success),
            np.full(len(steps), success is not None),
        )
        images, state, physics = (
            newest(getattr(s.reading, kind) for s in steps) for kind in ("images", "state", "physics")
        )
        texts, action = [step.reading.instruction or "" for step in steps], newest(step.action for step in steps)
        views = {name: stack_views(step.reading.views[name] for step in steps) for name in self._robot.depth_names}
        recording = Recording(texts, images, state, action, physics, dict(zip(COLUMNS, labels, strict=True)), views)
        write_dataset(folder, self._recorded_robot(), [recording])


def _episodes(folder: Path) -> list[Path]:
    return sorted(folder.glob("episodes/" + "[0-9]" * 6))


def _read(folder: Path) -> Recording:
    (episode,) = open_dataset(folder).episodes
    images = {name: np.stack(list(episode.frames(name))) for name in episode.robot.camera_names}
    labels = {name: episode.column(name) for name in COLUMNS}
    views = {name: stack_views(episode.views(name)) for name in episode.robot.depth_names}
    return Recording(episode.instructions, images, episode.state, episode.action, episode.physics, labels, views)


def _size(step: _Step) -> int:
    arrays = *step.reading.images.values(), *(view.depth for view in step.reading.views.values())
    return 1000 + sum(x.nbytes for x in arrays)


def _report(written: Future[None]) -> None:
    if error := written.exception():
        console.print(f"An episode could not be recorded: {error}")
