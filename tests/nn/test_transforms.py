import numpy as np
import torch
from torch import nn

from deft.nn.linear import Fp8Linear
from tests.cases import FULL, PLAIN, assert_close, assert_same_chunk


def test_fp8_rounds_each_row_by_its_own_scale():
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 64, bias=False), torch.randn(2, 3, 256) * torch.tensor([[1e-4], [1], [1e4]])
    with torch.no_grad():
        exact = layer(x)
        error = (Fp8Linear(layer.weight, None)(x) - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert 0.01 < error.min() < error.max() < 0.06  # three bits of mantissa in each factor


def test_fp8_is_used_only_when_asked_for_and_allows_guidance():
    def rounded(policy):
        return sum(isinstance(module, Fp8Linear) for module in policy.model.network.modules())

    policy = PLAIN.load(dtype="fp8")
    assert rounded(PLAIN.load(dtype="bfloat16")) == 0 < rounded(policy)
    session = policy.session()
    session.act(PLAIN.observation(0, 0), noise=PLAIN.noise(0, 0))
    guided = session.act(PLAIN.observation(1, 0), delay=2, executed=3, noise=PLAIN.noise(1, 0)).scaled["action"]
    unguided = PLAIN.outputs["actions_normalized"][1, 0]
    expected = PLAIN.outputs["rtc.guided"][0]
    assert np.abs(guided - expected).mean() < np.abs(unguided - expected).mean() / 4


def test_weights_in_the_cpus_own_layout_give_the_golden_actions(monkeypatch):
    monkeypatch.setattr("deft.nn.linear.BLOCKED_FROM", 0)
    session = FULL.load().session(rtc="guided", reanchor=False)
    assert_same_chunk(session.act(FULL.observation(0, 0), noise=FULL.noise(0, 0)), FULL.actions(0, 0))
    guided = session.act(FULL.observation(1, 0), delay=2, executed=3, noise=FULL.noise(1, 0))
    assert_close(guided.scaled["action"], FULL.outputs["rtc.guided"][0])
