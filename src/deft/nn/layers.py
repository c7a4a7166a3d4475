"""Small pieces that every transformer here is made of."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.ops import fused

HIDDEN = -1e9  # finite, so that a padding row which sees no key yields no NaN


class Norm(nn.Module):
    """Layer norm, or RMS norm if not `center`. With no `width` it has no parameters."""

    def __init__(self, width: int | None = None, eps: float = 1e-6, center: bool = True) -> None:
        super().__init__()
        self.eps, self.center = eps, center
        self.weight = nn.Parameter(torch.ones(width)) if width else None
        self.bias = nn.Parameter(torch.zeros(width)) if width and center else None

    def forward(self, x: Tensor) -> Tensor:
        return fused.norm(x, self.weight, self.bias, self.eps, self.center)

    def add(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """`x + update`, and its norm."""
        return fused.add_norm(x, update, self.weight, self.bias, self.eps, self.center)


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class GatedMLP(nn.Module):
    """SwiGLU. The rows of `up` are the gates, then the values."""

    def __init__(self, width: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * hidden, bias), nn.Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(fused.glu(self.up(x)))


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:  # [B, T, heads, d] -> [B, T, heads * d]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    bias = None if bias is None else bias.to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2).flatten(2)


def to_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask in the form that attention adds to its scores. Made once, not once a layer."""
    return (~visible).to(dtype) * HIDDEN


def causal_bias(valid: Tensor, queries: int, dtype: torch.dtype) -> Tensor:  # [B, S] -> [B, 1, queries, S]
    """For the last `queries` of S tokens, each seeing the valid tokens up to itself."""
    keys = valid.shape[1]
    return to_bias(valid[:, None, None] & valid.new_ones(queries, keys).tril(keys - queries), dtype)


@functools.cache
def frequencies(count: int, theta: float, device: torch.device | None = None) -> Tensor:  # -> [count]
    return (theta ** -(torch.arange(count, dtype=torch.float32) / count)).to(device)


def rotation(angles: Tensor) -> Tensor:
    """Angles as the unit complex numbers that `prepare_heads` takes."""
    return torch.complex(angles.cos(), angles.sin())


def sinusoid(u: Tensor, width: int) -> Tensor:  # [...] -> [..., width]
    angles = u[..., None].float() * frequencies(width // 2, 10_000.0, u.device)
    return torch.cat([angles.sin(), angles.cos()], -1)
