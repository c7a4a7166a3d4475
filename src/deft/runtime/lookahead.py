"""Encoding past frames in the background, so that `act` has only the newest left to do."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from deft.runtime.engine import Engine
from deft.runtime.history import Frame, stack_frames


class Lookahead:
    """Work on one expected window. It is used only for exactly that window, so it cannot change a result."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._instruction: str | None = None
        self._frames: list[Frame] = []
        self._contexts: list[Future[Any]] = []  # of the instruction, then after each frame

    def expect(self, instruction: str, frames: Sequence[Frame]) -> None:
        """The next window will probably start with these frames."""
        submit = self._engine.background.submit
        if instruction != self._instruction or self._frames != list(frames[: len(self._frames)]):
            self.drop()
            self._instruction, self._contexts = instruction, [submit(self._engine.read, instruction)]
        for frame in frames[len(self._frames) :]:
            self._frames.append(frame)
            self._contexts.append(submit(self._advance, self._contexts[-1], frame))

    def take(self, instruction: str, frames: list[Frame]) -> tuple[Any, list[Frame]]:
        """The most advanced context for this window, and the frames that it lacks."""
        if self._frames and (instruction, frames[:-1]) == (self._instruction, self._frames):
            return self._contexts[-1].result(), frames[-1:]
        self.drop()
        return self._engine.read(instruction), frames

    def drop(self) -> None:
        for context in reversed(self._contexts):
            context.cancel()
        self._instruction, self._frames, self._contexts = None, [], []

    def wait(self) -> None:
        if self._contexts:
            self._contexts[-1].result()

    def _advance(self, context: Future[Any], frame: Frame) -> Any:
        return self._engine.advance(context.result(), stack_frames([frame]))
