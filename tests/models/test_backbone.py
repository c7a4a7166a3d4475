"""Other sizes, cameras and frame counts than the golden ones, against `transformers` and against plain loops."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

from deft.models.families import PRETRAINED
from deft.models.rldx.backbone import Backbone, Prompt
from deft.models.rldx.config import MotionConfig
from deft.models.rldx.motion import Motion
from deft.nn.tower import merge_order
from deft.nn.weights import fill
from deft.runtime.checkpoint import open_checkpoint
from tests.cases import assert_close
from tests.factories import hub_model, randomize, write_qwen

START, END, IMAGE = 305, 306, 308


def twins(tmp_path, frames, depth):
    """A Qwen3-VL from `transformers`, cut to `depth`, and our backbone with its weights."""
    model = write_qwen(tmp_path, 2 * depth).model
    del model.language_model.layers[depth:]
    return model, backbone_of(tmp_path, frames, model.language_model.embed_tokens.weight[:8])


def backbone_of(source, frames, cognition):
    stored = open_checkpoint(source, or_vlm=True)
    with torch.device("meta"):
        ours = Backbone(replace(stored.config(None), frames=frames, cognition_tokens=8))
    fill(
        ours,
        lambda name: cognition if name == "cognition" else stored.read(f"backbone.{name}", None),
        source,
        torch.device("cpu"),
    )
    stored.files.require_all_used(but=stored.unused)
    return ours


def their_cognition(model, head, images, cameras, tail):
    patches, ids = [], list(head)
    for image in images:
        grid = (image / 127.5 - 1).unfold(0, 16, 16).unfold(1, 16, 16)  # [rows, columns, 3, 16, 16]
        for y, x, dy, dx in itertools.product(range(0, len(grid), 2), range(0, grid.shape[1], 2), (0, 1), (0, 1)):
            patches.append(grid[y + dy, x + dx, :, None].expand(3, 2, 16, 16).flatten())
        ids += [START, *[IMAGE] * (image.numel() // 3 // 1024), END]
    ids = torch.tensor([[*ids, *tail, *range(8)]])
    first, newest = (ids[0] == START).nonzero()[[0, -cameras], 0].tolist()

    def compress(layer, args, kwargs):
        kept = [*range(first + 1), *range(newest, ids.shape[1])]
        x = args[0]
        if x.shape[1] == ids.shape[1]:
            x = torch.cat([x[:, :first], x[:, first:newest].mean(1, keepdim=True), x[:, newest:]], 1)
        rope = tuple(table[:, kept] for table in kwargs["position_embeddings"])
        return (x,), kwargs | {"position_embeddings": rope, "attention_mask": None}

    for layer in model.language_model.layers[4:] if newest > first else ():
        layer.register_forward_pre_hook(compress, with_kwargs=True)
    grids = torch.tensor([[1, image.shape[0] // 16, image.shape[1] // 16] for image in images])
    inputs = {"pixel_values": torch.stack(patches), "image_grid_thw": grids, "mm_token_type_ids": (ids == IMAGE).int()}
    return model(ids, use_cache=False, **inputs).last_hidden_state[0, -8:]


@pytest.mark.parametrize(
    ("sizes", "frames", "depth"),
    [([(64, 64)], 1, 6), ([(96, 32)] * 3, 2, 6), ([(32, 96), (64, 64)], 5, 5), ([(64, 32)], 3, 3)],
)
@torch.no_grad()
def test_backbone_equals_qwen3_vl(tmp_path, sizes, frames, depth):
    theirs, ours = twins(tmp_path, frames, depth)
    windows = [torch.randint(256, (1, frames, *size, 3), dtype=torch.uint8) for size in sizes]
    head, tail = [297, 40, 41], [50, 51, 52, 298]
    in_order = [window[0, frame] for frame in range(frames) for window in windows]
    expected = their_cognition(theirs, head, in_order, len(sizes), tail)

    context = ours.read(Prompt(torch.tensor([[-1, -1, *head]]), torch.tensor([[-1, *tail]])))
    assert_close(ours.perceive(context, windows)[0], expected)
    for frame in range(frames - 1):
        context = ours.advance(context, [window[:, frame : frame + 1] for window in windows])
    assert_close(ours.perceive(context, [window[:, -1:] for window in windows])[0], expected)


@pytest.mark.parametrize("group_norm", [False, True])
@torch.no_grad()
def test_motion_equals_its_definition(group_norm):
    frames, cameras, rows, columns, span, side = 3, 2, 2, 4, 3, 5
    motion = randomize(Motion(MotionConfig(0, 6, (span, side), 5, 7, group_norm), 8, 2))
    clips, expected = torch.randn(cameras, frames, rows, columns, 8), []
    for clip in clips:
        z, similarity = (
            F.normalize(motion.project(motion.norm(clip)), dim=-1),
            torch.zeros(span, *clip.shape[:3], side, side),
        )
        for lag, t, y, x, u, v in np.ndindex(similarity.shape):
            if 0 <= y + u - 2 < rows and 0 <= x + v - 2 < columns:
                similarity[lag, t, y, x, u, v] = (
                    z[t, y, x] @ z[np.clip(t + lag - 1, 0, frames - 1), y + u - 2, x + v - 2]
                )
        e = motion.extract_norm(motion.extract(similarity.flatten(-2)).flatten(1, 3).mT).mT
        y = motion.out(motion.mix(F.gelu(motion.fuse(F.gelu(torch.cat(list(e), -1))))))
        expected.append(clip + y.view(clip.shape))

    def as_stream(clips):
        return torch.cat([merge_order(clip.permute(1, 2, 0, 3), 2) for clip in clips]).transpose(0, 1)[None]

    assert_close(motion(as_stream(clips), ((rows, columns),) * cameras), as_stream(expected))


@pytest.mark.parametrize("side", [128, 512])
@torch.no_grad()
def test_backbone_equals_smolvlm2_with_its_real_weights(side):
    folder = hub_model(PRETRAINED["rldx-small"])
    theirs, tokenizer = AutoModel.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
    del theirs.text_model.layers[15:]
    ours = backbone_of(folder, 1, theirs.text_model.embed_tokens.weight[100:108])
    coarse = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images = (255 * F.interpolate(coarse, (side, side), mode="bilinear")).byte()

    words, picture = "User: pick up 12 mugs", f"<global-img>{'<image>' * (side // 64) ** 2}<fake_token_around_image>"
    ids = tokenizer(f"<|im_start|>{words}{picture * 2}<end_of_utterance>\n").input_ids
    expected = theirs(torch.tensor([[*ids, *range(100, 108)]]), pixel_values=images[None] / 127.5 - 1).last_hidden_state
    head = [1, *open_checkpoint(folder, or_vlm=True).tokenizer.encode(words).ids]
    context = ours.read(Prompt(torch.tensor([head]), torch.tensor([ids[-2:]])))
    actual = ours.perceive(context, [image.permute(1, 2, 0)[None, None] for image in images])
    torch.testing.assert_close(actual, expected[:, -8:], atol=1e-4, rtol=1e-4)
