"""The definitions. Where no gradient is needed and Triton is present, `kernels.py` runs in their place."""

import functools
import importlib.util
import os
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FP8_MAX = 448.0


class Projection(NamedTuple):
    """One stream's packed queries, keys and values, with the weights of its per-head RMS norms, if it has them."""

    qkv: Tensor  # [B, T, (heads + 2 * kv_heads) * d]
    q_weight: Tensor | None = None  # [d]
    k_weight: Tensor | None = None  # [d]


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    """Layer norm if `center`, else RMS norm."""
    if kernels := _kernels_for(x, weight, bias):
        return kernels.add_norm(x, None, weight, bias, eps, center)[1]
    if center:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight.type_as(x), eps)


def add_norm(
    x: Tensor, update: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool
) -> tuple[Tensor, Tensor]:
    """The residual stream after `update`, and its norm."""
    if kernels := _kernels_for(x, update, weight, bias):
        return kernels.add_norm(x, update, weight, bias, eps, center)
    x = x + update
    return x, norm(x, weight, bias, eps, center)


def glu(x: Tensor) -> Tensor:  # [..., 2 * D] -> [..., D]
    if kernels := _kernels_for(x):
        return kernels.glu(x)
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def prepare_heads(
    streams: Sequence[Projection], rope: Tensor, heads: int, kv_heads: int, eps: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Split into heads, norm, join the streams in order and rotate. Returns q, k and v, each [B, T, heads, d].

    `rope` is complex, [B or 1, T, d / 2], and turns adjacent channels. Weights made for another pairing are
    reordered when they are loaded.
    """
    if kernels := _kernels_for(rope, *(tensor for stream in streams for tensor in stream)):
        return kernels.prepare_heads(streams, rope, heads, kv_heads, eps)
    parts = []
    for qkv, q_weight, k_weight in streams:
        q, k, v = qkv.unflatten(-1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], 2)
        if q_weight is not None:
            q, k = norm(q, q_weight, None, eps, False), norm(k, k_weight, None, eps, False)
        parts.append((q, k, v))
    q, k, v = parts[0] if len(parts) == 1 else (torch.cat(part, 1) for part in zip(*parts, strict=True))
    return _rotate(q, rope).type_as(v), _rotate(k, rope).type_as(v), v


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:  # [N, D] -> e4m3 [N, D], float32 [N, 1]
    """Each row scaled to fill the format's range, and the scales that undo it."""
    if kernels := _kernels_for(x):
        return kernels.to_fp8(x)
    scales = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return (x / scales).to(torch.float8_e4m3fn), scales


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rope[:, :, None]).flatten(-2)


def _kernels_for(x: Tensor, *others: Tensor | None) -> ModuleType | None:
    """The kernels have no backward pass, so in training they serve only what is frozen."""
    kernels = _kernels_on(x.device.type)
    needs_gradient = (
        kernels and torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *others))
    )
    return None if needs_gradient else kernels


@functools.cache
def _kernels_on(device: str) -> ModuleType | None:
    wanted = device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return importlib.import_module("deft.ops.kernels") if wanted and importlib.util.find_spec("triton") else None
