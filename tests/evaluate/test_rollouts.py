from types import SimpleNamespace

import numpy as np
import pytest

import deft
from deft.robot.window import Window
from deft.sim.simulator import Simulator, Status
from tests.factories import ARM


class Counter(Simulator):
    """Is halfway after 5 steps. Even episodes succeed after 12, and odd ones fail after 10."""

    name, robot, max_steps, packages = "counter", ARM, 20, ()

    def __init__(self, executed):
        self.executed = executed

    def reset(self, split, seed, episode):
        self.steps, self.fails = 0, episode % 2

    def observe(self, cameras=None):
        return {}

    def step(self, action):
        self.executed.append(tuple(action["joints"]))
        self.steps += 1
        return Status((self.steps >= 5) / 2 + (self.steps >= 12) / 2, self.fails and self.steps >= 10)

    def picture(self):
        return np.zeros((16, 16, 3), np.uint8)

    def close(self):
        pass


def teller(window, observed):
    """Each action tells the step it was planned at, the step it is for, and the delay that the policy was told."""
    session = SimpleNamespace(
        act=lambda _, step, delay: deft.Chunk(
            {"joints": np.array([(step, step + row, delay) for row in range(8)])}, {}, {}
        ),
        observe=lambda _, step: observed.append(step),
    )
    return SimpleNamespace(robot=ARM, window=window, device="cpu", dtype="", session=lambda seed: session)


@pytest.mark.parametrize("rtc", [True, False])
def test_a_late_chunk_starts_where_the_robot_has_got_to(rtc):
    executed = []
    deft.evaluate_task(teller(Window(8), []), lambda: Counter(executed), 1, delay=3, rtc=rtc)
    planned, meant_for, told = np.array(executed).T.tolist()
    assert (planned, meant_for) == ([0] * 7 + [4] * 4 + [8], list(range(12)))
    assert told == [0] * 7 + [3 * rtc] * 5


def test_a_delay_that_would_outrun_the_chunk_is_refused():
    with pytest.raises(deft.DeftError, match="delay is 0 to 2, not 3"):
        deft.evaluate_task(teller(Window(8), []), lambda: Counter([]), replan=6, delay=3)


def test_progress_is_averaged_and_a_failure_ends_the_episode():
    executed = []
    score = deft.evaluate_task(teller(Window(8), []), lambda: Counter(executed), 2)
    assert (score.outcomes, score.progress, len(executed)) == ([True, False], 0.75, 22)


def test_only_steps_that_a_plan_will_need_are_observed():
    observed = []
    deft.evaluate_task(teller(Window(8, frames=(-6, 0), memory=(-16, 0)), observed), lambda: Counter([]), 1)
    assert observed == [2, 6, 10]
