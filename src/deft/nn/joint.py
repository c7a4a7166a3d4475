"""Attention over several streams of tokens, each with weights and a width of its own."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from deft.nn.layers import Activation, Block, GatedMLP, Norm
from deft.ops.fused import Projection, Residual, attend, prepare_heads


class Stream(nn.Module):
    """One stream's share of a block: `open` comes before the attention, and `close` after it."""

    def __init__(self, head_width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = Norm(), nn.Dropout(dropout)
        self.q_norm, self.k_norm = nn.Parameter(torch.ones(head_width)), nn.Parameter(torch.ones(head_width))


class SerialStream(Stream):
    """Attention, then an MLP."""

    def __init__(self, width: int, heads: int, head_width: int, hidden: int, dropout: float) -> None:
        super().__init__(head_width, dropout)
        self.qkv, self.out = nn.Linear(width, 3 * heads * head_width), nn.Linear(heads * head_width, width)
        self.mlp = GatedMLP(width, hidden, bias=True)

    def open(self, stream: Residual) -> list[Tensor]:
        x, h = self.norm.add(stream)
        return [self.qkv(h), x]

    def close(self, attended: Tensor, x: Tensor) -> Residual:
        x, h = self.norm.add(Residual(x, self.out(self.dropout(attended))))
        return Residual(x, self.mlp(h))


class ParallelStream(Stream):
    """Attention and an MLP side by side, sharing one projection in and one out."""

    def __init__(self, width: int, head_width: int, hidden: int, narrowed: int, dropout: float) -> None:
        super().__init__(head_width, dropout)
        self.parts = [3 * width, 2 * hidden]
        self.up = nn.Linear(width, sum(self.parts))
        self.activation = Activation("swiglu")
        self.narrow: nn.Linear | None = nn.Linear(hidden, narrowed)  # None once it is folded into `out`
        self.out = nn.Linear(width + narrowed, width)

    def open(self, stream: Residual) -> list[Tensor]:
        x, h = self.norm.add(stream)
        return [*self.up(h).split(self.parts, -1), x]

    def close(self, attended: Tensor, gated: Tensor, x: Tensor) -> Residual:
        if self.narrow is None:
            return Residual(x, self.out(self.activation(gated, attended)))
        return Residual(x, self.dropout(self.out(torch.cat([attended, self.narrow(self.activation(gated))], -1))))


class JointBlock(Block):
    def __init__(self, streams: Sequence[Stream], heads: int) -> None:
        super().__init__()
        self.streams, self.heads = nn.ModuleList(streams), heads

    def forward(
        self, xs: Sequence[Residual], rope: Tensor, bias: Tensor | None, keep: int | None = None
    ) -> list[Residual]:
        """Each of `xs` is [B, T, D]. With `keep`, only that many last rows of each are worked out."""
        streams = cast(Sequence[SerialStream | ParallelStream], self.streams)
        opened = [stream.open(x) for stream, x in zip(streams, xs, strict=True)]
        projections = [Projection(parts[0], s.q_norm, s.k_norm) for s, parts in zip(streams, opened, strict=True)]
        q, k, v = prepare_heads(projections, rope, self.heads, self.heads)
        attended = attend(q, k, v, bias).split([parts[0].shape[1] for parts in opened], 1)
        return [
            stream.close(*(rows[:, -keep:] if keep else rows for rows in (own, *parts[1:])))
            for stream, own, parts in zip(streams, attended, opened, strict=True)
        ]
