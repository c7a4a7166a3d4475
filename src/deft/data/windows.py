"""Training samples: moments of a recording, as a policy would have seen them."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from deft.data.dataset import Episode
from deft.errors import require
from deft.progress import progress
from deft.robot.images import ImageRule
from deft.robot.poses import to_offset
from deft.robot.robot import Robot
from deft.robot.scaling import Scale, Scaling, Signals
from deft.robot.window import Samples, Window

DECODERS = 8


class Steps:
    """The numbers of many episodes, end to end."""

    def __init__(self, episodes: Sequence[Episode], robot: Robot) -> None:
        for episode in episodes:
            episode.require_finite()
        self.episodes, self.robot = episodes, robot
        self.state = _join(episode.state for episode in episodes)
        self.action = _join(episode.action for episode in episodes)
        self.physics = _join(episode.physics for episode in episodes) if robot.physics else {}
        self.instructions = [text for episode in episodes for text in episode.instructions]
        lengths = np.array([len(episode) for episode in episodes])
        self.starts = lengths.cumsum() - lengths
        self._first, self._last = self.starts.repeat(lengths), (self.starts + lengths - 1).repeat(lengths)

    def __len__(self) -> int:
        return len(self.instructions)

    def around(self, rows: np.ndarray, offsets: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:  # [...] -> [..., n]
        """Rows at these offsets, kept inside each episode, and which of them did not need to be."""
        wanted = rows[..., None] + np.array(offsets, int)
        found = wanted.clip(self._first[rows, None], self._last[rows, None])
        return found, found == wanted

    def fit_scaling(self, horizon: int) -> Scaling:
        """Statistics of these very steps, after the action transform. Stored ones are never used."""
        action, limits = {}, {}
        for group in self.robot.action:
            targets = self.action[group.name]
            if not group.relative_to:
                action[group.name] = Scale.fit(targets)
                continue
            ahead = (targets[self.around(np.arange(len(self)), [i])[0][:, 0]] for i in range(horizon))
            action[group.name] = Scale.stack(
                [Scale.fit(to_offset(group, x, self.state[group.relative_to])) for x in ahead]
            )
            if not group.rotation:
                limits[group.name] = np.array([targets.min(0), targets.max(0)], float)
        state, physics = ({name: Scale.fit(x) for name, x in groups.items()} for groups in (self.state, self.physics))
        return Scaling(self.robot, state, action, physics, limits=limits)


class Windows:
    """Each picture is decoded and resized once, into a file under `scratch` that vanishes with this object."""

    def __init__(self, steps: Steps, window: Window, rule: ImageRule, scratch: Path) -> None:
        self.steps, self.window = steps, window
        shapes = {
            camera.name: (len(steps), *rule.size(*camera.size), 3) for camera in steps.robot.cameras if camera.size
        }
        needed, free = sum(map(math.prod, shapes.values())), shutil.disk_usage(scratch).free
        require(
            needed < free, f"The resized frames need {needed / 1e9:.1f} GB, and {scratch} has {free / 1e9:.1f} free."
        )
        self._images: dict[str, np.ndarray] = {}
        for name, shape in shapes.items():
            with tempfile.TemporaryFile(dir=scratch) as file:
                self._images[name] = np.asarray(np.memmap(file, np.uint8, "w+", shape=shape))

        def decode(episode: Episode, start: int) -> int:
            for name, images in self._images.items():
                for row, frame in enumerate(map(rule.apply, episode.frames(name)), start):
                    require(
                        frame.shape == images.shape[1:], f"Camera {name!r} changes shape in episode {episode.index}."
                    )
                    images[row] = frame
            return start + len(episode)

        with progress("Decoding frames", len(steps)) as report, ThreadPoolExecutor(DECODERS) as pool:
            for done in pool.map(decode, steps.episodes, steps.starts):
                report(done)

    def gather(self, rows: np.ndarray) -> Samples:
        steps, window = self.steps, self.window
        moments, _ = steps.around(rows, window.memory)
        frames, _ = steps.around(moments, window.frames)
        chunk, chunk_valid = steps.around(rows, range(window.horizon))
        touch, touch_valid = steps.around(rows, window.physics + window.physics_future)
        return Samples(
            _take(self._images, frames),
            [steps.instructions[row] for row in moments.flat],
            _take(steps.state, rows),
            _take(steps.action, chunk),
            chunk_valid,
            _take(steps.physics, touch),
            touch_valid[:, len(window.physics) :],
        )


def _take(signals: Signals, rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: values[rows] for name, values in signals.items()}


def _join(episodes: Iterable[Signals]) -> dict[str, np.ndarray]:
    parts = list(episodes)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
