"""RDT's noise schedule and its DPM-Solver++, from diffusers, as tables that a CUDA graph can hold."""

import functools
from typing import Any

import torch
from torch import Tensor

from deft.extras import import_extra

TRAINING_STEPS = 1000
SCHEDULE = {"num_train_timesteps": TRAINING_STEPS, "beta_schedule": "squaredcos_cap_v2", "prediction_type": "sample"}


def add_noise(clean: Tensor, noise: Tensor, step: Tensor) -> Tensor:  # [B, H, A] twice, and [B]
    kept = _signal(step.device)[step, None, None]
    return kept.sqrt() * clean + (1 - kept).sqrt() * noise


@functools.cache
def solver(steps: int, device: torch.device) -> tuple[Tensor, Tensor]:  # -> [steps], [steps, steps + 1]
    """The diffusion steps, and for each the weights that make its input of the noise and the predictions so far.

    The solver is linear, so running it on unit vectors shows them. Its result is the last prediction itself.
    """
    scheduler, units = _scheduler(), torch.eye(steps + 1)
    scheduler.set_timesteps(steps)
    mixes = [units[0]]
    for step, prediction in zip(scheduler.timesteps[:-1], units[1:], strict=False):
        mixes.append(scheduler.step(prediction, step, mixes[-1]).prev_sample)
    return scheduler.timesteps.to(device), torch.stack(mixes).to(device)


@functools.cache
def _signal(device: torch.device) -> Tensor:
    return _scheduler().alphas_cumprod.to(device)


def _scheduler() -> Any:
    return import_extra("diffusers", "rdt").DPMSolverMultistepScheduler(**SCHEDULE)
