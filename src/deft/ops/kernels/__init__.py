"""Triton kernels for the operations in `fused.py`. All compute in float32 and round once."""

from deft.ops.kernels.attention import attend
from deft.ops.kernels.heads import prepare_heads
from deft.ops.kernels.rows import activate, add_norm

__all__ = ["activate", "add_norm", "attend", "prepare_heads"]
