"""Each kernel against its definition. `test_kernels.py` runs this file in Triton's interpreter, or on a GPU."""

from unittest import mock

import pytest
import torch

from deft.nn.layers import rotation
from deft.ops import fused
from tests.cases import FULL, assert_same_chunk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2}


@pytest.fixture(params=TOLERANCES, ids=str)
def random(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(*shape, device=DEVICE).to(request.param)


def both(operation, *args):
    assert fused._kernels_for(torch.ones(1, device=DEVICE))
    actual = operation(*args)
    with mock.patch.object(fused, "_kernels_on", return_value=None):
        return actual, operation(*args)


def check(operation, *args):
    actual, expected = both(operation, *args)
    tolerance = TOLERANCES[(actual[0] if isinstance(actual, tuple) else actual).dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("width", [3, 72, 1153])
@pytest.mark.parametrize(("center", "has_weight"), [(True, True), (True, False), (False, True)])
def test_norms(random, width, center, has_weight):
    weight, bias = random(width) if has_weight else None, random(width) if center and has_weight else None
    x = random(2, 5, width + 7)[:, 2:, :width] + 1
    check(fused.norm, random(3, width + 7)[:, 7:], weight, bias, 1e-6, center)
    check(fused.add_norm, x, random(2, width, 3).mT, weight, bias, 1e-5, center)


@pytest.mark.parametrize("width", [1, 149, 1025])
def test_glu(random, width):
    check(fused.glu, random(2, 3, 2 * width + 5)[..., 5:])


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


def test_a_whole_policy():
    chunk = FULL.load(device=DEVICE, dtype="float32").session().act(FULL.observation(0, 0), noise=FULL.noise(0, 0))
    assert_same_chunk(chunk, FULL.actions(0, 0))
