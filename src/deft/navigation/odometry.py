"""Poses from lidar, through KISS-ICP. Scans are [n, 3] in the robot's own frame, with z up."""

import itertools
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from deft.errors import require
from deft.extras import import_extra

VOXEL, RANGE = 0.2, (0.4, 30.0)  # metres, for indoors
MATCHED, LEAST_OVERLAP = 0.15, 0.5  # a point this near to the other scan has a match, and this share must have one


def planar(x: float, y: float, heading: float) -> np.ndarray:  # -> [4, 4]
    pose = np.eye(4)
    pose[:2] = [np.cos(heading), -np.sin(heading), 0, x], [np.sin(heading), np.cos(heading), 0, y]
    return pose


class LidarOdometry:
    def __init__(self) -> None:
        self._icp = _kiss_icp()

    def locate(self, scan: np.ndarray, guess: np.ndarray | None = None) -> np.ndarray:  # -> [4, 4]
        """The pose from the first scan's. Without a `guess` at the move since the last, it is taken to be as before."""
        if guess is not None:
            self._icp.last_delta = guess
        self._icp.register_frame(_usable(scan), np.zeros(0))
        return self._icp.last_pose


def align(scan: np.ndarray, reference: np.ndarray) -> np.ndarray:  # -> [4, 4]
    """A robot's pose in another's frame, from a scan of each. They stand within 2 m, facing about the same way."""
    icp, (scan, reference) = _kiss_icp(), map(_usable, (scan, reference))
    icp.local_map.add_points(reference)
    points = icp.voxelize(scan)[0]
    walls, tree = _upright(points, scan), KDTree(_upright(reference[:: len(reference) // 10_000 + 1], reference)[:, :2])

    def gaps(poses: np.ndarray, some: np.ndarray) -> np.ndarray:
        moved = some @ poses[..., :2, :3].mT + poses[..., None, :2, 3]
        return tree.query(moved, distance_upper_bound=2 * VOXEL)[0].clip(max=2 * VOXEL)

    # ICP finds only what is near its guess.
    shifts, turns = np.arange(-2, 2.01, VOXEL), np.radians(np.arange(-30, 31, 5))
    guesses = np.array([planar(x, y, turn) for x, y, turn in itertools.product(shifts, shifts, turns)])
    best = guesses[gaps(guesses, walls[:: len(walls) // 100 + 1]).sum(1).argmin()]
    for reach in (2 * VOXEL, MATCHED):
        best = icp.registration.align_points_to_map(points, icp.local_map, best, reach, reach / 3)
    back = KDTree(walls @ best[:2, :3].T + best[:2, 3]).query(tree.data)[0]
    overlap = min(np.count_nonzero(x < MATCHED) / max(len(x), 1) for x in (gaps(best, walls), back))
    require(overlap >= LEAST_OVERLAP, f"Only {overlap:.0%} of two robots' first scans match. Start them side by side.")
    return best


def _upright(points: np.ndarray, scan: np.ndarray) -> np.ndarray:
    """Those on walls and the like. Floors and ceilings match under any shift."""
    around = scan[KDTree(scan).query(points, 12)[1]]
    normals = np.linalg.svd(around - around.mean(1, keepdims=True), full_matrices=False)[2][:, 2]
    return points[abs(normals[:, 2]) < 0.3]


def _usable(scan: np.ndarray) -> np.ndarray:
    ranges = np.linalg.norm(scan, axis=1)
    scan = scan[(ranges > RANGE[0]) & (ranges < RANGE[1])].astype(float)
    require(len(scan) >= 100, f"A scan has {len(scan)} points from {RANGE[0]} to {RANGE[1]} m. Is it in metres?")
    return scan


def _kiss_icp() -> Any:
    config = import_extra("kiss_icp.config", "navigation").KISSConfig(
        data={"max_range": RANGE[1], "deskew": False},
        mapping={"voxel_size": VOXEL},
        adaptive_threshold={"fixed_threshold": 0.15},
    )
    return import_extra("kiss_icp.kiss_icp", "navigation").KissICP(config)
