"""Low-rank adapters: a frozen layer learns through the product of two thin matrices."""

import re

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SMALL = 2**16  # weights of a layer; adding the product to so few costs less than two more passes over the input
BLOCKS = r"\.layers\.\d+\.(qkv|out|cross_q|cross_out|mlp\.(up|down))$|\.streams\.\d+\.(qkv|up|out)$"


class LoRALinear(nn.Linear):
    """Keeps the layer's own tensor names, and adds `lora_a` and `lora_b`. It starts as the layer was."""

    def __init__(self, layer: nn.Linear, rank: int, scale: float) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias, self.scale = layer.weight, layer.bias, scale
        bound, device = layer.in_features**-0.5, layer.weight.device
        self.lora_a = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound).to(device))
        self.lora_b = nn.Parameter(torch.zeros(layer.out_features, rank, device=device))

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.numel() <= SMALL:
            weight = merged(self.weight, self.lora_a, self.lora_b, self.scale)
            return F.linear(input, weight.type_as(input), self.bias)
        a, b = self.lora_a.type_as(input), self.lora_b.type_as(input)
        return super().forward(input) + F.linear(F.linear(input, a) * self.scale, b)


def attach(network: nn.Module, pattern: str, rank: int, scale: float) -> None:
    """To each frozen linear layer whose name has the `pattern`."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear) and re.search(pattern, name) and not layer.weight.requires_grad:
            network.set_submodule(name, LoRALinear(layer, rank, scale))


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale)
