"""The language decoder: pre-norm layers with grouped-query attention and a GLU, as in Qwen3, Llama and Gemma."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from deft.nn.layers import Block, GatedMLP, Norm, frequencies, rotation
from deft.ops.fused import ActivationKind, Cache, Projection, Residual, attend, prepare_heads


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
    activation: ActivationKind = "swiglu"
    adaptive: bool = False
    """The norms have no weights. Each is given a weight, a bias and a gate for the branch that follows it."""

    def rope(self, positions: Tensor) -> Tensor:  # [..., 3] as time, row, column; or [..., 1] -> [..., d / 2]
        count = self.head_width // 2
        if positions.shape[-1] == 3:
            positions = positions[..., [j % 3 if j < 3 * self.sections[j % 3] else 0 for j in range(count)]]
        return rotation(positions * frequencies(count, self.theta, positions.device))


class DecoderLayer(Block):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = c = config
        self.norm1, self.norm2 = _norm(c), _norm(c)
        self.qkv = nn.Linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_width, bias=False)
        self.q_norm = nn.Parameter(torch.ones(c.head_width)) if c.qk_norm else None
        self.k_norm = nn.Parameter(torch.ones(c.head_width)) if c.qk_norm else None
        self.out = nn.Linear(c.heads * c.head_width, c.width, bias=False)
        self.mlp = GatedMLP(c.width, c.mlp_width, False, c.activation)

    def forward(
        self,
        stream: Residual,
        rope: Tensor,
        bias: Tensor,
        cache: Cache | None = None,
        keep: int | None = None,
        modulation: Sequence[Tensor] = (),
    ) -> tuple[Residual, Cache]:
        """The tokens, [B, T, D], follow those in `cache`. With `keep`, only that many last rows are worked out.

        Also returns these tokens' own keys and values.
        """
        gates = modulation[2::3] or (None, None)
        x, h = self.norm1.add(stream, *modulation[:2])
        projection = Projection(self.qkv(h), self.q_norm, self.k_norm)
        q, k, v = prepare_heads([projection], rope, self.config.heads, self.config.kv_heads, self.config.eps)
        if keep:
            x, q, bias = x[:, -keep:], q[:, -keep:], bias[..., -keep:, :].contiguous()
        x, h = self.norm2.add(Residual(x, self.out(attend(q, k, v, bias, cache)), gates[0]), *modulation[3:5])
        return Residual(x, self.mlp(h), gates[1]), (k, v)


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.depth))
        self.norm = _norm(config)

    def forward(
        self,
        x: Tensor,
        rope: Tensor,
        bias: Tensor,
        keep: int | None,
        caches: Sequence[Cache] = (),
        taps: Sequence[Tensor] = (),
        modulation: Sequence[Tensor] = (),
    ) -> tuple[Tensor, list[Cache]]:  # [B, T, D] -> [B, keep, D], and each layer's keys and values of `x`
        """`taps` are added to the first tokens after the first layers. `modulation` holds three tensors a norm."""
        stream, found, last = Residual(x), [], len(self.layers) - 1
        for i, layer in enumerate(self.layers):
            cache, own = caches[i] if caches else None, modulation[6 * i : 6 * i + 6]
            stream, cache = layer(stream, rope, bias, cache, keep if i == last else None, own)
            found.append(cache)
            if i < min(len(taps), last):
                stream = add_tap(stream, taps[i])
        return self.norm.add(stream, *modulation[-3:-1])[1], found


def add_tap(stream: Residual, tap: Tensor) -> Residual:
    x = stream.total()
    x[:, : tap.shape[1]] += tap
    return Residual(x)


def _norm(config: DecoderConfig) -> Norm:
    return Norm(None if config.adaptive else config.width, config.eps, "rms")
