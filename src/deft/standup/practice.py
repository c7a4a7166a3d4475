"""Training episodes, and the curriculum that takes away each robot's help."""

from typing import NamedTuple

import torch
from torch import Tensor

from deft.standup.environment import FINAL_BOUND, Environment
from deft.standup.physics import State
from deft.standup.settings import Settings
from deft.standup.tasks import steps_in

STEPS_TO_RISE, STEPS_TO_STAY = steps_in(3), steps_in(2.5)
STARTS = 4  # of each kind, for each robot
HEAD_UP = 0.9
PULL_DOWN, PULL_UP, BOUND_DOWN = 0.05, 0.02, 0.06


class Help(NamedTuple):
    pull: Tensor  # [N]
    bound: Tensor  # [N]


def eased(help: Help, has_stood: Tensor, most: float) -> Help:
    """Unlike HoST's, the pull comes back after a failure, or a lucky robot would be left with nothing to learn from."""
    pull = help.pull + torch.where(has_stood, -PULL_DOWN, PULL_UP)
    return Help(pull.clamp(0, most), (help.bound - BOUND_DOWN * has_stood).clamp(min=FINAL_BOUND))


class Practice:
    def __init__(self, environment: Environment, settings: Settings, help: Help) -> None:
        self.environment, self.settings, self.help = environment, settings, help
        starts = [start() for start in (environment.fallen, environment.crouched) for _ in range(STARTS)]
        self._starts = State(*map(torch.stack, zip(*starts, strict=True)))
        self._left, self._is_fallen = torch.zeros_like(help.pull), torch.zeros_like(help.pull, dtype=torch.bool)
        self._was_tall = torch.zeros_like(self._is_fallen)
        self.has_stood = torch.zeros_like(self._is_fallen)
        """At the end of each robot's last episode from lying."""
        self._restart(environment.everyone)
        self._left *= 1 + self._chance(len(self._left))  # or all episodes would end together
        self.seen = environment.observe()

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the rewards, whether each episode has ended, and whether it did so by a fault."""
        environment = self.environment
        body, rewards, is_broken = environment.step(action)
        has_risen = ~self._was_tall & (body.height > environment.rewards.standing)
        self._left, self._was_tall = torch.where(has_risen, STEPS_TO_STAY, self._left - 1), self._was_tall | has_risen
        # After a fall there is little to learn from the rest of an episode.
        has_ended = is_broken | (self._left <= 0) | (self._was_tall & (body.height < environment.rewards.rising))
        if len(rows := has_ended.nonzero()[:, 0]):
            counts, is_up = has_ended & self._is_fallen, body.head > HEAD_UP * environment.rewards.size
            self.has_stood = torch.where(counts, is_up & (body.height > environment.rewards.standing), self.has_stood)
            pairs = zip(eased(self.help, self.has_stood, self.settings.pull), self.help, strict=True)
            self.help = Help(*(torch.where(counts, *pair) for pair in pairs))
            self._restart(rows)
        self.seen = environment.observe(None if len(rows) else body)
        return rewards, has_ended, is_broken

    def _restart(self, rows: Tensor) -> None:
        environment, count = self.environment, len(rows)
        is_fallen = self._is_fallen[rows] = self._chance(count) >= self.settings.crouched
        which = (STARTS * self._chance(count)).long() + STARTS * ~is_fallen
        environment.restart(rows, State(*(x[which, rows] for x in self._starts)))
        self._left[rows] = STEPS_TO_RISE * torch.where(is_fallen, 1, 0.5)
        environment.pull[rows] = self.help.pull[rows] * torch.where(is_fallen, 1, self._chance(count))
        environment.bound[rows], self._was_tall[rows] = self.help.bound[rows], False

    def _chance(self, count: int) -> Tensor:
        return torch.rand(count, generator=self.environment.generator, device=self.environment.device)
