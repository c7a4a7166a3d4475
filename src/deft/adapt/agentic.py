"""Agentic-VLA: GRPO on a critic's weighted progress, with hints and a warm start; and rehearsal after each round."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from deft.adapt import reward
from deft.adapt.adapter import Adapted, Adapter, blend, save_policy
from deft.adapt.bank import Bank, new_name
from deft.adapt.coach import Hints, hint_chance
from deft.adapt.grpo import Improver, Plans
from deft.adapt.judge import Judge
from deft.adapt.practice import LANES, Order, Rollouts, Spread
from deft.adapt.record import Point, Record
from deft.adapt.rehearsal import Rehearsal
from deft.adapt.setup import Setup
from deft.adapt.tally import Tally
from deft.assist.meter import Meter
from deft.assist.text import embed_sentences
from deft.data.dataset import Dataset
from deft.data.outcomes import outcome
from deft.errors import require
from deft.files import parse, reading, replaced_file, writing
from deft.progress import progress
from deft.runtime.engine import concatenate, join

STATE = "state.safetensors"
BLANK = {"images": {"": np.zeros((64, 64, 3), np.uint8)}, "instruction": "wait"}
FIRST_RATE = 1e-6
BLIND_FROM = 0.9  # the share of the starting policy's rollouts judged finished
SAVING_SHARE = 0.03  # the most of a run's time that goes to saving it


@dataclass
class State:
    record: Record
    capabilities: list[float]
    rate: float = FIRST_RATE
    name: str = field(default_factory=new_name)
    """In the bank."""
    texts: list[str] = field(default_factory=list)


class Agentic:
    """Making one refuses all that can be refused."""

    def __init__(self, setup: Setup, demonstrations: Sequence[Dataset]) -> None:
        self._setup, self._start, self._settings, self._meter = setup, setup.start, setup.start.settings, Meter()
        self._adapted, self._demonstrations = Adapted(setup.start), demonstrations
        self._blank, model = self._adapted.adapter, self._adapted.model
        self._improver = Improver(self._adapted, setup.chooser(model), setup.start.recipe.micro_batch)
        self._judge, self._rehearsal = Judge(setup, demonstrations, self._meter), Rehearsal(model, {}, [])
        subgoals = self._judge.subgoals
        self._state = State(Record(setup.task, "grpo", self._judge.name, subgoals, Meter()), [0] * len(subgoals))
        if hint_chance(self._settings, 0, 0):  # a model that cannot see is refused now, and not mid-run
            (hints := Hints(self._settings)).ask(BLANK)
            self._meter.take(hints.meter)
        self._bank, self._next_save = None, 0.0
        if self._settings.bank:
            with self._meter.call(self._settings.encoder):
                self._embedding = embed_sentences(self._settings.encoder, setup.instructions)
            self._bank = Bank(Path(self._settings.bank), self._adapted.fingerprint(), self._settings.encoder)

    def run(self, out: Path, spread: Spread) -> Record:
        self._path, self._spread, settings = out / STATE, spread, self._settings
        if self._path.exists():
            self._restore()
        record, batches = self._state.record, -(-settings.rollouts // settings.batch)
        self._began = time.monotonic() - record.seconds
        self._judge.prepare(out / "critic.safetensors")
        if not record.before:
            self._begin()
        for number in range(len(record.rounds), settings.rounds):
            title = f"Round {number + 1} of {settings.rounds}"
            with progress(f"{title}: practising", batches) as report:
                while (done := len(record.points)) < (number + 1) * batches:
                    tally = self._practise(done, done / (batches * settings.rounds))
                    report(done + 1 - number * batches, f"{np.mean(tally.finished):.0%} judged finished")
                    self._save(is_due=time.monotonic() > self._next_save or (done + 1) % batches == 0)
            if self._rehearsal.table:
                steps = self._rehearsal.train(self._adapted, self._start.recipe, self._weights(), self._random(number))
                with progress(f"{title}: rehearsing", settings.steps) as report:
                    for step, loss in enumerate(steps, 1):
                        report(step, f"loss {loss:.3f}")
            record.rounds.append(self._try(self._adapted.adapter))
            self._save()
        return record

    def conclude(self, folder: Path, is_kept: bool) -> None:
        record, adapter = self._state.record, self._adapted.adapter
        if self._bank and is_kept:
            finished = float(np.mean(record.rounds[-1].finished))
            self._bank.keep(self._state.name, self._setup.instructions[0], finished, self._embedding, adapter)
        save_policy(self._adapted.stored, self._start.robot.name, folder, adapter if is_kept else None)

    def _begin(self) -> None:
        """A warm start is taken only if it does no worse."""
        record, settings = self._state.record, self._settings
        record.before = self._try(self._blank)
        finished = np.mean(record.before.finished)
        require(
            settings.critic != "learned" or finished < BLIND_FROM,
            f"The critic calls {finished:.0%} of this policy's rollouts finished, so it has nothing to teach. If the "
            "policy does fail, the critic cannot see how: try --critic vlac or truth. For pace, try --method recap.",
        )
        control = self._random() if "similarity" in settings.without else None
        if found := self._bank.recall(self._embedding, control) if self._bank else []:
            record.recalled = [recalled for recalled, _ in found]
            warm = blend(
                [adapter for _, adapter in found], [recalled.share for recalled in record.recalled], self._blank
            )
            record.is_warm = bool(self._try(warm).lead(record.before).mean() >= 0)
            self._adapted.wear(warm if record.is_warm else self._blank)
        own = [
            e
            for each in self._demonstrations
            for e in each.episodes
            if e.instructions[0] in self._setup.instructions and outcome(e).has_succeeded
        ]
        if "rehearsal" not in settings.without:
            self._rehearsal.add_demonstrations(own, self._setup.stride, len(record.subgoals))
        self._save()

    def _practise(self, number: int, done: float) -> Tally:
        state, record, settings, group = self._state, self._state.record, self._settings, self._settings.group
        recent = len(record.subgoals) * float(np.mean(record.points[-1].tally.progress)) if record.points else 0
        grouped = self._grouped()
        starts = [number * settings.batch + (i - i % group if i < grouped else i) for i in range(settings.batch)]
        chance, weights = hint_chance(settings, recent, done), self._weights()
        order = Order(self._start.checkpoint, self._adapted.adapter, "explore", starts, chance)
        found, judged = zip(*self._judge.watch(self._spread, order), strict=True)
        verdicts = [verdict for each in judged for verdict in each]
        tally = Tally.of(verdicts, [plan for each in found for plan in each.succeeded_at])
        reached = np.stack([reward.credited(verdict) for verdict in verdicts])  # [N, T + 1, K]
        ends = np.array([self._setup.plans if v.finished_at is None else v.finished_at for v in verdicts])
        if settings.critic == "truth":
            advantage = reward.outcome_advantages(np.array(tally.finished), group)
        else:
            advantage = reward.advantages(np.diff(reached @ weights), group, settings.discount)
        advantage = advantage * (np.arange(self._setup.plans) < ends[:, None])
        advantage[grouped:] = 0
        if grouped:
            rows = np.concatenate([advantage[first : first + LANES].T.ravel() for first in range(0, len(ends), LANES)])
            plans = Plans(join([each.job for each in found]), concatenate([each.choice for each in found]), rows)
            state.rate = self._improver.next_rate(state.rate, self._improver.improve(plans, state.rate))
        if "rehearsal" not in settings.without:
            self._keep(found, starts, reached, np.array(list(map(reward.worth_repeating, verdicts))))
        state.capabilities = reward.updated(state.capabilities, reached)
        seconds = time.monotonic() - self._began
        record.points.append(Point((number + 1) * settings.batch, seconds, tally, weights.tolist(), chance))
        return tally

    def _grouped(self) -> int:
        """How many of a batch are in groups. Rehearsal gains from new starts, and not from repeated ones."""
        batch, group, without = self._settings.batch, self._settings.group, self._settings.without
        return 0 if "gradient" in without else batch if "rehearsal" in without else -(-batch // 4 // group) * group

    def _keep(self, found: Sequence[Rollouts], starts: Sequence[int], reached: np.ndarray, ends: np.ndarray) -> None:
        """Each start counts once, however many of its group did well. `ends` counts the plans to keep of each."""
        setup, mates = self._setup, Counter(start for start, end in zip(starts, ends, strict=True) if end)
        steps = np.arange(0, setup.plans * setup.replan, setup.stride)
        for i in np.flatnonzero(ends).tolist():
            rollouts, lane, plans = found[i // LANES], i % LANES, steps // setup.replan
            subtasks = rollouts.job.subtasks[lane :: len(rollouts.films)]
            texts = [(self._adapted.model.wording(rollouts.films[lane].instruction), subtasks[t]) for t in plans]
            subgoals = (reached[i, plans, :-1] >= reward.ACHIEVED).sum(1)
            left = ends[i] * setup.replan - steps
            self._rehearsal.add(rollouts.moments[lane], left, subgoals, 1 / mates[starts[i]], texts)

    def _try(self, adapter: Adapter) -> Tally:
        return self._judge.try_out(self._spread, self._start.checkpoint, adapter)

    def _weights(self) -> np.ndarray:
        return reward.weights([c * ("weights" not in self._settings.without) for c in self._state.capabilities])

    def _random(self, *key: int) -> np.random.Generator:
        """Also seeds PyTorch, so that a resumed run is the same run."""
        random = np.random.default_rng([self._settings.seed, *key])
        torch.manual_seed(int(random.integers(2**63)))
        return random

    def _save(self, is_due: bool = True) -> None:
        if not is_due:
            return
        state, asked = self._state, time.monotonic()
        state.record.meter.take(self._meter)
        state.record.seconds, state.texts = asked - self._began, self._rehearsal.texts
        tensors = {f"rehearsal/{name}": torch.from_numpy(column) for name, column in self._rehearsal.table.items()}
        with writing(self._path, SafetensorError), replaced_file(self._path) as draft:
            described = json.dumps(asdict(state))
            save_file(tensors | self._improver.optimizer.state(), draft, {"state": described})
        self._next_save = asked + (time.monotonic() - asked) / SAVING_SHARE

    def _restore(self) -> None:
        with reading(self._path, SafetensorError, RuntimeError), safe_open(self._path, "pt") as file:
            self._state = parse(State, json.loads(file.metadata()["state"]), self._path)
            for name, tensor in self._improver.optimizer.state().items():
                tensor.copy_(file.get_tensor(name))
            names = [name for name in file.keys() if name.startswith("rehearsal/")]  # noqa: SIM118 (not a mapping)
            table = {name.removeprefix("rehearsal/"): file.get_tensor(name).numpy().copy() for name in names}
        self._rehearsal = Rehearsal(self._adapted.model, table, self._state.texts)
        self._judge.subgoals = self._state.record.subgoals
