"""One update of the adapters, from plans and their advantages."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deft.adapt.adapter import Adapted
from deft.adapt.choices import Chooser, take
from deft.errors import require
from deft.models.model import Job
from deft.nn.ratio import clipped_loss
from deft.train.optimizer import Optimizer
from deft.train.recipe import Recipe

CLIP = 0.2, 0.28
PASSES = 2
MOST_RATE = 1e-3


class Plans(NamedTuple):
    job: Job
    choice: list[Tensor]
    advantage: np.ndarray  # one number for each row


class Improver:
    def __init__(self, adapted: Adapted, chooser: Chooser, micro_batch: int) -> None:
        self._chooser, self._micro_batch, self._device = chooser, micro_batch, adapted.device
        self._run = adapted.run
        self.optimizer = Optimizer(adapted.model.network, Recipe(weight_decay=0))

    def improve(self, plans: Plans, rate: float) -> float:
        """Returns how far the first step moved the policy, as a KL divergence.

        Old probabilities are worked out here and not by the workers, whose rounding may differ.
        """
        rows, advantage = torch.from_numpy(np.flatnonzero(plans.advantage)), torch.from_numpy(plans.advantage).float()
        if not len(rows):
            return 0
        olds: dict[int, Tensor] = {}
        for _ in range(PASSES):
            moved = 0.0
            for i, part in enumerate(rows.split(self._micro_batch)):
                new, counts = self._log_probs(plans, part)
                old, shares = olds.setdefault(i, new.detach()), counts / counts.sum() * len(part) / len(rows)
                (clipped_loss(new, old, advantage[part, None].to(self._device), *CLIP) * shares).sum().backward()
                moved += float(((new.detach() - old).square() / 2 * shares).sum())
            require(math.isfinite(self.optimizer.clip()), "The policy gradient is not finite.")
            self.optimizer.step(rate, 0)
        return moved

    def next_rate(self, rate: float, moved: float) -> float:
        """Toward the rate at which a step moves the policy as far as it should."""
        return min(MOST_RATE, rate * min(2, max(0.25, self._chooser.step_size / moved) ** 0.25)) if moved else rate

    def _log_probs(self, plans: Plans, rows: Tensor) -> tuple[Tensor, Tensor]:
        texts = ([each[row] for row in rows.tolist()] for each in (plans.job.instructions, plans.job.subtasks))
        return self._chooser.log_probs(self._run, Job(*take(plans.job.tensors, rows), *texts), take(plans.choice, rows))
