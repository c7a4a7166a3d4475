"""Norms and activations. Each can round its rows to fp8 on the way out."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from deft.ops import fused
from deft.ops.fused import ActivationKind, NormKind, Residual, Rounded

FP8_MAX = tl.constexpr(fused.FP8_MAX)
ACTIVATION_BLOCK = 1024


@triton.jit
def _load(pointers, inside):
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _store(out, scales, row, i, width, value):
    """With `scales`, `value` must be the whole row, and zero past its end."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(value)), 1e-12) / FP8_MAX
        tl.store(scales + row, scale)
        value *= 1 / scale
    tl.store(out + row * width + i, value.to(out.dtype.element_ty), i < width)


@triton.jit
def _add_norm(
    x, update, gate, weight, bias, total, out, scales, x_stride, width, eps,
    KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = i < width
    value = _load(x + row * x_stride + i, inside)
    # Asked for first, so that they arrive during the sums.
    factor = 1.0 if weight is None else _load(weight + i, inside)
    shift = 0.0 if bias is None else _load(bias + i, inside)
    if update is not None:
        value += _load(update + row * width + i, inside) * (1.0 if gate is None else _load(gate + i, inside))
        value = value.to(total.dtype.element_ty)
        tl.store(total + row * width + i, value, inside)
        value = value.to(tl.float32)
    spread = value if KIND == "rms" else tl.where(inside, value - tl.sum(value) / width, 0.0)
    variance = tl.sum(spread * spread) / (width - 1 if KIND == "variance" else width)
    _store(
        out, scales, row, i, width, (spread if KIND == "layer" else value) * tl.rsqrt(variance + eps) * factor + shift
    )


def add_norm(
    stream: Residual, weight: Tensor | None, bias: Tensor | None, eps: float, kind: NormKind, rounds: bool
) -> tuple[Tensor, Tensor | Rounded]:
    x, update, gate = stream
    rows, (out, scales), block = as_rows(x), _outputs(x, x.shape[-1], rounds), triton.next_power_of_2(x.shape[-1])
    total, update = (x, None) if update is None else (x.new_empty(x.shape), update.contiguous())
    arguments = rows, update, gate, weight, bias, total, out, scales, rows.stride(0), rows.shape[1], eps, kind, block
    _add_norm[(len(rows),)](*arguments, num_warps=_warps(len(rows), block))
    return total, out if scales is None else Rounded(out, scales)


@triton.jit
def _activate(
    x, before, out, scales, x_stride, before_stride, first, width,
    KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, inside = x + row * x_stride + (i - first), (i >= first) & (i < width)
    value = _load(own, inside)
    if KIND is not None:  # GELU's tanh is a sigmoid of twice the argument
        steep = value if KIND == "swiglu" else value * (1.5957691216057308 + 0.07135481627260025 * value * value)
        value = tl.fdiv(value, 1 + tl.exp(-steep))
        if KIND != "gelu":
            value *= _load(own + (width - first), inside)
    if before is not None:
        value += _load(before + row * before_stride + i, i < first)
    _store(out, scales, row, i, width, value)


def activate(x: Tensor, kind: ActivationKind | None, before: Tensor | None, rounds: bool) -> Tensor | Rounded:
    rows, before = as_rows(x), None if before is None else as_rows(before)
    before_stride, first = (0, 0) if before is None else (before.stride(0), before.shape[1])
    width = first + x.shape[-1] // (2 if kind in ("geglu", "swiglu") else 1)
    (out, scales), block = _outputs(x, width, rounds), triton.next_power_of_2(width) if rounds else ACTIVATION_BLOCK
    arguments = rows, before, out, scales, rows.stride(0), before_stride, first, width, kind, block
    _activate[len(rows), triton.cdiv(width, block)](*arguments, num_warps=_warps(len(rows), block))
    return out if scales is None else Rounded(out, scales)


def as_rows(x: Tensor) -> Tensor:
    """As a matrix whose rows are dense. A slice of columns, such as half of a packed projection, is not copied."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _outputs(x: Tensor, width: int, rounds: bool) -> tuple[Tensor, Tensor | None]:
    out = x.new_empty(*x.shape[:-1], width, dtype=torch.float8_e4m3fn if rounds else x.dtype)
    return out, x.new_empty(x.shape[:-1].numel(), 1, dtype=torch.float32) if rounds else None


def _warps(rows: int, block: int) -> int:
    """With few rows, only more threads to a row can fill the GPU."""
    return min(max(block // (256 if rows < 512 else 512), 1), 32 if rows < 512 else 8)
