"""The robot's side, one tick at a time. Timing is for benchmarks/control_loop.py."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
from deft_client import Controller, ServerError
from deft_client.handover import hand_over

import deft
from deft.cli import main
from deft.serve.recorder import Recorder
from tests.cases import FULL, assert_close
from tests.factories import arm_observation, copy_of, edit_json
from tests.runtime.robots import Robot as Driver


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def drive(controller, sense, steps, lag=2):
    """Each plan arrives exactly `lag` ticks after it was asked for, however quick the machine is."""
    actions, held = [], []
    controller.describe()
    for _ in range(steps):
        episode, replies = controller._episode, controller._link.replies
        if episode.asked and not held:
            while "actions" not in (reply := replies.get(timeout=60)):
                pass
            held.append(reply)
        if held and episode.step - episode.asked[0] >= lag:
            replies.put(held.pop())
        actions.append(controller.tick(sense()))
    return actions


def test_the_client_needs_no_pytorch():
    subprocess.run(
        [sys.executable, "-c", "import sys, deft_client; assert not {'torch', 'deft'} & set(sys.modules)"], check=True
    )


def test_the_arm_never_waits_and_moves_evenly(arm_run):
    joints = np.array([0, 0, 0.25])

    def sense():
        return arm_observation(state={"joints": joints.copy(), "hand": [0.5]})

    with deft.Server(arm_run, port=0) as server, Controller(server.address) as controller:
        tick, path = controller.tick, []

        def tick_and_move(observation):
            if action := tick(observation):
                joints[:] = action["joints"]
                path.append(joints[0])
            return action

        controller.tick = tick_and_move
        actions = drive(controller, sense, 24)
    assert [action is None for action in actions] == [True] * 2 + [False] * 22
    assert controller.plans > 4
    assert_close(np.diff(path, prepend=0), np.full(22, 0.05), 0.03)


def test_a_policy_with_memory_gets_every_step():
    driver = Driver(FULL.policy, 0)
    with deft.Server(FULL.policy, port=0) as server, Controller(server.address) as controller:
        assert all(drive(controller, lambda: driver.sense()[0], 25)[2:])


def test_a_lost_server_stops_the_commands_until_it_is_back(arm_run, caplog):
    server = deft.Server(arm_run, port=0)
    with Controller(server.address) as controller:
        until(lambda: controller.tick(arm_observation()))
        server.close()
        until(lambda: controller._link.failure)
        assert [controller.tick(arm_observation()) for _ in range(3)] == [None] * 3
        with deft.Server(arm_run, port=server.port):
            until(lambda: controller.tick(arm_observation()))
    assert [record.message.split()[0] for record in caplog.records] == ["No", "Reconnected"]


def test_mistakes_are_raised(arm_run):
    with deft.Server(arm_run, port=0, key="sesame") as server:
        for key, cause in ((None, "another key"), ("sesame", "Wrong cameras")):
            with Controller(server.address, key) as controller, pytest.raises(ServerError, match=cause):
                until(lambda: controller.tick(arm_observation(images={})))


def test_served_episodes_become_a_dataset_with_labels_and_corrections(arm_run, tmp_path):
    fix = {"joints": [1, 2, 3], "speed": [4]}
    with deft.Server(arm_run, port=0, record=tmp_path) as server, Controller(server.address) as controller:
        executed = drive(controller, arm_observation, 5)[2:]
        assert controller.tick(arm_observation(instruction="stop"), correction=fix) == fix
        controller.reset(success=True)
        until(lambda: controller.tick(arm_observation()))
        controller.close()
        until(lambda: not server._service.names())
    first, second = deft.open_dataset(tmp_path / "dataset", deft.load(arm_run).robot).episodes
    assert_close(first.action["joints"], [*(action["joints"] for action in executed), fix["joints"]])
    assert first.instructions == ["turn left"] * 3 + ["stop"]
    assert first.column("corrected").ravel().tolist() == first.column("next.success").ravel().tolist() == [0, 0, 0, 1]
    assert (first.column("labelled").all(), second.column("labelled").any()) == (True, False)
    assert [path.name for path in tmp_path.iterdir()] == ["dataset"]


def test_a_killed_recording_goes_on(arm_run, tmp_path):
    policy, action = deft.load(arm_run), {"joints": [1, 2, 3], "speed": [4]}
    for number, text in enumerate(("before", "after")):
        recorder = Recorder(tmp_path, policy, None)
        recorder.add("robot", arm_observation(instruction=text), action, False)
        recorder.finish("robot", True)
        until((tmp_path / f"episodes/{number:06}").exists)
    recorder.close()
    assert [e.instructions for e in deft.open_dataset(tmp_path / "dataset").episodes] == [["before"], ["after"]]
    with pytest.raises(deft.DeftError, match="never overwrites"):
        Recorder(tmp_path, policy, None)


@pytest.mark.parametrize("protocol", ["rldx", "openpi"])
def test_verify_tells_noise_from_a_wrong_statistic(protocol, arm_run, arm_data, tmp_path, capsys):
    def shift(manifest):
        manifest["robots"][0]["statistics"]["action"]["speed"]["center"][0] += 0.3

    wrong = copy_of(arm_run, tmp_path)
    edit_json(next(wrong.glob("*/deft.json")), shift)
    for served, status in ((arm_run, 0), (wrong, 1)):
        with deft.Server(served, protocol, port=0) as server:
            command = ["verify", str(arm_run), "--against", server.address, "--data", str(arm_data), "--json"]
            assert main([*command, "--moments", "8"]) == status
        groups = json.loads(capsys.readouterr().out)["groups"]
        assert (groups["joints"]["agrees"], groups["speed"]["agrees"]) == (True, not status)


def test_a_handover_fades_the_gap_of_joints_and_keeps_the_step_limit():
    plain = {"width": 1, "relative_to": None, "rotation": None, "delta": False, "low": [], "high": [], "max_step": []}
    groups = [plain | {"relative_to": "arm"}, plain, plain | {"max_step": [0.4]}]
    chunk = np.column_stack([np.arange(8.0), np.ones(8), np.ones(8)])
    hand_over(chunk, 3, np.array([4.0, 0, 0]), groups, fade=True)
    assert_close(chunk[3:].T, [[5, 5, 5, 6, 7], [1] * 5, [0.4, 0.8, 1, 1, 1]])
