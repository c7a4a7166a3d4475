"""A live search. Replace `Rover` with your own robots: python examples/live_search.py chair"""

import sys

import numpy as np

from deft.navigation import Frame, Team, find_masks
from deft.sim.homes.home import Home
from deft.sim.homes.layout import draw_layout


class Rover:
    """A simulated one. A real one reads its camera and odometry in `sense`, and `move` waits until it has moved."""

    def __init__(self, home: Home, number: int) -> None:
        self.home, self.number = home, number

    def sense(self, target: str) -> Frame:
        picture, (depth, intrinsics, extrinsics) = self.home.look(self.number, 640)
        return Frame(picture, depth, intrinsics, extrinsics, find_masks(picture, [target]))

    def move(self, forward: float, turn: float) -> None:
        self.home.move(self.number, forward, turn)


def search(target: str, rovers: dict[str, Rover], steps: int = 500) -> str | None:
    team = Team(target)
    for _ in range(steps):
        for name, motion in team.step({name: rover.sense(target) for name, rover in rovers.items()}).items():
            if motion.has_found:
                return name
            rovers[name].move(motion.forward, motion.turn)
    return None


if __name__ == "__main__":
    layout = draw_layout(random := np.random.default_rng(0))
    starts = np.column_stack([random.choice(layout.cells[layout.passable], 2), [0, 0]])
    with Home(layout, starts, random) as home:
        print("Found by", search(sys.argv[1], {"left": Rover(home, 0), "right": Rover(home, 1)}))
