"""Whole runs of GRPO."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import deft
from deft.adapt import agentic
from deft.adapt.film import Verdict
from deft.adapt.rehearsal import Rehearsal, moments
from deft.cli import main
from deft.data.steps import Steps
from deft.data.windows import gather_once
from tests.adapt.toy import INSTRUCTION, Liar, Rail, write_demonstrations
from tests.cases import assert_same_chunk
from tests.factories import contents, hub_model, train

SHORT = {"rounds": 2, "rollouts": 48, "batch": 24, "steps": 3, "episodes": 4, "workers": 1, "device": "cpu"}


def adapter_of(run):
    return {name: x for name, x in load_file(run / "state.safetensors").items() if name.endswith("/value")}


def record_of(run):
    return json.loads((run / "report" / "record.json").read_bytes())


def act(checkpoint):
    (rail := Rail()).reset("evaluation", 0, 0)
    return deft.load(checkpoint, device="cpu").session(0).act(rail.observe())


@pytest.fixture(scope="module")
def reference(slow, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("deft.adapt.critic.STEPS", 100)
        deft.adapt_policy(slow, Rail, out := tmp_path_factory.mktemp("runs") / "reference", **SHORT)
    return out


def test_the_gradient_alone_improves_the_policy(slow, tmp_path):
    options = {"rounds": 2, "rollouts": 160, "batch": 16, "episodes": 32, "group": 4}
    result = deft.adapt_policy(slow, Rail, tmp_path, without=["rehearsal"], workers=1, **options)
    before, after = (deft.evaluate_task(policy, Rail, 20) for policy in (slow, tmp_path))
    assert result.is_kept
    assert result.succeeded[1] > result.succeeded[0] + 0.2
    assert after.steps_to_finish < 0.9 * before.steps_to_finish


def test_rehearsing_quick_episodes_makes_the_policy_quick(slow, tmp_path):
    """Self-imitation needs something to imitate, and this policy finishes in 3% of its rollouts."""
    data = write_demonstrations(tmp_path / "data", [0.9] * 20)
    options = {"rounds": 1, "rollouts": 16, "batch": 16, "steps": 60, "episodes": 32, "without": ["gradient"]}
    result = deft.adapt_policy(slow, Rail, tmp_path / "run", data=data, workers=1, **options)
    assert result.is_kept
    assert result.succeeded[1] > result.succeeded[0] + 0.5


def test_rehearsal_sees_what_training_on_a_recording_would(mixed, tmp_path):
    start = train(mixed, tmp_path / "start", steps=1, picture_side=16, modules=["memory"], frames=2)
    model, episode = deft.load(start).model, deft.open_dataset(mixed).episodes[0]
    pictures, rows = list(episode.frames("top")), np.arange(0, len(episode), 2)
    seen = {t: {"images": {"top": pictures[t]}, "state": {"hand": x}} for t, x in enumerate(episode.state["hand"])}
    table = moments(model, seen, [{"move": move} for move in episode.action["move"]], rows)
    rehearsal = Rehearsal(model, {}, [])
    rehearsal.add(table, len(episode) - rows, rows * 0, 1, [(INSTRUCTION, None)] * len(rows))
    expected = gather_once(Steps([episode]), model.config.window, model.config.images, rows)
    assert rehearsal.table
    np.testing.assert_equal(vars(rehearsal._samples(np.arange(len(rows)))), vars(expected))


def test_the_simulators_flag_changes_nothing_but_the_scores(slow, reference, tmp_path):
    deft.adapt_policy(slow, Liar, tmp_path, **SHORT)
    torch.testing.assert_close(adapter_of(tmp_path), adapter_of(reference), atol=0, rtol=0)
    assert all(record_of(tmp_path)["before"]["succeeded"])
    assert any(x.any() for name, x in adapter_of(tmp_path).items() if "lora_b" in name)


@pytest.mark.parametrize("batches", [1, 2])
def test_a_stopped_run_resumes_exactly(slow, reference, tmp_path, monkeypatch, batches):
    save = agentic.Agentic._save

    def save_and_stop(self, is_due=True):
        save(self)
        if len(self._state.record.points) == batches:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(agentic.Agentic, "_save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            deft.adapt_policy(slow, Rail, tmp_path, **SHORT)
    result = deft.adapt_policy(slow, Rail, tmp_path, **SHORT)
    torch.testing.assert_close(adapter_of(tmp_path), adapter_of(reference), atol=0, rtol=0)
    before = contents(tmp_path)
    assert (deft.adapt_policy(slow, Rail, tmp_path, **SHORT), contents(tmp_path)) == (result, before)
    with pytest.raises(deft.DeftError, match="seed was 0, now 1"):
        deft.adapt_policy(slow, Rail, tmp_path, seed=1, **SHORT)


class Doomed(Rail):
    """Kills the first worker that reaches one start."""

    def __init__(self, grave):
        self.grave = grave

    def reset(self, split, seed, episode):
        if (split, episode) == ("practice", 14) and os.getpid() != int(self.grave.stem) and not self.grave.exists():
            self.grave.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        super().reset(split, seed, episode)


@pytest.mark.parametrize("place", ["processes", "ray"])
def test_a_killed_worker_changes_nothing(slow, reference, tmp_path, request, monkeypatch, place):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    where = {"workers": 2} if place == "processes" else {"workers": None, "ray": request.getfixturevalue("ray_address")}
    grave = tmp_path / f"{os.getpid()}.killed"
    deft.adapt_policy(slow, lambda: Doomed(grave), tmp_path / "run", **SHORT | where)
    assert grave.exists()
    found, expected = (
        [p["tally"]["succeeded"] for p in record_of(run)["points"]] for run in (tmp_path / "run", reference)
    )
    assert found[:2] == expected[:2]


def test_a_result_that_is_no_better_is_not_kept(slow, tmp_path):
    options = {"rounds": 1, "without": ["rehearsal", "gradient"], "subgoals": ["<b>touch</b> $it$", "push"]}
    result = deft.adapt_policy(slow, Rail, tmp_path, **SHORT | options)
    assert not result.is_kept
    assert_same_chunk(act(tmp_path), act(slow), 0)
    page = Path(result.report).read_text("utf-8")
    assert "The starting policy stays" in page
    assert all(f'"{plot.name}"' in page for plot in (tmp_path / "report").glob("*.svg"))


def test_a_critic_that_sees_no_failure_is_refused_before_any_practice(slow, tmp_path, monkeypatch):
    def all_is_well(_, film, subgoals):
        return Verdict(np.ones((len(film), len(subgoals))), True, len(film) - 1)

    monkeypatch.setattr("deft.adapt.critic.STEPS", 1)
    monkeypatch.setattr("deft.adapt.critic.LearnedCritic.judge", all_is_well)
    with pytest.raises(deft.DeftError, match="calls 100% of this policy's rollouts finished"):
        deft.adapt_policy(slow, Rail, tmp_path, **SHORT)
    assert not list(tmp_path.glob("checkpoint-*"))


def test_hints_reach_half_of_each_group_and_a_kept_result_warms_the_next(slow, endpoint, tmp_path, monkeypatch):
    endpoint.replies = ['{"subgoals": ["touch the puck", "push it"]}', *['{"hint": "go faster"}'] * 99]
    told, improve = [], agentic.Improver.improve
    monkeypatch.setattr(agentic.Improver, "improve", lambda *a: told.append(a[1].job.instructions) or improve(*a))
    monkeypatch.setattr("deft.adapt.tally.Tally.beats", lambda *_: True)
    options = SHORT | {
        "bank": str(tmp_path / "bank"),
        "encoder": str(hub_model("sentence-transformers/all-MiniLM-L6-v2")),
    }
    deft.adapt_policy(slow, Rail, tmp_path / "first", chat="m", endpoint=endpoint.address, **options)
    assert set(told[0][::2]) == {INSTRUCTION, f"{INSTRUCTION} go faster"}
    assert set(told[0][1::2]) == set(told[-1]) == {INSTRUCTION}
    first = record_of(tmp_path / "first")
    assert (first["subgoals"], first["meter"]["calls"]["m"]) == (["touch the puck", "push it"], len(endpoint.asked))

    monkeypatch.setattr("deft.adapt.tally.Tally.lead", lambda *_: torch.ones(1))
    deft.adapt_policy(slow, Rail, tmp_path / "second", **options | {"rounds": 1, "without": ["rehearsal", "gradient"]})
    assert record_of(tmp_path / "second")["recalled"] == [
        {"instruction": INSTRUCTION, "similarity": pytest.approx(1), "share": 1}
    ]
    assert_same_chunk(act(tmp_path / "second"), act(tmp_path / "first"), 2e-3)
    assert len(list(tmp_path.glob("bank/*/*.safetensors"))) == 2


@pytest.mark.parametrize(
    ("model", "options"), [("rldx-tiny", {"modules": ["memory"], "frames": 2}), ("rt2-tiny", {}), ("pi05-tiny", {})]
)
def test_other_kinds_of_policy_adapt(mixed, tmp_path, model, options):
    start = train(mixed, tmp_path / "start", model, steps=1, picture_side=16, **options)
    short = {"rounds": 1, "rollouts": 4, "batch": 4, "max_steps": 8, "critic": "truth"}
    deft.adapt_policy(start, Liar, tmp_path / "run", **SHORT | short)
    assert any(x.any() for name, x in adapter_of(tmp_path / "run").items() if "lora_b" in name)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Give --task, or else --method recap with --data"),
        ("--task skills/hand", "Wrong cameras"),
        ("--task skills/hand --batch 7", "must be a multiple of the group"),
        ("--task skills/hand --method recap --bank b", "bank does not apply to recap"),
        ("--task skills/hand --critic vlac", "go together"),
        ("--task skills/hand --rounds 0", "rounds must be at least 1"),
    ],
)
def test_a_mistake_is_named_before_any_folder_is_made(slow, tmp_path, capsys, words, cause):
    assert main(["adapt", str(slow), "--out", str(tmp_path / "run"), *words.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_policy_with_no_probabilities_is_sent_to_recap(mixed, tmp_path):
    with pytest.raises(deft.DeftError, match="Use --method recap"):
        deft.adapt_policy(train(mixed, tmp_path / "l1", "oft-tiny", steps=1), Rail, tmp_path / "run")
