"""Against a scripted endpoint on loopback, and a real local model."""

import json
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

import deft
from deft.assist.chat import Chat
from deft.assist.meter import Meter
from deft.cli import main
from deft.train.recipe import ask, resolve
from tests.factories import hub_model, train


def wordings(expanded, simplified):
    return json.dumps({"expanded": expanded, "simplified": simplified})


def test_rewording_retries_keeps_replies_and_leaks_no_other_key(endpoint, arm_data, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private-key")
    monkeypatch.setenv("OPENAI_ORG_ID", "private-name")
    hostile = 'right"]\\ steps = 1 # \N{ROBOT FACE}'
    endpoint.replies = [
        "Sure!",
        wordings("", "x"),
        wordings("go right", hostile),
        503,
        f"```json\n{wordings('go left', 'left')}\n```",
    ]
    for name in ("first.toml", "again.toml"):
        options = ["--endpoint", endpoint.address, "--chat", "m", "--out", str(tmp_path / name)]
        assert main(["data", "reword", str(arm_data), *options]) == 0
        recipe = resolve(ask(tmp_path / name, {}), "small")
        assert recipe.paraphrases == {"turn right": ("go right", hostile), "turn left": ("go left", "left")}
    assert len(endpoint.asked) == 5
    assert "one line" in endpoint.asked[2][1]["messages"][-1]["content"]
    assert "private" not in repr(endpoint.asked)
    policy = deft.load(train(arm_data, tmp_path / "run", recipe=tmp_path / "first.toml", steps=1), device="cpu")
    assert len(policy.model.tokenize(" go left")) <= 3


@pytest.mark.parametrize(("replies", "cause"), [(["{}"] * 3, "no valid reply to 'turn right' in 3"), ([401], "401")])
def test_a_failure_is_named_and_nothing_is_written(endpoint, arm_data, tmp_path, replies, cause):
    endpoint.replies = replies
    with pytest.raises(deft.DeftError, match=cause):
        deft.reword(arm_data, tmp_path / "out" / "words.toml", "m", endpoint.address)
    assert not list((tmp_path / "out").iterdir())


def test_a_real_local_model_sees_the_picture_and_keeps_to_the_schema():
    @dataclass
    class Seen:
        colour: Literal["red", "green", "blue"]

    chat, blue = (
        Chat(str(hub_model("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")), None, meter := Meter()),
        np.uint8([[[0, 0, 255]]]),
    )
    for _ in range(2):
        assert chat.ask(
            "Name the colour.", "What colour is this <image>?", Seen, [blue.repeat(8, 0).repeat(8, 1)]
        ) == Seen("blue")
    assert list(meter.calls.values()) == [1]
