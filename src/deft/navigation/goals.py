"""Where it is worth going: the edges of what is explored, and places beside the target."""

from typing import NamedTuple

import cv2
import numpy as np

from deft.navigation.maps import CELL, SURE, Patch, SharedMap, spread
from deft.navigation.terrain import Terrain

LEAST_CELLS = 5  # of a frontier, or of a thing
LEAST_BEHIND = 0.15  # square metres
LONGEST = 2.5  # metres, past which a frontier is halved
REACH = 0.75  # metres from the target, at which a robot stops
WALL = 1.3  # metres: the target is never reached across anything higher


class Frontier(NamedTuple):
    points: np.ndarray  # [n, 2]
    goal: np.ndarray
    """The one of them nearest to their middle, which may itself lie in a wall."""
    behind: float
    """The unexplored area that it opens on, in square metres."""


class Sighting(NamedTuple):
    points: np.ndarray  # [n, 2]
    is_sure: bool
    beside: np.ndarray
    """The terrain's cells from which it is in reach."""


def find_frontiers(terrain: Terrain) -> list[Frontier]:
    unknown = terrain.is_roomy & ~terrain.explored
    _, parts, sizes, _ = cv2.connectedComponentsWithStats(unknown.view(np.uint8), connectivity=4)
    behind = cv2.dilate((sizes[:, cv2.CC_STAT_AREA] * CELL**2).astype(np.float32)[parts] * unknown, np.ones((3, 3)))
    is_edge = terrain.passable & terrain.explored & (behind > LEAST_BEHIND)
    count, edges = cv2.connectedComponents(is_edge.view(np.uint8))
    points, numbers, found = terrain.patch.points(is_edge), edges[is_edge], []
    pending = [points[numbers == number] for number in range(1, count)]
    while pending:
        own = pending.pop()
        if (sides := np.ptp(own, axis=0)).max() > LONGEST:
            pending += np.array_split(own[own[:, sides.argmax()].argsort()], 2)
        elif len(own) >= LEAST_CELLS:
            goal = own[np.linalg.norm(own - own.mean(0), axis=1).argmin()]
            found.append(Frontier(own, goal, float(behind[terrain.patch.cells(own)].max())))
    return found


def find_target(shared: SharedMap, terrain: Terrain, name: str) -> Sighting | None:
    """What it is sure of, if there is any; or else all that may be the target."""
    if name not in shared.things:
        return None
    evidence = shared.things[name][terrain.crop]
    is_sure = np.count_nonzero(evidence >= SURE) >= LEAST_CELLS
    if np.count_nonzero(cells := evidence >= (SURE if is_sure else 1)) < LEAST_CELLS:
        return None
    points = terrain.patch.points(cells)
    patch = Patch.around(points, REACH)
    near = Patch(np.maximum(patch.low, terrain.patch.low), np.minimum(patch.high, terrain.patch.high)).within(
        terrain.patch
    )
    is_open = terrain.explored[near] & ~spread(shared.heights[terrain.crop][near] > WALL, 1)
    reached, beside = cells[near], np.zeros_like(cells)
    for _ in range(round(1.4 * REACH / CELL)):
        reached = reached | (spread(reached, 1) & is_open)
    distances = cv2.distanceTransform((~cells[near]).view(np.uint8), cv2.DIST_L2, 5) * CELL
    beside[near] = reached & (distances <= REACH)
    return Sighting(points, bool(is_sure), beside & terrain.passable)
