"""Changes that make a loaded network quicker. Afterwards it can be neither saved nor trained."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.nn.joint import ParallelStream
from deft.nn.layers import Activation, Block, GatedMLP, Norm
from deft.nn.linear import Fp8Linear, GeluLinear, compact
from deft.nn.tower import Merger, TowerBlock
from deft.nn.weights import Undrawn

ALIGNMENT = 64  # matrix kernels slow down severalfold on widths that are not multiples of 8, and like this best


@torch.no_grad()
def streamline(network: nn.Module, device: torch.device, fp8: bool) -> None:
    """Pad, fold and compact. Blocks move to `device` one by one, so it never holds more than the result and a block.

    With `fp8`, only blocks are rounded. The layers that meet pixels, states and actions hold few weights.
    """
    for block in [module for module in network.modules() if isinstance(module, Block | Merger)]:
        for part in list(block.to(device).modules()):
            if isinstance(part, ParallelStream):
                _fold(part)
            elif isinstance(part, GatedMLP):
                _pad(part)
        _compact(block, fp8)
        if isinstance(block, Block):
            _fuse(block)
    _compact(network.to(device), fp8=False)
    network.requires_grad_(False).eval()


def _compact(module: nn.Module, fp8: bool) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, compact(child, fp8))
        else:
            _compact(child, fp8)


def _fuse(block: Any) -> None:
    if all(isinstance(layer, Fp8Linear) for layer in block.modules() if hasattr(layer, "in_features")):
        for feeder in block.modules():
            if isinstance(feeder, Norm | Activation):
                feeder.feeds_fp8 = True
    elif isinstance(block, TowerBlock) and isinstance(block.mlp.activation, Activation):
        up = block.mlp.up
        if isinstance(up, nn.Linear) and up.weight.is_cuda:
            block.mlp.up, block.mlp.activation = GeluLinear(up.weight, up.bias), nn.Identity()  # type: ignore[assignment]


def _pad(mlp: GatedMLP) -> None:
    extra = -mlp.down.in_features % ALIGNMENT
    if extra:
        weight = F.pad(mlp.up.weight.unflatten(0, (2, -1)), (0, 0, 0, extra)).flatten(0, 1)
        bias = None if mlp.up.bias is None else F.pad(mlp.up.bias.view(2, -1), (0, extra)).flatten()
        mlp.up, mlp.down = _linear(weight, bias), _linear(F.pad(mlp.down.weight, (0, extra)), mlp.down.bias)


def _fold(stream: ParallelStream) -> None:
    """`narrow` feeds `out` with nothing between them, and their product is smaller than the two."""
    narrow, out = stream.narrow, stream.out
    assert isinstance(narrow, nn.Linear)
    direct, through = out.weight.float().split([out.in_features - narrow.out_features, narrow.out_features], 1)
    weight, bias = torch.cat([direct, through @ narrow.weight.float()], 1), out.bias + through @ narrow.bias.float()
    stream.narrow, stream.out = None, _linear(weight.type_as(out.weight), bias.type_as(out.weight))


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    with Undrawn():
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer
