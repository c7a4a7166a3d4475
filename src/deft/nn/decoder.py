"""The language decoder: pre-norm layers with grouped-query attention and SwiGLU, in Qwen3's and Llama's form."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from deft.nn.layers import GatedMLP, Norm, attend, frequencies, rotation
from deft.ops.fused import Projection, prepare_heads

Cache = tuple[Tensor, Tensor]  # one layer's keys and values, each [B, T, kv_heads, d]


@dataclass(frozen=True)
class DecoderConfig:
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    theta: float = 10_000.0
    eps: float = 1e-6
    qk_norm: bool = True
    sections: tuple[int, int, int] = (0, 0, 0)
    """How many rotary frequencies follow time, row and column. They interleave; time takes any left over.

    With none for rows and columns, the tokens of an image count on like text.
    """

    def rope(self, positions: Tensor) -> Tensor:  # [..., 3] as time, row, column; or [..., 1] -> [..., d / 2]
        count = self.head_width // 2
        if positions.shape[-1] == 3:
            positions = positions[..., [j % 3 if j < 3 * self.sections[j % 3] else 0 for j in range(count)]]
        return rotation(positions * frequencies(count, self.theta, positions.device))


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = c = config
        self.norm1, self.norm2 = Norm(c.width, c.eps, center=False), Norm(c.width, c.eps, center=False)
        self.qkv = nn.Linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_width, bias=False)
        self.q_norm = nn.Parameter(torch.ones(c.head_width)) if c.qk_norm else None
        self.k_norm = nn.Parameter(torch.ones(c.head_width)) if c.qk_norm else None
        self.out = nn.Linear(c.heads * c.head_width, c.width, bias=False)
        self.mlp = GatedMLP(c.width, c.mlp_width, bias=False)

    def forward(
        self, x: Tensor, rope: Tensor, bias: Tensor, cache: Cache | None = None, keep: int | None = None
    ) -> tuple[Tensor, Cache]:
        """`x` [B, T, D] follows the tokens in `cache`. With `keep`, only that many last rows are worked out."""
        projection = Projection(self.qkv(self.norm1(x)), self.q_norm, self.k_norm)
        q, k, v = prepare_heads([projection], rope, self.config.heads, self.config.kv_heads, self.config.eps)
        if cache:
            k, v = torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)
        if keep:
            x, q, bias = x[:, -keep:], q[:, -keep:], bias[..., -keep:, :].contiguous()
        x, h = self.norm2.add(x, self.out(attend(q, k, v, bias)))
        return x + self.mlp(h), (k, v)


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.depth))
        self.norm = Norm(config.width, config.eps, center=False)

    def forward(self, x: Tensor, rope: Tensor, bias: Tensor, keep: int) -> Tensor:  # [B, T, D] -> [B, keep, D]
        for i, layer in enumerate(self.layers, 1):
            x, _ = layer(x, rope, bias, keep=keep if i == len(self.layers) else None)
        return self.norm(x)
