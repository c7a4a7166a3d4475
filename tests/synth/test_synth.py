import json

import numpy as np
import pytest

import deft
from deft.assist.segment import SAM, segment
from deft.cli import main
from deft.synth import clips
from tests.factories import contents, hub_model
from tests.synth.conftest import recording


@pytest.fixture
def quick_masks(monkeypatch):
    monkeypatch.setattr("deft.synth.compositing.segment", lambda picture, *_: np.ones((1, *picture.shape[:2]), bool))


def test_the_real_segmenter_finds_the_block():
    picture = recording(0).images["top"][5]
    (mask,) = segment(picture, np.array([[26.0, 30.0]]), str(hub_model(SAM)))
    assert (mask == (picture[..., 0] == 220)).mean() > 0.98


def test_the_table_changes_and_the_block_and_the_actions_stay(data, tmp_path, quick_masks):
    before, options = contents(data), ["--episodes", "1"]
    assert main(["synth", "--data", str(data), "--out", str(tmp_path), *options]) == 0
    made, source = deft.open_dataset(tmp_path / "dataset"), recording(0)
    assert (deft.check_data(made).ok, contents(data)) == (True, before)
    assert [(e.column("synth.source")[0], e.column("subtask")[0]) for e in made.episodes] == [
        (i, "slide") for i in (0, 1, 0)
    ]
    assert made.episodes[2].action["x"].tolist() == source.action["x"].tolist()
    same, new = (np.stack(list(made.episodes[i].frames("top"))).astype(int) for i in (0, 2))
    assert np.abs(same - source.images["top"]).mean() < 4
    is_red, was_red = (x[..., 0] > 2 * x[..., 1:].max(-1) for x in (new, same))
    assert (is_red == was_red).mean() > 0.99
    assert new[:, 40:].std((1, 2)).max() > 3 > same[:, 40:].std((1, 2)).max()


def test_the_judge_rejects_recaptions_and_is_survived(data, tmp_path, endpoint, quick_masks):
    replies = [(True, 5), (False, 4), (True, 2)]
    endpoint.replies = [
        json.dumps(reply)
        for follows, score in replies
        for reply in ({"follows": follows, "caption": "slide it"}, {"reason": "<i>it floats</i>", "score": score})
    ] + ["no"] * 3
    result = deft.synthesize(data, tmp_path, episodes=4, chat="m", endpoint=endpoint.address)
    episodes = deft.open_dataset(result.dataset).episodes
    assert (result.kept, result.rejected) == (2, 2)
    found = [(episode.instructions[0], episode.column("synth.plausibility")[0]) for episode in episodes]
    assert found == [("push <b>it</b>", 0), ("push <b>it</b>", 0), ("push <b>it</b>", 5), ("slide it", 4)]
    page = (tmp_path / "index.html").read_text("utf-8")
    assert all(text in page for text in ("&lt;i&gt;it floats", "push &lt;b&gt;", "gave no valid reply"))


def test_a_stopped_job_goes_on_without_duplicates(data, tmp_path, monkeypatch, quick_masks):
    whole, write = deft.synthesize(data, tmp_path / "whole", episodes=3), clips.write_json
    with monkeypatch.context() as patch:
        patch.setattr(clips, "write_json", lambda path, note: write(path, note) if note["number"] < 3 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            deft.synthesize(data, tmp_path / "cut", episodes=3)
    (tmp_path / "cut" / "clips" / ".000003.dead.partial").mkdir()
    resumed = deft.synthesize(data, tmp_path / "cut", episodes=3)
    assert len(list((tmp_path / "cut" / "clips").iterdir())) == 5
    for ours, theirs in zip(*(deft.open_dataset(each.dataset).episodes for each in (resumed, whole)), strict=True):
        np.testing.assert_array_equal(*(list(episode.frames("top")) for episode in (ours, theirs)))
    with pytest.raises(deft.DeftError, match="seed was 0, now 1"):
        deft.synthesize(data, tmp_path / "cut", episodes=3, seed=1)
