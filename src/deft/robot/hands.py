"""A robot as 3D policies see it: hands that go to poses, each with a gripper."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deft.errors import require
from deft.robot.poses import to_matrix, to_vector
from deft.robot.robot import ActionGroup, Robot
from deft.robot.scaling import Signals

STILL = 0.02  # metres a second
APART = 0.02  # metres; a stop nearer than this to the last keyframe is the same pause
PAUSE = 10  # frames between two stops


class Hand(NamedTuple):
    pose: ActionGroup
    state: str
    grip: str

    def matrix(self, pose: np.ndarray) -> np.ndarray:  # [..., d] -> [..., 4, 4]
        """A hand that cannot turn has no rotation."""
        whole = pose if self.pose.rotation else np.concatenate([pose, 0 * pose], -1)
        return to_matrix(whole, self.pose.rotation or "rotvec")

    def vector(self, matrix: np.ndarray) -> np.ndarray:
        return (to_vector(matrix, self.pose.rotation) if self.pose.rotation else matrix[..., :3, 3]).astype(np.float32)


def hands_of(robot: Robot) -> list[Hand]:
    """Poses and grippers pair up in their order."""
    poses = [g for g in robot.action if g.rotation or [label[-1:].lower() for label in g.labels] == [*"xyz"]]
    grips, states = [g for g in robot.action if g not in poses], list(map(robot.position_of, poses))
    require(
        poses and all(states) and len(grips) == len(poses) and all(g.width == 1 and not g.delta for g in grips),
        "A 3D policy moves hands. For each it needs a target pose (a group with a `rotation`, or labelled x, y, z), a "
        f"state of that name, and a gripper of one number. A robot file can say so. This is what it has:\n{robot}",
    )
    return [Hand(pose, state or "", grip.name) for pose, state, grip in zip(poses, states, grips, strict=True)]


def positions(hands: Sequence[Hand], state: Signals) -> np.ndarray:  # -> [..., hands, 3]
    return np.stack([state[hand.state][..., :3] for hand in hands], -2)


def grip_flags(hands: Sequence[Hand], action: Signals) -> np.ndarray:  # [T, d] each -> bool [T, hands]
    """Whether each command is in the upper half of its range."""
    grips = np.concatenate([action[hand.grip] for hand in hands], 1)
    return grips > (grips.min(0) + grips.max(0)) / 2


def find_keyframes(path: np.ndarray, flags: np.ndarray, fps: float, least: int = 0) -> np.ndarray:
    """The steps of a path [T, hands, 3] at which a gripper changes, all hands stop, or it ends.

    Evenly spread ones make up the `least` number.
    """
    changes = np.append(False, (flags[1:] != flags[:-1]).any(1))
    is_still = np.append(False, np.abs(np.diff(path, axis=0)).max((1, 2)) * fps < STILL)
    found, stopped = [0], -PAUSE - 1
    for t in range(1, len(path)):
        is_new = t - stopped > PAUSE and np.abs(path[t] - path[found[-1]]).max() > APART
        if is_still[t] and is_new and not changes[t - 1 : t + 2].any():
            stopped = t
        if changes[t] or stopped == t:
            found.append(t)
    last = len(path) - 1
    found = [t for t in found[1:] if t < last - 1] + [last]
    others = np.setdiff1d(np.arange(1, last), found)
    count = min(max(least - len(found), 0), len(others))
    return np.union1d(found, others[((np.arange(count) + 0.5) * len(others) / max(count, 1)).astype(int)]).astype(int)
