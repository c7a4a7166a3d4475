"""Two rooms with a door between them, and a bed in the second."""

import numpy as np

from deft.navigation import Frame
from deft.sim.homes.home import Home
from deft.sim.homes.layout import Layout, Piece, _walls

DOOR = np.array([4.0, 2.0])


def flat(*poses):
    rooms = np.array([[0, 0, 4, 4], [4, 0, 8.0, 5]])
    layout = Layout(rooms, _walls(rooms, DOOR[None]), [Piece("bed", np.array([6, 2.9, 7.5, 4.9]), 2, 1)])
    return Home(layout, np.array(poses, float), np.random.default_rng(0))


def frame_of(home, robot, things=(), width=160):
    picture, view = home.look(robot, width)
    return Frame(picture, *view, home.labels(view, things, 0, 0))
