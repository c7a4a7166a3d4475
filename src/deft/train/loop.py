"""The training loop."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from deft.errors import DeftError
from deft.progress import console, progress
from deft.train.feed import Feed
from deft.train.learner import Learner
from deft.train.monitor import HeldOut
from deft.train.run import Record
from deft.train.team import Team

STEPS_BETWEEN_POINTS = 25
SCORES = 10  # of the held-out episodes, in a run
SECONDS_BETWEEN_SAVES = 30
SAVING_SHARE = 0.03  # the most of a run's time that goes to saving it
OUT_OF_MEMORY = (
    "The GPU has no room for {size} samples at once. Lower --micro-batch, or add --activation-checkpointing."
)


def run_steps(
    learner: Learner,
    feed: Feed,
    held_out: HeldOut,
    record: Record,
    team: Team,
    save: Callable[[], None],
    loggers: Sequence[Callable[[dict[str, float]], None]],
) -> None:
    recent: dict[str, list[float]] = defaultdict(list)
    began, before, waited, scores = time.monotonic(), record.seconds, 0.0, {}
    next_save, note = began + SECONDS_BETWEEN_SAVES, ""
    with progress("Training", 1) as report, ThreadPoolExecutor(1) as loader:
        coming = loader.submit(feed.prepare, record.step, record.positions)
        while (done := record.done) < 1:
            report(done, note)
            asked = time.monotonic()
            pieces, positions = coming.result()
            waited += time.monotonic() - asked
            coming = loader.submit(feed.prepare, record.step + 1, positions)
            torch.manual_seed(int(np.random.default_rng([record.recipe.seed, record.step, team.rank]).integers(2**63)))
            try:
                terms = learner.step(pieces, done, record.step)
            except torch.OutOfMemoryError as error:
                raise DeftError(OUT_OF_MEMORY.format(size=len(pieces[0].rows))) from error
            for name, value in terms.items():
                recent[name].append(value)

            now = time.monotonic()  # the leader's clock decides for all
            seconds, is_due = team.sum(torch.tensor([now - began, now > next_save]) * team.leads).tolist()
            record.step, record.positions, record.seconds = record.step + 1, positions, before + seconds
            is_scored = int(min(record.done, 1) * SCORES) > int(done * SCORES)
            if record.step % STEPS_BETWEEN_POINTS == 0 or is_scored:
                point = {name: float(np.mean(recent.pop(name))) for name in list(recent)}
                point |= {"step": record.step, "seconds": record.seconds, "waiting_for_data": waited / (now - began)}
                if is_scored:
                    point |= (scores := held_out.score(learner))
                record.curve.append(point)
                for log in loggers:
                    log(point)
                note = _describe(point, scores)
            if is_due or record.done >= 1:
                asked = time.monotonic()
                save()
                next_save = asked + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - asked) / SAVING_SHARE)
    console.print(f"Finished: {note}.")


def _describe(point: dict[str, float], scores: dict[str, float]) -> str:
    errors = f", held-out error {' '.join(f'{error:.3g}' for error in list(scores.values())[:3])}" * bool(scores)
    return f"step {point['step']}, loss {point['loss']:.3f}{errors}, {point['waiting_for_data']:.0%} waiting for data"
