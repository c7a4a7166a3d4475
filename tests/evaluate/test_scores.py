import numpy as np
import pytest
from scipy import stats

import deft
from deft.evaluate.intervals import wilson
from tests.cases import PLAIN
from tests.factories import arm_recording


@pytest.mark.parametrize(("successes", "trials"), [(0, 50), (41, 50), (50, 50), (1, 1)])
def test_wilson_interval(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson(successes, trials) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_baseline_holds_the_state_of_each_plan(arm_run, arm_data):
    score = deft.evaluate_data(arm_run, arm_data, episodes=1)
    recording = arm_recording(score.episodes[0])
    joints = np.abs(recording.action["joints"] - recording.state["joints"][np.arange(20) // 8 * 8]).mean()
    assert (score.groups["joints"].hold, score.groups["speed"].hold) == pytest.approx((joints, 1), rel=1e-4)
    assert score.error.hold == pytest.approx((3 * joints + 1) / 4, rel=1e-4)
    assert score.interval is None


def test_a_recording_of_another_robot_is_refused(arm_data):
    with pytest.raises(deft.DeftError, match=r"got \['top'\], expected \['wrist_view', 'front_view'\]"):
        deft.evaluate_data(PLAIN.folder, arm_data, robot=PLAIN.tag)


def test_fp8_changes_a_trained_policys_actions_a_little(arm_run, arm_data):
    drift = deft.fp8_drift(arm_run, arm_data, device="cpu")["joints"]
    # The demonstrations leave no choice, so seeds hardly differ either. 1e-3 is the noise on the recorded joints.
    assert 0 < drift.fp8 < 1e-3
    assert 0 < drift.other_seed < 1e-3
