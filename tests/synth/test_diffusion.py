import json

import numpy as np
import pytest

import deft
from deft.errors import BadClip
from deft.synth.diffusion import Animator, Editor, VideoRestyler
from deft.synth.generators import tile, untile
from tests.synth.conftest import LENGTH, recording
from tests.synth.pipelines import Guard, write_pipeline

PICTURE = recording(0).images["top"][0]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in {"WINDOW": 5, "COSMOS_WINDOW": 9, "AREA": 64 * 86}.items():
        monkeypatch.setattr(f"deft.synth.diffusion.{name}", value)
    for module in ("2_video2world", "2_5_predict", "2_5_transfer"):
        monkeypatch.setattr(f"diffusers.pipelines.cosmos.pipeline_cosmos{module}.CosmosSafetyChecker", Guard)


@pytest.mark.parametrize("kind", VideoRestyler.kinds)
def test_restyling_keeps_the_length_and_the_size(data, tmp_path, kind):
    restyler = VideoRestyler(write_pipeline(tmp_path / kind, kind), 1)
    frames = np.stack(list(restyler.restyle(deft.open_dataset(data).episodes[0], "top", [0])))
    assert (frames.shape, frames.dtype) == ((LENGTH, 48, 64, 3), np.uint8)


@pytest.mark.parametrize("kind", Editor.kinds)
def test_an_edit_follows_from_its_seed_and_its_picture(tmp_path, kind):
    editor = Editor(write_pipeline(tmp_path / kind, kind), 4)
    first, again, other = (editor.edit(x, np.random.default_rng(0)) for x in (PICTURE, PICTURE, 255 - PICTURE))
    assert (first.shape, (first == again).all(), (first == other).all()) == (PICTURE.shape, True, False)
    with pytest.raises(deft.DeftError, match=f"is a {kind}, and should be one of"):
        Animator(str(tmp_path / kind), 1)


@pytest.mark.parametrize("kind", Animator.kinds[:2])
def test_what_cosmos_guardrail_blocks_is_a_bad_clip(tmp_path, monkeypatch, kind):
    animator, random = Animator(write_pipeline(tmp_path / kind, kind), 2), np.random.default_rng(0)
    assert np.shape(animator.animate(PICTURE, "turn", random)) == (9, 48, 64, 3)
    for blocked in ("text", "video"):
        monkeypatch.setattr(Guard, "blocks", blocked)
        with pytest.raises(BadClip, match="Guardrail"):
            animator.animate(PICTURE, "turn", random)


def test_cameras_come_back_from_their_grid():
    pictures = [np.full((*size, 3), 50 * i, np.uint8) for i, size in enumerate([(4, 6), (8, 8), (2, 2)], 1)]
    assert tile(pictures)[::4, ::6, 0].tolist() == [[50, 100], [150, 0]]
    assert all(map(np.array_equal, untile(tile(pictures), pictures), pictures))


def test_an_edited_frame_is_instructed_animated_labelled_and_judged(data, tmp_path, endpoint):
    parts = {"behaviour": "push", "target": "it", "placement": "", "hand": ""}
    judged = [{"follows": True, "caption": "x"}, {"reason": "fine", "score": 4}]
    endpoint.replies = list(map(json.dumps, [parts, {"instruction": "push the wall", "is_feasible": True}, *judged]))
    models = {"animator": "WanImageToVideoPipeline", "editor": "FluxControlImg2ImgPipeline"}
    models = {role: write_pipeline(tmp_path / role, kind) for role, kind in models.items()}
    options = {"episodes": 1, "steps": 2, "inverse_steps": 2, "chat": "m", "endpoint": endpoint.address}
    episode = deft.open_dataset(deft.synthesize(data, tmp_path / "out", **options, **models).dataset).episodes[2]
    assert (episode.instructions[0], episode.action["x"].shape) == ("push the wall", (LENGTH, 1))
    assert episode.column("synth.generator")[0] == f"{models['animator']} after {models['editor']}"
    assert np.shape(list(episode.frames("wrist"))) == (LENGTH, 16, 16, 3)
