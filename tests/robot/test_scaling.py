import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.transform import Rotation

from deft.robot.images import ImageRule
from deft.robot.poses import from_learned, to_learned
from deft.robot.robot import ActionGroup
from deft.robot.scaling import FITTED, MAX_FITTED, Scale


@given(arrays(np.float32, (30, 3), elements=st.floats(-1e4, 1e4, width=32)))
def test_every_demonstrated_value_comes_back(values):
    scale = Scale.fit(np.quantile(values.astype(float), FITTED, axis=0))
    assert np.abs(scale.encode(values)).max() <= MAX_FITTED + 1e-6
    np.testing.assert_allclose(scale.decode(scale.encode(values)), values, rtol=1e-4, atol=1e-5)


def test_a_constant_stays_constant_and_a_rare_value_stays_reachable():
    values = np.array([[0.3, 0]] * 999 + [[0.3, 1]])
    scale = Scale.fit(np.quantile(values, FITTED, axis=0))
    assert scale.encode(np.array([50, 0])).tolist() == [0, 0]
    assert scale.decode(np.array([9.0, 9.0])).tolist() == [0.3, 1]


@pytest.mark.parametrize("rotation", ["rotvec", "rot6d"])
def test_a_pose_offset_is_in_the_hands_frame(rotation):
    def pose(xyz, turn):
        return np.array([[*xyz, *(turn.as_rotvec() if rotation == "rotvec" else turn.as_matrix()[:2].flat)]])

    quarter, tilt = Rotation.from_euler("z", 90, degrees=True), Rotation.from_euler("x", 20, degrees=True)
    state, target = pose([1, 0, 0], quarter), pose([1, 2, 0], quarter * tilt)
    group = ActionGroup("hand", state.shape[1], rotation=rotation)
    np.testing.assert_allclose(to_learned(group, target, state, False), pose([2, 0, 0], tilt), atol=1e-12)
    np.testing.assert_allclose(from_learned(group, pose([2, 0, 0], tilt), state, False), target, atol=1e-12)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((480, 640), (192, 256)),
        ((640, 480), (256, 192)),
        ((256, 256), (256, 256)),
        ((720, 1280), (192, 320)),
        ((48, 64), (64, 64)),
    ],
)
def test_picture_sizes(size, expected):
    assert ImageRule(crop_fraction=0.9).apply(np.zeros((*size, 3), np.uint8)).shape == (*expected, 3)
