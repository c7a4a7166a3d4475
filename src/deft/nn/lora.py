"""Low-rank adapters: a frozen layer learns through the product of two thin matrices."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LoRALinear(nn.Linear):
    """Keeps the layer's own tensor names, and adds `lora_a` and `lora_b`. It starts as the layer was."""

    def __init__(self, layer: nn.Linear, rank: int, scale: float) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias, self.scale = layer.weight, layer.bias, scale
        bound, device = layer.in_features**-0.5, layer.weight.device
        self.lora_a = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound).to(device))
        self.lora_b = nn.Parameter(torch.zeros(layer.out_features, rank, device=device))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + F.linear(F.linear(input, self.lora_a) * self.scale, self.lora_b)


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale)
