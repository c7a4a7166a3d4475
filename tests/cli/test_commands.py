import json
import re
import subprocess
import sys

import av
import pytest

import deft
from deft.cli import main
from tests.cases import FULL


@pytest.fixture
def run(capsys):
    def call(*args):
        assert main([str(arg) for arg in args]) == 0
        return capsys.readouterr().out

    return call


def test_help_does_not_wait_for_pytorch():
    script = "import sys, deft.cli\ntry: deft.cli.main(['train', '--help'])\nfinally: assert 'torch' not in sys.modules"
    assert (
        "--holdout" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


def test_every_public_name_exists():
    assert [getattr(deft, name).__name__ for name in deft.__all__] == deft.__all__


def test_the_demo_from_end_to_end(run, tmp_path, monkeypatch):
    monkeypatch.setattr("deft.sim.metaworld.MetaWorld.max_steps", 20)
    command = "demo", "--out", tmp_path, "--episodes", 2, "--minutes", 0.01, "--demonstrations", 3
    result = json.loads(run(*command, "--json"))
    assert [(task["task"], task["episodes"]) for task in result["tasks"]] == [
        ("pick-place", 2),
        ("faucet-open", 2),
        ("faucet-close", 2),
    ]
    assert result["interval"][0] <= result["success_rate"] <= result["interval"][1]
    files = [
        tmp_path / "report" / name
        for name in re.findall('src="(.*?)"', (tmp_path / "report/index.html").read_text("utf-8"))
    ]
    assert [file.suffix for file in files if file.exists()] == [".mp4"] * 3 + [".svg"]
    assert next(av.open(files[0]).decode(video=0)).to_ndarray(format="rgb24").std() > 20
    assert "index.html" in run(*command)
    score = json.loads(run("eval", tmp_path, "--task", "pick-place", "--episodes", 2, "--json"))
    assert score["outcomes"] == result["tasks"][0]["outcomes"]


def test_train_then_eval_on_a_recording(run, arm_data, tmp_path):
    assert "checkpoint-000000002" in run(
        "train", "--model", "rldx-tiny", "--data", arm_data, "--steps", 2, "--out", tmp_path
    )
    assert "not trained on these" in run("eval", tmp_path, "--data", arm_data)
    assert set(json.loads(run("eval", tmp_path, "--data", arm_data, "--json"))["error"]) == {"policy", "hold"}


def test_bench(run, arm_run, arm_data):
    found = json.loads(
        run("bench", "rldx-tiny", "--modules", "motion", "memory", "physics", "--sessions", 2, "--calls", 3, "--json")
    )
    assert (found["random_weights"], found["frames"], found["control_loop"]["calls"]) == (True, 4, 3)
    assert all(stage["limit_ms"] > 0 for stage in found["stages"].values())
    assert "random weights" not in run("bench", FULL.folder, "--robot", FULL.tag, "--calls", 1)
    assert "From fp8" in run("bench", arm_run, "--data", arm_data, "--calls", 1)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval {run}", "either --task or --data"),
        ("eval {run} --task juggle", "pick-place"),
        ("eval {run} --task pick-place", "Wrong cameras"),
        ("eval {data} --data {data}", "holds no checkpoint"),
        ("eval ./nowhere --data {data}", "no folder"),
        ("train --model rldx-tiny --data {data} --out {run}", "holds another run"),
        ("train --model rldx-tiny --data {data} --out {run}2 --steps 0", "must be positive"),
        ("demo --out {run}", "never overwrites"),
        ("bench rldx-9", "rldx-tiny, rldx-1"),
    ],
)
def test_a_mistake_ends_with_status_2_and_one_line(capsys, arm_run, arm_data, command, cause):
    assert main([word.format(run=arm_run, data=arm_data) for word in command.split()]) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
