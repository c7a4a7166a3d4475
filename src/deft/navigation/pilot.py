"""One robot's way down a field of travel times."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from deft.navigation.frames import Body, Motion, bearing, direction
from deft.navigation.terrain import FAR, SLACK, Field, Terrain

FRESH = 12  # steps for which a field is used again
CROWDED = 1.2  # metres to a teammate, within which it is not
GOOD_ENOUGH = 0.8  # of the best heading's gain, for which a turn is not worth its step
TOO_LITTLE = 0.4  # a gain so small that the way needs a search
DEPTH, BEAM = 5, 300
STUCK, ESCAPE = 20, 4  # steps without getting anywhere; and strides that it then takes to wherever there is room


class Pilot:
    def __init__(self, body: Body, pose: np.ndarray) -> None:
        self._body, self.pose, self._anchor = body, pose, pose[:2]
        self.goal: np.ndarray | None = None
        self.motion, self._idle, self._escaping = Motion(), 0, 0
        self._field: Field | None = None
        self._age, self._detour = 0, list[float]()

    def arrive(self, pose: np.ndarray) -> np.ndarray | None:
        """Where it ran into something, if its last step took it nowhere."""
        has_bumped = np.linalg.norm((pose - self.pose)[:2]) < self.motion.forward / 4
        self.pose, self._idle, self._age = pose, self._idle + 1, self._age + 1
        if np.linalg.norm(pose[:2] - self._anchor) > 3 * self._body.stride:
            self._anchor, self._idle = pose[:2], 0
        return pose[:2] + (self._body.radius + self._body.stride / 2) * direction(pose[2]) if has_bumped else None

    def head_for(self, goal: np.ndarray | None) -> None:
        if goal is None or self.goal is None or np.linalg.norm(goal - self.goal) > self._body.stride:
            self.goal, self._field, self._detour = goal, None, []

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
        turns, quarters = np.arange(-half, half + 1), np.arange(1, 9)[:, None] * body.stride / 4
        headings = self.pose[2] + turns * body.turn
        paths = here + direction(headings)[:, None] * quarters  # each heading's next two strides
        least = min(terrain.slack, float(self._room(terrain, teammates, here)))
        room, gains = self._room(terrain, teammates, paths), np.zeros(0)
        is_clear = np.logical_and.accumulate(room >= least, 1)
        if cells is not None and not self._escaping and not self._detour:
            if self._field and self._age < FRESH and all(np.linalg.norm(here - x) > CROWDED for x in teammates):
                gains = self._gains(self._field, paths, is_clear)
            if not self._field or gains.max(initial=0) < GOOD_ENOUGH:
                self._field, self._age = terrain.field(cells, teammates), 0
                gains = self._gains(self._field, paths, is_clear)
            if gains.max() < TOO_LITTLE:
                self._detour = self._search(self._field, headings, lambda x: self._room(terrain, teammates, x) >= least)
        if self._detour:
            gains = 1.0 * (np.cos(headings - self._detour[0]) > np.cos(body.turn / 2)) * is_clear[:, 3]
            self._detour = self._detour if gains.any() else []
        if gains.max(initial=0) <= 0:
            gains = np.where(is_clear[:, 3], body.radius + room[:, 3:].mean(1).clip(max=1), -1)
            self._escaping = self._escaping or int(cells is not None)
        if gains[half] > max(0, GOOD_ENOUGH * gains.max()):
            self._escaping, self._detour = max(0, self._escaping - 1), self._detour[1:]
            return Motion(body.stride)
        return Motion(turn=math.copysign(body.turn, turns[(gains - 1e-3 * abs(turns)).argmax()]))

    def _room(self, terrain: Terrain, teammates: Sequence[np.ndarray], points: np.ndarray) -> np.ndarray:
        """What would be left around the robot at each point."""
        gaps = [np.linalg.norm(points - place, axis=-1) - self._body.radius for place in teammates]
        return np.min([terrain.clearance[terrain.patch.cells(points)], *gaps], 0) - self._body.radius

    def _search(self, field: Field, headings: np.ndarray, is_clear: Callable[[np.ndarray], np.ndarray]) -> list[float]:
        """Whole strides may fit through a gap only from further back. This is the first few that get two nearer."""
        strides = direction(headings)[:, None] * np.arange(1, 5)[:, None] * self._body.stride / 4
        places, ways, now = self.pose[None, :2], np.zeros((1, 0)), float(field.at(self.pose[:2]))
        for _ in range(DEPTH):
            starts, taken = np.nonzero(is_clear(paths := places[:, None, None] + strides).all(2))
            places, ways = paths[starts, taken, -1], np.column_stack([ways[starts], headings[taken]])
            distinct = np.unique(np.rint(places / SLACK) @ [1, 1j], return_index=True)[1]
            best = distinct[field.at(places[distinct]).argsort()[:BEAM]]
            places, ways = places[best], ways[best]
            if len(best) and field.at(places[0]) < now - 2 * self._body.stride:
                return ways[0].tolist()
        return []

    def _gains(self, field: Field, paths: np.ndarray, is_clear: np.ndarray) -> np.ndarray:
        """The time that each heading saves, as a share of a stride."""
        times = field.at(np.vstack([self.pose[:2], paths[:, 3], paths[:, 7]]))
        first, second = (times[0] - times[1:].reshape(2, -1)) / self._body.stride
        second = np.where(is_clear[:, 7] & (second > -FAR), second / 2, 0).clip(0)
        return np.where(is_clear[:, 3] & (times[0] < FAR), (first + second) / 2, -1)
