from dataclasses import replace

import numpy as np
import pytest
import torch

import deft
from deft.adapt import recap, rounds
from deft.adapt.value import expected_number
from deft.data.outcomes import Outcome, outcome
from deft.models.talker import TINY
from deft.nn.vlm import VLM
from deft.runtime.checkpoint import open_checkpoint
from tests.adapt.toy import Rail, write_demonstrations
from tests.factories import contents, randomize

CPU = torch.device("cpu")


@torch.no_grad()
def test_the_value_is_the_mean_over_all_hundred_answers():
    vlm, digits = randomize(VLM(TINY)), torch.arange(30, 40)
    images, prompt = [torch.randint(256, (1, 1, 16, 16, 3)).byte()], torch.tensor([[-1, 5, 6]])
    answers = torch.cartesian_prod(digits, digits)
    hidden = vlm.read(vlm.look([images[0].expand(100, -1, -1, -1, -1)]), prompt.expand(100, -1), answers).hidden
    chances = vlm.logits(hidden, digits).softmax(-1).gather(2, answers[..., None] - 30).prod(1)[:, 0]
    found = expected_number(vlm, images, prompt, digits).item()
    assert found == pytest.approx(float(chances @ torch.arange(100.0)), rel=1e-4)


def test_advantages_count_the_steps_gained():
    left = np.array([6.0, 5, 2, 1])
    assert recap.advantages(left, 2, True).tolist() == [2, 2, 0, 0]
    assert recap.advantages(left, 2, False).tolist() == [2, 2, 0, -2]  # nothing follows the last frame
    assert recap.advantages(left + 3, 2, True).tolist() == [2, 2, 3, 6]


def test_corrections_are_positive_and_the_rest_of_a_failure_is_not():
    outcomes = Outcome(True, False, np.zeros(5, bool)), Outcome(False, True, np.array([False, True]))
    assert recap.is_positive([np.arange(5), np.array([9, -9])], outcomes, 0.4).tolist() == [0, 0, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, (True, False)),
        ({"next.success": False}, (False, True)),
        ({"next.success": False, "labelled": False}, (False, False)),
        ({"next.success": True, "labelled": True}, (True, False)),
    ],
)
def test_outcomes_are_read_from_a_recording(tmp_path, columns, expected):
    (episode,) = deft.open_dataset(write_demonstrations(tmp_path / "data", [1], **columns)).episodes
    assert outcome(episode)[:2] == expected


def test_offline_it_takes_after_the_quick_episodes_and_not_the_failures(slow, mixed, tmp_path):
    failures = write_demonstrations(tmp_path / "failures", [0.15] * 3, **{"next.success": False})
    before = contents(mixed)
    options = {"data": [mixed, failures], "method": "recap", "steps": 200, "value_steps": 100}
    result = deft.adapt_policy(slow, None, tmp_path / "run", **options)
    assert (result.judge, contents(mixed)) == (None, before)
    policy, rail = deft.load(tmp_path / "run"), Rail()
    rail.reset("evaluation", 0, 0)

    told, untold = (
        np.mean([each.session(seed).act(rail.observe())["move"] for seed in range(10)])
        for each in (
            policy,
            deft.Policy(
                replace(open_checkpoint(tmp_path / "run").load(None, CPU, torch.float32), knows_advantage=False),
                CPU,
                "float32",
            ),
        )
    )
    assert told > untold + 0.15
    with pytest.raises(deft.DeftError, match="must be told its advantage"):
        deft.export(tmp_path / "run", tmp_path / "exported")
    with pytest.raises(deft.DeftError, match="needs a success"):
        deft.adapt_policy(slow, None, tmp_path / "none", data=failures, method="recap")


def test_rounds_resume_and_record_the_judges_labels(slow, tmp_path, monkeypatch):
    options = {"method": "recap", "rounds": 2, "rollouts": 8, "steps": 2, "value_steps": 2, "episodes": 2, "workers": 1}
    with monkeypatch.context() as patch:
        patch.setattr(rounds.recap, "train_policy", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            deft.adapt_policy(slow, Rail, tmp_path, critic="truth", **options)
    collected = contents(tmp_path / "round-1")
    assert deft.adapt_policy(slow, Rail, tmp_path, critic="truth", **options).rollouts == 16
    assert collected.items() <= contents(tmp_path / "round-1").items()
    episodes = deft.open_dataset(tmp_path / "round-1" / "data").episodes
    ends = [e.state["hand"][-1, 0] + 0.1 * e.action["move"][-1, 0] > 0.9 for e in episodes]
    assert [outcome(episode).has_succeeded for episode in episodes] == ends
    assert any(ends)
