"""PPI's two noise schedules, from diffusers, and DDIM over them. A pose is xyz, a 6D rotation and a grip."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from deft.extras import import_extra

TRAINING_STEPS = 1000


def add_noise(clean: Tensor, noise: Tensor, step: Tensor) -> Tensor:  # [B, T, hands, 10] twice, and [B]
    signal, rest = _mix(step)
    return signal * clean + rest * noise


def denoise(predict: Callable[[Tensor, Tensor], Tensor], x: Tensor, steps: int, predicts: str) -> Tensor:
    """From noise. The grip is not diffused: it is the last prediction's."""
    for step in (TRAINING_STEPS - 1 - torch.arange(steps, device=x.device) * (TRAINING_STEPS // steps))[:, None]:
        (signal, rest), found = _mix(step), predict(x, step)
        clean = (found if predicts == "data" else (x - rest * found) / signal).clamp(-1, 1)
        x = add_noise(clean, (x - signal * clean) / rest, (step - TRAINING_STEPS // steps).clamp(min=0))
    return torch.cat([clean[..., :9], found[..., 9:]], -1)


def _mix(step: Tensor) -> tuple[Tensor, Tensor]:
    kept = _signal(step.device).index_select(0, step)[:, None, None]
    return kept.sqrt(), (1 - kept).sqrt()


@functools.cache
def _signal(device: torch.device) -> Tensor:  # -> [1000, 10]
    scheduler = import_extra("diffusers", "vision").DDPMScheduler
    position, rotation = (
        scheduler(beta_schedule=kind).alphas_cumprod for kind in ("scaled_linear", "squaredcos_cap_v2")
    )
    return torch.stack([position] * 3 + [rotation] * 7, 1).to(device)
