"""Frames given one by one, with work done ahead, must give the actions of whole windows."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deft
from tests.cases import FULL, PLAIN, assert_close, assert_same_chunk
from tests.factories import lively_policy
from tests.runtime.robots import Robot

INSTRUCTIONS = [
    "open the drawer",
    "close it",
    "pour the water into the bowl and then put the lid back on the jar again",
]


@functools.cache
def policy_named(name):
    if name == "tiny":
        return lively_policy([(32, 32), (64, 32)], ["memory"], frames=3, frame_stride=1)
    return {"plain": PLAIN, "full": FULL}[name].policy


EVENTS = st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 5, 8, 8, 8, 16, 21, "reset", *INSTRUCTIONS]))


@given(st.sampled_from(["plain", "full", "tiny"]), st.lists(EVENTS, min_size=4, max_size=12))
def test_a_control_loop_equals_whole_windows(name, events):
    robots = [Robot(policy_named(name), seed) for seed in range(2)]
    for index, event in events:
        robot = robots[index]
        if event == "reset":
            robot.session.reset()
            robot.sent = []
        elif event in INSTRUCTIONS:
            robot.instruction = event
        else:
            robot.run(event)


def test_a_steady_loop_leaves_act_only_the_newest_frame(case):
    robot, frames = Robot(case.load(), 0), []
    robot.policy.model.network.register_forward_pre_hook(lambda _, args: frames.append(args[1][0].shape[1]))
    for step in range(21):
        (robot.session.observe if step % 5 else robot.session.act)(*robot.sense())
    assert frames == [4, 4, 1, 1, 1]  # it takes two plans to learn the interval


def test_act_at_names_the_next_plan():
    robot, frames = Robot(PLAIN.load(), 0), []
    robot.policy.model.network.register_forward_pre_hook(lambda _, args: frames.append(args[1][0].shape[1]))
    for _ in range(11):
        robot.session.observe(*robot.sense(), act_at=11)
    robot.session.act(*robot.sense())
    assert frames == [1]


def test_sessions_at_different_points_share_a_batch(case):
    robots = [Robot(case.policy, seed) for seed in range(4)]
    for robot, steps, instruction in zip(robots, (0, 8, 8, 3), [*INSTRUCTIONS, "wait " * 40], strict=True):
        robot.instruction = instruction
        for step in range(steps):
            (robot.session.observe if step else robot.session.act)(*robot.sense())
    observations, steps = zip(*(robot.sense() for robot in robots), strict=True)
    noises = [robot.noise() for robot in robots]
    chunks = case.policy.act_batch([robot.session for robot in robots], observations, steps, noises=noises)
    for robot, chunk, noise in zip(robots, chunks, noises, strict=True):
        assert_same_chunk(chunk, robot.expected(noise))


def test_a_driver_may_reuse_its_buffers():
    robot = Robot(PLAIN.policy, 0)
    buffers = {name: np.empty((64, 64, 3), np.uint8) for name in PLAIN.policy.robot.camera_names}
    for _ in range(7):
        observation, step = robot.sense()
        for name, buffer in buffers.items():
            buffer[:] = observation["images"][name]
        robot.session.observe({"images": buffers}, step)
    robot.run(2)


def test_history_is_never_guessed():
    robot = Robot(PLAIN.policy, 0)
    observation, _ = robot.sense()
    with pytest.raises(deft.DeftError, match="Give step="):
        robot.session.act(observation)
    for step in (0, 10, 14):
        robot.session.observe(observation, step)
    with pytest.raises(deft.DeftError, match="images of step 12,"):
        robot.session.act(observation, 16)
    with pytest.raises(deft.DeftError, match=r"Call reset\(\)"):
        robot.session.act(observation, 0)


def test_history_stays_bounded():
    robot = Robot(policy_named("tiny"), 0)
    for step in range(500):
        (robot.session.observe if step % 50 else robot.session.act)(*robot.sense())
    assert len(robot.session._history.frames) == robot.policy.window.reach + 1
    assert len(robot.session._recall._entries) <= 8


def test_a_seed_repeats_a_run():
    first, again, other = (
        PLAIN.policy.session(seed).act(PLAIN.observation(0, 0)).scaled["action"] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)


def test_a_chunk_continues_the_last_one_although_the_state_moved():
    session, observation = FULL.policy.session(0), FULL.observation(0, 0)
    calm = {"action": np.zeros((8, 16))}
    last = session.act(observation, 0, noise=calm)
    moved = observation | {"state": observation["state"] | {"joints": observation["state"]["joints"] + 0.01}}
    with torch.inference_mode():
        chunk = session.act(moved, 3, delay=2)
    scale = FULL.policy.model.scaling.action["joints"]
    reachable = np.abs(scale.encode(np.roll(last["joints"], -3, 0) - moved["state"]["joints"], clip=False)[:2]) < 1
    assert reachable.sum() > 2
    assert_close(chunk["joints"][:2][reachable], last["joints"][3:5][reachable])
    assert_close(chunk["base"][:2], last["base"][3:5])


def test_an_exhausted_chunk_constrains_nothing():
    chunks = []
    for delay in (0, 3):
        session = PLAIN.policy.session(0)
        session.act(PLAIN.observation(0, 0), 0)
        with torch.inference_mode():
            chunks.append(session.act(PLAIN.observation(1, 0), 9, delay=delay))
    assert_same_chunk(*chunks)


def test_no_plan_after_the_first_waits_for_a_library(arm_run):
    script = f"""
import sys, deft
from tests.factories import arm_observation
session = deft.load({str(arm_run)!r}, device="cpu").session()
session.act(arm_observation(), 0)
loaded = set(sys.modules)
session.act(arm_observation(), 4, delay=2)
assert all(name.startswith('torch.') for name in set(sys.modules) - loaded)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
