"""RECAP in a simulator: rounds of collecting, labelling and training."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from deft.adapt import recap
from deft.adapt.adapter import save_policy
from deft.adapt.judge import Judge
from deft.adapt.practice import Order, Spread
from deft.adapt.record import Point, Record
from deft.adapt.setup import Setup
from deft.adapt.tally import Tally
from deft.assist.meter import Meter
from deft.data.dataset import Dataset, open_dataset
from deft.data.outcomes import SUCCESS
from deft.data.writer import Recording, write_dataset
from deft.files import parse, read_json, replaced_file, write_json
from deft.progress import progress
from deft.runtime.checkpoint import open_checkpoint

RECORD = "record.json"


class Rounds:
    """Making one refuses all that can be refused."""

    def __init__(self, setup: Setup, demonstrations: Sequence[Dataset]) -> None:
        self._setup, self._demonstrations, self._meter = setup, demonstrations, Meter()
        self._trainer, self._judge = (
            recap.Trainer(setup.start, demonstrations),
            Judge(setup, demonstrations, self._meter),
        )
        self._record = Record(setup.task, "recap", self._judge.name, self._judge.subgoals, Meter())

    def run(self, out: Path, spread: Spread) -> Record:
        self._out, self._spread, start = out, spread, self._setup.start
        if (out / RECORD).exists():
            self._record = parse(Record, read_json(out / RECORD), out / RECORD)
        record, policy, datasets = self._record, start.checkpoint, list(self._demonstrations)
        self._began = time.monotonic() - record.seconds
        self._judge.prepare(out / "critic.safetensors")
        record.before = record.before or self._try(policy)
        for number in range(start.settings.rounds):
            folder = out / f"round-{number + 1}"
            if not (folder / "data").exists():
                write_dataset(folder / "data", self._setup.seen_robot, self._collect(policy, number))
            datasets.append(open_dataset(folder / "data", start.robot))
            policy = str(self._trainer.train(datasets, folder).resolve())
            if len(record.rounds) == number:
                record.rounds.append(self._try(policy))
                self._save()
        return record

    def conclude(self, folder: Path, is_kept: bool) -> None:
        start, best = self._setup.start, self._out / f"round-{self._record.offered + 1}" / "policy"
        save_policy(open_checkpoint(best if is_kept else start.checkpoint), start.robot.name, folder)

    def _collect(self, policy: str, number: int) -> Iterator[Recording]:
        """An episode that the judge saw finish ends there, as a person would end it."""
        count, verdicts, truths = self._setup.start.settings.rollouts, [], []
        order = Order(policy, {}, "record", range(number * count, (number + 1) * count))
        with progress(f"Round {number + 1}: collecting", count) as report:
            for rollouts, judged in self._judge.watch(self._spread, order):
                verdicts += judged
                truths += rollouts.succeeded_at
                for recording, verdict in zip(rollouts.recordings, judged, strict=True):
                    yield _ended(recording, verdict.finished_at and verdict.finished_at * self._setup.replan)
                report(len(verdicts))
        seconds = time.monotonic() - self._began
        self._record.points[number:] = [Point((number + 1) * count, seconds, Tally.of(verdicts, truths))]
        self._save()

    def _try(self, policy: str) -> Tally:
        return self._judge.try_out(self._spread, policy, {})

    def _save(self) -> None:
        self._record.meter.take(self._meter)
        self._record.seconds = time.monotonic() - self._began
        with replaced_file(self._out / RECORD) as draft:
            write_json(draft, asdict(self._record))


def _ended(recording: Recording, length: int | None) -> Recording:
    kinds = "images", "state", "action", "physics"
    cut: Any = {kind: {name: x[: length or None] for name, x in getattr(recording, kind).items()} for kind in kinds}
    steps = np.arange(len(next(iter(cut["action"].values()))))
    return replace(recording, **cut, columns={SUCCESS: steps + 1 == length})
