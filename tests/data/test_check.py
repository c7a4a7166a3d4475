import json

import h5py
import numpy as np
import pytest

import deft
from deft.cli import main
from deft.data.writer import write_dataset
from tests.data.test_dataset import write_v2
from tests.factories import ARM, arm_recording, train


def put(kind, name, place, value):
    def apply(recording):
        signals = getattr(recording, kind)
        signals[name][place] = value(recording) if callable(value) else value

    return apply


def wait(recording):
    for rows in (*recording.state.values(), *recording.action.values()):
        rows[:12] = rows[12]
    recording.action["speed"][:12] = 0


FAULTS = [
    ("nan", True, "action joints[1] joints_1", put("action", "joints", (5, 1), np.nan)),
    ("black_camera", True, "top", put("images", "top", ..., 3)),
    ("black_camera", False, "top", put("images", "top", slice(2), 0)),
    ("frozen_camera", True, "top", put("images", "top", slice(9, None), 99)),
    ("frozen_camera", False, "top", put("images", "top", slice(5, 20), 99)),
    ("outlier", True, "state hand[0] hand_0", put("state", "hand", 7, 1e6)),
    ("outlier", False, "state hand[0] hand_0", put("state", "hand", slice(7, 9), 9)),
    ("idle_start", False, None, wait),
    ("action_copies_state", False, "action joints", put("action", "joints", ..., lambda r: r.state["joints"])),
    ("missing_instruction", False, None, lambda recording: vars(recording).update(instruction=" ")),
]


def test_a_resting_robots_jitter_does_not_make_a_still_picture_frozen(tmp_path):
    def rest(recording):
        recording.images["top"][:30] = 99
        recording.state["joints"][:30] = recording.state["joints"][30] + np.random.default_rng(0).normal(
            0, 1e-3, (30, 3)
        )

    write_with(tmp_path / "data", rest)
    assert "frozen_camera" not in [finding.kind for finding in deft.check_data(tmp_path / "data").findings]


def write_with(folder, fault):
    recordings = [arm_recording(seed, 40) for seed in range(8)]
    fault(recordings[3])
    write_dataset(folder, ARM, recordings)
    return folder


@pytest.mark.parametrize(("kind", "is_error", "dimension", "fault"), FAULTS)
def test_a_fault_is_named_by_episode_and_dimension(tmp_path, capsys, kind, is_error, dimension, fault):
    assert main(["data", "check", str(write_with(tmp_path, fault)), "--json"]) == is_error
    report = json.loads(capsys.readouterr().out)
    found = [(f["kind"], f["is_error"], f["dimension"], f["episodes"]) for f in report["findings"]]
    assert [finding for finding in found if finding[0] != "constant"] == [(kind, is_error, dimension, [3])]


def test_video_faults(tmp_path):
    def kinds(name, **options):
        return {
            (f.kind, f.is_error) for f in deft.check_data(write_v2(tmp_path / name, **options), quick=True).findings
        }

    assert kinds("short", frames=9) == {("frame_count", True)}
    assert kinds("drifting", timestamps=np.arange(12) * 0.17) == {("clock_drift", False)}


def test_training_refuses_damage_and_offers_to_go_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("deft.data.writer.FILE_MEGABYTES", 0.2)
    folder = write_with(tmp_path / "data", lambda _: None)
    (folder / "data/chunk-000/file-000.parquet").write_bytes(b"PAR1")
    with pytest.raises(deft.DeftError, match=r"(?s)episodes 0, 1\).*file-000.parquet.*--skip-bad"):
        train(folder, tmp_path / "run")
    train(folder, tmp_path / "run", skip_bad=True, holdout=0)
    assert "6 episodes (240 frames)" in capsys.readouterr().err


@pytest.mark.parametrize(("trim", "frames"), [(True, 320 - 10), (False, 320)])
def test_training_skips_an_idle_start(tmp_path, capsys, trim, frames):
    train(write_with(tmp_path / "data", wait), tmp_path / "run", steps=1, holdout=0, trim_idle=trim)
    assert f"({frames} frames)" in capsys.readouterr().err


def test_real_recordings_pass_with_their_known_quirks(recordings):
    reports = {path.name: deft.check_data(path) for path in recordings.iterdir() if path.is_dir()}
    assert all(report.ok for report in reports.values())
    assert "clock_drift" in {finding.kind for finding in reports["cr5_banana_v21"].findings}
    constant = [f.dimension for f in reports["gr1_sim_groot_v20"].findings if f.kind == "constant"]
    assert [sum(d.count(",") + 1 for d in constant if d.startswith(kind)) for kind in ("state", "action")] == [18, 25]


def test_view_saves_a_recording(arm_data, tmp_path):
    command = ["data", "view", str(arm_data), "--episodes", "2", "--save", str(tmp_path / "seen.rrd")]
    assert main(command) == 0
    saved = (tmp_path / "seen.rrd").read_bytes()
    assert saved.startswith(b"RRF")
    assert saved.count(b"JFIF") or len(saved) > 20 * 1000
    assert main(command) == 2


def write_hdf5(path, observations, **facts):
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update({name: json.dumps(value) for name, value in facts.items()})
        for demo, length in ((0, 5), (10, 7), (2, 6)):
            file[f"data/demo_{demo}/actions"] = random.uniform(-1, 1, (length, 7))
            for name, shape in observations.items():
                kind = np.uint8 if len(shape) == 3 else float
                file[f"data/demo_{demo}/obs/{name}"] = (255 * random.random((length, *shape))).astype(kind)
    return path


def test_libero_is_imported_upright(tmp_path):
    seen = {"agentview_rgb": (8, 8, 3), "ee_pos": (3,), "ee_ori": (3,), "gripper_states": (2,), "joint_states": (7,)}
    path = write_hdf5(tmp_path / "task.HDF5", seen, problem_info={"language_instruction": "open the drawer"})
    dataset = deft.open_dataset(deft.import_hdf5(tmp_path, tmp_path / "out"))
    assert [len(episode) for episode in dataset.episodes] == [5, 6, 7]
    assert [(g.name, g.delta) for g in dataset.robot.action] == [("eef", True), ("gripper", False)]
    with h5py.File(path) as file:
        episode, demo = dataset.episodes[2], file["data/demo_10"]
        np.testing.assert_array_equal(list(episode.frames("agentview")), np.rot90(demo["obs/agentview_rgb"], 2, (1, 2)))
        np.testing.assert_array_equal(episode.action["eef"], np.float32(demo["actions"][:, :6]))
        assert (episode.instructions[0], list(episode.state)) == (
            "open the drawer",
            ["ee_pos", "ee_ori", "gripper_states"],
        )


def test_robomimic_keeps_the_simulators_secrets_and_other_files_out(tmp_path):
    path = write_hdf5(tmp_path / "lift.hdf5", {"wrist_image": (8, 8, 3), "object": (10,), "robot0_eef_pos": (3,)})
    with pytest.raises(deft.DeftError, match="--instruction"):
        deft.import_hdf5(path, tmp_path / "out")
    robot = deft.open_dataset(deft.import_hdf5(path, tmp_path / "out", "lift")).robot
    assert ([group.name for group in robot.state], robot.camera_names) == (["robot0_eef_pos"], ["wrist"])
    with h5py.File(path, "a") as file:
        file["data/demo_2/obs"].create_dataset("x_image", (6, 8, 8, 3), "u1", external=[(str(path), 0, 1152)])
    with pytest.raises(deft.DeftError, match="another file"):
        deft.import_hdf5(path, tmp_path / "again", "lift")
    assert not (tmp_path / "again").exists()
