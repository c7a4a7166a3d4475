"""Attention for the short sequences of a policy, with the cache read in place.

The queries of all heads that share a key head are rows of one block. Where that leaves too few blocks to fill the GPU,
the keys are split among several, and a second kernel weighs their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from deft.ops.fused import Cache

LOG2_E = tl.constexpr(math.log2(math.e))
ENOUGH_PROGRAMS = 96  # an H100 has 132 multiprocessors
FEW_KEYS = 192  # not worth a second kernel


@triton.jit
def _rows_of(starts, inside, FIRST: tl.constexpr, COUNT: tl.constexpr, D: tl.constexpr):
    i = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(starts[:, None] + i, inside[:, None] & (i < D), 0.0)


@triton.jit
def _attend(
    q, k, v, old_k, old_v, bias, out, weights,
    q_strides, k_strides, v_strides, old_k_strides, old_v_strides, bias_strides, queries, cached, keys, share, scale,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Blocks are powers of two, so a head of 72 channels is a `MAIN` of 64 and a `REST` of 16."""
    sample, kv, split = (tl.program_id(0) // KV).to(tl.int64), tl.program_id(0) % KV, tl.program_id(2)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    token, head = row // GROUP, kv * GROUP + row % GROUP
    is_query, q_rows = token < queries, q + sample * q_strides[0] + token * q_strides[1] + head * D
    q_main, main = _rows_of(q_rows, is_query, 0, MAIN, D), tl.zeros((ROWS, MAIN), tl.float32)
    if REST:
        q_rest, rest = _rows_of(q_rows, is_query, MAIN, REST, D), tl.zeros((ROWS, REST), tl.float32)
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(split * share, tl.minimum(keys, (split + 1) * share), KEYS):
        j = first + tl.arange(0, KEYS)
        is_key = j < keys
        k_rows = k + sample * k_strides[0] + (j - cached) * k_strides[1] + kv * D
        v_rows = v + sample * v_strides[0] + (j - cached) * v_strides[1] + kv * D
        if old_k is not None:
            k_rows = tl.where(j < cached, old_k + sample * old_k_strides[0] + j * old_k_strides[1] + kv * D, k_rows)
            v_rows = tl.where(j < cached, old_v + sample * old_v_strides[0] + j * old_v_strides[1] + kv * D, v_rows)
        scores = tl.dot(q_main, _rows_of(k_rows, is_key, 0, MAIN, D).T)
        if REST:
            scores = tl.dot(q_rest, _rows_of(k_rows, is_key, MAIN, REST, D).T, scores)
        scores *= scale * LOG2_E
        if bias is not None:
            added = bias + sample * bias_strides[0] + token[:, None] * bias_strides[1] + j[None, :]
            scores += tl.load(added, is_query[:, None] & is_key[None, :], 0.0).to(tl.float32) * LOG2_E
        scores = tl.where(is_key[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade, shares = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        peak, total, narrow = higher, total * fade + tl.sum(shares, 1), shares.to(q_main.dtype)
        main = tl.dot(narrow, _rows_of(v_rows, is_key, 0, MAIN, D), main * fade[:, None])
        if REST:
            rest = tl.dot(narrow, _rows_of(v_rows, is_key, MAIN, REST, D), rest * fade[:, None])

    place = ((sample * queries + token) * KV * GROUP + head) * tl.num_programs(2) + split
    if weights is not None:
        tl.store(weights + place, peak + tl.log2(total), is_query)
    out_rows, i, inverse = out + place[:, None] * D, tl.arange(0, MAIN)[None, :], (1 / total)[:, None]
    tl.store(out_rows + i, main * inverse, is_query[:, None] & (i < D))
    if REST:
        beyond = MAIN + tl.arange(0, REST)[None, :]
        tl.store(out_rows + beyond, rest * inverse, is_query[:, None] & (beyond < D))


@triton.jit
def _combine(parts, weights, out, splits, D: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    row, split, i = tl.program_id(0), tl.arange(0, SPLITS)[:, None], tl.arange(0, BLOCK)[None, :]
    logs = tl.load(weights + row * splits + split, split < splits, float("-inf"))
    values = tl.load(parts + (row * splits + split) * D + i, (split < splits) & (i < D), 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(out + row * D + i, tl.sum(values * shares, 0, keep_dims=True) / tl.sum(shares), i < D)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, cache: Cache | None) -> Tensor:
    (batch, queries, heads, width), kv_heads = q.shape, k.shape[2]
    cached, group = cache[0].shape[1] if cache else 0, heads // kv_heads
    keys, (q, k, v) = cached + k.shape[1], map(_dense_heads, (q, k, v))
    old_k, old_v = map(_dense_heads, cache) if cache and cached else (None, None)
    inputs = q, k, v, old_k, old_v, None if bias is None else bias.contiguous().expand(batch, 1, queries, keys)[:, 0]
    rows, step = 64 if queries * group > 32 else 16, 64 if width <= 128 else 32  # gaming GPUs have 99 KB a block
    grid = batch * kv_heads, triton.cdiv(queries * group, rows)
    wanted = max(1, ENOUGH_PROGRAMS // math.prod(grid)) if keys > FEW_KEYS else 1
    share = triton.cdiv(keys, wanted * step) * step
    splits, out = triton.cdiv(keys, share), q.new_empty(batch, queries, heads * width)
    parts, weights = out, None
    if splits > 1:
        parts, weights = (q.new_empty(batch * queries * heads, splits, n, dtype=torch.float32) for n in (width, 1))
    main = max(16, 1 << width.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(width - main)) if width > main else 0
    _attend[*grid, splits](
        *inputs,
        parts,
        weights,
        *((0, 0) if x is None else x.stride()[:2] for x in inputs),
        *(queries, cached, keys, share, width**-0.5, kv_heads, group, width, main, rest, rows, step),
        num_stages=2,
    )
    if splits > 1:
        blocks = map(triton.next_power_of_2, (splits, width))
        _combine[(len(parts),)](parts, weights, out, splits, width, *blocks, num_warps=2)
    return out


def _dense_heads(x: Tensor) -> Tensor:
    return x if x[0, 0].is_contiguous() else x.contiguous()
