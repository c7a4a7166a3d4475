"""Robots in a home. MuJoCo gives their pictures and scans. They move by steps, unless something is in the way."""

from collections.abc import Iterable
from typing import Self

import cv2
import numpy as np

from deft.robot.cloud import world_points
from deft.robot.depth import View
from deft.sim.homes.furniture import KINDS, box
from deft.sim.homes.layout import CELL, RADIUS, Layout, distance, grown
from deft.sim.render import Renderer, import_mujoco
from deft.sim.skills.scene import geom, tag

CAMERA_HEIGHT, FIELD_OF_VIEW, RANGE = 0.88, 79, 5.0  # metres, degrees across, metres
CEILING = 2.5
RAYS, ELEVATIONS = 4000, (-0.3, 0.5)  # of the lidar, which sits at the camera
LEAST_SHARE = 0.001  # of a picture, below which a thing is not labelled


class Home:
    def __init__(self, layout: Layout, poses: np.ndarray, random: np.random.Generator) -> None:
        """A pose is x, y and the heading."""
        self.layout, self.poses, self._random, self._mujoco = layout, poses.copy(), random, import_mujoco("navigation")
        self._model = self._mujoco.MjModel.from_xml_string(_scene(layout, len(poses), random))
        self._data = self._mujoco.MjData(self._model)
        self._renderer, self._owners = Renderer(self._model, self._data), np.full(layout.cells.shape[:2], -1)
        self._heights = np.array([KINDS[piece.kind].height + 0.02 for piece in layout.pieces])
        for i, piece in enumerate(layout.pieces):
            left, bottom, right, top = (grown(piece.area, 0.005) / CELL).astype(int)
            self._owners[bottom : top + 1, left : right + 1] = i
        self._place()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._renderer.close()

    def move(self, robot: int, forward: float, turn: float) -> float:
        """Returns how far it went: all the way, or not at all."""
        pose, others = self.poses[robot], np.delete(self.poses[:, :2], robot, 0)
        path = pose[:2] + np.linspace(0.2, 1, 5)[:, None, None] * forward * [np.cos(pose[2]), np.sin(pose[2])]
        is_free = (distance(path, self.layout.solids) > RADIUS).all()
        if is_free := is_free and (np.linalg.norm(path - others, axis=-1) > 2 * RADIUS).all():
            pose[:2] = path[-1, 0]
        pose[2] += turn
        self._place()
        return forward * bool(is_free)

    def look(self, robot: int, width: int) -> tuple[np.ndarray, View]:
        """Depth stops at the camera's range."""
        picture, depth = self._renderer.draw_with_depth(f"{robot}", width * 3 // 4, width)
        calibration = self._renderer.calibration(f"{robot}", *depth.shape)
        return picture, View(np.where(depth > 0, depth, RANGE).clip(max=RANGE), *calibration)

    def labels(self, view: View, kinds: Iterable[str], miss: float, false_alarm: float) -> dict[str, np.ndarray]:
        """A stand-in for a detector. In each picture anew, it misses a thing, or takes another for it, by chance."""
        points = world_points(small := view.thinned(160))
        x, y = ((points[..., i] / CELL).astype(int).clip(0, self._owners.shape[1 - i] - 1) for i in (0, 1))
        owners, height = self._owners[y, x], points[..., 2]
        owners[(height < 0.03) | (height > self._heights[owners]) | (small.depth >= RANGE)] = -1
        is_seen = np.bincount(owners[owners >= 0], minlength=len(self._heights)) >= LEAST_SHARE * owners.size
        masks = {}
        for kind in kinds:
            chances = [1 - miss if piece.kind == kind else false_alarm for piece in self.layout.pieces]
            mask = np.append(is_seen & (self._random.random(len(chances)) < chances), False)[owners]
            masks[kind] = cv2.resize(mask.view(np.uint8), view.depth.shape[::-1], interpolation=cv2.INTER_NEAREST) > 0
        return masks

    def scan(self, robot: int) -> np.ndarray:  # -> [n, 3]: x forward and z up, from the floor under the robot
        """As a Livox's, its rays never repeat. Ranges have a centimetre of noise."""
        (x, y, heading), random = self.poses[robot], self._random
        around, up = random.uniform(-np.pi, np.pi, RAYS), random.uniform(*ELEVATIONS, RAYS)
        own, rays = (
            np.stack([np.cos(a) * np.cos(up), np.sin(a) * np.cos(up), np.sin(up)], 1)
            for a in (around, around + heading)
        )
        origin, hit = np.array([x, y, CAMERA_HEIGHT]), np.empty(1, np.int32)
        ranges = np.array([self._mujoco.mj_ray(self._model, self._data, origin, ray, None, 1, -1, hit) for ray in rays])
        return (own * random.normal(ranges, 0.01)[:, None] + [0, 0, CAMERA_HEIGHT])[ranges > 0]

    def _place(self) -> None:
        self._data.mocap_pos[:, :2], half = self.poses[:, :2], self.poses[:, 2] / 2
        self._data.mocap_quat[:, 0], self._data.mocap_quat[:, 3] = np.cos(half), np.sin(half)
        self._mujoco.mj_kinematics(self._model, self._data)
        self._mujoco.mj_camlight(self._model, self._data)


def _scene(layout: Layout, robots: int, random: np.random.Generator) -> str:
    parts = [tag("light", directional="true", dir=(0.35, 0.2, -1), diffuse=(0.4,) * 3, specular=(0,) * 3)]
    for room in layout.rooms:
        floor, paint = random.uniform(0.7, 1.2) * np.array([0.6, 0.5, 0.4]), random.uniform(0.75, 0.95, 3)
        own = layout.walls[distance((layout.walls[:, :2] + layout.walls[:, 2:]) / 2, room) == 0]
        parts += [
            box(room[::2], room[1::2], (-0.1, 0), floor),
            *(box(x[::2], x[1::2], (0, CEILING), paint) for x in own),
        ]
        parts.append(box(room[::2], room[1::2], (CEILING, CEILING + 0.1), (1, 1, 1)))
    for kind, area, turns, _ in layout.pieces:
        shapes = KINDS[kind].shapes(random.uniform(0.15, 0.8, 3))
        parts.append(tag("body", *shapes, pos=(*(area[:2] + area[2:]) / 2, 0), euler=(0, 0, 90 * turns)))
    fovy = 2 * np.degrees(np.arctan(0.75 * np.tan(np.radians(FIELD_OF_VIEW / 2))))
    for i in range(robots):
        camera = tag("camera", name=i, pos=(0, 0, CAMERA_HEIGHT), xyaxes=(0, -1, 0, 0, 0, 1), fovy=fovy)
        parts.append(
            tag("body", geom("cylinder", (RADIUS, 0.35), (0.2, 0.2, 0.25), (0, 0, 0.35)), camera, mocap="true")
        )
    light = tag("headlight", ambient=(0.45,) * 3, diffuse=(0.35,) * 3, specular=(0,) * 3)
    visual = tag("visual", light, tag("map", znear=0.005, zfar=3)) + tag("statistic", extent=10)
    return tag("mujoco", visual, tag("default", tag("geom", contype=0, conaffinity=0)), tag("worldbody", *parts))
