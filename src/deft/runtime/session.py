"""One robot's episode: its frames, its memory and its last chunk."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deft.assist.locate import spread
from deft.errors import require, require_choice
from deft.models.model import Answer, Job, Query
from deft.models.spatial import SpatialModel
from deft.robot.depth import View
from deft.runtime.chunk import RTC_KINDS, Chunk, Chunking, decode
from deft.runtime.devices import finish
from deft.runtime.engine import Engine
from deft.runtime.history import Frame, History, stack_frames, steps_around
from deft.runtime.lookahead import Lookahead
from deft.runtime.observation import Observation, Reading, check, check_actions, numbers
from deft.runtime.recall import Recall

Noise = Mapping[str, Any]


class Request(NamedTuple):
    """A call that has been checked and prepared, and awaits the engine."""

    job: Job
    reading: Reading
    step: int | None


class Session:
    """Made by `Policy.session`. Use each from one thread at a time."""

    def __init__(self, engine: Engine, seed: int | None, rtc: str | None, reanchor: bool) -> None:
        self.engine, self._model, self._window = engine, engine.model, engine.model.config.window
        rtc = rtc or ("trained" if self._model.flow and self._model.flow.trained_delay else "guided")
        require_choice("kind of Real-Time Chunking", rtc, RTC_KINDS)
        require(seed is None or seed >= 0, f"The seed must not be negative, got {seed}.")
        self._chunking, self._random = Chunking(self._model, rtc, reanchor), np.random.default_rng(seed)
        self._lookahead = Lookahead(engine)
        self._interval = self._window.horizon  # between plans; a guess until two have been seen
        self.reset()

    @property
    def max_delay(self) -> int:
        """The largest `delay` that `act` accepts."""
        return self._chunking.max_delay

    def reset(self, seed: int | None = None) -> None:
        """Begin a new episode. Steps count from 0 again, and with a `seed` the noise starts anew too."""
        if seed is not None:
            self._random = np.random.default_rng(_count("seed", seed))
        self._lookahead.drop()
        self._history = History(self._window, self._model.config.images)
        blank = self._model.blank_entry()
        self._recall = None if blank is None else Recall(self.engine, self._history, blank)
        self._instruction: str | None = None
        self._last_chunk: Chunk | None = None
        self._last_step: int | None = None
        self._expected: int | None = None
        self._thing: np.ndarray | None = None

    def observe(self, observation: Observation, step: int, *, act_at: int | None = None) -> None:
        """Take note of a control step between plans, and return at once. Only images and physics are needed.

        Frames that the next plan will need are encoded in the background. That plan is expected at the same interval
        as the last two, or at step `act_at`. A wrong guess costs time, and changes no action.
        """
        reading = self._check(observation, to_act=False)
        self._record(reading, step)
        self._expected = self._expected if act_at is None else _count("act_at", act_at)
        self._look_ahead()

    def act(
        self,
        observation: Observation,
        step: int | None = None,
        *,
        delay: int = 0,
        executed: int | None = None,
        noise: Noise | None = None,
        prefix: Mapping[str, Any] | None = None,
        subtask: str | None = None,
    ) -> Chunk:
        """Observe, and plan the next actions.

        Args:
            observation: `images`, `state`, `instruction` and, if the policy senses them, `physics` and `depth`.
            step: Control steps since the reset. Without it, a policy that looks back needs whole windows.
            delay: Steps of the last chunk that the robot executes before this one arrives. This one continues them.
            executed: Steps of the last chunk done so far. By default the difference of `step`, or else `H - delay`.
            noise: The flow's start: `action` [H, D] and, if it is predicted, `physics` [H, P]. By default random.
            prefix: The `delay` actions that the robot is committed to, for each group, if not the last chunk's.
            subtask: What to do now, in place of the subtask that the policy would write. It may be worded as speech.
        """
        request = self.prepare(observation, step, delay, executed, noise, prefix, subtask)
        return self.conclude(request, *self.engine.act([request.job]))

    def wait(self) -> None:
        """Block until the frames observed so far are encoded. Timings use this; control loops need not."""
        self._lookahead.wait()
        finish(self.engine.device)

    def prepare(
        self,
        observation: Observation,
        step: int | None = None,
        delay: int = 0,
        executed: int | None = None,
        noise: Noise | None = None,
        prefix: Mapping[str, Any] | None = None,
        subtask: str | None = None,
    ) -> Request:
        """The half of `act` before the network."""
        reading, start, horizon = self._check(observation, to_act=True), self._noise(noise), self._window.horizon
        require(
            _count("delay", delay) < horizon,
            f"The delay must be shorter than the chunk's {horizon} steps, got {delay}.",
        )
        instruction = reading.instruction or ""
        self.engine.read(instruction)  # a refused instruction must not enter the history
        if subtask is not None:
            require(self._model.writes_subtasks, "This policy writes no subtasks. Change its instruction instead.")
            require(isinstance(subtask, str) and subtask.strip(), f"A subtask should be words, got {subtask!r:.60}.")
            self._model.tokenize(subtask)
        if step is not None:
            self._record(reading, step)
        if executed is None:
            executed = horizon - delay if step is None or self._last_step is None else step - self._last_step
        last = self._last_chunk
        if prefix is not None and delay and self._model.flow:
            last = self._chunking.as_chunk(check_actions(prefix, self._model.robot, delay), reading.state)
            executed = horizon - delay
        leftover = self._chunking.leftover(last, reading.state, delay, _count("executed", executed))
        frames, (physics, has_physics) = self._frames(reading, step), self._physics(reading, step)
        earlier, is_present = self._recall.earlier(step, instruction) if self._recall else (None, None)
        query = Query(
            self._model.state(reading.state)[None],
            start,
            leftover,
            physics,
            has_physics,
            earlier,
            is_present,
            self._model.columns(),
        )
        if isinstance(self._model, SpatialModel):
            query = self._with_depth(self._model, query, reading)
        if self.engine.records_graphs and not self._last_chunk:
            self.engine.rehearse(Job(self.engine.read(instruction), stack_frames(frames), query, [instruction], [None]))
        context, frames = self._lookahead.take(instruction, frames)
        return Request(Job(context, stack_frames(frames), query, [instruction], [subtask]), reading, step)

    def conclude(self, request: Request, answer: Answer) -> Chunk:
        """The half of `act` after the network."""
        step, has_physics = request.step, request.job.query.has_physics
        chunk = decode(self._model, answer, request.reading.state, has_physics is None or bool(has_physics))
        if self._recall and answer.entry is not None:
            self._recall.keep(step, answer.entry)
        if step is not None and self._last_step is not None and step > self._last_step:
            self._interval = step - self._last_step
        self._last_chunk, self._last_step = copy.deepcopy(chunk), step  # callers edit theirs
        self._expected = None if step is None else step + self._interval
        if self._sees_single_frames(request.reading):
            self._look_ahead()
        return chunk

    def _check(self, observation: Observation, to_act: bool) -> Reading:
        reading = check(observation, self._model.robot, self._window, self._model.config.images, to_act)
        if reading.instruction is None or not self._model.knows_advantage:
            return reading
        return replace(reading, instruction=self._model.wording(reading.instruction))

    def _with_depth(self, model: SpatialModel, query: Query, reading: Reading) -> Query:
        views = {name: View(*(x[None] for x in model.config.images.view(view))) for name, view in reading.views.items()}
        if model.follows_thing and (self._thing is None or reading.thing is not None):
            model.views(views)  # a fault in depth is named before a detector is asked
            first = model.robot.camera_names[0]
            found = (
                model.find_thing(reading.images[first][-1], reading.views[first])
                if reading.thing is None
                else reading.thing
            )
            self._thing = spread(found, model.config.queries)[None, None]
        return model.with_depth(query, views, self._thing)

    def _record(self, reading: Reading, step: int) -> None:
        instruction = self._instruction if reading.instruction is None else reading.instruction
        self._history.record(reading, step, instruction)
        self._instruction = instruction

    def _sees_single_frames(self, reading: Reading) -> bool:
        return all(len(images) == 1 for images in reading.images.values())

    def _frames(self, reading: Reading, step: int | None) -> list[Frame]:
        count = len(self._window.frames)
        if count == 1 or not reading.images or not self._sees_single_frames(reading):
            return self._history.frames_in(reading)
        require(step is not None, f"The policy sees {count} frames. Give step=, or images as [{count}, h, w, 3].")
        return self._history.frames_at(step or 0)

    def _physics(self, reading: Reading, step: int | None) -> tuple[Tensor | None, Tensor | None]:
        window, length = reading.physics, len(self._window.physics)
        names = [group.name for group in self._model.robot.physics]
        require(window or not self._model.needs_physics, f"The observation lacks physics. The policy senses {names}.")
        if any(len(rows) < length for rows in window.values()):
            require(step is not None, f"The policy feels {length} steps. Give step=, or physics as [{length}, d].")
            window = self._history.physics_at(step or 0)
        scaled, present = self._model.physics({name: rows[None] for name, rows in window.items()}, 1)
        return None if scaled is None else scaled[:, :length], present

    def _noise(self, given: Noise | None) -> list[Tensor]:
        shapes, given = self._model.config.noise_shapes, {} if given is None else given
        require(isinstance(given, Mapping), f"The noise is a mapping with these shapes: {shapes}.")
        noise = {}
        for name, value in given.items():
            require_choice("noise", name, shapes)
            noise[name] = x = numbers(value, f"The {name} noise")
            require(x.shape == shapes[name], f"The {name} noise has shape {x.shape}, expected {shapes[name]}.")
        return [
            torch.from_numpy(noise[name] if name in noise else self._random.standard_normal(shape, np.float32))[None]
            for name, shape in shapes.items()
        ]

    def _look_ahead(self) -> None:
        if not self.engine.looks_ahead:
            return
        if self._expected is None or self._expected < self._history.step or self._instruction is None:
            return
        kept, past = self._history.frames, steps_around(self._expected, self._window.frames[:-1])
        if frames := [kept[step] for step in itertools.takewhile(kept.__contains__, past)]:
            self._lookahead.expect(self._instruction, frames)
        if self._recall:
            self._recall.expect(self._expected, self._instruction)


def _count(name: str, value: int) -> int:
    require(isinstance(value, int | np.integer) and value >= 0, f"{name} is a count from 0, got {value!r}.")
    return value
