"""The numbers of many episodes end to end, and their statistics."""

import functools
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from deft.data.dataset import Episode
from deft.data.depth import read_calibration
from deft.data.quantiles import quantiles
from deft.files import cache_folder
from deft.robot.depth import Calibration
from deft.robot.poses import to_learned
from deft.robot.robot import ActionGroup, Robot
from deft.robot.scaling import FITTED, Scale, Scaling

CHUNK = 1 << 15  # rows worked on at once
IDLE_SECONDS = 0.5  # a shorter pause is no idle start
IDLE_MOTION = 0.02  # of a dimension's range
NOISY_RANGE = 12  # typical steps; a dimension that spans fewer, and little beside the others, only jitters


class Steps:
    """Arrays are [N, d]. They lie in unnamed files, which the system pages as it needs and frees when we end."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        robot = episodes[0].robot
        self.episodes, self.robot = episodes, robot
        self.ends = np.cumsum([len(episode) for episode in episodes])
        self.starts = np.concatenate([[0], self.ends[:-1]])
        groups = {"state": robot.state, "action": robot.action, "physics": robot.physics}
        edges = np.cumsum([group.width for kind in groups.values() for group in kind])
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            texts: dict[str, int] = {}
            for episode in episodes:
                numbers = [*episode.state.values(), *episode.action.values(), *episode.physics.values()]
                text = np.array([[texts.setdefault(text, len(texts))] for text in episode.instructions], np.int32)
                file.write(np.concatenate([*numbers, text.view(np.float32)], 1).tobytes())
            file.flush()
            table = np.asarray(np.memmap(file, np.float32, "r", shape=(len(self), edges[-1] + 1)))
        columns = iter(np.split(table, edges, 1))
        self.state, self.action, self.physics = ({g.name: next(columns) for g in kind} for kind in groups.values())
        self.texts, self._text_of = list(texts), next(columns).view(np.int32)[:, 0]

    def __len__(self) -> int:
        return int(self.ends[-1])

    @functools.cached_property
    def calibrations(self) -> dict[str, Calibration]:  # [N, ...], of each camera that has depth
        return {
            camera.name: Calibration(
                *map(np.concatenate, zip(*(read_calibration(e.rows, camera) for e in self.episodes), strict=True))
            )
            for camera in self.robot.cameras
            if camera.depth
        }

    def instructions(self, rows: np.ndarray) -> list[str]:
        return [self.texts[i] for i in self._text_of[rows].flat]

    def episode_of(self, rows: np.ndarray) -> np.ndarray:
        """Places in `episodes`."""
        return self.ends.searchsorted(rows, "right")

    def around(self, rows: np.ndarray, offsets: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:  # [...] -> [..., n]
        """Rows at these offsets, kept inside each episode, and which of them did not need to be."""
        wanted, episode = rows[..., None] + np.array(offsets, int), self.episode_of(rows)[..., None]
        found = wanted.clip(self.starts[episode], self.ends[episode] - 1)
        return found, found == wanted

    def idle_starts(self) -> np.ndarray:
        """For each episode, the steps before anything moves. 0 for a short pause, or if nothing ever does."""
        parts = [*self.state.values(), *self.action.values()]
        is_delta = np.concatenate(
            [[getattr(g, "delta", False)] * g.width for g in self.robot.state + self.robot.action]
        )
        rows = np.arange(0, max(len(self) - 1, 1), len(self) // CHUNK + 1)
        now, then = (np.concatenate([x[at] for x in parts], 1) for at in (rows, np.minimum(rows + 1, len(self) - 1)))
        span = np.ptp(np.quantile(now, [0.001, 0.999], axis=0), axis=0)
        is_noise = (
            (span <= NOISY_RANGE * np.median(np.abs(then - now), 0)) & (span < span.max() / NOISY_RANGE) & ~is_delta
        )
        tolerance, idle = np.where(is_noise, np.inf, IDLE_MOTION * span), []
        for start, end in zip(self.starts, self.ends, strict=True):
            x = np.concatenate([part[start:end] for part in parts], 1)
            idle.append((np.abs(x - x[0] * ~is_delta) > tolerance).any(1).argmax())
        return np.array(idle) * (np.array(idle) >= max(3, IDLE_SECONDS * (self.robot.fps or 0)))


class Moments:
    """Some rows of `steps`: a span of each chosen episode."""

    def __init__(self, steps: Steps, starts: np.ndarray, ends: np.ndarray) -> None:
        self.steps, self.starts, self.ends = steps, starts, ends
        self._through = np.cumsum(ends - starts)

    def __len__(self) -> int:
        return int(self._through[-1]) if len(self._through) else 0

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        span = self._through.searchsorted(places, "right")
        return self.ends[span] - (self._through[span] - places)

    def chunks(self) -> Iterator[np.ndarray]:
        return (self[np.arange(first, min(first + CHUNK, len(self)))] for first in range(0, len(self), CHUNK))


def fit_scaling(parts: Sequence[Moments], robot: Robot, horizon: int, released: bool = False) -> Scaling:
    """Statistics of the training steps themselves, after the action transform. Stored ones are never used.

    With `released`, they take a form that RLDX-1's own code can apply: least to most as -1 to 1, and no 6D rotations.
    """
    six_d = tuple(g.name for g in robot.action if g.rotation and not g.delta and not released)

    def scale(found: np.ndarray) -> Scale:
        return Scale.between(found[0], found[-1]) if released else Scale.fit(found)

    def plain(kind: str, name: str) -> np.ndarray:
        return quantiles(lambda: (getattr(p.steps, kind)[name][rows] for p in parts for rows in p.chunks()), FITTED)

    def learned(group: ActionGroup, ahead: int) -> Iterator[np.ndarray]:
        for part in parts:
            for rows in part.chunks():
                target = part.steps.action[group.name][part.steps.around(rows, [ahead])[0][:, 0]]
                state = part.steps.state[group.relative_to][rows] if group.relative_to else None
                yield to_learned(group, target, state, group.name in six_d)

    action, limits = {}, {}
    for group in robot.action:
        found = [
            quantiles(functools.partial(learned, group, i), FITTED) for i in range(horizon if group.relative_to else 1)
        ]
        action[group.name] = scale(np.stack(found, 1) if group.relative_to else found[0])
        if group.relative_to and not group.rotation:
            limits[group.name] = plain("action", group.name)[[0, -1]]
    state, physics = (
        {g.name: scale(plain(kind, g.name)) for g in getattr(robot, kind)} for kind in ("state", "physics")
    )
    return Scaling(robot, state, action, physics, limits=limits, six_d=six_d)
