"""Each kernel against its definition. `test_kernels.py` runs this file in Triton's interpreter, or on a GPU."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from deft.nn.layers import rotation, to_bias
from deft.ops import fused
from tests.cases import FULL, assert_same_chunk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2}
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter cannot multiply in bfloat16


@pytest.fixture(params=TOLERANCES, ids=str)
def random(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(*shape, device=DEVICE).to(request.param)


def both(operation, *args):
    assert fused._kernels_for(torch.ones(1, device=DEVICE))
    with mock.patch.object(fused, "_kernels_on", return_value=None):
        expected = tree_map_only(torch.Tensor, torch.clone, operation(*args))  # a kernel may work in place
    return operation(*args), expected


def check(operation, *args):
    actual, expected = both(operation, *args)
    tolerance = TOLERANCES[(actual[0] if isinstance(actual, tuple) else actual).dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("width", [3, 72, 1153])
@pytest.mark.parametrize(
    ("kind", "vectors"), [("layer", 2), ("layer", 0), ("rms", 1), ("rms", 3), ("variance", 1)], ids=str
)
def test_norms(random, width, kind, vectors):
    weight, bias, gate = (random(width) if i < vectors else None for i in range(3))
    x = random(2, 5, width + 7)[:, 2:, :width] + 1
    check(fused.add_norm, fused.Residual(random(3, width + 7)[:, 7:]), weight, bias, 1e-6, kind)
    check(fused.add_norm, fused.Residual(x, random(2, width, 3).mT, gate), weight, bias, 1e-5, kind)


@pytest.mark.parametrize(("kind", "width"), [("swiglu", 1), ("swiglu", 1025), ("geglu", 149), ("gelu", 149)])
def test_activations(random, kind, width):
    x = 3 * random(2, 3, 2 * width + 5)[..., 5:]
    check(fused.activate, x, kind)
    check(fused.activate, x, kind, random(2, 4, 37)[:, 1:])


@pytest.mark.parametrize(
    ("batch", "queries", "cached", "heads", "kv_heads", "width", "bias_rows"),
    [(1, 1, 0, 1, 1, 4, 0), (2, 70, 0, 2, 2, 72, 0), (2, 37, 45, 6, 2, 28, 37), (1, 5, 300, 8, 1, 256, 1)],
)
def test_attention(batch, queries, cached, heads, kv_heads, width, bias_rows):
    """Against float64. The last case splits its keys, and hides all those of the first split."""
    torch.manual_seed(0)
    packed = torch.randn(batch, queries, heads + 2 * kv_heads, width, device=DEVICE).to(HALF)
    cache = torch.randn(2, batch, cached, kv_heads, width, device=DEVICE).to(HALF)
    visible = torch.rand(batch, 1, bias_rows, cached + queries, device=DEVICE) < 0.7
    visible[..., : cached // 2] = False
    bias = to_bias(visible, torch.float32) if bias_rows else None
    actual, expected = (
        fused.attend(*x.split([heads, kv_heads, kv_heads], 2), bias, tuple(kept) if cached else None)
        for x, kept in ((packed, cache), (packed.double(), cache.double()))
    )
    torch.testing.assert_close(actual.double(), expected, atol=2 * torch.finfo(HALF).eps, rtol=torch.finfo(HALF).eps)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(1, 1, 4), (6, 2, 28), (16, 16, 72)])
@pytest.mark.parametrize(("has_norm", "rope_rows"), [(True, 1), (False, 2)])
def test_prepare_heads(random, heads, kv_heads, width, has_norm, rope_rows):
    def stream(length):
        qkv = random(2, length, (heads + 2 * kv_heads) * width + 6)[..., :-6]
        return fused.Projection(qkv, *(random(width) for _ in range(2 * has_norm)))

    rope = rotation(random(rope_rows, 9, width // 2).float())[:, 3:]
    check(fused.prepare_heads, [stream(6)], rope, heads, kv_heads)
    check(fused.prepare_heads, [stream(1), stream(3), stream(2)], rope, heads, kv_heads)


@pytest.mark.parametrize("width", [16, 1168])
def test_to_fp8(random, width):
    x = random(4, width) * torch.tensor([[0], [1e-3], [1], [300]], device=DEVICE).to(random(1).dtype)
    (rounded, scales), (expected, expected_scales) = both(fused.to_fp8, x)
    torch.testing.assert_close(scales, expected_scales)
    rounded, expected = rounded.float(), expected.float()
    if DEVICE == "cpu":  # the interpreter's own cast drops the carry when it rounds up to a power of two
        rounded = torch.where(
            (torch.frexp(expected).mantissa.abs() == 0.5) & (rounded == expected / 2), expected, rounded
        )
    torch.testing.assert_close(rounded, expected, rtol=1 / 8, atol=2**-6)  # a tie may go either way
    assert (rounded == expected).float().mean() > 0.99


def test_rounding_on_the_way_out(random):
    x, weight = random(2, 3, 288), random(288)
    for operation in (
        lambda rounds: fused.add_norm(fused.Residual(x, x), weight, weight, 1e-6, "layer", rounds)[1],
        lambda rounds: fused.activate(x, "swiglu", x[..., :32], rounds),
    ):
        (values, scales), exact = operation(True), operation(False).float().flatten(0, 1)
        torch.testing.assert_close(scales * fused.FP8_MAX, exact.abs().amax(1, keepdim=True), rtol=1e-2, atol=0)
        errors = (values.float().flatten(0, 1) * scales - exact).abs() / (exact.abs() + scales)
        assert errors.quantile(0.9) < 1 / 15  # see above for the interpreter's others


def test_a_whole_policy():
    chunk = FULL.load(device=DEVICE, dtype="float32").session().act(FULL.observation(0, 0), noise=FULL.noise(0, 0))
    assert_same_chunk(chunk, FULL.actions(0, 0))
