import os
import subprocess
import sys

import numpy as np
import pytest

import deft
from deft.sim.metaworld import TASKS, MetaWorld
from tests.factories import train


def first_picture(simulator, *start):
    simulator.reset(*start)
    return simulator.observe()["images"]["scene"]


@pytest.mark.parametrize("task", TASKS)
def test_the_expert_succeeds_and_standing_still_does_not(task):
    with MetaWorld(task) as simulator:
        simulator.reset("evaluation", 0, 0)
        assert not any(simulator.step({"move": np.zeros(3), "grip": np.zeros(1)}).succeeded for _ in range(100))
        assert any(simulator.step(simulator.expert_action()).succeeded for _ in range(150))


def test_a_start_state_depends_on_its_number_alone_and_evaluation_has_its_own():
    with MetaWorld("pick-place") as simulator:
        first = first_picture(simulator, "evaluation", 0, 3)
        for _ in range(60):
            simulator.step(simulator.expert_action())
        others = [first_picture(simulator, "demonstration", 0, episode) for episode in range(5)]
        assert np.array_equal(first, first_picture(simulator, "evaluation", 0, 3))
        assert not any(np.array_equal(first, other) for other in others)


def test_only_the_instruction_tells_the_faucet_tasks_apart(monkeypatch):
    monkeypatch.setattr("deft.sim.simulator.zlib.crc32", lambda _: 0)  # the same layout for both
    seen = []
    for task in ("faucet-open", "faucet-close"):
        with MetaWorld(task) as simulator:
            simulator.reset("evaluation", 0, 0)
            seen.append(simulator.observe())
    assert seen[0].pop("instruction") != seen[1].pop("instruction")
    np.testing.assert_equal(*seen)


def test_a_collected_dataset_describes_the_simulated_robot(tmp_path):
    dataset = deft.open_dataset(deft.collect(["faucet-open", "pick-place"], tmp_path / "data", episodes=2))
    MetaWorld.robot.require_signals_of(dataset.robot, "the dataset")
    assert len({episode.fingerprint for episode in dataset.episodes}) == 4
    with pytest.raises(deft.DeftError, match="never overwrites"):
        deft.collect("pick-place", tmp_path / "data")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems come with OpenGL")
def test_without_opengl_the_packages_are_named(tmp_path):
    environment = os.environ | {"MUJOCO_GL": "egl", "__EGL_VENDOR_LIBRARY_FILENAMES": str(tmp_path / "none.json")}
    command = [sys.executable, "-m", "deft", "demo", "--out", tmp_path / "demo"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, "libegl1" in result.stderr, "Traceback" in result.stderr) == (2, True, False)
    assert not list(tmp_path.iterdir())


def test_training_can_start_after_rendering():
    script = "from deft.sim.metaworld import MetaWorld; MetaWorld('pick-place').close(); import torch._dynamo"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_evaluation_resumes_and_is_the_same_with_workers_or_a_server(tmp_path, monkeypatch):
    monkeypatch.setattr(MetaWorld, "max_steps", 12)
    policy, step, taken = (
        deft.load(train(deft.collect("pick-place", tmp_path / "data", 2), tmp_path / "run")),
        MetaWorld.step,
        [],
    )
    monkeypatch.setattr(
        MetaWorld, "step", lambda self, action: (taken.append(action["move"].sum()), step(self, action))[1]
    )

    def actions(source, episodes=3, **options):
        taken.clear()
        assert deft.evaluate_task(source, "metaworld/reach", episodes, **options).episodes == episodes
        return sorted(taken)

    alone = actions(policy)
    with deft.Server(policy, port=0) as server:
        assert actions(server.address, workers=2) == pytest.approx(alone, abs=1e-3)
    first, rest = (actions(policy, episodes, out=tmp_path / "eval") for episodes in (1, 3))
    assert (len(first), sorted(first + rest), len(list(tmp_path.glob("eval/*.mp4")))) == (12, alone, 3)
    with pytest.raises(deft.DeftError, match="seed was 0"):
        actions(policy, seed=1, out=tmp_path / "eval")
