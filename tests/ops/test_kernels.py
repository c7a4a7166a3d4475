import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from deft.ops.fused import Projection, Residual

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")


def test_kernels_equal_their_definitions():
    """In another process, because Triton decides on import whether it interprets."""
    environment = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]


@pytest.mark.parametrize(("capability", "shared_kb"), [(90, 227), (89, 99)], ids=["h100", "rtx4090"])
def test_kernels_compile_and_fit(monkeypatch, capability, shared_kb):
    """With the arguments of real calls, at the released sizes."""
    from triton.backends.compiler import GPUTarget

    from deft.ops import kernels

    def compile_only(kernel, grid):
        return lambda *arguments, **options: compiled.append(kernel.warmup(*arguments, grid=grid, **options))

    def blank(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    compiled, driver = (
        [],
        Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32), get_current_device=lambda: -capability),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    x, vector, rope = blank(1, 50, 6144), blank(6144), torch.empty(1, 50, 64, dtype=torch.complex64)
    kernels.add_norm(Residual(x, x, vector), vector, vector, 1e-6, "layer", True)
    kernels.activate(x, "swiglu", x, False)
    kernels.prepare_heads([Projection(x, vector, vector)], rope, 32, 8, 1e-6)
    kernels.attend(*blank(3, 12, 256, 16, 72), None, None)
    kernels.attend(blank(1, 265, 32, 128), *blank(2, 1, 265, 8, 128), torch.empty(1, 1, 265, 265), None)
    kernels.attend(blank(1, 50, 8, 256), *blank(2, 1, 50, 1, 256), blank(1, 1, 1, 610), tuple(blank(2, 1, 560, 1, 256)))
    assert {kernel.name for kernel in compiled} == {"_add_norm", "_activate", "_prepare_heads", "_attend", "_combine"}
    assert all(f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"] for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) <= shared_kb * 1024
