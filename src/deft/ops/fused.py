"""The definitions. Where no gradient is needed and Triton is present, `kernels/` runs in their place."""

import functools
import importlib.util
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FP8_MAX = 448.0
Cache = tuple[Tensor, Tensor]  # one layer's keys and values, each [B, T, kv_heads, d]
NormKind = Literal["layer", "rms", "variance"]
"""`variance` divides by the unbiased deviation without centring, as timm 1.0.3's RmsNorm did for RDT."""
ActivationKind = Literal["gelu", "geglu", "swiglu"]
"""GELU is in its tanh form. The input of a GLU is the gates, then the values."""


class Residual(NamedTuple):
    """A transformer's stream, `x + gate * update`. The sum waits for the next norm, which does both in one pass."""

    x: Tensor  # [..., D]
    update: Tensor | None = None
    gate: Tensor | None = None

    def total(self) -> Tensor:
        if self.update is None:
            return self.x
        return self.x + self.update if self.gate is None else torch.addcmul(self.x, self.gate, self.update)


class Rounded(NamedTuple):
    """Rows scaled to fill fp8's range, and the scales that undo it."""

    values: Tensor  # e4m3 [..., D]
    scales: Tensor  # float32 [rows, 1]


class Projection(NamedTuple):
    """One stream's packed queries, keys and values, with the weights of its per-head RMS norms, if it has them."""

    qkv: Tensor  # [B, T, (heads + 2 * kv_heads) * d]
    q_weight: Tensor | None = None  # [d]
    k_weight: Tensor | None = None  # [d]


def add_norm(
    stream: Residual, weight: Tensor | None, bias: Tensor | None, eps: float, kind: NormKind, may_round: bool = False
) -> tuple[Tensor, Tensor | Rounded]:
    """The stream's total, and its norm. With `may_round`, a kernel also does the work of `to_fp8` on the norm."""
    is_shared = all(vector is None or vector.ndim == 1 for vector in (weight, bias, stream.gate))
    if is_shared and (kernels := _kernels_for(*stream, weight, bias)):
        return kernels.add_norm(stream, weight, bias, eps, kind, may_round)
    x = stream.total()
    if kind == "layer" and is_shared:
        return x, F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    if kind == "rms" and is_shared and bias is None:
        return x, F.rms_norm(x, x.shape[-1:], None if weight is None else weight.type_as(x), eps)
    if kind == "variance":
        y = x * (x.float().var(-1, keepdim=True) + eps).rsqrt().type_as(x)
    else:
        y = (F.layer_norm if kind == "layer" else F.rms_norm)(x, x.shape[-1:], eps=eps)
    y = y if weight is None else y * weight.type_as(x)
    return x, y if bias is None else y + bias


def activate(
    x: Tensor, kind: ActivationKind, before: Tensor | None = None, may_round: bool = False
) -> Tensor | Rounded:
    """The result's columns follow those of `before`."""
    if kernels := _kernels_for(x, before):
        return kernels.activate(x, kind, before, may_round)
    gate, *value = x.chunk(1 if kind == "gelu" else 2, -1)
    y = F.silu(gate) if kind == "swiglu" else F.gelu(gate, approximate="tanh")
    y = y * value[0] if value else y
    return y if before is None else torch.cat([before, y], -1)


def to_fp8(x: Tensor) -> Rounded:
    if kernels := _kernels_for(x):
        return kernels.activate(x, None, None, True)
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return Rounded((x / scales).to(torch.float8_e4m3fn), scales.view(-1, 1))


def prepare_heads(
    streams: Sequence[Projection], rope: Tensor, heads: int, kv_heads: int, eps: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Split into heads, norm, join the streams in order and rotate. Returns q, k and v, each [B, T, heads, d].

    `rope` is complex, [B or 1, T, d / 2], and turns adjacent channels. Weights made for another pairing are
    reordered when they are loaded. A lone stream's `qkv` may be overwritten.
    """
    if kernels := _kernels_for(rope, *(tensor for stream in streams for tensor in stream)):
        return kernels.prepare_heads(streams, rope, heads, kv_heads, eps)
    parts = []
    for qkv, q_weight, k_weight in streams:
        q, k, v = qkv.unflatten(-1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], 2)
        if q_weight is not None and k_weight is not None:
            q, k = (F.rms_norm(x, x.shape[-1:], w.type_as(x), eps) for x, w in ((q, q_weight), (k, k_weight)))
        parts.append((q, k, v))
    q, k, v = parts[0] if len(parts) == 1 else (torch.cat(part, 1) for part in zip(*parts, strict=True))
    return rotate(q, rope).type_as(v), rotate(k, rope).type_as(v), v


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, cache: Cache | None = None) -> Tensor:
    """[B, T, heads, d] -> [B, T, heads * d]. The keys follow those in `cache`, and all heads share the `bias`."""
    if q.element_size() == 2 and (kernels := _kernels_for(q, k, v, *cache or ())):
        return kernels.attend(q, k, v, bias, cache)
    k, v = extend(cache, (k, v))
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    bias = None if bias is None else bias.to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2).flatten(2)


def extend(cache: Cache | None, more: Cache) -> Cache:
    return (torch.cat([cache[0], more[0]], 1), torch.cat([cache[1], more[1]], 1)) if cache else more


def rotate(x: Tensor, rope: Tensor) -> Tensor:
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
