"""One robot's way down a field of travel times."""

import math
from collections.abc import Sequence

import numpy as np

from deft.navigation.frames import Body, Motion, bearing, direction
from deft.navigation.terrain import FAR, SLACK, Field, Terrain

FRESH = 12  # steps for which a field is used again
CROWDED = 1.2  # metres to a teammate, within which it is not
GOOD_ENOUGH = 0.8  # of the best heading's gain, for which a turn is not worth its step
STUCK, ESCAPE = 20, 4  # steps without getting anywhere; and strides that it then takes to wherever there is room


class Pilot:
    def __init__(self, body: Body, pose: np.ndarray) -> None:
        self._body, self.pose, self._anchor = body, pose, pose[:2]
        self.goal: np.ndarray | None = None
        self.motion, self._idle, self._escaping = Motion(), 0, 0
        self._field: Field | None = None
        self._age = 0

    def arrive(self, pose: np.ndarray) -> np.ndarray | None:
        """Where it ran into something, if its last step took it nowhere."""
        has_bumped = np.linalg.norm((pose - self.pose)[:2]) < self.motion.forward / 4
        self.pose, self._idle, self._age = pose, self._idle + 1, self._age + 1
        if np.linalg.norm(pose[:2] - self._anchor) > 3 * self._body.stride:
            self._anchor, self._idle = pose[:2], 0
        return pose[:2] + (self._body.radius + self._body.stride / 2) * direction(pose[2]) if has_bumped else None

    def head_for(self, goal: np.ndarray | None) -> None:
        if goal is None or self.goal is None or np.linalg.norm(goal - self.goal) > self._body.stride:
            self.goal, self._field = goal, None

    def gives_up(self) -> bool:
        if is_stuck := self._idle > STUCK:
            self._idle, self._escaping = 0, ESCAPE
        return is_stuck

    def face(self, point: np.ndarray) -> Motion:
        angle = float(bearing(self.pose, point))
        return Motion(turn=math.copysign(self._body.turn, angle) * (abs(angle) > 0.6 * self._body.turn))

    def steer(self, terrain: Terrain, cells: np.ndarray | None, teammates: Sequence[np.ndarray]) -> Motion:
        """Toward `cells`, which are the goal's. `teammates` are where the others are and will be."""
        body, here, half = self._body, self.pose[:2], int(math.pi / self._body.turn + 1e-6)
        turns = np.arange(-half, half + 1)
        # Each heading's next two strides, in quarters.
        paths = here + direction(self.pose[2] + turns * body.turn)[:, None] * (
            np.arange(1, 9)[:, None] * body.stride / 4
        )
        room, own = (terrain.clearance[terrain.patch.index(x)] for x in (paths, here))
        is_clear = room >= min(body.radius + SLACK, own)
        for place in teammates:
            gaps, gap = np.linalg.norm(paths - place, axis=-1), float(np.linalg.norm(here - place))
            is_clear &= gaps >= min(2 * (body.radius + SLACK), gap)
            room = np.minimum(room, gaps - body.radius)
        is_clear, gains = np.logical_and.accumulate(is_clear, 1), np.zeros(0)
        if cells is not None and not self._escaping:
            if self._field and self._age < FRESH and all(np.linalg.norm(here - x) > CROWDED for x in teammates):
                gains = self._gains(self._field, paths, is_clear)
            if gains.max(initial=0) < GOOD_ENOUGH:
                self._field, self._age = terrain.field(cells, teammates), 0
                gains = self._gains(self._field, paths, is_clear)
        if gains.max(initial=0) <= 0:
            gains = np.where(is_clear[:, 3], room[:, 3:].mean(1).clip(max=1), -1)
            self._escaping = self._escaping or int(cells is not None)
        if gains[half] > max(0, GOOD_ENOUGH * gains.max()):
            self._escaping = max(0, self._escaping - 1)
            return Motion(body.stride)
        return Motion(turn=math.copysign(body.turn, turns[(gains - 1e-3 * abs(turns)).argmax()]))

    def _gains(self, field: Field, paths: np.ndarray, is_clear: np.ndarray) -> np.ndarray:
        """The time that each heading saves, as a share of a stride."""
        times = field.at(np.vstack([self.pose[:2], paths[:, 3], paths[:, 7]]))
        first, second = (times[0] - times[1:].reshape(2, -1)) / self._body.stride
        second = np.where(is_clear[:, 7] & (second > -FAR), second / 2, 0).clip(0)
        return np.where(is_clear[:, 3] & (times[0] < FAR), (first + second) / 2, -1)
