"""From packed projections to normed and rotated heads."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from deft.ops.fused import Projection
from deft.ops.kernels.rows import as_rows

HEADS_BLOCK = 16


@triton.jit
def _prepare_heads(
    qkv, q_weight, k_weight, rope, out, qkv_stride, out_stride, rope_stride, length, start, joined, eps,
    Q: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, COUNT: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    sample, token = (row // length).to(tl.int64), start + row % length
    head, i = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (head < COUNT) & (i < D)
    raw = tl.load(qkv + row.to(tl.int64) * qkv_stride + head * D + i, inside, 0.0).to(tl.float32)
    turn = tl.load(rope + sample * rope_stride + (token + 0 * head) * D + i, inside, 0.0)
    x = raw
    if q_weight is not None:
        weight = tl.load(tl.where(head < Q, q_weight, k_weight) + i, inside, 0.0).to(tl.float32)
        x = raw * tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / D + eps) * weight
    cos, sin = tl.split(tl.reshape(turn, (HEADS, BLOCK // 2, 2)))
    a, b = tl.split(tl.reshape(x, (HEADS, BLOCK // 2, 2)))
    x = tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (HEADS, BLOCK))
    tl.store(out + (sample * joined + token) * out_stride + head * D + i, tl.where(head < Q + KV, x, raw), inside)


def prepare_heads(
    streams: Sequence[Projection], rope: Tensor, heads: int, kv_heads: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each stream is written straight to its place in the joined sequence. A lone one's values need not move."""
    turns, (joined, pairs), start = torch.view_as_real(rope.contiguous()), rope.shape[1:], 0
    sources, batch, is_lone = [as_rows(stream.qkv) for stream in streams], len(streams[0].qkv), len(streams) == 1
    out = sources[0] if is_lone else sources[0].new_empty(batch * joined, sources[0].shape[1])
    count = heads + kv_heads * (1 if is_lone else 2)
    block = min(HEADS_BLOCK, triton.next_power_of_2(count))
    for rows, (qkv, q_weight, k_weight) in zip(sources, streams, strict=True):
        strides = rows.stride(0), out.stride(0), 2 * joined * pairs if len(rope) > 1 else 0
        sizes = heads, kv_heads, 2 * pairs, count, block, triton.next_power_of_2(2 * pairs)
        arguments = rows, q_weight, k_weight, turns, out, *strides, qkv.shape[1], start, joined, eps, *sizes
        _prepare_heads[len(rows), triton.cdiv(count, block)](*arguments)
        start += qkv.shape[1]
    q, k, v = out.view(batch, joined, -1, 2 * pairs).split([heads, kv_heads, kv_heads], 2)
    return q, k, v
