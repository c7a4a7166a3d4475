"""The ten tasks, as a robot meets them: pictures, an instruction, its own state and what it feels."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from deft.errors import DeftError, require, require_choice, require_names
from deft.robot.depth import Calibration
from deft.robot.robot import Depth, widths
from deft.robot.scaling import Signals, split
from deft.sim.render import MAX_SIDE, FreeView, Renderer
from deft.sim.simulator import Scripted, Split, Status, episode_random
from deft.sim.skills import dexterity, language, memory, motion, touch
from deft.sim.skills.bodies import FPS, IMAGE_SIDE
from deft.sim.skills.scene import Looks
from deft.sim.skills.task import Task

SKILLS: dict[str, type[Task]] = {
    "place": language.Place,
    "sequence": language.Sequence,
    "conveyor": motion.Conveyor,
    "ball": motion.Ball,
    "box": memory.Box,
    "shell": memory.Shell,
    "plug": touch.Plug,
    "fragile": touch.Fragile,
    "handover": dexterity.Handover,
    "hand": dexterity.Cage,
}
NAMES = [f"skills/{task}{variant}" for variant in ("", "-hard") for task in SKILLS]
STATE_NOISE = 0.0005  # metres or radians; more than a load bends the servos
FORCE_NOISE = 0.05  # newtons
MOST_THINGS = 6
STEPS_A_LEG = 3  # of a detour, which has up to three
LONGEST_SWERVE = 7  # steps
CLEAR = 0.06  # a hand this high may be led anywhere


class Skill(Scripted):
    packages = ("mujoco",)
    replan = 4
    filming = (1, FPS)

    def __init__(self, name: str, side: int = IMAGE_SIDE, has_depth: bool = False) -> None:
        """`name` is one of `NAMES`, and `side` the pictures' size in pixels."""
        require_choice("task", name, NAMES)
        require(0 < side <= MAX_SIDE, f"Pictures are 1 to {MAX_SIDE} pixels a side, not {side}.")
        self.name, self._size, self._is_hard = name, (side, side), name.endswith("-hard")
        self._kind = SKILLS[name.removeprefix("skills/").removesuffix("-hard")]
        self.robot, self.max_steps = self._kind.body.robot(side), self._kind.max_steps
        if has_depth:
            self.robot = replace(self.robot, cameras=tuple(replace(c, depth=Depth()) for c in self.robot.cameras))
        self.start(np.random.default_rng(0))
        self._renderer = Renderer(self.task.world.model, self.task.world.data)

    def reset(self, split: Split, seed: int, episode: int) -> None:
        self.start(episode_random(self.name, split, seed, episode))

    def reset_restyled(self, split: Split, seed: int, episode: int) -> None:
        self.start(episode_random(self.name, split, seed, episode), is_restyled=True)

    def start(self, random: np.random.Generator, is_restyled: bool = False) -> None:
        layout, looks, self._noise, decor = random.spawn(4)
        self.task, self._best = self._kind(layout, Looks(looks, self._is_hard, decor if is_restyled else None)), 0
        self._settle()

    def observe(self, cameras: Iterable[str] | None = None, depth: bool = False) -> dict[str, Any]:
        """`depth` adds float32 [h, w] in metres. A robot that has depth gives it anyway, with its calibration."""
        names, renderer = self.robot.camera_names if cameras is None else cameras, self._showing()
        seen = {"state": self._state, "physics": self._physics, "instruction": self.task.instruction}
        if not (depth or self.robot.depth_names):
            return seen | {"images": {name: renderer.draw(name, *self._size) for name in names}}
        pairs = {name: renderer.draw_with_depth(name, *self._size) for name in names}
        if self.robot.depth_names:
            lenses = self.calibration()
            seen |= {kind: {n: np.float32(getattr(lenses[n], kind)) for n in pairs} for kind in Calibration._fields}
        return seen | {kind: {name: pairs[name][i] for name in pairs} for i, kind in enumerate(("images", "depth"))}

    def calibration(self) -> dict[str, Calibration]:
        """Of each camera, where it is now."""
        return {name: self._showing().calibration(name, *self._size) for name in self.robot.camera_names}

    def step(self, action: Signals) -> Status:
        task, expected = self.task, widths(self.robot.action)
        require_names("action groups", action, expected)
        for name, width in expected.items():
            if np.shape(action[name]) != (width,) or not np.isfinite(action[name]).all():
                raise DeftError(f"The action {name!r} should be {width} finite numbers, got {action[name]}.")
        task.world.advance(task.world.rest if task.step < task.show else action)
        task.step += 1
        task.after_step()
        self._settle()
        has_failed = bool(task.has_failed())
        if not has_failed:
            self._best = max(self._best, self._reached)
        return Status(self._best / len(self._subtasks), has_failed)

    def expert_action(self) -> dict[str, np.ndarray]:
        return dict(self.task.world.rest) if self.task.step < self.task.show else self.task.expert()

    def demonstration(self, random: np.random.Generator) -> Iterator[tuple[Signals, Signals]]:
        """At each choice the hand is first led astray: beside its goal, or to places that have nothing to do with it.

        Otherwise its pose would tell the goal in nearly every frame, and a policy would learn to go on the way it was
        going instead of reading, watching or remembering.
        """
        task, choices, hand = self.task, set(self.task.choices), self.task.arm.hand
        astray: list[np.ndarray] = []
        for _ in range(self.max_steps):
            if self._reached in choices and task.step >= task.show and task.hand[2] > CLEAR:
                choices.remove(self._reached)
                if task.swerve is None:
                    places = random.uniform(*task.roaming, (3, 3)).repeat(STEPS_A_LEG, 0)
                    astray = list(places[: max(0, random.integers(-2, len(places)) + 1)])
                else:
                    astray = [random.uniform(-1, 1, 3) * task.swerve] * random.integers(-4, LONGEST_SWERVE + 1)
            action = self.expert_action()
            moved = {arm.hand: random.normal(action[arm.hand], task.wobble) for arm in task.body.arms}
            if astray:
                moved[hand] = astray.pop() + (0 if task.swerve is None else moved[hand])
            yield action, action | moved

    def labels(self) -> dict[str, Any]:
        """Rows of poses and boxes follow `objects.names`, and the rest are zero. A hidden thing has its box too."""
        world, things = self.task.world, self.task.things
        poses, corners = np.zeros((MOST_THINGS, 7), np.float32), [world.corners(name) for name in things]
        poses[: len(things)] = [(*body.xpos, *body.xquat) for body in map(world.data.body, things)]
        is_waiting = self.task.step < self.task.show
        subtask = "watch" if is_waiting else self._subtasks[min(self._reached, len(self._subtasks) - 1)]
        labels = {"subtask": subtask, "objects.names": ", ".join(things), "objects.poses": poses}
        starts = np.cumsum([0, *map(len, corners[:-1])])
        for camera, calibration in self.calibration().items():
            pixels = ((calibration.project(np.concatenate(corners)) + 0.5) / self._size[0]).clip(0, 1)
            labels[f"objects.boxes.{camera}"] = boxes = np.zeros((MOST_THINGS, 4), np.float32)
            boxes[: len(things)] = np.hstack([np.minimum.reduceat(pixels, starts), np.maximum.reduceat(pixels, starts)])
        return labels

    def picture(self) -> np.ndarray:
        return self._showing().draw(FreeView((0, 0, 0.05), distance=0.62, azimuth=75, elevation=-35), 240, 320)

    def close(self) -> None:
        self._renderer.close()

    def _showing(self) -> Renderer:
        self._renderer.show(self.task.world.model, self.task.world.data)
        return self._renderer

    def _settle(self) -> None:
        """Read the sensors and the stages once a step, so that looking changes nothing."""

        def noisy(signals: Signals, deviation: float) -> dict[str, np.ndarray]:
            return {name: self._noise.normal(x, deviation).astype(np.float32) for name, x in signals.items()}

        world = self.task.world
        state: dict[str, np.ndarray] = {}
        world.refresh()
        for arm in world.body.arms:
            state |= {arm.hand: arm.position(world.data), arm.fingers[0].name: arm.read_fingers(world.data)}
        self._state = noisy(state, STATE_NOISE)
        self._physics = noisy(split(world.forces.mean(0), widths(self.robot.physics)), FORCE_NOISE)
        self._subtasks, holds = zip(*self.task.stages(), strict=True)
        self._reached = max((i for i, is_met in enumerate(holds, 1) if is_met), default=0)
