"""Drawing actions, their probabilities, and the update."""

import numpy as np
import pytest
import torch
from scipy import stats

import deft
from deft.adapt.adapter import Adapted
from deft.adapt.choices import chooser_for
from deft.adapt.grpo import Improver, Plans
from deft.adapt.settings import Settings
from deft.adapt.setup import Start
from deft.nn import flow
from deft.nn.ratio import clipped_loss
from deft.runtime.engine import Engine, join
from deft.runtime.session import Session
from tests.cases import assert_close
from tests.factories import named_observation, train
from tests.models.test_families import RUNS

KINDS = RUNS | {"rldx": ("rldx-tiny", {"modules": ["memory"], "frames": 2})}


@pytest.fixture(scope="module", params=["rldx", "pi05", "pi0-fast", "rt2", "oft-tokens"])
def checkpoint(request, named_data, tmp_path_factory):
    model, options = KINDS[request.param]
    return train(named_data, tmp_path_factory.mktemp("runs") / "run", model, steps=1, picture_side=16, **options)


def job_of(checkpoint, count):
    adapted = Adapted(Start.open(checkpoint, None, "cpu", Settings()))
    session = Session(Engine(adapted.model, adapted.device, False), 0, None, True)
    return adapted, join([session.prepare(named_observation(), 0).job._replace(context=None)] * count)


def test_a_noisy_solver_reaches_the_same_distribution():
    """The data is N(2, 0.5 squared), whose velocity is known exactly."""
    torch.manual_seed(0)
    x, steps = torch.randn(20_000, 1, 1), 200
    for t in torch.arange(steps) / steps:
        velocity = 2 + (0.25 * t - (1 - t)) / (0.25 * t**2 + (1 - t) ** 2) * (x - 2 * t)
        mean, deviation = flow.noisy_step(x, velocity, t[None], steps, 0.5)
        x = mean + deviation * torch.randn_like(x)
    assert (x.mean(), x.std()) == pytest.approx((2, 0.5), abs=0.02)


@torch.no_grad()
def test_with_no_spread_the_draw_is_the_policys_own_action(checkpoint):
    adapted, job = job_of(checkpoint, 2)
    answer, _ = chooser_for(adapted.model, 1e-9, 1e-9, 1).draw(adapted.run, job)
    chunk = deft.load(checkpoint, device="cpu").session(0).act(named_observation(), 0)
    assert_close(answer.flows[0][1], chunk.scaled["action"])


@torch.no_grad()
def test_draws_are_as_likely_as_they_are_said_to_be(checkpoint):
    """Under any distribution p, the mean of q / p over its draws is 1. Here q is p with a little less spread."""
    torch.manual_seed(0)
    adapted, job = job_of(checkpoint, 400)
    drawn, narrower = (chooser_for(adapted.model, 0.5 * share, share, 1) for share in (1, 0.8))
    answer, choice = drawn.draw(adapted.run, job)
    job = job._replace(subtasks=answer.subtasks or job.subtasks)
    (p, counts), (q, _) = (chooser.log_probs(adapted.run, job, choice) for chooser in (drawn, narrower))
    ratios = (q - p).exp()[counts].numpy()
    assert ratios.std() > 0.01
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios)


def test_an_update_moves_toward_what_did_better(checkpoint):
    torch.manual_seed(0)
    adapted, job = job_of(checkpoint, 2)
    chooser = chooser_for(adapted.model, 0.5, 1, 2)
    with torch.no_grad():
        answer, choice = chooser.draw(adapted.run, job)
    job = job._replace(subtasks=answer.subtasks or job.subtasks)
    before = chooser.log_probs(adapted.run, job, choice)[0].sum(1)
    assert Improver(adapted, chooser, 1).improve(Plans(job, choice, np.array([1.0, -1.0])), 1e-5) > 0
    better, worse = chooser.log_probs(adapted.run, job, choice)[0].sum(1) - before
    assert better > worse


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "has_gradient"),
    [(1.1, 2, -2.2, True), (2, 2, -2.56, False), (0.5, 2, -1, True), (0.5, -2, 1.6, False), (9, -2, 6, False)],
)
def test_the_clipped_loss(ratio, advantage, loss, has_gradient):
    new = torch.tensor(float(ratio)).log().requires_grad_()
    (found := clipped_loss(new, torch.zeros(()), torch.tensor(advantage), 0.2, 0.28)).backward()
    assert (found.item(), bool(new.grad)) == (pytest.approx(loss), has_gradient)
