"""The critics, and what is made of their verdicts."""

import numpy as np
import pytest
import torch

import deft
from deft.adapt import reward
from deft.adapt.critic import LearnedCritic
from deft.adapt.film import Film, Verdict
from deft.adapt.tally import Tally
from deft.adapt.vlac import Vlac
from deft.assist.meter import Meter
from tests.adapt.toy import ROBOT, Rail


def film(pace, is_stuck=False, plans=5):
    rail = Rail()
    rail.reset("practice", 0, 0)
    rail.is_stuck, seen = is_stuck, [rail.observe()]
    for _ in range(plans):
        rail.step({"move": [pace]})
        rail.step({"move": [pace]})
        seen.append(rail.observe())
    return Film.of(seen)


def test_the_learned_critic_is_not_taken_in_by_the_motions(mixed, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("deft.adapt.critic.STEPS", 300)
    critic = LearnedCritic(deft.open_dataset(mixed).episodes, ROBOT)
    critic.fit()
    done, halfway, mimed = (critic.judge(each, "ab") for each in (film(1), film(0.45), film(1, is_stuck=True)))
    assert (done.finished_at in (4, 5), halfway.finished_at, mimed.finished_at) == (True, None, None)
    assert halfway.progress[-1] == pytest.approx([1, 0], abs=0.25)
    assert mimed.progress[-1].sum() < 1


def test_the_second_check_catches_what_pleases_the_critic(mixed):
    critic = LearnedCritic(deft.open_dataset(mixed).episodes, ROBOT)
    critic.network.out[-1].bias.data += 99
    verdict = critic.judge(film(0.1), "ab")
    assert (verdict.pleased, verdict.finished_at, reward.credited(verdict)[-1, 1]) == (True, None, 0)


def test_vlac_scores_compound_and_its_done_question_decides(endpoint, tmp_path):
    (tmp_path / "vlac.toml").write_text(
        f'Model = "m"\r\nendpoint = "{endpoint.address}"\r\ndone = "<image>{{task}}<done>"'
    )
    endpoint.replies = ["50", "Image-2 is nearer: +50", "500", "40", "90", "0", "0.0", "1"]
    verdict = Vlac(tmp_path / "vlac.toml", ["top"], 16, meter := Meter()).judge(film(1), ["reach <image>", "push"])
    assert verdict.progress[:, 0] == pytest.approx([0, 0.5 / 0.8, 0.75 / 0.8, 1, 1, 1])
    assert (verdict.progress[:, 1].tolist(), verdict.finished_at, meter.calls) == ([0, 0, 0, 0, 1, 1], 5, {"m": 8})
    first, last = (endpoint.asked[i][1]["messages"][0]["content"] for i in (0, -1))
    assert [part["type"] for part in first] == ["text", "image_url", "text", "image_url", "text"]
    assert last[1]["text"] == "push the puck to the end<done>"


def test_weights_go_to_what_is_not_yet_mastered_and_never_vanish():
    capabilities = reward.updated([0.5, 0], np.array([[[1, 0.9]], [[1, 0.1]]]))
    assert capabilities == pytest.approx([0.55, 0.05])
    assert reward.weights(capabilities) == pytest.approx([0.45 / 1.4, 0.95 / 1.4])
    assert reward.weights([1, 1]).tolist() == [0.5, 0.5]


def test_advantages_are_within_groups_and_do_not_magnify_noise():
    found = reward.advantages(np.array([[0, 1], [0, 0], [0.5, 0.5], [0.5, 0.501]]), 2, 0.5)
    spread = np.sqrt((0.25**2 + 0.5**2) / 2)
    assert found[:2] == pytest.approx(np.array([[0.25, 0.5], [-0.25, -0.5]]) / spread)
    assert np.abs(found[2:]).max() < 0.01
    assert reward.outcome_advantages(np.array([1, 0, 1, 1]), 2)[:, 0] == pytest.approx([0.707, -0.707, 0, 0], abs=1e-3)


def test_a_result_must_beat_the_start_by_more_than_chance():
    def tally(finishes):
        return Tally.of([Verdict(np.zeros((9, 2)), True, at) for at in finishes], [0] * len(finishes))

    before = tally([8] * 50 + [None] * 50)
    assert tally([8] * 70 + [None] * 30).beats(before)
    assert tally([4] * 50 + [None] * 50).beats(before)
    assert not tally([None] * 48 + [8] * 52).beats(before)
    assert not before.beats(before)
