import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import deft
from deft.data.writer import write_dataset
from deft.jobs import claim
from deft.train import run
from deft.train.optimizer import orthogonalize
from tests.cases import FULL, GOLDEN, PLAIN, assert_close
from tests.factories import ARM, arm_observation, arm_recording, contents, copy_of, train


def test_a_policy_learns_to_follow_its_instruction(arm_run, arm_data):
    score = deft.evaluate_data(arm_run, arm_data)
    assert score.unseen
    assert len(score.episodes) == 2
    assert score.error.policy < score.error.hold / 3
    for instruction, speed in (("Turn left!", 1), ("turn right", -1)):
        chunk = deft.load(arm_run).session(0).act(arm_observation(instruction=instruction))
        assert chunk["speed"].mean() == pytest.approx(speed, abs=0.3)
        assert (chunk["joints"][:, 2] == 0.25).all()


def test_a_resumed_run_equals_an_unbroken_one(arm_data, tmp_path, monkeypatch):
    options, save = {"modules": ["motion", "memory"]}, run.save
    unbroken = train(arm_data, tmp_path / "unbroken", **options)

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("deft.train.loop.SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(run, "save", save_and_stop)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                train(arm_data, tmp_path / "broken", **options)
    assert [path.name for path in (tmp_path / "broken").glob("check*")] == ["checkpoint-000000003"]
    resumed = train(arm_data, tmp_path / "broken", **options)
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in (resumed, unbroken)), rtol=0, atol=0)


def test_nothing_is_overwritten(arm_data, tmp_path):
    checkpoint = train(arm_data, tmp_path / "run")
    before = contents(tmp_path) | contents(arm_data)
    assert train(arm_data, tmp_path / "run") == checkpoint
    for out, options, cause in (
        (tmp_path / "run", {"steps": 9}, "steps was 6, now 9"),
        (tmp_path / "run", {"holdout": 0}, "holdout was not set"),
        (checkpoint, {}, "holds something else"),
        (arm_data / "run", {}, "inside the dataset"),
        (tmp_path / "new", {"model": "rldx-tny"}, "rldx-tiny"),
        (tmp_path / "new", {"modules": ["physics"]}, "force or touch"),
    ):
        with pytest.raises(deft.DeftError, match=cause):
            train(arm_data, out, **options)
    assert contents(tmp_path) | contents(arm_data) == before


def test_two_processes_cannot_share_a_run(tmp_path):
    with claim(tmp_path, {}):
        pass
    with FileLock(tmp_path / ".lock"), pytest.raises(deft.DeftError, match="Another process"), claim(tmp_path, {}):
        pass


def test_nan_in_a_recording_is_found_before_training(tmp_path):
    broken = arm_recording(1)
    broken.state["hand"][4] = np.nan
    write_dataset(tmp_path / "data", ARM, [arm_recording(0), broken])
    with pytest.raises(deft.DeftError, match=r"state hand\[0\].*episode 1.*step 4"):
        train(tmp_path / "data", tmp_path / "run", holdout=0)
    assert not (tmp_path / "run").exists()


def test_datasets_of_different_robots_are_not_mixed(arm_data, tmp_path):
    write_dataset(tmp_path / "faster", replace(ARM, fps=30), [arm_recording(9)])
    with pytest.raises(deft.DeftError, match=r"30\.0 steps a second"):
        train([arm_data, tmp_path / "faster"], tmp_path / "run")


@pytest.mark.parametrize("base", [PLAIN, FULL], ids=["plain", "full"])
def test_a_released_checkpoint_is_fine_tuned_with_the_new_robots_statistics(base, arm_data, tmp_path):
    policy = deft.load(train(arm_data, tmp_path, base.folder, steps=2, learning_rate=1e-6))
    chunk = policy.session().act(arm_observation(), step=0)
    assert {name: rows.shape for name, rows in chunk.items()} == {"joints": (8, 3), "speed": (8, 1)}
    assert (chunk["joints"][:, 2] == 0.25).all()
    torch.testing.assert_close(
        policy.model.network.backbone.words, base.model().network.backbone.words, atol=1e-4, rtol=0
    )


def test_a_column_can_be_felt_as_physics(arm_data, tmp_path):
    (tmp_path / "robot.toml").write_text('[physics."torque.hand"]\ncolumn = "observation.state"\nstart = 3')
    checkpoint = train(arm_data, tmp_path / "run", modules=["physics"], robot=tmp_path / "robot.toml")
    assert "physics" in run.read_record(checkpoint).curve[-1]
    chunk = deft.load(checkpoint).session().act(arm_observation(physics={"torque.hand": [0.5]}), step=0)
    assert chunk.physics["torque.hand"].shape == (8, 1)
    assert deft.evaluate_data(checkpoint, arm_data, episodes=1).chunks == 3


def test_muon_keeps_directions_and_levels_their_sizes():
    matrices = torch.randn(3, 16, 40, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    sizes = u.mT @ orthogonalize(matrices) @ v.mT
    torch.testing.assert_close(sizes, 0.9 * torch.eye(16).expand_as(sizes), atol=0.3, rtol=0)


def test_a_run_that_an_earlier_version_stored_acts_and_resumes_as_it_did_there(arm_data, tmp_path):
    folder = copy_of(GOLDEN.parent / "format1", tmp_path)
    for expected in json.loads((folder / "actions.json").read_bytes()).values():
        chunk = deft.load(folder / "run", device="cpu").session(0).act(arm_observation(), 0)
        assert_close(chunk.scaled["action"], expected, 1e-3)
        train(arm_data, folder / "run", modules=["motion", "memory"], steps=3)
