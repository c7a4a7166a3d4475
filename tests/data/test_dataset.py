import json
from dataclasses import replace

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import deft
from deft.data.video import Clip, write_video
from deft.data.writer import write_dataset
from deft.robot.robot import Group
from tests.factories import ARM, arm_recording, copy_of, edit_json, write_arm_dataset

TABLE = "data/chunk-000/file-000.parquet"


def write_v2(root, frames=12, timestamps=None):
    """Episode 7 alone, with openpi's key names, a torque column, and a video whose brightness counts its frames."""
    (root / "meta").mkdir(parents=True)
    features = {"image": {"dtype": "video"}, "observation.images.depth": {"dtype": "video"}}
    paths = {"data_path": "{episode_index:03d}.parquet", "video_path": "{video_key}_{episode_index}.mp4"}
    info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 1000, "features": features} | paths
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/episodes.jsonl").write_bytes(b'\xef\xbb\xbf{"episode_index": 7, "length": 12}\r\n\r\n')
    (root / "meta/tasks.jsonl").write_text('{"task_index": 5, "task": "b"}\n{"task_index": 2, "task": "a"}\n')
    vectors = {
        name: np.random.default_rng(i).random((12, 2)).tolist()
        for i, name in enumerate(("state", "actions", "observation.effort"))
    }
    times = np.arange(12) / 10 if timestamps is None else timestamps
    counters = {"timestamp": times, "episode_index": [7] * 12, "task_index": [2] * 6 + [5] * 6}
    pq.write_table(pa.table(vectors | counters), root / "007.parquet")
    write_video(root / "image_7.mp4", [np.full((32, 48, 3), 12 * i, np.uint8) for i in range(frames)], 10)
    return root


def frame_numbers(root):
    return [round(frame.mean() / 12) for frame in deft.open_dataset(root).episodes[0].frames("image")]


def test_what_is_written_is_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr("deft.data.writer.FILE_MEGABYTES", 0.1)
    dataset = deft.open_dataset(write_arm_dataset(tmp_path / "arm", 5))
    assert len(list(dataset.root.glob("data/*/*"))) == 3
    assert [(g.name, g.delta, g.relative_to) for g in dataset.robot.action] == [
        ("joints", False, "joints"),
        ("speed", True, None),
    ]
    for episode, recording in zip(dataset.episodes, map(arm_recording, range(5)), strict=True):
        np.testing.assert_array_equal(list(episode.frames("top")), recording.images["top"])
        np.testing.assert_array_equal(episode.action["joints"], np.float32(recording.action["joints"]))
        assert set(episode.instructions) == {recording.instruction}


def test_other_key_names_and_untidy_metadata(tmp_path):
    dataset = deft.open_dataset(write_v2(tmp_path))
    (episode,) = dataset.episodes
    assert (episode.index, "".join(episode.instructions)) == (7, "aaaaaabbbbbb")
    assert (dataset.robot.camera_names, list(episode.physics)) == (["image"], ["torque.effort"])


def test_frames_go_by_number_when_the_clock_drifts(tmp_path):
    assert frame_numbers(write_v2(tmp_path, timestamps=np.arange(12) * 0.17)) == list(range(12))


def test_frames_go_by_time_when_rows_were_trimmed(tmp_path):
    assert frame_numbers(write_v2(tmp_path, frames=20, timestamps=np.arange(5, 17) / 10)) == list(range(5, 17))


def test_a_short_video_is_refused(tmp_path):
    with pytest.raises(deft.DeftError, match="holds 9 frames of an episode with 12 rows"):
        frame_numbers(write_v2(tmp_path, frames=9))


def test_a_robot_file_overrides_and_travels(arm_data, tmp_path):
    (tmp_path / "robot.toml").write_text(
        'name = "mine"\ncameras = { front = "observation.images.top" }\n'
        '[state.arm]\nend = 2\n[action.arm]\nend = 2\nrelative_to = "arm"\n[action.tool]\nstart = 3\n'
    )
    robot = deft.open_dataset(arm_data, tmp_path / "robot.toml").robot
    assert (robot.name, robot.camera_names, robot.action[0].relative_to) == ("mine", ["front"], "arm")
    episode = deft.open_dataset(arm_data, robot).episodes[1]
    np.testing.assert_array_equal(episode.action["tool"], arm_recording(1).action["speed"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[state.arm]\nend = 9", "takes 0:9 of 4"),
        ("[state.arm]\nstop = 2", "state.arm.stop"),
        ('[action.arm]\nrelative_to = "leg"', "relative to state 'leg'"),
        ('cameras = { a = "nowhere" }', "observation.images.top"),
        ("[state", "Cannot read"),
    ],
)
def test_a_bad_robot_file(arm_data, tmp_path, text, cause):
    (tmp_path / "robot.toml").write_text(text)
    with pytest.raises(deft.DeftError, match=cause):
        deft.open_dataset(arm_data, tmp_path / "robot.toml")


def info(**changes):
    return lambda root: edit_json(root / "meta/info.json", lambda content: content.update(changes))


DAMAGE = {
    "file-000.parquet, which is damaged": lambda root: (root / TABLE).write_bytes((root / TABLE).read_bytes()[:-50]),
    "holds 10 rows of episode 19": lambda root: pq.write_table(pq.read_table(root / TABLE)[:-10], root / TABLE),
    "tasks.parquet is missing": lambda root: (root / "meta/tasks.parquet").unlink(),
    "version 'v1.6'": info(codebase_version="v1.6"),
    "leads outside": info(data_path="../other.parquet"),
    "not a LeRobot dataset": lambda root: (root / "meta/info.json").unlink(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(arm_data, tmp_path, cause):
    root = copy_of(arm_data, tmp_path)
    DAMAGE[cause](root)
    with pytest.raises(deft.DeftError, match=cause):
        deft.open_dataset(root)


@pytest.mark.parametrize("codec", ["libsvtav1", "libx264", "libx265"])
def test_each_codec_gives_each_frame(codec, tmp_path):
    with av.open(write_v2(tmp_path) / "image_7.mp4", "w") as container:
        stream = container.add_stream(codec, 10, {"x265-params": "log-level=none"}, width=96, height=64)
        for i in range(12):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 96, 3), 12 * i, np.uint8), "rgb24")))
        container.mux(stream.encode(None))
    assert frame_numbers(tmp_path) == list(range(12))


def test_force_in_the_state_is_found(tmp_path):
    robot = replace(ARM, state=(Group("joints", 3, ("a.pos", "a.effort", "b.effort")), Group("tactile_tip", 1)))
    recording = arm_recording(0)
    recording.state["tactile_tip"] = recording.state["hand"]
    write_dataset(tmp_path / "data", robot, [recording])
    physics = deft.open_dataset(tmp_path / "data").episodes[0].physics
    np.testing.assert_equal(
        physics,
        {
            "tactile.tactile_tip": np.float32(recording.state["hand"]),
            "torque.joints": np.float32(recording.state["joints"][:, 1:]),
        },
    )


def test_other_columns_are_kept(tmp_path):
    depth = np.arange(20 * 6, dtype=np.uint16).reshape(20, 2, 3)
    columns = {"subtask": np.array(["reach"] * 12 + ["lift"] * 8), "next.success": np.arange(20) == 19, "depth": depth}
    write_dataset(tmp_path / "data", ARM, [replace(arm_recording(i), columns=columns) for i in range(2)])
    episode = deft.open_dataset(tmp_path / "data").episodes[1]
    for name, values in columns.items():
        np.testing.assert_array_equal(episode.column(name).reshape(values.shape), values)


def test_chosen_steps_are_found_by_seeking(tmp_path):
    frames = [np.full((32, 32, 3), 2 * i, np.uint8) for i in range(120)]
    write_video(tmp_path / "long.mp4", frames, 30)
    found = Clip(tmp_path / "long.mp4", 1 / 3, 4).frames(np.array([3, 4, 90, 109]), 110, None)
    assert [frame.mean() / 2 for frame in found] == pytest.approx([13, 14, 100, 119], abs=0.9)


def test_a_files_footer_is_parsed_once_however_many_episodes_it_holds(tmp_path, monkeypatch):
    def parses(count):
        episodes, parsed = deft.open_dataset(write_arm_dataset(tmp_path / str(count), count)).episodes, []
        with monkeypatch.context() as patch:
            patch.setattr(
                pq, "ParquetFile", lambda path, metadata: parsed.append(not metadata) or real(path, metadata=metadata)
            )
            assert all(next(episode.frames("top")).shape == (32, 32, 3) for episode in episodes)
        return sum(parsed)

    real = pq.ParquetFile
    assert parses(2) == parses(12)
