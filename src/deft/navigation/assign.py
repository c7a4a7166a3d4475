"""Giving each robot a frontier by geometry alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deft.navigation.goals import Frontier
from deft.navigation.terrain import FAR

# A frontier's worth, in metres that a robot would go for it.
BY_AREA, MOST_AREA = 1.0, 4.0
BY_LENGTH, MOST_CELLS = 0.03, 40
TAKEN, APART = 8.0, 5.0  # what a teammate's goal takes from it, and how far that reaches


class Assignment(NamedTuple):
    step: int
    robot: str
    goal: tuple[float, float]
    reason: str


def nearest(frontiers: Sequence[Frontier], costs: np.ndarray, taken: Sequence[np.ndarray]) -> dict[int, int]:
    """`costs` are [robots, frontiers]. A robot that can reach none gets none."""
    return {robot: int(row.argmin()) for robot, row in enumerate(costs) if row.min() < FAR / 2}


def cost_utility(frontiers: Sequence[Frontier], costs: np.ndarray, taken: Sequence[np.ndarray]) -> dict[int, int]:
    """The best pair first. Each goal, like those already `taken`, makes the frontiers around it worth less."""
    goals, chosen = np.array([frontier.goal for frontier in frontiers]), dict[int, int]()
    worth = [BY_AREA * min(f.behind, MOST_AREA) + BY_LENGTH * min(len(f.points), MOST_CELLS) for f in frontiers]

    def loss(goal: np.ndarray) -> np.ndarray:
        return TAKEN * (1 - np.linalg.norm(goals - goal, axis=1) / APART).clip(0)

    gains = worth - costs - sum(map(loss, taken))
    while gains.max() > -FAR / 2:
        robot, frontier = divmod(int(gains.argmax()), len(frontiers))
        chosen[robot], gains[robot] = frontier, -FAR
        gains -= loss(goals[frontier])
    return chosen


RULES = {"cost-utility": cost_utility, "nearest": nearest}
