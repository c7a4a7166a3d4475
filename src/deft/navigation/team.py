"""The search itself: frames and poses in, motions out. It knows nothing of simulators."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from deft.assist.chat import Chat
from deft.errors import require, require_choice, require_line
from deft.navigation.adviser import EVERY, OFFERED, Adviser
from deft.navigation.assign import RULES, Assignment
from deft.navigation.drawing import draw_map
from deft.navigation.frames import Body, Frame, Motion, bearing, direction
from deft.navigation.goals import Frontier, Sighting, find_frontiers, find_target
from deft.navigation.maps import CELL, LEAST_SIGHTED, SharedMap
from deft.navigation.pilot import Pilot
from deft.navigation.terrain import FAR, SLACK, Terrain

MOST_ROBOTS = 16
AT_GOAL = 0.5  # metres
SAME_WAY, LOYALTY = 1.5, 1.0  # a frontier this near to a robot's last goal seems this much nearer to it


class Team:
    def __init__(
        self,
        target: str,
        assigner: str = "cost-utility",
        chat: str | Chat | None = None,
        endpoint: str | None = None,
        body: Body | None = None,
        side: float = 60,
    ) -> None:
        """With `chat`, that model assigns frontiers, and the `assigner` fills in for it."""
        require_line(target, 100, "A target")
        require_choice("assigner", assigner, RULES)
        require(chat or not endpoint, "Name the endpoint's model with --chat.")
        self.target, self.body, self._assigner = target, body or Body(), assigner
        self.map, self.steps = SharedMap(self.body, side), 0
        self.adviser = Adviser(Chat(chat, endpoint) if isinstance(chat, str) else chat) if chat else None
        self.pilots: dict[str, Pilot] = {}
        self.frontiers: list[Frontier] = []
        self.assignments: deque[Assignment] = deque(maxlen=10_000)
        self._advised: dict[str, tuple[Frontier, str]] = {}
        self._finder: str | None = None
        self._seeing: set[str] = set()
        self._slack = SLACK
        self._numbers: dict[str, int] = {}
        self._kinds: dict[str, str] = {}

    def step(self, frames: Mapping[str, Frame]) -> dict[str, Motion]:
        """Call it once the last motions are made. A robot that is left out has dropped out, and may return."""
        require(0 < len(frames) <= MOST_ROBOTS, f"A team has 1 to {MOST_ROBOTS} robots, not {len(frames)}.")
        self._observe({name: frame.checked(f"robot {name!r}") for name, frame in frames.items()})
        places = {name: pilot.pose[:2] for name, pilot in self.pilots.items()}
        terrain = Terrain(self.map, self.body, list(places.values()), self._slack)
        sighting = self._pursue(terrain)
        self._explore(terrain)
        motions, next_places = {}, list[np.ndarray]()
        for name, pilot in self.pilots.items():
            teammates = [place for other, place in places.items() if other != name] + next_places
            motions[name] = pilot.motion = self._move(
                pilot, terrain, sighting if name == self._finder else None, teammates
            )
            next_places.append(places[name] + pilot.motion.forward * direction(pilot.pose[2]))
        self.steps += 1
        return motions

    def picture(self, frontiers: list[Frontier] | None = None) -> np.ndarray:
        """The map from above, as uint8 [h, w, 3]."""
        robots = {self._numbers[name]: (pilot.pose, pilot.goal) for name, pilot in self.pilots.items()}
        return draw_map(self.map, robots, frontiers or self.frontiers, bool(frontiers))

    def _observe(self, frames: Mapping[str, Frame]) -> None:
        poses = {name: frame.pose(self.body) for name, frame in frames.items()}
        for name, frame in frames.items():
            self._numbers.setdefault(name, len(self._numbers))
            self.map.add(frame, [pose[:2] for other, pose in poses.items() if other != name])
        self._seeing = {name for name, frame in frames.items() if np.any(frame.masks.get(self.target))}
        self.pilots = {name: self.pilots.get(name) or Pilot(self.body, pose) for name, pose in poses.items()}
        for name, pilot in self.pilots.items():
            if (bump := pilot.arrive(poses[name])) is not None:
                self.map.mark(self.map.bumps, bump, CELL, True)

    def _pursue(self, terrain: Terrain) -> Sighting | None:
        """The nearest robot goes, but not far on a doubt. The others search on, as it may be a false alarm."""
        sighting, last = find_target(self.map, terrain, self.target), self._finder
        self._finder = None
        most = FAR / 2 if sighting and sighting.is_sure else self.body.range
        places = np.array([pilot.pose[:2] for pilot in self.pilots.values()])
        if sighting and np.linalg.norm(sighting.points[:, None] - places, axis=-1).min() < most:
            field = terrain.field(sighting.beside)
            times = {
                name: float(field.at(pilot.pose[:2])) - LOYALTY * (name == last) for name, pilot in self.pilots.items()
            }
            if times[name := min(times, key=times.__getitem__)] < most:
                self._finder, here = name, self.pilots[name].pose[:2]
                goal = sighting.points[np.linalg.norm(sighting.points - here, axis=1).argmin()]
                self._send(name, goal, f"{'found' if sighting.is_sure else 'may have seen'} the {self.target}")
        if last != self._finder and last in self.pilots:
            self.pilots[last].head_for(None)
        return sighting

    def _explore(self, terrain: Terrain) -> None:
        free = {name: pilot for name, pilot in self.pilots.items() if name != self._finder}
        advice = self.adviser and self.adviser.hear(self.steps)
        if advice:
            self._advised = {
                name: (advice.frontiers[i], advice.reason) for name, i in self._numbers.items() if i in advice.frontiers
            }
        if not free or (
            self.steps % EVERY and not advice and all(len(_unknown_by(terrain, p.goal)) for p in free.values())
        ):
            return
        self.frontiers = find_frontiers(terrain)
        goals = np.array([frontier.goal for frontier in self.frontiers]).reshape(-1, 2)
        metres = np.array([terrain.field(terrain.patch.discs([p.pose[:2]], CELL)).at(goals) for p in free.values()])
        if not (metres < FAR).any():
            for pilot in free.values():
                pilot.head_for(None)
            if not self._finder:
                if not self._slack:  # the target was missed, or drift has closed a door
                    self.map.forget()
                self._slack = SLACK - self._slack  # first, the gaps that a robot only just fits through
            return
        costs = metres + [abs(bearing(p.pose, goals)) * self.body.stride / self.body.turn for p in free.values()]
        taken = []
        for row, (name, pilot) in zip(costs, free.items(), strict=True):
            if pilot.goal is not None:
                row -= LOYALTY * (np.linalg.norm(goals - pilot.goal, axis=1) < SAME_WAY)
            if advised := self._advised.pop(name, None):
                gaps = np.linalg.norm(goals - advised[0].goal, axis=1) + FAR * (row > FAR / 2)
                if gaps.min() < SAME_WAY:  # frontiers have moved on while the model thought
                    self._advised[name], row[:] = advised, FAR
                    self._send(name, goals[gaps.argmin()], f"model: {advised[1]}")
                    taken.append(goals[gaps.argmin()])
        chosen = RULES[self._assigner](self.frontiers, costs, taken)
        for i, (name, pilot) in enumerate(free.items()):
            if i in chosen:
                length = len(self.frontiers[chosen[i]].points) * CELL
                self._send(
                    name, goals[chosen[i]], f"{self._assigner}: {length:.1f} m wide, {metres[i, chosen[i]]:.1f} m away"
                )
            elif name not in self._advised:
                pilot.head_for(None)
        if self.adviser and self.adviser.is_due(self.steps) and not self._finder:
            order = [i for i in metres.min(0).argsort() if metres[:, i].min() < FAR][:OFFERED]
            offered = [self.frontiers[i] for i in order]
            self.adviser.ask(
                self.steps,
                self.target,
                self.picture(offered),
                offered,
                dict(zip(map(self._numbers.__getitem__, free), metres[:, order], strict=True)),
            )

    def _send(self, name: str, goal: np.ndarray, reason: str) -> None:
        before, kind = self.pilots[name].goal, reason.partition(":")[0]
        self.pilots[name].head_for(goal)
        if self.pilots[name].goal is not before or kind != self._kinds.get(name):
            self._kinds[name] = kind
            self.assignments.append(Assignment(self.steps, name, (float(goal[0]), float(goal[1])), reason))

    def _move(self, pilot: Pilot, terrain: Terrain, sighting: Sighting | None, teammates: list[np.ndarray]) -> Motion:
        here, goal, shared = pilot.pose[:2], pilot.goal, self.map
        is_stuck = pilot.gives_up()
        if goal is None:
            return pilot.steer(terrain, None, teammates)
        if sighting:
            is_beside = sighting.beside[terrain.patch.cells(here)]
            if is_beside and sighting.is_sure and (self._finder in self._seeing or is_stuck):
                return Motion(has_found=True)
            if is_stuck and not sighting.is_sure:
                shared.mark(shared.things[self.target], goal, 2 * AT_GOAL, LEAST_SIGHTED)
            return pilot.face(goal) if is_beside else pilot.steer(terrain, sighting.beside, teammates)
        if np.linalg.norm(goal - here) < AT_GOAL and len(unknown := _unknown_by(terrain, goal)):
            if (motion := pilot.face(unknown.mean(0))).turn:
                return motion
            is_stuck = True
        if is_stuck:
            shared.mark(shared.explored, goal, AT_GOAL, True)
        return pilot.steer(terrain, terrain.patch.discs([goal], 2 * CELL), teammates)


def _unknown_by(terrain: Terrain, goal: np.ndarray | None) -> np.ndarray:  # -> [n, 2]
    near = terrain.patch.discs([] if goal is None else [goal], AT_GOAL / 2)
    return terrain.patch.points(near & terrain.is_roomy & ~terrain.explored)
