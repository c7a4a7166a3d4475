import numpy as np
import pytest

from deft.data.writer import Recording, write_dataset
from deft.robot.robot import ActionGroup, Camera, Group, Robot

CAMERAS = (Camera("top", (48, 64)), Camera("wrist", (16, 16)))
ROBOT = Robot("r", CAMERAS, (Group("x", 1),), (ActionGroup("x", 1),), fps=29.97)
LENGTH = 10


def recording(episode):
    """A red block slides over a grey table, below a blue wall."""
    top, x = np.full((LENGTH, 48, 64, 3), 120, np.uint8), 4 * np.arange(LENGTH)[:, None] + episode
    top[:, :12] = 40, 60, 200
    for frame, left in zip(top, x[:, 0], strict=True):
        frame[24:36, left : left + 12] = 220, 20, 20
    wrist = np.broadcast_to(np.uint8(20 * np.arange(LENGTH))[:, None, None, None], (LENGTH, 16, 16, 3))
    columns = {"subtask": np.array(["slide"] * LENGTH)}
    return Recording("push <b>it</b>", {"top": top, "wrist": wrist}, {"x": x}, {"x": x + 4}, columns=columns)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    write_dataset(folder := tmp_path_factory.mktemp("synth") / "data", ROBOT, map(recording, range(2)))
    return folder
