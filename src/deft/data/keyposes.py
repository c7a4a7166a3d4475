"""What 3D policies learn beside actions: the keyposes to come, and where a thing's points are by then."""

from collections.abc import Callable

import numpy as np

from deft.assist.locate import spread, standing_in
from deft.data.dataset import Episode
from deft.data.steps import Steps
from deft.errors import require
from deft.progress import progress
from deft.robot.depth import View
from deft.robot.hands import find_keyframes, grip_flags, hands_of, positions
from deft.robot.poses import to_matrix

STRAIGHT = 0.02  # metres that a direct move may stray from its line


class Keyframes:
    def __init__(self, steps: Steps, least: int) -> None:
        hands, rows, is_direct, self._steps = hands_of(steps.robot), [], [], steps
        for start, end in zip(steps.starts, steps.ends, strict=True):
            state, action = ({name: x[start:end] for name, x in kind.items()} for kind in (steps.state, steps.action))
            path = positions(hands, state)
            found = find_keyframes(path, grip_flags(hands, action), steps.robot.fps or 1, least)
            rows.append(start + found)
            is_direct += [_is_straight(path[a : b + 1, 0]) for a, b in zip([0, *found], found, strict=False)]
        self._rows, self._is_direct = np.concatenate(rows), np.array(is_direct)

    def following(self, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:  # -> [B, count], bool [B]
        """The rows of the next keyframes, the last one repeated; and whether the way to the first is straight."""
        first, last = self._rows.searchsorted(rows), self._steps.ends[self._steps.episode_of(rows)] - 1
        places = (first[:, None] + np.arange(count)).clip(max=len(self._rows) - 1)
        return np.minimum(self._rows[places], last[:, None]), self._is_direct[first]


class Tracks:
    """A thing's points in each episode's first frame, carried along by its recorded pose."""

    def __init__(
        self, steps: Steps, thing: str, camera: str, count: int, find: Callable[[np.ndarray, View], np.ndarray]
    ) -> None:
        """`find` gives points in a picture. It is spared where the recording has the thing's box."""
        self._steps, points, motions, start = steps, [], [], np.zeros(1, int)
        with progress(f"Finding the {thing}", len(steps.episodes)) as report:
            for episode in steps.episodes:
                place, view, boxes = (
                    _place(episode, thing),
                    next(episode.views(camera, start)),
                    f"objects.boxes.{camera}",
                )
                poses = to_matrix(episode.column("objects.poses").reshape(len(episode), -1, 7)[:, place], "wxyz")
                motions.append((poses @ np.linalg.inv(poses[0])).astype(np.float32))
                found = np.zeros((0, 3))
                if boxes in episode.rows.numeric_columns():
                    box = episode.column(boxes)[0].reshape(-1, 4)[place]
                    found = standing_in(box * np.tile(view.depth.shape[::-1], 2), view)
                points.append(spread(found if len(found) else find(next(episode.frames(camera, start)), view), count))
                report(len(points))
        self._points, self._motions = np.stack(points), np.concatenate(motions)

    def at(self, rows: np.ndarray) -> np.ndarray:  # [B, K] -> [B, 1 + K, count, 3]: at the start, then at these rows
        first, motions = self._points[self._steps.episode_of(rows[:, :1])], self._motions[rows]
        return np.concatenate([first, first @ motions[..., :3, :3].mT + motions[..., None, :3, 3]], 1)


def thing_names(episode: Episode) -> list[str]:
    has_names = "objects.names" in episode.rows.columns()
    return [name.strip() for name in episode.column("objects.names")[0].split(",")] if has_names else []


def _place(episode: Episode, thing: str) -> int:
    """Without names, the poses are the thing's alone."""
    has_poses = "objects.poses" in episode.rows.numeric_columns() and episode.column("objects.poses").shape[1] % 7 == 0
    require(has_poses, "Point flow needs a column objects.poses of xyz and a wxyz quaternion. Or add --without flow.")
    names = thing_names(episode) or [thing]
    require(thing in names, f"Episode {episode.index} has no {thing!r} among its objects: {', '.join(names)}.")
    return names.index(thing)


def _is_straight(path: np.ndarray) -> bool:  # [T, 3]
    line, offsets = path[-1] - path[0], path - path[0]
    along = (offsets @ line / (line @ line + 1e-12)).clip(0, 1)
    return bool(np.linalg.norm(offsets - along[:, None] * line, axis=1).max() < STRAIGHT)
