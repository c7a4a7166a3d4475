"""PPO with a critic for each group of rewards, and L2C2."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from deft.nn.ratio import clipped_loss
from deft.runtime.devices import has_bfloat16
from deft.standup.networks import Actor, Critics, MirroredLinear, squash
from deft.standup.practice import Practice
from deft.standup.senses import Insight, Mirror
from deft.standup.settings import Settings
from deft.train.optimizer import Optimizer
from deft.train.recipe import Recipe

HORIZON, EPOCHS = 24, 3
MINIBATCH = 16_384  # at most; an epoch has at least two
DISCOUNT, TRACE = 0.98, 0.92
CLIP, ENTROPY, SMOOTH_VALUES = 0.2, 0.002, 1 / 90
SMOOTHED_SHARE = 4  # one sample in so many


class Pace(NamedTuple):
    target_kl: float
    critic_rate: float
    smooth_actions: float


EXPLORING, REFINING = Pace(0.04, 2e-3, 1 / 9), Pace(0.012, 1e-3, 1 / 36)


class Experience(NamedTuple):
    """Each is [steps * N, ...]."""

    history: Tensor
    insight: Tensor
    bound: Tensor
    taken: Tensor
    drive: Tensor
    advantage: Tensor
    returns: Tensor
    following: Tensor
    """The row of the next step. At an episode's end, its own."""


def advantages(rewards: Tensor, values: Tensor, has_ended: Tensor, is_broken: Tensor) -> Tensor:
    """GAE. `values` has a step more than the [T, N, groups] of `rewards`. An episode out of time would have gone on."""
    goes_on, found = ~has_ended[..., None], torch.empty_like(rewards)
    later = torch.where(goes_on, values[1:], values[:-1] * ~is_broken[..., None])
    surprise, running = rewards + DISCOUNT * later - values[:-1], torch.zeros_like(rewards[0])
    for t in reversed(range(len(rewards))):
        found[t] = running = surprise[t] + DISCOUNT * TRACE * goes_on[t] * running
    return found


class Learner:
    def __init__(self, actor: Actor, critics: Critics, settings: Settings) -> None:
        self.actor, self.critics, device = actor, critics, actor.pose.device
        self.is_smooth, self.pace = "l2c2" not in settings.without, REFINING if settings.refine else EXPLORING
        self.is_rough = has_bfloat16(device) or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())
        recipe = Recipe(optimizer="muon", weight_decay=0, ema=0)
        self.optimizers = {"actor": Optimizer(actor, recipe), "critics": Optimizer(critics, recipe)}
        self.rate, self.guess = 1e-3, None
        if settings.refine:  # balance needs a speed that no sensor gives, and rewards alone teach that slowly
            hidden = Mirror.pair(np.ones(len(actor.plain()[0][1]) // 2))
            self.guess = MirroredLinear(hidden, Insight.MIRROR, 0.3).to(device)
            self.knowable = torch.tensor(Insight.KNOWABLE, dtype=torch.float32, device=device)
            self.optimizers["guess"] = Optimizer(self.guess, recipe)

    @torch.no_grad()
    def collect(self, practice: Practice) -> tuple[Experience, Tensor]:
        """Also returns the mean reward of each group."""
        environment, layers, steps = practice.environment, self.actor.plain(), []
        for _ in range(HORIZON):
            seen, bound = practice.seen, environment.bound.clone()
            history = seen[0].bfloat16() if self.is_rough else seen[0]
            drive = self.actor.drive(layers, history, self.is_rough)
            taken = self.actor.explore(drive, torch.empty_like(drive).normal_(generator=environment.generator))
            steps.append((history, seen[1], bound, taken, drive, *practice.step(squash(taken, bound))))
        *kept, rewards, has_ended, is_broken = map(torch.stack, zip(*steps, strict=True))
        insight, weights = torch.cat([kept[1], practice.seen[1][None]]), environment.rewards.weights
        values = self.critics(insight.flatten(0, 1), self.is_rough).unflatten(0, insight.shape[:2])
        scaled = rewards * (5 * (1 - DISCOUNT))  # so that values are of the size that a network gives readily
        if len(self.critics) == 1:
            scaled, weights = (scaled * weights).sum(2, keepdim=True), weights.sum(1, keepdim=True) / 2
        gain = advantages(scaled, values, has_ended, is_broken)
        standard = (gain - gain.mean((0, 1))) / (gain.std((0, 1)) + 1e-6)
        rows = torch.arange(has_ended.numel(), device=gain.device).view_as(has_ended)
        has_ended[-1] = True
        more = (standard * weights).sum(2), gain + values[:-1], rows + rows.shape[1] * ~has_ended
        return Experience(*(x.flatten(0, 1) for x in (*kept, *more))), rewards.mean((0, 1))

    def learn(self, experience: Experience, generator: torch.Generator, care: float) -> None:
        """The rate follows the KL divergence of the policy from what it was, whose target is `care` times the usual."""
        actor, count = self.actor, len(experience.bound)
        parts = max(2, math.ceil(count / MINIBATCH))
        with torch.no_grad():
            old = actor.log_probability(experience.drive, experience.taken)
        for _ in range(EPOCHS):
            moved = []
            for rows in torch.randperm(count, generator=generator, device=old.device).chunk(parts):
                loss, drift = self._loss(experience, rows, old[rows], generator)
                loss.backward()
                for name, optimizer in self.optimizers.items():
                    optimizer.clip()
                    optimizer.step(self.pace.critic_rate * care if name == "critics" else self.rate, 0)
                moved.append(drift)
        ratio = float(self.pace.target_kl * care / torch.stack(moved).mean())
        self.rate = min(max(self.rate * min(max(ratio**0.25, 0.7), 1.2), 1e-5), 1e-2)

    def _loss(self, all: Experience, rows: Tensor, old: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        # L2C2 asks for like answers at a point on the line through a step and the next.
        count, few = len(rows), rows[: len(rows) // SMOOTHED_SHARE * self.is_smooth]
        along = torch.empty(len(few), 1, device=rows.device).uniform_(-1, 1, generator=generator)
        history, insight = (
            torch.cat([x[rows], torch.lerp(x[few], x[all.following[few]], along.type_as(x))])
            for x in (all.history, all.insight)
        )
        drive, hidden = self.actor.think(self.actor.plain(), history, self.is_rough)
        values = self.critics(insight, self.is_rough)
        new = self.actor.log_probability(drive[:count], all.taken[rows])
        loss = clipped_loss(new, old, all.advantage[rows], CLIP, CLIP).mean() - ENTROPY * self.actor.log_deviation.sum()
        loss += (values[:count] - all.returns[rows]).square().sum(1).mean()
        if self.guess is not None:
            guess = F.linear(hidden[:count].float(), *self.guess.plain())
            loss += ((guess - insight[:count, -guess.shape[1] :]).square() @ self.knowable).mean()
        if len(few):
            here, there = (squash(x, all.bound[few]) for x in (drive[: len(few)], drive[count:]))
            loss += self.pace.smooth_actions * (here - there).square().sum(1).mean()
            loss += SMOOTH_VALUES * (values[: len(few)] - values[count:]).square().sum(1).mean()
        return loss, (new.detach() - old).square().mean() / 2
