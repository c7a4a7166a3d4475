"""Independent work, side by side on a GPU. One small matrix product alone leaves most of it idle."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")
ON = True


def side_by_side(jobs: Sequence[Callable[[], T]], device: torch.device) -> list[T]:
    """The caller must keep the jobs' inputs until this returns, or another stream may be given their memory."""
    if device.type != "cuda" or torch.is_grad_enabled() or not ON:
        return [job() for job in jobs]
    main, sides, results = torch.cuda.current_stream(device), [_side(device, i) for i in range(len(jobs) - 1)], []
    for side, job in zip(sides, jobs[1:], strict=True):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            results.append(job())
    results.insert(0, jobs[0]())
    for side in sides:
        main.wait_stream(side)
    return results


@functools.cache
def _side(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
