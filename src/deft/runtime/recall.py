"""A session's memory entries."""

from concurrent.futures import Future

import torch
from torch import Tensor

from deft.errors import require
from deft.runtime.engine import Engine
from deft.runtime.history import History, stack_frames, steps_around


class Recall:
    """With steps, entries lie at the spacing of training, whenever the robot planned. Without, there is one a call."""

    def __init__(self, engine: Engine, history: History, blank: Tensor) -> None:
        self._engine, self._history, self._blank, self._window = engine, history, blank, engine.model.config.window
        self._entries: dict[int, Tensor | Future[Tensor]] = {}
        self._calls = 0
        self._has_steps: bool | None = None

    def earlier(self, step: int | None, instruction: str) -> tuple[Tensor, Tensor]:
        """The entries before the present one, [1, K - 1, M, D], and the slots that the present one fills."""
        require(self._has_steps in (None, step is not None), "Give step= in every call of an episode, or in none.")
        now = self._now(step)
        moments = steps_around(now, self._window.memory)
        for moment in set(moments) - {now}:
            self._start(moment, instruction)
        entries = [self._blank if moment == now else self._entries[moment] for moment in moments]
        stacked = torch.stack([entry.result() if isinstance(entry, Future) else entry for entry in entries], 1)
        return stacked[:, :-1], torch.tensor([[moment == now for moment in moments]])[:, :-1]

    def keep(self, step: int | None, entry: Tensor) -> None:
        now = self._now(step)
        self._entries = {
            moment: kept for moment, kept in self._entries.items() if moment >= now + self._window.memory[0]
        }
        self._entries[now], self._calls, self._has_steps = entry, self._calls + 1, step is not None

    def expect(self, step: int, instruction: str) -> None:
        """Start on the entries that a call at `step` needs and no call has left."""
        for moment in steps_around(step, self._window.memory[:-1]):
            # The newest step may yet be observed again.
            is_settled = moment < self._history.step
            if is_settled and all(i in self._history.frames for i in steps_around(moment, self._window.frames)):
                self._start(moment, instruction)

    def _now(self, step: int | None) -> int:
        return self._calls * self._window.memory_stride if step is None else step

    def _start(self, moment: int, instruction: str) -> None:
        if moment not in self._entries:
            engine, instruction = self._engine, self._history.instructions.get(moment, instruction)
            frames = self._history.frames_at(moment) if engine.model.robot.cameras else []
            job = engine.background.submit(lambda: engine.entry(engine.read(instruction), stack_frames(frames)))
            self._entries[moment] = job
