"""New motions: instructions, labels from video, and the filter that replays them."""

import json

import numpy as np
import pytest

import deft
from deft.assist.chat import Chat
from deft.data.writer import Recording, write_dataset
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.sim.tasks import open_task
from deft.synth.clips import Note
from deft.synth.consistency import Probe, calibrate
from deft.synth.generators import Scene
from deft.synth.instructions import Instructor
from deft.synth.inverse import InverseModel, train_inverse
from deft.synth.replay import replay

SLIDER = Robot("slider", (Camera("top", (16, 16)),), (Group("x", 1),), (ActionGroup("dx", 1, delta=True),), fps=10)


def slide(seed, shade=0):
    """A bar that wanders over a table, with its position before each step and after the last."""
    x = np.random.default_rng(seed).integers(3, 12, 13)
    return {
        "top": [np.where(abs(np.arange(16) - at)[:, None] < 3, 255, shade) * np.ones((16, 1, 3), "u1") for at in x]
    }, x


def film(seed, shade=0):
    return {"top": [frame.astype(np.uint8) for frame in slide(seed, shade)[0]["top"]]}


def test_the_inverse_model_reads_unseen_motion_from_video(tmp_path):
    def recording(seed):
        x = slide(seed)[1][:, None]
        return Recording("wander", {"top": film(seed)["top"][:-1]}, {"x": x[:-1]}, {"dx": np.diff(x, axis=0)})

    write_dataset(tmp_path / "data", SLIDER, map(recording, range(30)))
    inverse = InverseModel(train_inverse(deft.open_dataset(tmp_path / "data"), tmp_path / "inverse", steps=200))
    found, x = inverse.label(film(99)), slide(99)[1]
    assert np.abs(found.action["dx"][:, 0] - np.diff(x)).mean() < 0.7  # of about 3
    assert np.abs(found.state["x"][:, 0] - x[:-1]).mean() < 0.5


def test_the_probe_ignores_looks_and_notices_a_shift(tmp_path):
    probe = Probe(10)
    assert probe.fit((film(seed), film(seed, 90)) for seed in range(30)).auroc_shifted > 0.95
    probe.write(tmp_path / "probe")
    again, clip = Probe(10).read(tmp_path / "probe"), film(99)
    late = {"top": clip["top"][:1] * 2 + clip["top"][:-2]}
    assert again.score(clip, film(99, 60)) > again.calibration.threshold > again.score(clip, late)


def test_calibration_counts_the_pairs_that_are_in_order():
    found = calibrate(np.array([[3, 2, 0], [1.5, 1, -1]]))
    assert (found.auroc, found.auroc_shifted, found.threshold) == (7 / 8, 3 / 4, 1.25)


def test_v_jepa_can_be_the_encoder(tmp_path, monkeypatch):
    import transformers

    sizes = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1, "crop_size": 32, "patch_size": 8}
    sizes |= {"pred_hidden_size": 24, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}
    transformers.VJEPA2Model(transformers.VJEPA2Config(**sizes)).save_pretrained(tmp_path)
    monkeypatch.setattr("deft.synth.consistency.STEPS", 100)
    assert Probe(10, str(tmp_path)).fit((film(seed), film(seed)) for seed in range(13)).auroc > 0.9


def test_parts_are_recombined_and_an_infeasible_proposal_is_dropped(endpoint):
    known = {"lift the cup": ("lift", "cup"), "push the box": ("push", "box")}
    split = [dict(zip(("behaviour", "target", "placement", "hand"), (*p, "", ""), strict=True)) for p in known.values()]
    chat = Chat("m", endpoint.address)
    endpoint.replies = [
        *map(json.dumps, split),
        *(json.dumps({"instruction": "new", "is_feasible": x}) for x in (1, 0)),
    ]
    instructor, picture = Instructor(chat, list(known)), np.zeros((8, 8, 3), np.uint8)
    assert np.random.default_rng(1).integers(2, size=2).tolist() == [0, 1]
    assert instructor.recombine(picture, np.random.default_rng(1)) == "new"
    parts = json.loads(endpoint.asked[-1][1]["messages"][-1]["content"][-1]["text"])["parts"]
    assert (parts["behaviour"], parts["target"]) == ("lift", "box")
    assert instructor.by_skill(picture, "lift the cup", np.random.default_rng(1)) is None


def test_a_restyled_scene_differs_in_looks_alone():
    with open_task("skills/place") as simulator:
        (scene := Scene("synthesis", 0, 3)).open(simulator, is_restyled=False)
        steps = []
        while not steps or not simulator.step(steps[-1]).is_over:
            steps.append(simulator.expert_action())
        action = {name: np.array([step[name] for step in steps]) for name in steps[0]}
        (plain, is_done), (other, _) = (replay(simulator, scene, action, ["scene"], x) for x in (False, True))
        assert (is_done, replay(simulator, scene._replace(number=4), action, [])[1]) == (True, False)
    np.testing.assert_allclose(plain.state["hand"], other.state["hand"], atol=1e-6)
    assert np.mean(plain.videos["scene"][0] != other.videos["scene"][0]) > 0.5


def test_labels_that_fail_in_the_simulator_stay_out_of_the_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("deft.synth.consistency.STEPS", 2)
    data = deft.collect("skills/place", tmp_path / "data", 2)
    with pytest.raises(deft.DeftError, match="Wrong state groups"):
        deft.synthesize(data, tmp_path / "out", "skills/hand")
    made = deft.synthesize(data, tmp_path / "out", "skills/place", episodes=2, replays=10, inverse_steps=1)
    assert (made.kept, made.completed, len(deft.open_dataset(made.dataset).episodes)) == (0, 0, 2)
    assert "fails the task" in Note.read(tmp_path / "out/clips/000003").remark
    assert "clips/000003/replay.mp4" in (tmp_path / "out/index.html").read_text("utf-8")
