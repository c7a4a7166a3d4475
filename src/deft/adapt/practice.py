"""Rollouts, side by side in one worker.

Each runs its full length, whatever the simulator says: an episode that ended on success would tell the critic.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deft.adapt.adapter import Adapted, Adapter
from deft.adapt.choices import with_context
from deft.adapt.coach import Hints
from deft.adapt.film import Film, stacked
from deft.adapt.rehearsal import Table, moments
from deft.adapt.setup import Setup
from deft.assist.meter import Meter
from deft.data.writer import Recording
from deft.runtime.chunk import Chunk
from deft.runtime.engine import Engine, concatenate, join, split
from deft.runtime.session import Session
from deft.sim.simulator import Simulator

LANES = 16


class Order(NamedTuple):
    checkpoint: str
    adapter: Adapter
    purpose: Literal["explore", "record", "try"]
    """Trying takes held-out starts."""
    starts: Sequence[int]
    hint_chance: float = 0

    def in_parts(self) -> Iterator["Order"]:
        """A worker takes one at a time. They do not depend on the number of workers, so neither does a result."""
        return (self._replace(starts=self.starts[i : i + LANES]) for i in range(0, len(self.starts), LANES))


@dataclass(frozen=True)
class Rollouts:
    """N rollouts of T plans. Row `t * N + n` of `job` and `choice` is plan t of rollout n."""

    films: list[Film]
    succeeded_at: list[int | None]
    """The plan during which the simulator saw success. For scores only."""
    meter: Meter
    job: Any = None
    choice: Sequence[Tensor] = ()
    moments: Sequence[Table] = ()
    recordings: Sequence[Recording] = ()


Spread = Callable[[Iterable[Order]], Iterator[Rollouts]]


@contextmanager
def worker(setup: Setup) -> Iterator[Callable[[Order], Rollouts]]:
    with ExitStack() as stack:
        yield Practice(setup, lambda: stack.enter_context(setup.simulator())).roll_out


class Lane:
    def __init__(self, simulator: Simulator, session: Session, stride: int) -> None:
        """It sees all that plans at every `stride` steps would."""
        self._simulator, self.session, self._stride, self._model = simulator, session, stride, session.engine.model
        self.seen, self.actions = dict[int, dict[str, Any]](), list[dict[str, np.ndarray]]()
        self.hint, self._is_decided = "", False
        self.succeeded_at: int | None = None

    def look(self) -> dict[str, Any]:
        """What the policy is told of this step."""
        if (step := len(self.actions)) not in self.seen:
            self.seen[step] = self._simulator.observe(self._model.robot.camera_names)
        seen = self.seen[step]
        return seen | {"instruction": f"{seen['instruction']} {self.hint}"} if self.hint else seen

    def execute(self, chunk: Chunk, plan: int, steps: int) -> None:
        for i in range(steps):
            if i and self._model.config.window.looks_at(len(self.actions), self._stride):
                self.session.observe(self.look(), len(self.actions))
            self.actions.append({name: rows[i] for name, rows in chunk.items()})
            status = self._simulator.step(self.actions[-1])
            if status.is_over and not self._is_decided:
                self._is_decided, self.succeeded_at = True, plan if status.succeeded else None

    def recording(self) -> Recording:
        seen = [self.seen[step] for step in range(len(self.actions))]
        actions = {name: np.stack([action[name] for action in self.actions]) for name in self.actions[0]}
        physics = stacked(seen, "physics") if self._model.robot.physics else {}
        return Recording(seen[0]["instruction"], stacked(seen, "images"), stacked(seen, "state"), actions, physics)


class Practice:
    def __init__(self, setup: Setup, make: Callable[[], Simulator]) -> None:
        self._setup, self._make, self._simulators = setup, make, list[Simulator]()
        self._hints, self._checkpoint = Hints(setup.start.settings), ""

    def roll_out(self, order: Order) -> Rollouts:
        setup, settings, engine = self._setup, self._setup.start.settings, self._engine_for(order)
        random = np.random.default_rng([settings.seed, *order.starts])
        torch.manual_seed(int(random.integers(2**63)))
        lanes, jobs, choices = self._lanes(order, engine), [], []
        for plan in range(setup.plans):
            step = plan * setup.replan
            if order.hint_chance and step % settings.hint_steps < setup.replan:
                for lane in lanes[::2]:  # half of each group never has a hint, so nothing comes to depend on one
                    lane.hint = ""
                    lane.hint = self._hints.ask(lane.look()) if random.random() < order.hint_chance else ""
            requests = [lane.session.prepare(lane.look(), step) for lane in lanes]
            job = join([request.job._replace(context=None) for request in requests])
            if order.purpose == "explore":
                answer, choice = setup.chooser(engine.model).draw(engine.run, job)
                jobs.append(job._replace(subtasks=answer.subtasks or job.subtasks))
                choices.append(choice)
            else:
                answer = engine.model.act(engine.run, with_context(engine.model, engine.run, job))
            for lane, request, own in zip(lanes, requests, split(answer), strict=True):
                lane.execute(lane.session.conclude(request, own), plan, setup.replan)
        length = setup.plans * setup.replan
        for lane in lanes:
            lane.look()
        films = [Film.of([lane.seen[step] for step in range(0, length + 1, setup.replan)]) for lane in lanes]
        found = Rollouts(films, [lane.succeeded_at for lane in lanes], Meter())
        found.meter.take(self._hints.meter)
        if order.purpose == "explore":
            kept = [
                moments(engine.model, lane.seen, lane.actions, np.arange(0, length, setup.stride)) for lane in lanes
            ]
            return replace(found, job=join(jobs), choice=concatenate(choices), moments=kept)
        return replace(found, recordings=[lane.recording() for lane in lanes if order.purpose == "record"])

    def _engine_for(self, order: Order) -> Engine:
        if order.checkpoint != self._checkpoint:
            self._adapted = Adapted(replace(self._setup.start, checkpoint=order.checkpoint), bool(order.adapter))
            self._checkpoint, self._engine = order.checkpoint, Engine(self._adapted.model, self._adapted.device, False)
        self._adapted.wear(order.adapter)
        self._engine.read.cache_clear()
        return self._engine

    def _lanes(self, order: Order, engine: Engine) -> list[Lane]:
        """A group shares the flow's starting noise, so that its rollouts differ only by what they are credited for."""
        setup, seed, lanes = self._setup, self._setup.start.settings.seed, []
        stride = {"explore": setup.stride, "record": 1, "try": setup.replan}[order.purpose]
        self._simulators += [self._make() for _ in order.starts[len(self._simulators) :]]
        for simulator, episode in zip(self._simulators, order.starts, strict=False):
            simulator.reset("validation" if order.purpose == "try" else "practice", seed, episode)
            lanes.append(Lane(simulator, Session(engine, seed * 1_000_003 + episode, None, True), stride))
        return lanes
