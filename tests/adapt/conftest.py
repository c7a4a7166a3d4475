import pytest

from tests.adapt.toy import write_demonstrations
from tests.factories import train


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """Most demonstrations take 30 steps, and a few take 9."""
    return write_demonstrations(tmp_path_factory.mktemp("data") / "mixed", [0.28, 0.28, 0.28, 0.9] * 5)


@pytest.fixture(scope="session")
def slow(mixed, tmp_path_factory):
    """A policy that mostly runs out of time."""
    out = tmp_path_factory.mktemp("runs") / "slow"
    return train(mixed, out, steps=80, batch_size=16, holdout=0, shift=0, trim_idle=False)


@pytest.fixture(autouse=True)
def quick_critic(monkeypatch):
    monkeypatch.setattr("deft.adapt.critic.STEPS", 100)
