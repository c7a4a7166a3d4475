"""Flow matching, with Real-Time Chunking. Time runs from 0 (noise) to 1 (data).

A flow moves a list of tensors together. The first is the action chunk, [B, H, D].
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_GUIDANCE = 5.0
Velocity = Callable[[Sequence[Tensor], int], list[Tensor]]  # of these values, at this step of the solver
Field = Callable[[Sequence[Tensor], Tensor], list[Tensor]]  # the same, at these times [B]


@dataclass(frozen=True)
class FlowConfig:
    steps: int = 4
    beta: tuple[float, float] = (1.5, 1.0)
    """Training draws the time as `(1 - Beta) * max_time`."""
    max_time: float = 0.999
    trained_delay: int = 0
    """The longest delay that Real-Time Chunking was trained for."""
    guided_steps: int = 3
    predicts: Literal["velocity", "data"] = "velocity"
    """What the network outputs, and its error is measured in. The released models predict velocity.

    A velocity's error is mostly about the noise, which a small network must carry through unharmed. The data's error
    is mostly about what was observed.
    """

    def draw_times(self, count: int, random: np.random.Generator) -> Tensor:  # -> [count]
        return torch.from_numpy((1 - random.beta(*self.beta, count)) * self.max_time).float()

    def times(self, device: torch.device) -> Tensor:  # -> [steps]
        """At which the solver asks for the velocity."""
        return torch.arange(self.steps, device=device) / self.steps

    def velocity(self, output: Tensor, x: Tensor, t: Tensor) -> Tensor:  # [B, H, D] twice, and [B or 1]
        return (output.float() - x) / (1 - t)[:, None, None] if self.predicts == "data" else output

    def errors(self, velocity: Tensor, noise: Tensor, data: Tensor, t: Tensor) -> Tensor:  # -> [B, H, D], squared
        errors = (velocity.float() - (data - noise)).square()
        return errors * (1 - t)[:, None, None].square() if self.predicts == "data" else errors


class Leftover(NamedTuple):
    """What the robot has yet to execute of its last chunk. All zeros means nothing."""

    actions: Tensor  # [B, H, D], moved to the front
    frozen: Tensor  # bool [B, H]: rows that are copied as they are (the trained kind)
    weights: Tensor | None  # [B, H]: how hard each row is pulled toward `actions` (the guided kind)

    @staticmethod
    def nothing(like: Tensor) -> "Leftover":
        return Leftover(torch.zeros_like(like), torch.zeros_like(like[..., 0], dtype=torch.bool), None)


def guidance_weights(horizon: int, delay: int, left: int) -> np.ndarray:  # -> [H]
    """1 on the rows that run during inference, fading to 0 where the last chunk ends."""
    u = ((left - np.arange(horizon)) / (left - delay + 1)).clip(0, 1)
    return u * np.expm1(u) / math.expm1(1)


def sample(
    velocity: Velocity, noise: Sequence[Tensor], config: FlowConfig, leftover: Leftover, columns: Tensor | None = None
) -> list[Tensor]:
    """Euler's method from `noise`, in float32. The actions are held at zero where `columns` [B, 1, D] is zero."""

    def freeze(xs: Sequence[Tensor]) -> list[Tensor]:
        return [torch.where(leftover.frozen[..., None], leftover.actions, xs[0]), *xs[1:]]

    def mask(xs: Sequence[Tensor]) -> list[Tensor]:
        return [xs[0] if columns is None else xs[0] * columns, *xs[1:]]

    def masked(xs: Sequence[Tensor], step: int) -> list[Tensor]:
        return mask(velocity(mask(xs), step))

    xs = freeze(mask(noise))
    for i in range(config.steps):
        if leftover.weights is not None and i < config.guided_steps:
            vs = _guide(masked, xs, i, i / config.steps, leftover.actions, leftover.weights)
        else:
            vs = masked(xs, i)
        xs = freeze([x.add(v, alpha=1 / config.steps) for x, v in zip(xs, vs, strict=True)])
    return xs


def noisy_step(x: Tensor, v: Tensor, t: Tensor, steps: int, level: Tensor | float) -> tuple[Tensor, Tensor]:
    """Flow-SDE: the mean and deviation of a step from `t` [B] that leaves the samples' distribution as it is.

    At a `level` of 0 it is Euler's.
    """
    t, size = t[:, None, None], 1 / steps
    variance = level**2 * size * (1 - t) / t.clamp(min=size)
    return x + size * v - variance / (2 * (1 - t)) * (x - t * v), variance.sqrt()


def action_times(t: Tensor, frozen: Tensor) -> Tensor:  # [B], [B, H] -> [B, H]
    return torch.where(frozen, 1.0, t[:, None])


def mix(noise: Tensor, data: Tensor, t: Tensor) -> Tensor:  # [B, H, D], with t [B, H] or [B, 1]
    return torch.lerp(noise, data, t[..., None])


def _guide(
    velocity: Velocity, xs: Sequence[Tensor], step: int, t: float, target: Tensor, weights: Tensor
) -> list[Tensor]:
    with torch.enable_grad():
        x = xs[0].detach().requires_grad_()
        v, *others = velocity([x, *xs[1:]], step)
        estimate = x + (1 - t) * v.float()
        # Of a sum, as giving `grad` the outputs' gradient would import SymPy while the robot moves.
        error = weights[..., None] * (target - estimate.detach())
        (pull,) = torch.autograd.grad((estimate * error).sum(), x)
    t = min(max(t, 0.01), 0.99)
    gain = min(MAX_GUIDANCE, (t**2 + (1 - t) ** 2) / (t * (1 - t)))
    return [v.detach() + gain * pull, *(other.detach() for other in others)]
