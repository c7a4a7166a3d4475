"""A floor plan, drawn at random. A rectangle is [left, bottom, right, top], in metres."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from deft.sim.homes.furniture import KINDS, ROOMS, TARGETS

SIDES = (12, 9), (16, 13)  # of a home, at the least and at the most
NARROWEST, WIDEST = 2.6, 5.6  # of a room
WALL, DOOR = 0.12, 0.9
LOOPS = 0.25  # the chance of a door that the home is connected without
CELL = 0.05
RADIUS = 0.18  # of a robot
REACH = 1.0  # from a thing, within which it counts as found


class Piece(NamedTuple):
    kind: str
    area: np.ndarray
    turns: int
    """Quarter turns, to the left."""
    room: int


@dataclass(frozen=True, eq=False)
class Layout:
    rooms: np.ndarray  # [N, 4]
    walls: np.ndarray  # [N, 4]
    pieces: list[Piece]

    @functools.cached_property
    def solids(self) -> np.ndarray:
        return np.array([*self.walls, *(piece.area for piece in self.pieces)])

    @functools.cached_property
    def cells(self) -> np.ndarray:  # [rows, columns, 2]: the middle of each
        return np.stack(np.meshgrid(*(np.arange(CELL / 2, side, CELL) for side in self.rooms[:, 2:].max(0))), -1)

    @functools.cached_property
    def passable(self) -> np.ndarray:
        """The cells of the largest part in which a robot can move."""
        is_free, (x, y) = np.ones(self.cells.shape[:2], bool), (self.cells[0, :, 0], self.cells[:, 0, 1])
        for area in self.solids:
            left, bottom, right, top = grown(area, RADIUS)
            near = slice(*y.searchsorted([bottom, top])), slice(*x.searchsorted([left, right]))
            is_free[near] &= distance(self.cells[near], area) > RADIUS
        parts = ndimage.label(is_free)[0]
        return parts == np.bincount(parts[is_free]).argmax()

    def is_by(self, kind: str, points: np.ndarray) -> np.ndarray:  # [..., 2] -> bool [...]
        """Within reach of such a thing, and in its room."""
        things = (piece for piece in self.pieces if piece.kind == kind)
        return np.any(
            [(distance(points, p.area) <= REACH) & (distance(points, self.rooms[p.room]) == 0) for p in things], 0
        )


def distance(points: np.ndarray, area: np.ndarray) -> np.ndarray:  # [..., 2], [..., 4] -> [...]
    return np.linalg.norm(np.maximum(area[..., :2] - points, points - area[..., 2:]).clip(0), axis=-1)


def grown(area: np.ndarray, by: float) -> np.ndarray:
    return area + np.array([-by, -by, by, by])


def draw_layout(random: np.random.Generator) -> Layout:
    """It holds every kind of target, where a robot can get to it."""
    while True:
        rooms = np.array(_divide(np.array([0, 0, *random.uniform(*SIDES)]), random))
        rooms = rooms[np.argsort(-(rooms[:, 2:] - rooms[:, :2]).prod(1))]
        others = random.choice(["bedroom", "study", "hall", "hall"], len(rooms))
        uses = ["living room", *random.permutation(["kitchen", "bedroom", *others][: len(rooms) - 2]), "bathroom"]
        doors = _doors(rooms, random)
        pieces = [piece for i, use in enumerate(uses) for piece in _furnish(i, rooms[i], use, doors, random)]
        layout = Layout(rooms, _walls(rooms, doors), pieces)
        if {piece.kind for piece in pieces} >= set(TARGETS):
            free = layout.cells[layout.passable][::10]
            if all(layout.is_by(kind, free).any() for kind in TARGETS):
                return layout


def _divide(area: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    axis = int((sides := area[2:] - area[:2]).argmax())
    if sides[axis] <= WIDEST:
        return [area]
    first, second = area.copy(), area.copy()
    first[axis + 2] = second[axis] = area[axis] + random.uniform(NARROWEST, sides[axis] - NARROWEST)
    return _divide(first, random) + _divide(second, random)


def _doors(rooms: np.ndarray, random: np.random.Generator) -> np.ndarray:  # -> [N, 2]: their middles
    doors, parts = [], np.arange(len(rooms))
    for a, b in random.permutation(list(itertools.combinations(range(len(rooms)), 2))):
        low, high = np.maximum(rooms[a, :2], rooms[b, :2]), np.minimum(rooms[a, 2:], rooms[b, 2:])
        margin = (DOOR / 2 + 0.2) * (high > low)
        shares_wall = (high >= low).all() and (high - low).max() > 2 * margin.max() > 0
        if shares_wall and (parts[a] != parts[b] or random.random() < LOOPS):
            doors.append(random.uniform(low + margin, high - margin))
            parts[parts == parts[a]] = parts[b]
    return np.array(doors)


def _walls(rooms: np.ndarray, doors: np.ndarray) -> np.ndarray:
    """Each room has its own half of a wall."""
    walls = []
    for room, axis, side in itertools.product(rooms, (0, 1), (0, 1)):
        at, start, end = room[1 - axis + 2 * side], room[axis], room[axis + 2]
        middles = sorted(door[axis] for door in doors if door[1 - axis] == at and start < door[axis] < end)
        ends = [start, *(middle + way * DOOR / 2 for middle in middles for way in (-1, 1)), end]
        across = sorted([at, at + (WALL / 2 if side == 0 else -WALL / 2)])
        for along in zip(ends[::2], ends[1::2], strict=True):
            walls.append(np.array([along, across] if axis == 0 else [across, along]).T.ravel())
    return np.array(walls)


def _furnish(number: int, room: np.ndarray, use: str, doors: np.ndarray, random: np.random.Generator) -> list[Piece]:
    """Tables and chairs stand anywhere, and the rest against a wall. What finds no place is left out."""
    pieces, inside = list[Piece](), grown(room, -WALL / 2 - 0.03)
    for name in ROOMS[use]:
        for _ in range(30):
            turns, kind = int(random.integers(4)), KINDS[name]
            half = np.roll([kind.width / 2, kind.depth / 2], turns)
            ends = np.array([inside[:2] + half, inside[2:] - half])
            middle, axis = random.uniform(*ends), 1 - turns % 2
            if name not in ("table", "chair"):
                middle[axis] = ends[int(turns in (1, 2)), axis]
            wide = grown(area := np.concatenate([middle - half, middle + half]), 0.15)
            overlaps = any((wide[:2] < p.area[2:]).all() and (p.area[:2] < wide[2:]).all() for p in pieces)
            if not overlaps and distance(doors, area).min() > DOOR:
                pieces.append(Piece(name, area, turns, number))
                break
    return pieces
