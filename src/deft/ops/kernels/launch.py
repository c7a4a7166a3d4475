"""Starting a kernel while the one before it still runs, which Hopper and later GPUs allow.

Most kernels here take a microsecond or two, no longer than a launch does.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MODE = 1


@triton.jit
def await_turn(EARLY: tl.constexpr):
    """Every kernel calls this before it touches memory."""
    if EARLY == 1:
        gdc_wait()
        gdc_launch_dependents()
    if EARLY == 2:
        gdc_launch_dependents()
        gdc_wait()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: object, **options: object) -> None:
    is_early = _starts_early(first.device) * MODE
    kernel[grid](first, *arguments, EARLY=is_early, launch_pdl=bool(is_early), **options)


def as_rows(x: Tensor) -> Tensor:
    """As a matrix whose rows are dense. A slice of columns, such as half of a packed projection, is not copied."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


@functools.cache
def _starts_early(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)
