"""What a session has seen, by control step. Nothing is guessed: a step was observed, or asking for it is an error."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from deft.errors import DeftError, require
from deft.robot.images import PictureRule
from deft.robot.scaling import Signals
from deft.robot.window import Window
from deft.runtime.observation import Reading

T = TypeVar("T")


class Frame:
    """All cameras at one step. Most are never looked at, so resizing waits until one is."""

    def __init__(self, images: list[np.ndarray], rule: PictureRule) -> None:
        self._content, self._rule = (images, False), rule

    def pixels(self) -> list[np.ndarray]:
        images, is_resized = self._content  # one attribute, as two threads may ask at once
        if not is_resized:
            images = [self._rule.apply(image) for image in images]
            self._content = images, True
        return images


def stack_frames(frames: Sequence[Frame]) -> list[Tensor]:  # -> uint8 [1, F, h, w, 3] for each camera
    cameras = list(zip(*(frame.pixels() for frame in frames), strict=True))
    require(all(len({image.shape for image in images}) == 1 for images in cameras), "A camera's picture changed size.")
    return [torch.from_numpy(np.stack(images)[None]) for images in cameras]


class History:
    def __init__(self, window: Window, rule: PictureRule) -> None:
        self._window, self._rule = window, rule
        self.step = -1
        self.frames: dict[int, Frame] = {}
        self.instructions: dict[int, str] = {}
        self._physics: dict[int, Signals] = {}
        self._shapes: list[tuple[int, ...]] = []

    def frames_in(self, reading: Reading) -> list[Frame]:
        return [Frame(list(images), self._rule) for images in zip(*reading.images.values(), strict=True)]

    def record(self, reading: Reading, step: int, instruction: str | None) -> None:
        require(isinstance(step, int | np.integer) and step >= 0, f"The step is a count from 0, got {step!r}.")
        require(step >= self.step, f"Step {step} comes after step {self.step}. Call reset() between episodes.")
        shapes = [images.shape[1:3] for images in reading.images.values()]
        require(self.step < 0 or shapes == self._shapes, f"Picture sizes changed from {self._shapes} to {shapes}.")
        self.step, self._shapes = step, shapes
        physics = [dict(zip(reading.physics, row, strict=True)) for row in zip(*reading.physics.values(), strict=True)]
        _store(self.frames, step, self._window.frames, self.frames_in(reading))
        _store(self._physics, step, self._window.physics, physics)
        if instruction is not None:
            self.instructions[step] = instruction
        for kept in (self.frames, self._physics, self.instructions):
            for old in [old for old in kept if old < step - self._window.reach]:
                del kept[old]

    def frames_at(self, step: int) -> list[Frame]:
        return _gather(self.frames, step, self._window.frames, "images")

    def physics_at(self, step: int) -> dict[str, np.ndarray]:  # [L, d]
        rows = _gather(self._physics, step, self._window.physics, "physics")
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def steps_around(step: int, offsets: Sequence[int]) -> list[int]:
    return [max(step + offset, 0) for offset in offsets]


def _store(kept: dict[int, T], step: int, offsets: Sequence[int], values: Sequence[T]) -> None:
    """`values` is nothing, the present, or a whole window."""
    offsets = offsets if len(values) == len(offsets) else [0] * len(values)
    kept.update((step + offset, value) for offset, value in zip(offsets, values, strict=True) if step + offset >= 0)


def _gather(kept: dict[int, T], step: int, offsets: Sequence[int], kind: str) -> list[T]:
    steps = steps_around(step, offsets)
    if missing := sorted(set(steps) - set(kept)):
        raise DeftError(
            f"The policy needs the {kind} of step {', '.join(map(str, missing))}, which it never observed. "
            "Count steps from 0 and give each to observe(), or pass whole windows."
        )
    return [kept[step] for step in steps]
