"""Linear layers for inference, whose weights are stored in the form that the device multiplies best."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.ops.fused import Rounded, to_fp8

FP8_ALIGNMENT = 16
BLOCKED_FROM = 1 << 17  # weights; below this, calling oneDNN costs more than it saves
WIDENED_AT_ONCE = 1 << 22  # weights; a larger copy would be fresh pages from the system each time
X86_VECTORS = ("AVX2", "AVX512")


class CompactLinear(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.register_buffer("weight", weight.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())


class WidenedLinear(CompactLinear):
    """Keeps bfloat16 and multiplies in float32. On a CPU without bfloat16 instructions that is ten times quicker."""

    def forward(self, x: Tensor) -> Tensor:
        wide, rows = x.float(), max(1, WIDENED_AT_ONCE // self.weight.shape[1])
        y = torch.cat([F.linear(wide, part.float()) for part in self.weight.split(rows)], -1)
        return (y if self.bias is None else y + self.bias).type_as(x)


class BlockedLinear(CompactLinear):
    """In oneDNN's own layout. With the few rows of an action model, rearranging the weights each call costs a fifth."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, None), bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:  # guided chunking
            return F.linear(x, self.weight.to_dense(), self.bias)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


class GeluLinear(CompactLinear):
    """On CUDA, where cuBLAS applies GELU's tanh form as it writes the product."""

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        y = torch._addmm_activation(self.bias, x.flatten(0, -2), self.weight.T, use_gelu=True)
        return y.view(*x.shape[:-1], -1)


class Fp8Linear(CompactLinear):
    """Weights and inputs in e4m3, scaled by row. Devices without fp8 get the rounding but not the speed."""

    scales: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        rounded, scales = to_fp8(weight)
        super().__init__(rounded, bias)
        self.register_buffer("scales", scales.view(1, -1))
        self.dtype = weight.dtype
        self.is_native = weight.is_cuda and torch.cuda.get_device_capability(weight.device) >= (8, 9)

    def forward(self, x: Tensor | Rounded) -> Tensor:
        if isinstance(x, Tensor) and x.requires_grad:  # guided chunking: rounding the input would have no gradient
            return F.linear(x, (self.weight.float() * self.scales.T).type_as(x), self.bias)
        values, scales = x if isinstance(x, Rounded) else to_fp8(x)
        rows = values.flatten(0, -2)
        if self.is_native:
            sides = rows, self.weight.T, scales, self.scales
            y = torch._scaled_mm(*sides, self.bias, out_dtype=self.dtype, use_fast_accum=True)
        else:
            y = (F.linear(rows.float(), self.weight.float()) * scales * self.scales).to(self.dtype)
            y = y if self.bias is None else y + self.bias
        return y.view(*values.shape[:-1], -1)


def compact(layer: nn.Linear, fp8: bool) -> nn.Module:
    weight = layer.weight.detach()
    if fp8 and not any(side % FP8_ALIGNMENT for side in weight.shape):
        return Fp8Linear(weight, layer.bias)
    if weight.is_cpu and weight.dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported():
        return WidenedLinear(weight, layer.bias)
    if weight.is_cpu and weight.numel() >= BLOCKED_FROM and torch.backends.cpu.get_cpu_capability() in X86_VECTORS:
        return BlockedLinear(weight, layer.bias)
    return layer
