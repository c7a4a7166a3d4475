import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")


def test_kernels_equal_their_definitions():
    """In another process, because Triton decides on import whether it interprets."""
    environment = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]


NORM = {"x_stride": "i32", "width": "i32", "eps": "fp32"}
HEADS = {"rope": "*fp32", "eps": "fp32"} | dict.fromkeys(
    ["qkv_stride", "rope_stride", "length", "start", "joined"], "i32"
)


@pytest.mark.parametrize(
    ("name", "types", "constants"),
    [
        ("_add_norm", NORM, {"CENTER": True, "BLOCK": 2048}),
        ("_add_norm", NORM, {"CENTER": False, "BLOCK": 4096, "update": None, "bias": None}),
        ("_glu", NORM, {"BLOCK": 1024}),
        ("_prepare_heads", HEADS, {"Q": 32, "KV": 8, "D": 128, "HEADS": 16, "BLOCK": 128}),
        (
            "_prepare_heads",
            HEADS,
            {"Q": 16, "KV": 16, "D": 72, "HEADS": 16, "BLOCK": 128, "q_weight": None, "k_weight": None},
        ),
        ("_to_fp8", NORM | {"out": "*fp8e4nv", "scales": "*fp32"}, {"LARGEST": 448.0, "BLOCK": 16384}),
    ],
)
def test_kernels_compile_for_an_h100(name, types, constants):
    from triton.backends.compiler import GPUTarget

    from deft.ops import kernels

    kernel = getattr(kernels, name)
    signature = {arg: "constexpr" if arg in constants else types.get(arg, "*bf16") for arg in kernel.arg_names}
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32))
    assert ".target sm_90" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
