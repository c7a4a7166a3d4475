"""Triton kernels for the operations in `fused.py`. All compute in float32 and round once."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from deft.ops.fused import FP8_MAX, Projection

GLU_BLOCK = 1024
HEADS_BLOCK = 16


@triton.jit
def _add_norm(x, update, weight, bias, total, normed, x_stride, width, eps, CENTER: tl.constexpr, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = i < width
    value = tl.load(x + row * x_stride + i, inside, 0.0).to(tl.float32)
    if update is not None:
        value = (value + tl.load(update + row * width + i, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + row * width + i, value, inside)
        value = value.to(tl.float32)
    if CENTER:
        value = tl.where(inside, value - tl.sum(value) / width, 0.0)
    value *= tl.rsqrt(tl.sum(value * value) / width + eps)
    if weight is not None:
        value *= tl.load(weight + i, inside, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + i, inside, 0.0).to(tl.float32)
    tl.store(normed + row * width + i, value, inside)


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool
) -> tuple[Tensor, Tensor]:
    rows, normed = _rows(x), x.new_empty(x.shape)
    total, update = (x, None) if update is None else (x.new_empty(x.shape), update.contiguous())
    block = triton.next_power_of_2(rows.shape[1])
    arguments = rows, update, weight, bias, total, normed, rows.stride(0), rows.shape[1], eps, center, block
    _add_norm[(len(rows),)](*arguments, num_warps=_warps(block))
    return total, normed


@triton.jit
def _glu(x, out, x_stride, width, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    value = tl.load(x + row * x_stride + width + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, gate * tl.sigmoid(gate) * value, i < width)


def glu(x: Tensor) -> Tensor:
    rows, width = _rows(x), x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width)
    _glu[len(rows), triton.cdiv(width, GLU_BLOCK)](rows, out, rows.stride(0), width, GLU_BLOCK)
    return out


@triton.jit
def _prepare_heads(
    qkv,
    q_weight,
    k_weight,
    rope,
    out,
    qkv_stride,
    rope_stride,
    length,
    start,
    joined,
    eps,
    Q: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    sample, token = row // length, start + row % length
    head, i = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (head < Q + 2 * KV) & (i < D)
    raw = tl.load(qkv + row * qkv_stride + head * D + i, inside, 0.0).to(tl.float32)
    x = raw
    if q_weight is not None:
        weight = tl.where(head < Q, tl.load(q_weight + i, i < D, 0.0), tl.load(k_weight + i, i < D, 0.0))
        x = raw * tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / D + eps) * weight.to(tl.float32)
    turn = tl.load(rope + sample * rope_stride + token * D + i, i < D, 0.0)
    cos, sin = tl.split(tl.reshape(turn, (1, BLOCK // 2, 2)))
    a, b = tl.split(tl.reshape(x, (HEADS, BLOCK // 2, 2)))
    x = tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (HEADS, BLOCK))
    place = ((sample * joined + token) * (Q + 2 * KV) + head) * D + i
    tl.store(out + place, tl.where(head < Q + KV, x, raw), inside)


def prepare_heads(
    streams: Sequence[Projection], rope: Tensor, heads: int, kv_heads: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each stream is written straight to its place in the joined sequence."""
    turns, first, start = torch.view_as_real(rope.contiguous()), streams[0].qkv, 0
    joined, count, width = rope.shape[1], heads + 2 * kv_heads, 2 * rope.shape[2]
    out = first.new_empty(len(first), joined, count, width)
    for qkv, q_weight, k_weight in streams:
        rows, length = _rows(qkv), qkv.shape[1]
        strides = rows.stride(0), joined * width if len(rope) > 1 else 0
        sizes = heads, kv_heads, width, HEADS_BLOCK, triton.next_power_of_2(width)
        grid = len(rows), triton.cdiv(count, HEADS_BLOCK)
        _prepare_heads[grid](rows, q_weight, k_weight, turns, out, *strides, length, start, joined, eps, *sizes)
        start += length
    q, k, v = out.split([heads, kv_heads, kv_heads], 2)
    return q, k, v


@triton.jit
def _to_fp8(x, out, scales, x_stride, width, LARGEST: tl.constexpr, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    value = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(value)), 1e-12) / LARGEST
    tl.store(out + row * width + i, (value / scale).to(out.dtype.element_ty), i < width)
    tl.store(scales + row, scale)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, block = _rows(x), triton.next_power_of_2(x.shape[1])
    out, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1, dtype=torch.float32)
    _to_fp8[(len(x),)](rows, out, scales, rows.stride(0), x.shape[1], FP8_MAX, block, num_warps=_warps(block))
    return out, scales


def _rows(x: Tensor) -> Tensor:
    """As a matrix whose rows are dense. A slice of columns, such as half of a packed projection, is not copied."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)
