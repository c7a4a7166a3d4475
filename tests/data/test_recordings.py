"""Other people's recordings."""

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import deft
from deft.robot.robot import widths

FACTS = {  # episodes, frames, fps, cameras, state width, action width
    "g1_inspire_v30": (3, 765, 30, {"cam_high": (480, 640)}, 26, 26),
    "g1_inspire_images_v30": (2, 498, 30, {"cam_high": (48, 64)}, 26, 26),
    "cr5_banana_v21": (3, 687, 10, {"top": (480, 640)}, 6, 7),
    "gr1_sim_groot_v20": (5, 2096, 20, {"ego_view": (256, 256)}, 44, 44),
    "rebot_state_only_v30": (1, 871, 30, {}, 7, 7),
}


@pytest.mark.parametrize("name", FACTS)
def test_opens_with_its_robot(recordings, name):
    dataset = deft.open_dataset(recordings / name)
    robot, sizes = (
        dataset.robot,
        (sum(widths(groups).values()) for groups in (dataset.robot.state, dataset.robot.action)),
    )
    cameras = {camera.name: camera.size for camera in robot.cameras}
    assert (len(dataset.episodes), len(dataset), robot.fps, cameras, *sizes) == FACTS[name]
    stored = [
        row for file in sorted(dataset.root.glob("data/*/*")) for row in pq.read_table(file)["action"].to_pylist()
    ]
    read = np.concatenate([np.concatenate(list(episode.action.values()), 1) for episode in dataset.episodes])
    np.testing.assert_array_equal(read, np.float32(stored))
    assert "valid" not in {text for episode in dataset.episodes for text in episode.instructions}


def test_velocities_are_told_from_targets(recordings):
    action = deft.open_dataset(recordings / "cr5_banana_v21").robot.action
    assert [(group.name, group.width, group.delta) for group in action] == [
        ("velocity", 6, True),
        ("gripper", 1, False),
    ]


@pytest.mark.parametrize("name", ["g1_inspire_v30", "cr5_banana_v21", "gr1_sim_groot_v20"])
def test_frames_equal_the_videos_played_through(recordings, name):
    dataset = deft.open_dataset(recordings / name)
    played = (frame for file in sorted(dataset.root.rglob("*.mp4")) for frame in av.open(file).decode(video=0))
    read = (frame for episode in dataset.episodes for frame in episode.frames(dataset.robot.camera_names[0]))
    assert all(
        np.array_equal(ours, theirs.to_ndarray(format="rgb24")) for ours, theirs in zip(read, played, strict=True)
    )


@pytest.mark.parametrize("name", ["g1_inspire_v30", "gr1_sim_groot_v20", "rebot_state_only_v30"])
def test_trains_and_is_scored(recordings, name, tmp_path):
    deft.train_policy("rldx-tiny", recordings / name, tmp_path, steps=3, device="cpu")
    score = deft.evaluate_data(tmp_path, recordings / name)
    assert score.unseen == (FACTS[name][0] > 1)
    assert 0 < score.error.hold < np.inf
    assert 0 < score.error.policy < np.inf
