"""Flow matching, with Real-Time Chunking. Time runs from 0 (noise) to 1 (data).

A flow moves a list of tensors together. The first is the action chunk, [B, H, D].
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_GUIDANCE = 5.0
Velocity = Callable[[Sequence[Tensor], Tensor, Tensor], list[Tensor]]  # (xs, t [B], each action's own t [B, H])


class Leftover(NamedTuple):
    """What the robot has yet to execute of its last chunk. All zeros means nothing."""

    actions: Tensor  # [B, H, D], moved to the front
    frozen: Tensor  # bool [B, H]: rows that are copied as they are (the trained kind)
    weights: Tensor | None  # [B, H]: how hard each row is pulled toward `actions` (the guided kind)


def guidance_weights(horizon: int, delay: int, left: int) -> np.ndarray:  # -> [H]
    """1 on the rows that run during inference, fading to 0 where the last chunk ends."""
    u = ((left - np.arange(horizon)) / (left - delay + 1)).clip(0, 1)
    return u * np.expm1(u) / math.expm1(1)


def sample(
    velocity: Velocity, noise: Sequence[Tensor], steps: int, leftover: Leftover, guided_steps: int
) -> list[Tensor]:
    """Euler's method from `noise`, in float32."""

    def freeze(xs: Sequence[Tensor]) -> list[Tensor]:
        return [torch.where(leftover.frozen[..., None], leftover.actions, xs[0]), *xs[1:]]

    xs = freeze(noise)
    for i in range(steps):
        t = xs[0].new_full(xs[0].shape[:1], i / steps)
        times = t, action_times(t, leftover.frozen)
        if leftover.weights is not None and i < guided_steps:
            vs = _guide(velocity, xs, times, i / steps, leftover.actions, leftover.weights)
        else:
            vs = velocity(xs, *times)
        xs = freeze([x.add(v, alpha=1 / steps) for x, v in zip(xs, vs, strict=True)])
    return xs


def action_times(t: Tensor, frozen: Tensor) -> Tensor:  # [B], [B, H] -> [B, H]
    return torch.where(frozen, 1.0, t[:, None])


def mix(noise: Tensor, data: Tensor, t: Tensor) -> Tensor:  # [B, H, D], with t [B, H] or [B, 1]
    return torch.lerp(noise, data, t[..., None])


def _guide(
    velocity: Velocity, xs: Sequence[Tensor], times: tuple[Tensor, Tensor], t: float, target: Tensor, weights: Tensor
) -> list[Tensor]:
    with torch.enable_grad():
        x = xs[0].detach().requires_grad_()
        v, *others = velocity([x, *xs[1:]], *times)
        estimate = x + (1 - t) * v.float()
        (pull,) = torch.autograd.grad(estimate, x, weights[..., None] * (target - estimate.detach()))
    t = min(max(t, 0.01), 0.99)
    gain = min(MAX_GUIDANCE, (t**2 + (1 - t) ** 2) / (t * (1 - t)))
    return [v.detach() + gain * pull, *(other.detach() for other in others)]
