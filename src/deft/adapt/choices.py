"""How each kind of policy draws an action that it may later be asked the probability of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deft.errors import DeftError
from deft.models.model import Answer, Job, Model, Run
from deft.models.rt2.model import RT2Model
from deft.models.talker import Talker
from deft.nn import flow, writing
from deft.nn.tokens import PADDING, pad_ids


@dataclass(frozen=True)
class Chooser(ABC):
    """Jobs need no context. Draws come from PyTorch's generator."""

    model: Any
    spread: float
    executed: int
    """Steps of a chunk. What is drawn for the others changes nothing, so it does not count."""

    @property
    def step_size(self) -> float:
        """The KL divergence that an update should make."""
        return 0.002

    @abstractmethod
    def draw(self, run: Run, job: Job) -> tuple[Answer, list[Tensor]]:
        """Also returns the choice: tensors of B rows."""

    @abstractmethod
    def log_probs(self, run: Run, job: Job, choice: list[Tensor]) -> tuple[Tensor, Tensor]:  # -> [B, U], bool [B, U]
        """Of each unit that gets a ratio of its own, and which units count."""


class Flowing(Chooser):
    """Flow-SDE: one step of the solver is Gaussian. The choice is that step's time, result and inputs."""

    @property
    def step_size(self) -> float:
        """With little noise, a reward tells little, and a larger step would be a random one."""
        return 0.04 * self.spread**2

    def draw(self, run: Run, job: Job) -> tuple[Answer, list[Tensor]]:
        (field, answer), steps, xs = self._field(run, job), self.model.flow.steps, job.query.noise
        # A network that predicts the data all but forgets noise that was added before its last step.
        chosen = torch.randint(steps - 1 if self.model.flow.predicts == "data" else 0, steps, (len(xs[0]),))
        history = [xs]
        for i in range(steps):
            t, level = torch.full(chosen.shape, i / steps), self.spread * (chosen == i)[:, None, None]
            velocity, *others = (v.cpu() for v in field(xs, t))
            mean, deviation = flow.noisy_step(xs[0], velocity, t, steps, level)
            xs = [
                mean + deviation * torch.randn_like(mean),
                *(x + v / steps for x, v in zip(xs[1:], others, strict=True)),
            ]
            history.append(xs)
        paths, rows = [torch.stack(path) for path in zip(*history, strict=True)], torch.arange(len(chosen))
        choice = [chosen / steps, paths[0][chosen + 1, rows], *(path[chosen, rows] for path in paths)]
        return answer._replace(flows=xs), choice

    def log_probs(self, run: Run, job: Job, choice: list[Tensor]) -> tuple[Tensor, Tensor]:
        t, result, *xs = choice
        velocity = self._field(run, job)[0](xs, t)[0]
        mean, deviation = run(flow.noisy_step, xs[0], velocity, t, self.model.flow.steps, self.spread)
        each = torch.distributions.Normal(mean, deviation, validate_args=False).log_prob(result.to(mean.device))
        total = each[:, : self.executed, : self.model.scaling.action_width].sum((1, 2))[:, None]
        return total, torch.ones_like(total, dtype=torch.bool)

    def _field(self, run: Run, job: Job) -> tuple[flow.Field, Answer]:
        field, answer = self.model.field(run, with_context(self.model, run, job))
        columns = 1 if job.query.columns is None else job.query.columns
        return lambda xs, t: [v.float() for v in field([xs[0] * columns, *xs[1:]], t)], answer


class Spelled(Chooser):
    """RT-2 and pi0-FAST. The choice is the tokens."""

    def draw(self, run: Run, job: Job) -> tuple[Answer, list[Tensor]]:
        (seen, prompt, subtasks), (grammar, most, opening) = self.model.prepare(run, job), self.model.spelling
        rows = writing.write(run, self.model.network.backbone, seen, prompt, grammar, most, opening, self.spread)
        return self.model.from_tokens(rows)._replace(subtasks=subtasks), [pad_ids(rows, 1, most, left=False)]

    def log_probs(self, run: Run, job: Job, choice: list[Tensor]) -> tuple[Tensor, Tensor]:
        seen, prompt, _ = self.model.prepare(run, job)
        tokens = choice[0][:, : int((choice[0] != PADDING).sum(1).max())]
        found = run(
            writing.log_probs, self.model.network.backbone, seen, prompt, tokens, self.model.spelling, self.spread
        )
        return found, tokens.to(found.device) != PADDING


class Binned(Chooser):
    """OpenVLA-OFT's token head. The choice is the bins."""

    def draw(self, run: Run, job: Job) -> tuple[Answer, list[Tensor]]:
        seen, prompt, subtasks = self.model.prepare(run, job)
        bins = writing.pick(self.model.in_one_pass(run, seen, prompt, job.query), self.spread).cpu()
        return Answer([self.model.from_bins(bins)], subtasks=subtasks), [bins]

    def log_probs(self, run: Run, job: Job, choice: list[Tensor]) -> tuple[Tensor, Tensor]:
        logits = self.model.in_one_pass(run, *self.model.prepare(run, job)[:2], job.query) / self.spread
        each = logits.log_softmax(-1).gather(-1, choice[0][..., None].to(logits.device))
        each = each[:, : self.executed, : self.model.scaling.action_width].flatten(1)
        return each, torch.ones_like(each, dtype=torch.bool)


def chooser_for(model: Model, noise: float | None, temperature: float, executed: int) -> Chooser:
    if model.flow:  # noise on deltas mostly cancels over a chunk, while each step's noise on a target moves the robot
        return Flowing(model, noise or (0.5 if any(group.delta for group in model.robot.action) else 0.1), executed)
    if isinstance(model, Talker) and model.spelling:
        return Spelled(model, temperature, executed)
    if isinstance(model, RT2Model) and model.config.head == "tokens":
        return Binned(model, temperature, executed)
    raise DeftError("GRPO needs each action's probability, which RDT and an L1 head do not give. Use --method recap.")


def with_context(model: Model, run: Run, job: Job) -> Job:
    """Each distinct instruction is read once."""
    distinct = {text: row for row, text in enumerate(dict.fromkeys(job.instructions))}
    rows = torch.tensor([distinct[text] for text in job.instructions])
    return job._replace(context=take(model.read(run, list(distinct)), rows))


def take(tensors: Any, rows: Tensor) -> Any:
    return tree_map_only(Tensor, lambda x: x.index_select(0, rows.to(x.device)), tensors)
