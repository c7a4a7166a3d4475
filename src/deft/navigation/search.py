"""One search in a generated home. The team is given only what its robots sense."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from deft.assist.chat import Chat
from deft.navigation.adviser import Tally
from deft.navigation.assign import Assignment
from deft.navigation.drawing import draw_scene
from deft.navigation.finder import find_masks
from deft.navigation.frames import Frame, Motion
from deft.navigation.odometry import LidarOdometry, align, planar
from deft.navigation.settings import Settings
from deft.navigation.team import Team
from deft.navigation.terrain import FAR, travel_times
from deft.sim.homes.furniture import TARGETS
from deft.sim.homes.home import Home
from deft.sim.homes.layout import CELL, distance, draw_layout

NEAREST_START = 2.0  # metres to go
APART = 0.7  # metres between robots at the start


@dataclass
class Outcome:
    target: str
    succeeded: bool = False
    spl: float = 0
    """The shortest way as a share of the one taken, by the robot that stopped. 0 for a failure."""
    steps: int = 0
    bumps: int = 0
    pose_error: float = 0
    """The largest at the end, in metres."""
    step_ms: list[float] = field(default_factory=list)
    """Mapping and planning, for one robot."""
    advice: Tally | None = None
    assignments: list[Assignment] = field(default_factory=list)


class Search:
    def __init__(self, settings: Settings, number: int, chat: Chat | None) -> None:
        """A home and its first robots' starts are the same for a team of any size."""
        self._settings, self._random = settings, (random := np.random.default_rng([settings.seed, number]))
        self.outcome = Outcome(target := settings.target or TARGETS[number % len(TARGETS)])
        self._layout = layout = draw_layout(random)
        self._shortest = travel_times(layout.is_by(target, layout.cells), layout.passable)
        free = layout.cells[(self._shortest > NEAREST_START) & (self._shortest < FAR)]
        free = free[random.permutation(len(free))[:3000]]
        free = free[distance(free[:, None], layout.solids).min(1) > 0.35]
        room, places = layout.rooms[distance(free[0], layout.rooms).argmin()], list[np.ndarray]()
        for place in free[np.argsort(np.linalg.norm(free - free[0], axis=1) + 10 * (distance(free, room) > 0))]:
            if len(places) < settings.robots and all(np.linalg.norm(place - other) > APART for other in places):
                places.append(place)
        self._starts = np.column_stack([places, np.full(len(places), random.uniform(-np.pi, np.pi))])
        self.team = Team(target, settings.assigner, chat)

    def run(self, is_filmed: bool) -> Iterator[np.ndarray]:
        """Yields a video's frames, if it is filmed. `outcome` is complete at the end."""
        settings, team, outcome = self._settings, self.team, self.outcome
        travelled = np.zeros(settings.robots)
        with Home(self._layout, self._starts, self._random) as home:
            poses = Poses(home, settings, self._random)
            for step in range(settings.steps):
                began, first = time.perf_counter(), int(settings.drop_out is not None and step >= settings.drop_out)
                frames = {i: self._sense(home, i, poses) for i in range(first, settings.robots)}
                planning = time.thread_time()
                motions = team.step({f"R{i}": frame for i, frame in frames.items()})
                outcome.step_ms.append(round(1000 * (time.thread_time() - planning) / len(frames), 2))
                outcome.steps = step + 1
                finder = next((i for i in frames if motions[f"R{i}"].has_found), None)
                if finder is not None:
                    outcome.succeeded = bool(self._layout.is_by(outcome.target, home.poses[finder, :2]))
                    shortest = self._shortest[*(self._starts[finder, 1::-1] / CELL).astype(int)]
                    outcome.spl = float(outcome.succeeded * shortest / max(shortest, travelled[finder]))
                if is_filmed:
                    yield from [self._scene(frames, finder)] * (1 if finder is None else 10)
                if finder is not None:
                    break
                for i in frames:
                    went = home.move(i, (motion := motions[f"R{i}"]).forward, motion.turn)
                    travelled[i] += went
                    outcome.bumps += went < motion.forward
                    poses.advance(i, replace(motion, forward=went))
                if team.adviser:
                    team.adviser.wait(max(0, began + settings.step_seconds - time.perf_counter()))
            outcome.pose_error = poses.error()
        if team.adviser:
            team.adviser.wait()  # or it would slow the next search
        outcome.assignments, outcome.advice = list(team.assignments), team.adviser.tally if team.adviser else None

    def _sense(self, home: Home, robot: int, poses: "Poses") -> Frame:
        settings, names, (picture, view) = self._settings, [self.outcome.target], home.look(robot, self._settings.width)
        if settings.detector:
            masks = find_masks(picture, names, settings.detector, settings.segmenter)
        else:
            masks = home.labels(view, names, settings.miss, settings.false_alarm)
        mount = np.linalg.inv(planar(*home.poses[robot])) @ view.extrinsics
        return Frame(picture, view.depth, view.intrinsics, poses.believed[robot] @ mount, masks)

    def _scene(self, frames: dict[int, Frame], finder: int | None) -> np.ndarray:
        outcome, robots = self.outcome, range(self._settings.robots)
        ending = "" if finder is None else f": R{finder} stops {'by it' if outcome.succeeded else 'in the wrong place'}"
        reasons = {each.robot: f"since step {each.step}, {each.reason}" for each in self.team.assignments}
        lines = [f"R{i}: {reasons.get(f'R{i}', '') if i in frames else 'dropped out'}" for i in robots]
        cameras = [_tinted(frames[i]) if i in frames else None for i in robots]
        return draw_scene(
            self.team.picture(), cameras, [f"Step {outcome.steps}, looking for a {outcome.target}{ending}", *lines]
        )


class Poses:
    """Where the robots believe they are, from the first one's start."""

    def __init__(self, home: Home, settings: Settings, random: np.random.Generator) -> None:
        self._home, self._drift, self._random = home, settings.drift, random
        self._origin, self._lidars = np.linalg.inv(planar(*home.poses[0])), list[LidarOdometry]()
        self.believed = [self._origin @ planar(*pose) for pose in home.poses]
        if settings.lidar:
            scans = [home.scan(i) for i in range(len(home.poses))]
            self._starts = [np.eye(4), *(align(scan, scans[0]) for scan in scans[1:])]
            self._lidars = [LidarOdometry() for _ in scans]
            self.believed = [
                _level(a @ lidar.locate(x)) for a, lidar, x in zip(self._starts, self._lidars, scans, strict=True)
            ]

    def advance(self, robot: int, made: Motion) -> None:
        noise = self._random.normal(0, self._drift, 3) * (0.25, 0.25, np.pi / 6) * bool(made.forward or made.turn)
        move = planar(*(noise + np.array([made.forward, 0, made.turn])))
        if self._lidars:
            self.believed[robot] = _level(
                self._starts[robot] @ self._lidars[robot].locate(self._home.scan(robot), move)
            )
        else:
            self.believed[robot] = self.believed[robot] @ move

    def error(self) -> float:
        pairs = zip(self.believed, self._home.poses, strict=True)
        return max(float(np.linalg.norm((believed - self._origin @ planar(*true))[:2, 3])) for believed, true in pairs)


def _level(pose: np.ndarray) -> np.ndarray:
    return planar(pose[0, 3], pose[1, 3], np.arctan2(pose[1, 0], pose[0, 0]))


def _tinted(frame: Frame) -> np.ndarray:
    return np.where(
        np.any([*frame.masks.values()], 0)[..., None],
        frame.picture // 2 + np.array([115, 0, 115], np.uint8),
        frame.picture,
    )
