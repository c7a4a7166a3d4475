"""Runs that are killed, spread over processes, or meet trouble."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import deft
from deft.runtime.checkpoint import run_checkpoints
from deft.train import learner, run
from tests.cases import PLAIN
from tests.factories import contents, copy_of, edit_json, train

# Saves after every step, and with STOP, ends once that step is saved.
SCRIPT = """
import json, os, sys, deft
from deft.train import loop, run
loop.SECONDS_BETWEEN_SAVES, loop.SAVING_SHARE, save = 0, 1e9, run.save
def save_and_stop(*args):
    save(*args)
    if str(args[3].step) == os.environ.get("STOP"):
        sys.exit()
run.save = save_and_stop
deft.train_policy(data=sys.argv[1], out=sys.argv[2], device="cpu", **{"model": "rldx-tiny"} | json.loads(sys.argv[3]))
"""


def command(tmp_path, data, options, processes=1):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    return [
        sys.executable,
        *launcher * (processes > 1),
        tmp_path / "script.py",
        data,
        tmp_path / "run",
        json.dumps(options),
    ]


def curve(checkpoint, key):
    return [point[key] for point in run.read_record(checkpoint).curve]


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_a_killed_run_resumes_exactly(arm_data, tmp_path, cache_gb):
    options = {"steps": 40, "batch_size": 2, "ema": 0.9, "state_dropout": 0.5, "cache_gb": cache_gb}
    with subprocess.Popen(command(tmp_path, arm_data, options)) as process:
        while not any(path.name > "checkpoint-000000003" for path in run_checkpoints(tmp_path / "run")):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    finished = [train(arm_data, tmp_path / name, **options) for name in ("run", "unbroken")]
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in finished), rtol=0, atol=0)
    assert not list(tmp_path.glob("run/.*.partial"))


def test_two_processes_match_one_and_resume_at_another_size(arm_data, tmp_path):
    options = {"steps": 6, "batch_size": 4, "micro_batch": 1, "ema": 0.9, "modules": ["memory"], "learning_rate": 3e-4}
    options |= {"activation_checkpointing": True}
    for processes, stop in ((2, "2"), (1, "4"), (2, "")):
        subprocess.run(command(tmp_path, arm_data, options, processes), env=os.environ | {"STOP": stop}, check=True)
    (spread,), alone = run_checkpoints(tmp_path / "run"), train(arm_data, tmp_path / "alone", **options)
    assert len(list(spread.glob("state-*"))) == 2
    for key in ("step", "loss", "gradient", "held_out/arm"):
        assert curve(spread, key) == pytest.approx(curve(alone, key), rel=1e-4)
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in (spread, alone)), atol=1e-4, rtol=0)


def test_two_processes_fine_tune_with_adapters(arm_data, tmp_path):
    """With no dropout, which each process would draw for itself."""
    base = copy_of(PLAIN.folder, tmp_path)
    edit_json(base / "config.json", lambda config: config["diffusion_model_cfg"].update(dropout=0))
    options = {"model": str(base), "recipe": "lora", "steps": 2, "batch_size": 2}
    subprocess.run(command(tmp_path, arm_data, options, 2), check=True)
    (spread,), alone = run_checkpoints(tmp_path / "run"), train(arm_data, tmp_path / "alone", **options)
    for key in ("loss", "gradient"):
        assert curve(spread, key) == pytest.approx(curve(alone, key), rel=1e-4)


@pytest.mark.parametrize(("model", "modules"), [("pi05-tiny", ["fast", "subtasks"]), ("rdt-tiny", [])])
def test_two_processes_train_the_other_families(named_data, tmp_path, model, modules):
    options = {"model": model, "modules": modules, "steps": 2, "batch_size": 2, "picture_side": 16}
    subprocess.run(command(tmp_path, named_data, options, 2), check=True)
    (spread,), alone = run_checkpoints(tmp_path / "run"), train(named_data, tmp_path / "alone", **options)
    for key in ("loss", "gradient"):
        assert curve(spread, key) == pytest.approx(curve(alone, key), rel=1e-3)


def test_a_full_disk_leaves_the_last_checkpoint_whole(arm_data, tmp_path, monkeypatch):
    monkeypatch.setattr("deft.train.loop.SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("deft.train.loop.SAVING_SHARE", 1e9)
    write, before = run.write_json, {}

    def write_until_full(path, content):
        if content.get("step") == 3:
            before.update(contents(tmp_path / "checkpoint-000000002"))
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with mock.patch.object(run, "write_json", write_until_full), pytest.raises(deft.DeftError, match="No space left"):
        train(arm_data, tmp_path)
    assert {path: content for path, content in contents(tmp_path).items() if path.parent != tmp_path} == before
    assert train(arm_data, tmp_path).name == "checkpoint-000000006"


def test_a_non_finite_loss_names_the_episode(arm_data, tmp_path):
    step, victims = learner.Learner.step, []

    def poisoned(self, pieces, *args):
        pieces[0].batch.state[1] = torch.nan
        victims.append(pieces[0].rows[1] // 20)
        return step(self, pieces, *args)

    with mock.patch.object(learner.Learner, "step", poisoned), pytest.raises(deft.DeftError) as refusal:
        train(arm_data, tmp_path, batch_size=8)
    assert f"At fault: episodes {victims[0]} of {arm_data}" in str(refusal.value)
    assert not run_checkpoints(tmp_path)


def test_changed_data_is_noticed_on_resume(arm_data, tmp_path):
    train(arm_data, tmp_path)
    with pytest.raises(deft.DeftError, match=r"data was 18 episodes, \w+, now 36 episodes"):
        train([arm_data, arm_data], tmp_path)


def test_weights_are_as_readable_as_the_rest_of_a_checkpoint(arm_run):
    assert len({path.stat().st_mode for path in arm_run.rglob("*") if path.is_file() and path.suffix != ".lock"}) == 1
