"""Changes to a loaded network that keep its function and make it quicker. It can no longer be saved or trained."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.nn.joint import ParallelStream
from deft.nn.layers import GatedMLP

ALIGNMENT = 64  # matrix kernels slow down severalfold on widths that are not multiples of 8, and like this best


@torch.no_grad()
def streamline(network: nn.Module) -> None:
    for module in list(network.modules()):
        if isinstance(module, GatedMLP):
            _pad(module)
        elif isinstance(module, ParallelStream):
            _fold(module)
    network.requires_grad_(False).eval()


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
    stream.narrow, stream.out = nn.Identity(), _linear(weight.type_as(out.weight), bias.type_as(out.weight))


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer
