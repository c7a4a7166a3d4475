import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import deft
from deft.robot.cloud import NOWHERE, Workspace, fuse_features, move_together, unproject
from deft.robot.depth import Calibration, DepthRule, View, in_metres, require_calibration
from deft.robot.driver import Driver
from deft.robot.hands import Hand, find_keyframes
from deft.robot.robot import ActionGroup
from deft.sim.tasks import open_task

LENS = np.array([[20, 0, 7.5], [0, 20, 7.5], [0, 0, 1]], np.float32)


def tensors(view):
    return View(*(torch.tensor(np.array(x), dtype=torch.float32) for x in view))


@pytest.mark.parametrize("side", [64, 32])
def test_every_camera_puts_the_table_at_zero_and_a_block_where_it_is(side):
    with open_task("skills/place", has_depth=True) as simulator:
        simulator.reset("evaluation", 0, 0)
        seen, block = simulator.observe(), simulator.task.world.at("red block")
    for name in ("wrist", "scene"):
        points = unproject(tensors(DepthRule(side).view(View(*(seen[kind][name] for kind in View._fields))))).numpy()
        assert abs(np.median(points[..., 2])) < 0.004
    colours = DepthRule(side).apply(seen["images"]["scene"]).astype(int)
    top = points[(colours[..., 0] > 2 * colours[..., 1]) & (points[..., 2] > 0.03)]
    np.testing.assert_allclose(top.mean(0)[:2], block[:2], atol=0.4 / side)


def test_holes_and_what_lies_outside_are_absent():
    depth = in_metres(np.array([[np.nan, np.inf, -1, 0, 500, 3000]]), "mm", "x")
    lens = [[100, 0, 4], [0, 100, 0], [0, 0, 1]]
    cloud = Workspace((-1, -1, -1), (1, 1, 1)).cloud(tensors([[[depth]], [[lens]], [[np.eye(4)]]]))[0]
    assert cloud.tolist() == [[NOWHERE] * 3] * 4 + [[0, 0, 0.5], [NOWHERE] * 3]


@pytest.mark.parametrize(
    ("lens", "pose", "message"),
    [
        (LENS / [[16], [16], [1]], np.eye(4), "do not fit its 16x16"),
        (LENS.T, np.eye(4), "do not fit"),
        (LENS, np.diag([1, 1, -1, 1.0]), "no rotation and shift"),
        (LENS, np.eye(4)[:3], "4x4"),
    ],
)
def test_bad_calibration_is_named(lens, pose, message):
    with pytest.raises(deft.DeftError, match=message):
        require_calibration(Calibration(lens, pose), (16, 16), "camera 'a'")


def test_features_come_from_the_views_that_see_a_point():
    """The first view sees the point, the second a wall before it, and the third a wall 4 cm behind it."""
    depth = torch.tensor([1, 0.5, 1.04]).view(1, 3, 1, 1).expand(1, 3, 16, 16)
    views = View(depth, torch.tensor(LENS).expand(1, 3, 3, 3), torch.eye(4).expand(1, 3, 4, 4))
    maps = torch.tensor([10.0, 100, 1000]).view(1, 3, 1, 1, 1).expand(1, 3, 1, 4, 4)
    found = fuse_features(torch.tensor([[[0, 0, 1.0], [5, 0, 1], [0, 0, -1]]]), views, maps)
    np.testing.assert_allclose(found[0, :, 0], [(10 + 1000 / np.e) / 2, 0, 0], rtol=1e-4)


@given(st.integers(0, 10**6))
def test_a_cloud_and_its_target_move_as_one(seed):
    random = np.random.default_rng(seed)
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.random(rng=random).as_matrix(), random.uniform(-1, 1, 3)
    cloud, pose, shift, yaw = (
        torch.tensor(x)[None] for x in (random.normal(size=(5, 3)), pose, random.normal(size=3), 1.0)
    )
    moved, target = move_together(cloud, pose, shift, yaw)
    np.testing.assert_allclose(
        (moved - target[:, :3, 3]) @ target[:, :3, :3], (cloud - pose[:, :3, 3]) @ pose[:, :3, :3], atol=1e-6
    )
    assert target[0, :3, 3].abs().max() < 1


def test_keyframes_are_grips_stops_and_the_end_but_not_an_idle_start():
    x = np.concatenate([np.zeros(5), np.arange(1, 6), np.full(20, 5), np.arange(6, 16)]) * 0.02
    path, flags = x[:, None, None] * np.ones(3), (np.arange(40) >= 34)[:, None]
    assert find_keyframes(path, flags, 10).tolist() == [10, 34, 39]
    assert len(more := find_keyframes(path, flags, 10, least=10)) == 10
    assert {10, 34, 39} < {*more}


def test_the_driver_goes_over_the_top_turns_and_grips_only_on_arrival():
    hand, driver = (
        Hand(ActionGroup("arm", 6, rotation="rotvec"), "arm", "grip"),
        Driver(0.5, 0.1, ("gap", 0), (0.09, 0.03)),
    )
    state, goal = {"arm": np.zeros(6), "gap": np.array([0.08])}, hand.matrix(np.array([0.2, 0, 0, 0, 0, 0.5]))
    poses, flags = driver.drive(hand, state, goal, True, False, 12, 10)
    np.testing.assert_allclose(
        poses[:8, [0, 2], 3] * 20, [[0, 1], [0, 2], [1, 2], [2, 2], [3, 2], [4, 2], [4, 1], [4, 0]], atol=1e-6
    )
    np.testing.assert_allclose(poses[-1], goal, atol=1e-6)
    assert flags.tolist() == [False] * 9 + [True] * 3
    assert not driver.drive(hand, state, goal, True, True, 12, 10)[0][:, 2, 3].any()
