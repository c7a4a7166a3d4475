"""Small pieces that every transformer here is made of."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from deft.ops import fused
from deft.ops.fused import ActivationKind, NormKind, Residual, Rounded

HIDDEN = -1e9  # finite, so that a padding row which sees no key yields no NaN


class Block(nn.Module):
    """What is sharded, recomputed or rounded as one. Its norms and activations feed linear layers and nothing else."""


class Norm(nn.Module):
    """With no `width` it has no parameters."""

    def __init__(self, width: int | None = None, eps: float = 1e-6, kind: NormKind = "layer") -> None:
        super().__init__()
        self.eps, self.kind, self.feeds_fp8 = eps, kind, False
        self.weight = nn.Parameter(torch.ones(width)) if width else None
        self.bias = nn.Parameter(torch.zeros(width)) if width and kind == "layer" else None

    def forward(self, x: Tensor) -> Tensor | Rounded:
        return self.add(Residual(x))[1]

    def add(self, stream: Residual, *modulation: Tensor) -> tuple[Tensor, Any]:
        """The stream's total, and its norm. A `modulation` is a weight and a bias to use in place of its own."""
        weight, bias = modulation or (self.weight, self.bias)
        return fused.add_norm(stream, weight, bias, self.eps, self.kind, self.feeds_fp8)


class Activation(nn.Module):
    def __init__(self, kind: ActivationKind) -> None:
        super().__init__()
        self.kind, self.feeds_fp8 = kind, False

    def forward(self, x: Tensor, before: Tensor | None = None) -> Tensor | Rounded:
        return fused.activate(x, self.kind, before, self.feeds_fp8)


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class GatedMLP(nn.Module):
    """The rows of `up` are the gates, then the values."""

    def __init__(self, width: int, hidden: int, bias: bool, kind: ActivationKind = "swiglu") -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * hidden, bias), nn.Linear(hidden, width, bias)
        self.activation = Activation(kind)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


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
