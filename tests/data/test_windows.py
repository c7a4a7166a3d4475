import os
from dataclasses import replace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.transform import Rotation

import deft
from deft.data import frames
from deft.data.quantiles import quantiles
from deft.data.steps import Moments, Steps, fit_scaling
from deft.data.windows import Shuffled, Streamed, gather_once
from deft.data.writer import Recording, write_dataset
from deft.robot.images import ImageRule
from deft.robot.robot import ActionGroup, Group, Robot
from deft.robot.window import Window
from tests.factories import ARM, arm_recording, copy_of, write_arm_dataset

RULE, WINDOW = ImageRule(min_area=0), Window(horizon=4, frames=(-2, 0), memory=(-16, 0))


def moments_of(folder, robot=None):
    steps = Steps(deft.open_dataset(folder, robot).episodes)
    return Moments(steps, steps.starts, steps.ends)


@given(arrays(np.float32, st.tuples(st.integers(1, 200), st.just(3)), elements=st.floats(-1e6, 1e6, width=32)))
def test_quantiles_are_exact(values):
    shares = 0, 0.01, 0.5, 0.99, 1
    found = quantiles(lambda: np.array_split(values, 3), shares)
    np.testing.assert_allclose(found, np.quantile(values.astype(float), shares, axis=0), rtol=1e-12, atol=1e-9)


def test_windows_stay_inside_their_episode(arm_data):
    samples = gather_once(moments_of(arm_data).steps, WINDOW, RULE, np.array([20 + 1, 20 + 18]))
    expected = arm_recording(1).images["top"][[[[0, 0], [0, 1]], [[0, 2], [16, 18]]]]
    np.testing.assert_array_equal(samples.images["top"], expected)
    assert samples.action_valid.tolist() == [[True] * 4, [True, True, False, False]]


@pytest.mark.parametrize(("kind", "room"), [(Shuffled, 1e9), (Streamed, 2e6)])
def test_an_epoch_holds_each_moment_once_with_its_own_frames(arm_data, kind, room):
    moments = moments_of(arm_data)
    ranks = [kind(moments, WINDOW, RULE, 0, room) for _ in range(2)]
    taken = [[sampler.take(first, 20, rank, 2) for first in range(0, 400, 20)] for rank, sampler in enumerate(ranks)]
    assert sorted(row for batches in taken for rows, _ in batches for row in rows) == list(range(400))
    rows, samples = taken[1][7]
    assert len(set(rows // 20)) > 1
    np.testing.assert_equal(vars(samples), vars(gather_once(moments.steps, WINDOW, RULE, rows)))
    np.testing.assert_array_equal(kind(moments, WINDOW, RULE, 0, room).take(140, 20, 1, 2)[0], rows)
    assert not np.array_equal(ranks[1].take(540, 20, 1, 2)[0], rows)


def test_the_cache_is_reused_bounded_and_notices_a_change(arm_data, tmp_path, monkeypatch):
    monkeypatch.setenv("DEFT_CACHE", str(tmp_path / "cache"))
    folder, table, size = copy_of(arm_data, tmp_path), "data/chunk-000/file-000.parquet", 400 * 32 * 32 * 3

    def first_frame():
        return frames.CachedFrames(moments_of(folder).steps, RULE, 1.5 * size).take(np.array([0]))["top"][0]

    first_frame()
    with monkeypatch.context() as patch:
        patch.delattr(frames, "DecodedFrames")
        np.testing.assert_array_equal(first_frame(), arm_recording(0).images["top"][0])

    write_dataset(
        tmp_path / "other", ARM, (replace(arm_recording(i), images=arm_recording(i + 1).images) for i in range(20))
    )
    before = (folder / table).stat()
    (folder / table).write_bytes((tmp_path / "other" / table).read_bytes())
    os.utime(folder / table, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(first_frame(), arm_recording(1).images["top"][0])
    assert [path.stat().st_size for path in (tmp_path / "cache").glob("*.frames")] == [size]


def test_statistics_are_of_the_offsets_over_all_episodes(tmp_path):
    moments = moments_of(write_arm_dataset(tmp_path / "data", 2))
    scale = fit_scaling([moments], moments.steps.robot, 4).action["joints"]
    np.testing.assert_allclose(scale.spread[:, 0], [0.05, 0.1, 0.15, 0.2], atol=0.005)


@pytest.mark.parametrize("form", ["rotvec", "rpy", "xyzw", "wxyz"])
@pytest.mark.parametrize("relative", ["", 'relative_to = "pose"'])
def test_poses_are_learned_in_6d_and_come_back_in_their_own_form(tmp_path, form, relative):
    turns = Rotation.from_euler("xyz", [[0.1, 0.2, yaw] for yaw in np.linspace(2.9, 3.4, 21)])  # across the jump at pi
    forms = {"rotvec": turns.as_rotvec(), "rpy": turns.as_euler("xyz")}
    written = forms[form] if form in forms else turns.as_quat(canonical=True, scalar_first=form == "wxyz")
    poses = np.concatenate([np.linspace([0, 1, 2], [1, 1, 3], 21), written], 1)
    robot = Robot("hand", (), (Group("pose", poses.shape[1]),), (ActionGroup("pose", poses.shape[1]),), fps=10)
    write_dataset(tmp_path / "data", robot, [Recording("turn", {}, {"pose": poses[:-1]}, {"pose": poses[1:]})])
    (tmp_path / "robot.toml").write_text(f'[action.pose]\nrotation = "{form}"\n{relative}')
    moments = moments_of(tmp_path / "data", tmp_path / "robot.toml")
    scaling, state = fit_scaling([moments], moments.steps.robot, 16), {"pose": poses[0]}
    scaled = scaling.encode_action({"pose": poses[1:17]}, state)
    assert scaled.shape == (16, 9)
    assert np.abs(np.diff(scaling.action["pose"].decode(scaled)[:, 3:], axis=0)).max() < 0.03
    np.testing.assert_allclose(scaling.decode_action(scaled, state)["pose"], poses[1:17], atol=1e-4)


def test_streaming_many_files_leaves_none_open_and_keeps_few(tmp_path, monkeypatch):
    monkeypatch.setattr("deft.data.writer.FILE_MEGABYTES", 0)
    moments, process = moments_of(write_arm_dataset(tmp_path / "arm", 40)), psutil.Process()
    stream = Streamed(moments, WINDOW, RULE, 0, 1e6)
    assert len(list(tmp_path.glob("arm/data/*/*"))) == 40
    for first in range(0, 2 * len(moments), 100):
        stream.take(first, 100)
        assert sum(str(tmp_path) in file.path for file in process.open_files()) <= frames.DECODERS
    assert moments.steps.episodes[0].rows.tables.footer.cache_info().currsize < 40
