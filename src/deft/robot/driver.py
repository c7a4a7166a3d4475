"""Taking a hand to a keypose as the demonstrations did: at their speed, and at their height over the table."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy  # its parts load on first use, and every policy imports this file

from deft.errors import require
from deft.robot.hands import Hand, grip_flags
from deft.robot.robot import Robot
from deft.robot.scaling import Signals

ABOVE = 0.015  # metres across, within which a hand goes straight to its goal
ARRIVED = 0.01
TURN_RATE = 1.0  # radians a second
SETTLING = 0.1  # seconds between arriving and gripping


@dataclass(frozen=True)
class Driver:
    """It keeps nothing between plans and knows of no obstacles. The world's z is up."""

    speed: float
    """Metres a second."""
    clearance: float
    """The height at which a hand travels."""
    sensor: tuple[str, int]
    """The state group and number that show the gripper."""
    levels: tuple[float, float]
    """What that reads after a low command, and after a high one."""

    @staticmethod
    def fit(robot: Robot, hand: Hand, episodes: Iterable[tuple[Signals, Signals]]) -> "Driver":
        """From each episode's states and actions."""
        sensors = [(g.name, i) for g in robot.state if g.name != hand.state for i in range(g.width)]
        require(sensors, f"{robot.name!r} has no state that shows whether its gripper is open.")
        parts = [
            (
                np.diff(state[hand.state][:, :3], axis=0),
                state[hand.state][1:, 2],
                np.stack([state[name][1:, i] for name, i in sensors], 1),
                grip_flags([hand], action)[:-1, 0],
            )
            for state, action in episodes
        ]
        moves, heights, readings, flags = map(np.concatenate, zip(*parts, strict=True))
        across, lengths = np.linalg.norm(moves[:, :2], axis=1), np.linalg.norm(moves, axis=1)
        require(across.any(), "The hand never moves across the table in these demonstrations.")
        levels = np.array([readings[flags == flag].mean(0) if flag in flags else readings.mean(0) for flag in (0, 1)])
        best = int((np.abs(levels[1] - levels[0]) / (readings.std(0) + 1e-9)).argmax())
        speed, height = (
            float(np.quantile(x, 0.5, weights=weights, method="inverted_cdf"))
            for x, weights in ((lengths, lengths), (heights, across))
        )
        return Driver(speed * (robot.fps or 1), height, sensors[best], tuple(levels[:, best].tolist()))

    def drive(
        self, hand: Hand, state: Signals, goal: np.ndarray, flag: bool, is_direct: bool, steps: int, fps: float
    ) -> tuple[np.ndarray, np.ndarray]:  # -> [steps, 4, 4], bool [steps]
        """Poses on the way to `goal` [4, 4], and the gripper's flag, which changes only once the hand is there."""
        start = hand.matrix(state[hand.state])
        here, there, height = start[:3, 3], goal[:3, 3], max(self.clearance, goal[2, 3])
        is_straight = is_direct or np.linalg.norm((there - here)[:2]) < ABOVE
        over = [] if is_straight else [(*here[:2], max(here[2], height)), (*there[:2], height)]
        corners = np.array([here, *over, there])
        # Each leg takes whole steps, or the hand would cut the corners.
        ends = np.cumsum([0, *np.ceil(np.linalg.norm(np.diff(corners, axis=0), axis=1) * fps / self.speed - 0.1)])
        turn = scipy.spatial.transform.Rotation.from_matrix(start[:3, :3].T @ goal[:3, :3]).as_rotvec()
        turning, times = np.linalg.norm(turn) * fps / TURN_RATE, np.arange(1, steps + 1)
        arrival = max(ends[-1], turning, 1)
        poses, share = np.tile(np.eye(4), (steps, 1, 1)), (times / arrival).clip(max=1)
        poses[:, :3, 3] = np.stack([np.interp(share * max(ends[-1], 1), ends, axis) for axis in corners.T], 1)
        poses[:, :3, :3] = (
            start[:3, :3] @ scipy.spatial.transform.Rotation.from_rotvec(share[:, None] * turn).as_matrix()
        )
        has_arrived = np.linalg.norm(there - here) < ARRIVED and turning <= 1
        now = bool(np.abs(state[self.sensor[0]][self.sensor[1]] - self.levels).argmin())
        return poses, np.where(has_arrived | (times > arrival + SETTLING * fps), flag, now)
