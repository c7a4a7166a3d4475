"""A run's critic, with the sub-goals that it is asked about."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from deft.adapt.adapter import Adapter
from deft.adapt.coach import find_subgoals
from deft.adapt.critic import LearnedCritic
from deft.adapt.film import Critic, Film, Verdict
from deft.adapt.practice import Order, Rollouts, Spread
from deft.adapt.setup import Setup
from deft.adapt.tally import Tally
from deft.adapt.vlac import Vlac
from deft.assist.meter import Meter
from deft.data.dataset import Dataset
from deft.data.outcomes import outcome
from deft.files import new_file, reading
from deft.progress import progress


class Judge:
    def __init__(self, setup: Setup, demonstrations: Sequence[Dataset], meter: Meter) -> None:
        self._settings, robot, self._meter = setup.start.settings, setup.start.robot, meter
        self._critic: Critic | None = None
        if self._settings.vlac:
            self._critic = Vlac(Path(self._settings.vlac), robot.camera_names, setup.replan, meter)
        elif self._settings.critic == "learned":
            episodes = [e for dataset in demonstrations for e in dataset.episodes if outcome(e).has_succeeded]
            self._critic = LearnedCritic(episodes, robot)
        self.name = self._critic.name if self._critic else "the simulator's success flag"
        self.subgoals = find_subgoals(self._settings, setup.instructions[0], meter)

    def prepare(self, path: Path) -> None:
        """Learn the critic, unless it is kept at `path`."""
        if isinstance(self._critic, LearnedCritic):
            if not path.exists():
                self._critic.fit()
                with new_file(path) as draft:
                    save_file(self._critic.network.state_dict(), draft)
            with reading(path, SafetensorError, RuntimeError):
                self._critic.network.load_state_dict(load_file(path))

    def watch(self, spread: Spread, order: Order) -> Iterator[tuple[Rollouts, list[Verdict]]]:
        for rollouts in spread(order.in_parts()):
            self._meter.take(rollouts.meter)
            yield rollouts, list(map(self._verdict, rollouts.films, rollouts.succeeded_at))

    def try_out(self, spread: Spread, checkpoint: str, adapter: Adapter) -> Tally:
        """On the held-out starts, acting as it would on a robot."""
        order, verdicts, truths = Order(checkpoint, adapter, "try", range(self._settings.episodes)), [], []
        with progress("Trying held-out starts", len(order.starts)) as report:
            for rollouts, judged in self.watch(spread, order):
                verdicts += judged
                truths += rollouts.succeeded_at
                report(len(verdicts))
        return Tally.of(verdicts, truths)

    def _verdict(self, film: Film, succeeded_at: int | None) -> Verdict:
        """`succeeded_at` is the simulator's, and no critic gets it."""
        if not self._critic:
            finished_at = None if succeeded_at is None else succeeded_at + 1
            return Verdict(np.zeros((len(film), len(self.subgoals))), finished_at is not None, finished_at)
        with self._meter.call("the critic, in all"):
            return self._critic.judge(film, self.subgoals)
