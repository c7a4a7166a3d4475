"""Makers of video that has no actions: a simulator's expert, or an image-to-video model."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from deft.data.dataset import Dataset
from deft.errors import BadClip
from deft.sim.simulator import Scripted, Split
from deft.synth.diffusion import Animator, Editor
from deft.synth.instructions import Instructor

Videos = Mapping[str, Sequence[np.ndarray]]  # for each camera, uint8 [h, w, 3] before each step and after the last


class Scene(NamedTuple):
    """A simulator's start state."""

    split: Split
    seed: int
    number: int

    def open(self, simulator: Scripted, is_restyled: bool) -> None:
        simulator.reset_restyled(*self) if is_restyled else simulator.reset(*self)


class Generator(Protocol):
    name: str

    def generate(self, scene: Scene) -> tuple[str, Videos]:
        """With its instruction."""


class Simulated:
    """It stands in for a video model, and so gives up the expert's actions."""

    def __init__(self, simulator: Scripted, cameras: Sequence[str]) -> None:
        self.name, self._simulator, self._cameras = f"the simulator of {simulator.name}", simulator, cameras

    def generate(self, scene: Scene) -> tuple[str, Videos]:
        scene.open(simulator := self._simulator, is_restyled=True)
        seen = [simulator.observe(self._cameras)]
        for _ in range(simulator.max_steps):
            status = simulator.step(simulator.expert_action())
            seen.append(simulator.observe(self._cameras))
            if status.is_over:
                break
        if not status.succeeded:
            raise BadClip("The simulator's expert failed.")
        return seen[0]["instruction"], {name: [each["images"][name] for each in seen] for name in self._cameras}


class Imagined:
    """All cameras are animated as one picture, so that they agree. The clip is stretched to its source's length."""

    def __init__(
        self,
        dataset: Dataset,
        animator: Animator,
        editor: Editor | None = None,
        instructor: Instructor | None = None,
        simulator: Scripted | None = None,
    ) -> None:
        """With a `simulator`, first frames and instructions are its own, so that labels can be replayed."""
        self.name = animator.name + (f" after {editor.name}" if editor else "")
        self._dataset, self._animator, self._editor, self._simulator = dataset, animator, editor, simulator
        self._instructor = None if simulator else instructor

    def generate(self, scene: Scene) -> tuple[str, Videos]:
        episodes, random = self._dataset.episodes, np.random.default_rng([scene.seed, scene.number])
        source, cameras = episodes[scene.number % len(episodes)], self._dataset.robot.camera_names
        if self._simulator:
            scene.open(self._simulator, is_restyled=True)
            seen = self._simulator.observe(cameras)
            instruction, first = seen["instruction"], [seen["images"][name] for name in cameras]
        else:
            instruction, first = source.instructions[0], [next(source.frames(name)) for name in cameras]
        picture, other_things = tile(first), bool(self._instructor and self._editor and random.random() < 0.25)
        if self._editor:
            picture = self._editor.edit(picture, random, other_things)
        if self._instructor:
            new = self._instructor.recombine(picture, random) if random.random() < 0.5 else None
            new = new or self._instructor.by_skill(picture, instruction, random)
            if not new and other_things:
                raise BadClip("No instruction was feasible in the edited scene.")
            instruction = new or instruction
        made = [untile(frame, first) for frame in self._animator.animate(picture, instruction, random)]
        steps = np.linspace(0, len(made) - 1, len(source) + 1).round().astype(int)
        return instruction, {name: [made[step][i] for step in steps] for i, name in enumerate(cameras)}


def tile(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """Row by row in a squarish grid, each at the first one's size."""
    canvas, cells = _grid(pictures)
    for cell, picture in zip(cells, pictures, strict=True):
        canvas[cell] = cv2.resize(picture, pictures[0].shape[1::-1])
    return canvas


def untile(canvas: np.ndarray, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [cv2.resize(canvas[cell], picture.shape[1::-1]) for cell, picture in zip(_grid(like)[1], like, strict=True)]


def _grid(pictures: Sequence[np.ndarray]) -> tuple[np.ndarray, list[tuple[slice, slice]]]:
    columns, (h, w, _) = math.ceil(len(pictures) ** 0.5), pictures[0].shape
    places = [divmod(i, columns) for i in range(len(pictures))]
    canvas = np.zeros(((places[-1][0] + 1) * h, columns * w, 3), np.uint8)
    return canvas, [(slice(y * h, (y + 1) * h), slice(x * w, (x + 1) * w)) for y, x in places]
