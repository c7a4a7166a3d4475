"""The map that all robots share. Rows run along y, and columns along x."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from deft.errors import require
from deft.navigation.frames import Body, Frame
from deft.robot.cloud import world_points

CELL = 0.05
MAX_SIDE = 200.0
LOW, HIGH = 0.1, 1.5  # metres above the floor, between which a point is an obstacle
DROP, TILT = 0.08, 0.03  # metres below the floor that are a fall, and more for each metre away
MARGIN = 0.6  # around all that is known
# Evidence is counted in views: what one adds, and the limits. A view that shows the opposite takes one away.
SOLID, MOST_SOLID = 3, 12
SIGHTED, SURE, LEAST_SIGHTED, MOST_SIGHTED = 2, 7, -2, 14


def spread(mask: np.ndarray, cells: int) -> np.ndarray:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * cells + 1,) * 2)
    return cv2.dilate(mask.view(np.uint8), disc).view(bool)


class Patch(NamedTuple):
    """A rectangle of cells, counted from the world's origin."""

    low: np.ndarray  # x, y
    high: np.ndarray

    @staticmethod
    def around(points: np.ndarray, margin: float) -> "Patch":  # [N, 2]
        return Patch(((points.min(0) - margin) // CELL).astype(int), ((points.max(0) + margin) // CELL).astype(int) + 1)

    @property
    def shape(self) -> tuple[int, int]:
        return tuple(self.high - self.low)[::-1]

    def place(self, points: np.ndarray) -> np.ndarray:  # [..., 2] -> [..., 2] as column, row; middles are whole
        return points / CELL - self.low - 0.5

    def cells(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points outside get the nearest cell."""
        cells = np.rint(self.place(points)).astype(int).clip(0, self.high - self.low - 1)
        return cells[..., 1], cells[..., 0]

    def points(self, mask: np.ndarray) -> np.ndarray:  # -> [n, 2]
        return (np.argwhere(mask)[:, ::-1] + self.low + 0.5) * CELL

    def discs(self, points: Sequence[np.ndarray] | np.ndarray, radius: float) -> np.ndarray:  # -> bool [rows, columns]
        mask = np.zeros(self.shape, np.uint8)
        for point in points:
            cv2.circle(mask, np.rint(self.place(point)).astype(int).tolist(), round(radius / CELL), 1, -1)
        return mask.view(bool)

    def within(self, other: "Patch") -> tuple[slice, slice]:
        (left, bottom), (right, top) = self.low - other.low, self.high - other.low
        return slice(bottom, top), slice(left, right)


class SharedMap:
    def __init__(self, body: Body, side: float = 60) -> None:
        """Robots must stay in a square of this `side` around the origin."""
        require(2 <= side <= MAX_SIDE, f"A map's side is 2 to {MAX_SIDE:g} m, not {side}.")
        self._body, self._side, self._reach = body, side, 2 * body.range + MARGIN
        self.whole = Patch.around(np.zeros((1, 2)), side / 2 + self._reach + 1)
        self.forget()

    def forget(self) -> None:
        shape = self.whole.shape
        self.solid, self.explored = np.zeros(shape, np.int8), np.zeros(shape, bool)
        self.bumps = np.zeros(shape, bool)
        self.heights, self.colours = np.zeros(shape, np.float32), np.zeros((*shape, 3), np.uint8)
        self.things: dict[str, np.ndarray] = {}
        self._corners = np.zeros((0, 2))

    @property
    def known(self) -> Patch:
        return Patch.around(self._corners, MARGIN)

    def add(self, frame: Frame, teammates: Sequence[np.ndarray] = ()) -> None:
        """`frame` is a checked one. What it shows of robots at the `teammates`' places is left out."""
        body, here = self._body, frame.pose(self._body)[:2]
        require(
            np.abs(here).max() < self._side / 2,
            f"A robot is at {here.round(1)}, off a map that is {self._side:g} m wide. Give a larger side.",
        )
        points, camera = world_points(frame.view), frame.extrinsics[:3, 3]
        # Where a ray goes through the floor, as down a stair, an obstacle is put.
        is_drop = points[..., 2] < -DROP - TILT * frame.depth
        points[is_drop] = camera + (points[is_drop] - camera) * camera[2] / (camera[2] - points[is_drop][:, 2:])
        points[is_drop, 2] = 2 * LOW
        is_used = (frame.depth > 0) & (frame.depth < body.range) & (points[..., 2] > LOW) & (points[..., 2] < HIGH)
        is_used &= np.hypot(points[..., 0] - here[0], points[..., 1] - here[1]) < body.range
        for x, y in teammates:
            is_used &= np.hypot(points[..., 0] - x, points[..., 1] - y) > body.radius + CELL
        patch, points = Patch.around(here[None], body.range), points[is_used]
        near, cells, is_hit = patch.within(self.whole), patch.cells(points[:, :2]), np.zeros(patch.shape, bool)
        is_hit[cells] = True
        # Floor points lie far apart in the distance. So each cell is looked up in the picture instead.
        is_free = self._in_sight(frame, patch, LOW)[0] & ~is_hit
        self.solid[near] = (self.solid[near] + np.int8(SOLID) * is_hit - is_free).clip(0, MOST_SOLID)
        is_seen = is_hit | is_free | self._in_sight(frame, patch, 0.8 * frame.extrinsics[2, 3])[0]
        self.explored[near] |= is_seen | patch.discs([here], body.radius + 2 * CELL)
        heights, colours, is_floor = self.heights[near], self.colours[near], is_free & (self.solid[near] == 0)
        floor = cv2.remap(
            frame.picture, *self._in_sight(frame, patch, 0)[1], cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE
        )
        heights[is_floor], colours[is_floor] = 0, floor[is_floor]
        np.maximum.at(heights, cells, points[:, 2])
        is_top = points[:, 2] >= heights[cells]
        colours[cells[0][is_top], cells[1][is_top]] = frame.picture[is_used][is_top]
        for name, mask in frame.masks.items():
            if name not in self.things:
                self.things[name] = np.zeros_like(self.solid, shape=self.whole.shape)
            is_sighted = np.zeros(patch.shape, bool)
            is_sighted[cells[0][mask[is_used]], cells[1][mask[is_used]]] = True
            # Each view hits other cells of a far thing. So it speaks for their neighbours too.
            change = np.where(spread(is_sighted, 1), np.int8(SIGHTED), -(spread(is_hit, 2) | is_floor).astype(np.int8))
            evidence = self.things[name][near]
            evidence[:] = (evidence + change).clip(LEAST_SIGHTED * is_hit, MOST_SIGHTED)
        left, bottom, width, height = cv2.boundingRect(self.explored[near].view(np.uint8))
        ends = np.array([[left, bottom], [left + width, bottom + height]])
        corners = np.vstack([self._corners, (patch.low + ends) * CELL])
        self._corners = np.array([corners.min(0), corners.max(0)])

    def mark(self, layer: np.ndarray, point: np.ndarray, radius: float, value: int) -> None:
        patch = Patch.around(point[None], radius)
        layer[patch.within(self.whole)][patch.discs([point], radius)] = value

    def _in_sight(self, frame: Frame, patch: Patch, height: float) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """Whether the camera sees past the point at this height over each cell; and its column and row."""
        k, (*turn, origin) = frame.intrinsics, frame.extrinsics[:3].T.astype(np.float32)
        x, y = ((np.arange(patch.low[i], patch.high[i], dtype=np.float32) + 0.5) * CELL - origin[i] for i in (0, 1))
        right, down, ahead = (a * x + (b * y[:, None] + c * np.float32(height - origin[2])) for a, b, c in turn)
        far = ahead.clip(1e-3)
        columns, rows = [float(k[i, i]) * side / far + float(k[i, 2]) for i, side in enumerate((right, down))]
        measured = cv2.remap(frame.depth, columns, rows, cv2.INTER_NEAREST)
        return (ahead > 0) & (measured > ahead) & (x**2 + y[:, None] ** 2 < (self._body.range - 2 * CELL) ** 2), (
            columns,
            rows,
        )
