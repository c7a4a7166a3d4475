"""The known part of the map at one step, and travel times over it by fast marching."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from deft.extras import import_extra
from deft.navigation.frames import Body
from deft.navigation.maps import CELL, Patch, SharedMap, spread

FAR = 1e4  # the time to where there is no way
SLACK = 0.04  # metres that a robot keeps from the middle of an obstacle's cell
ROOMY = 0.2  # metres more, from which on it goes at full speed
SLOWEST, IN_A_CROWD = 0.4, 0.15


def travel_times(goal: np.ndarray, passable: np.ndarray, speed: np.ndarray | float = 1.0) -> np.ndarray:
    """From each cell to the nearest of `goal`, in metres at full speed."""
    if not (goal & passable).any():
        return np.full(goal.shape, FAR)
    level, speeds = np.ma.MaskedArray(1.0 - goal, ~passable), np.full(goal.shape, speed, float)
    return np.ma.filled(import_extra("skfmm", "navigation").travel_time(level, speeds, CELL, order=1), FAR)


class Field(NamedTuple):
    patch: Patch
    times: np.ndarray

    def at(self, points: np.ndarray) -> np.ndarray:  # [..., 2] -> [...]
        """Between the cells around each point that have a way."""
        places = self.patch.place(points)
        corners = np.floor(places)[..., None, :] + [[0, 0], [0, 1], [1, 0], [1, 1]]
        times = self.times[self.patch.cells((corners + self.patch.low + 0.5) * CELL)]
        weights = (1 - abs(corners - places[..., None, :])).prod(-1) * (times < FAR)
        return np.where(weights.sum(-1) > 0.2, (times * weights).sum(-1) / weights.sum(-1).clip(0.2), FAR)


class Terrain:
    def __init__(self, shared: SharedMap, body: Body, robots: Sequence[np.ndarray], slack: float = SLACK) -> None:
        self.patch, self._body, self.slack = shared.known, body, slack
        self.crop = crop = self.patch.within(shared.whole)
        is_free = ((shared.solid[crop] == 0) & ~shared.bumps[crop]).view(np.uint8)
        self.clearance = cv2.distanceTransform(is_free, cv2.DIST_L2, 5) * np.float32(CELL)
        self.explored = ~spread(~spread(shared.explored[crop], 2), 2)
        self.is_roomy = self.clearance > body.radius + slack
        # A robot that has come too near to something must be able to leave.
        is_own = self.patch.discs(robots, body.radius) & (self.clearance > 1.5 * CELL)
        self.passable = (self.is_roomy & self.explored) | is_own
        self._speed = (SLOWEST + (1 - SLOWEST) * (self.clearance - body.radius - SLACK) / ROOMY).clip(IN_A_CROWD, 1)

    def field(self, goal: np.ndarray, teammates: Sequence[np.ndarray] = ()) -> Field:
        """Ways bend around `teammates`, but go through if there is no other: they will move."""
        speed = np.where(self.patch.discs(teammates, 2 * self._body.radius + 2 * SLACK), IN_A_CROWD, self._speed)
        return Field(self.patch, travel_times(goal, self.passable, speed))
