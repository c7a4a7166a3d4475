import json
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import deft
from deft.cli import main
from deft.data.writer import Recording, write_dataset
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from tests.factories import contents, train, write_qwen

ROBOT = Robot("r", (Camera("top", (16, 16)),), (Group("hand", 3, ("x", "y", "z")),), (ActionGroup("hand", 3),), fps=10)
WAYS = {"red": (0, 1), "green": (0, -1), "blue": (1, 1)}  # the block of each colour lies along an axis


def recording(colour):
    """The hand goes toward the block, and the picture has the block's colour."""
    (axis, sign), poses = WAYS[colour], np.zeros((20, 2, 7))
    hand, picture = np.outer(np.arange(20) * 0.01 * sign, np.eye(3)[axis]), 255 * np.eye(3)[[*WAYS].index(colour)]
    poses[:, 1, axis] = sign
    columns = {"subtask": [f"go to the {colour} block"] * 20, "objects.names": [f"mat, {colour} block"] * 20}
    images = {"top": np.broadcast_to(picture, (20, 16, 16, 3)).astype(np.uint8)}
    return Recording("fetch it", images, {"hand": hand}, {"hand": hand}, columns=columns | {"objects.poses": poses})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vqa")
    write_dataset(folder / "data", ROBOT, map(recording, ["red", "red", "green", "blue"] * 5))
    assert main(["synth", "vqa", "--data", str(folder / "data"), "--out", str(folder / "qa"), "--count", "180"]) == 0
    return folder


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_answers_are_true_balanced_and_split_by_episode(made):
    learned, tested = (entries(made / "qa" / f"{name}.jsonl") for name in ("train", "test"))
    for entry in learned + tested:
        colour = [*WAYS][cv2.imread(str(made / "qa" / entry["image"]))[0, 0, ::-1].argmax()]
        answers = {
            "red": ("increase x", "go to the red block", "positive x"),
            "green": ("decrease x", "go to the green block", "negative x"),
            "blue": ("increase y", "go to the blue block", "positive y"),
        }
        assert entry["answer"] == answers[colour][["action", "subtask", "spatial"].index(entry["kind"])]
    assert list(Counter(entry["answer"] for entry in learned).values()) == [16] * 9
    assert not {e["image"].split("-")[0] for e in learned} & {e["image"].split("-")[0] for e in tested}


def test_a_recording_with_no_labels_gives_action_questions_and_says_so(tmp_path, capsys):
    write_dataset(data := tmp_path / "data", ROBOT, (replace(recording(colour), columns={}) for colour in WAYS))
    before = contents(data)
    assert list(deft.make_questions(data, tmp_path / "qa").counts["train"]) == ["action"]
    assert "Making only action questions" in capsys.readouterr().err
    assert contents(data) == before
    with pytest.raises(deft.DeftError, match="never overwrites"):
        deft.make_questions(data, tmp_path / "qa")


def test_training_on_questions_alone_learns_them(made, tmp_path, capsys):
    options = {"questions": str(made / "qa" / "train.jsonl"), "question_share": 1, "holdout": 0, "picture_side": 8}
    run = train(made / "data", tmp_path / "run", "rt2-tiny", steps=100, batch_size=16, **options)
    capsys.readouterr()
    assert main(["eval", str(run), "--questions", str(made / "qa" / "test.jsonl"), "--json"]) == 0
    score = json.loads(capsys.readouterr().out)
    assert (score["accuracy"], sorted(score["kinds"])) == (1, ["action", "spatial", "subtask"])


def test_a_tuned_backbone_starts_an_rldx(made, tmp_path):
    write_qwen(tmp_path / "qwen", 4)
    options = {
        "questions": str(made / "qa" / "train.jsonl"),
        "question_share": 1,
        "picture_side": 32,
        "holdout": 0,
        "tuned_layers": 4,
    }
    tuned = train(made / "data", tmp_path / "tuned", f"rt2:{tmp_path / 'qwen'}", steps=2, **options)
    frozen = {"steps": 1, "tuned_layers": 0, "picture_side": 32, "batch_size": 1, "frames": 1, "holdout": 0}
    ours, plain = (
        train(made / "data", tmp_path / f"rldx{i}", start, **frozen)
        for i, start in enumerate((f"rldx:{tuned}", tmp_path / "qwen"))
    )
    first, second, third = (
        load_file(run / "model.safetensors")["backbone.decoder.layers.0.out.weight"] for run in (tuned, ours, plain)
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, third)
    assert deft.load(ours).model.config == deft.load(plain).model.config
