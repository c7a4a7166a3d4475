import json

import numpy as np
import pytest
import torch

import deft
from deft.assist.segment import SAM, segment
from deft.cli import main
from deft.data.writer import Recording, write_dataset
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.synth import clips
from tests.factories import contents, hub_model, write_tokenizer

CAMERAS = (Camera("top", (48, 64)), Camera("wrist", (16, 16)))
ROBOT = Robot("r", CAMERAS, (Group("x", 1),), (ActionGroup("x", 1),), fps=29.97)
LENGTH = 10


def recording(episode):
    """A red block slides over a grey table, below a blue wall."""
    top, x = np.full((LENGTH, 48, 64, 3), 120, np.uint8), 4 * np.arange(LENGTH)[:, None] + episode
    top[:, :12] = 40, 60, 200
    for frame, left in zip(top, x[:, 0], strict=True):
        frame[24:36, left : left + 12] = 220, 20, 20
    wrist = np.broadcast_to(np.uint8(20 * np.arange(LENGTH))[:, None, None, None], (LENGTH, 16, 16, 3))
    columns = {"subtask": np.array(["slide"] * LENGTH)}
    return Recording("push <b>it</b>", {"top": top, "wrist": wrist}, {"x": x}, {"x": x + 4}, columns=columns)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_dataset(folder := tmp_path_factory.mktemp("synth") / "data", ROBOT, map(recording, range(2)))
    return folder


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


def write_vace(folder):
    import diffusers
    import transformers

    torch.manual_seed(0)
    folder.mkdir()
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=write_tokenizer(folder, 64), pad_token="<pad>")
    sizes = {"vocab_size": 64, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    small = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    diffusers.WanVACEPipeline(
        words,
        transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)),
        diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.WanVACETransformer3DModel(**small, vace_layers=[0]),
    ).save_pretrained(folder)
    return str(folder)


def test_a_video_model_restyles_window_by_window(data, tmp_path, monkeypatch):
    monkeypatch.setattr("deft.synth.diffusion.WINDOW", 5)
    monkeypatch.setattr("deft.synth.diffusion.AREA", 32 * 32)
    result = deft.synthesize(data, tmp_path / "out", episodes=1, restyler=write_vace(tmp_path / "vace"), steps=1)
    episode = deft.open_dataset(result.dataset).episodes[-1]
    assert episode.column("synth.generator")[0] == str(tmp_path / "vace")
    assert (episode.rows.clips["observation.images.top"].count(), next(episode.frames("top")).shape) == (
        LENGTH,
        (48, 64, 3),
    )
