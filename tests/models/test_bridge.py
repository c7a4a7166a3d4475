import itertools
import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation

import deft
from deft.data.detections import Detections
from deft.evaluate.bench import random_observation
from deft.models.bridge.model import angle_bins
from deft.models.bridge.network import ConvexUpsampler
from deft.models.bridge.views import best_point, gaussians, project, render
from deft.train.run import read_record
from tests.factories import randomize, train, write_qwen, write_tokenizer


def test_views_equal_those_drawn_point_by_point():
    random, side = np.random.default_rng(0), 12
    points, colours = random.uniform(-1.2, 1.2, (60, 3)), random.integers(1, 256, (60, 3), np.uint8)
    found = render(torch.tensor(points).float()[None], torch.tensor(colours)[None], side, 1)[0]
    for picture, (eye, up) in zip(
        found, [((0, 0, 1), (0, 1, 0)), ((1, 0, 0), (0, 0, 1)), ((0, 1, 0), (0, 0, 1))], strict=True
    ):
        expected = np.zeros((side + 2, side + 2, 3), np.uint8)
        for i in sorted(np.flatnonzero(np.abs(points).max(1) < 1), key=lambda i: points[i] @ eye):
            row, column = (int((points[i] @ axis + 1) / 2 * side) + 1 for axis in (-np.array(up), np.cross(up, eye)))
            expected[row - 1 : row + 2, column] = expected[row, column - 1 : column + 2] = colours[i]
        np.testing.assert_array_equal(picture, expected[1:-1, 1:-1])


@given(st.integers(0, 10**6))
def test_the_best_cell_equals_brute_force(seed):
    side, heatmaps = 20, torch.rand(2, 3, 20, 20, generator=torch.Generator().manual_seed(seed))
    cells = torch.cartesian_prod(*[(torch.arange(side) + 0.5) * 2 / side - 1] * 3)
    rows, columns = (project(cells) * side).long().unbind(-1)
    torch.testing.assert_close(best_point(heatmaps), cells[heatmaps[:, [0, 1, 2], rows, columns].sum(2).argmax(1)])


def test_a_point_comes_back_from_its_own_heatmaps():
    at = torch.tensor([[0.3, -0.52, 0.71]])
    assert (best_point(gaussians(project(at), 224, 1.5)) - at).abs().max() <= 1 / 224


@torch.no_grad()
def test_each_fine_logit_mixes_its_cells_neighbours():
    upsampler, x = randomize(ConvexUpsampler(4, 8, 3)), torch.randn(1, 4, 2, 3)
    coarse, mixes = (
        torch.nn.functional.pad(upsampler.net_out(x)[0, 0], (1,) * 4),
        upsampler.net_mask(x)[0].view(9, 3, 3, 2, 3),
    )
    for row, column in itertools.product(range(6), range(9)):
        (i, a), (j, b) = divmod(row, 3), divmod(column, 3)
        expected = (0.1 * mixes[:, a, b, i, j]).softmax(0) @ coarse[i : i + 3, j : j + 3].flatten()
        torch.testing.assert_close(upsampler(x)[0, row, column], expected)


def test_angle_bins_give_their_rotation_back_even_straight_down():
    turns = Rotation.concatenate(
        [Rotation.random(200, rng=0), Rotation.from_euler("xyz", [[20, 90, 50], [9, -89.5, 70]], True)]
    )
    bins = angle_bins(torch.tensor(turns.as_matrix()))
    assert (turns.inv() * Rotation.from_euler("xyz", bins.numpy() * 5 - 180, True)).magnitude().max() < np.radians(6)
    assert bins[-2:, 2].tolist() == [36, 36]


def write_coco(folder):
    random, content = np.random.default_rng(0), {"images": [], "annotations": []}
    content["categories"] = [{"id": 7, "name": "red"}]
    for i in range(32):
        picture, (x, y) = np.zeros((48, 96, 3), np.uint8), random.integers((80, 40)).tolist()
        picture[y : y + 8, x : x + 16, 2] = 255
        cv2.imwrite(str(folder / f"{i}.png"), picture)
        content["images"].append({"id": i, "file_name": f"{i}.png", "height": 48, "width": 96})
        content["annotations"].append({"image_id": i, "category_id": 7, "bbox": [x, y, 16, 8]})
    (folder / "coco.json").write_text(json.dumps(content))
    return folder / "coco.json"


def test_pretraining_on_boxes_learns_where_things_are(depth_data, tmp_path):
    options = {"detections": str(write_coco(tmp_path)), "question_share": 1, "batch_size": 8, "holdout": 0}
    model = deft.load(train(depth_data, tmp_path / "run", "bridge-tiny", steps=80, **options), device="cpu").model
    pictures, phrases, middles = Detections(tmp_path / "coco.json").take(np.arange(8), model.config.images)
    batch = model.question_batch(pictures, phrases, middles)
    peaks = model.network.look(batch.images[0], batch.prompt).logits.flatten(1).argmax(1).numpy()
    assert np.abs(np.stack(divmod(peaks, 48), 1) - 48 * np.concatenate(middles)).mean() < 3
    with pytest.raises(deft.DeftError, match="only BridgeVLA learns from detections"):
        train(depth_data, tmp_path / "other", "rt2-tiny", **options)


def test_it_starts_from_a_causal_backbone(depth_data, tmp_path):
    write_qwen(tmp_path / "qwen", 3)
    checkpoint = train(depth_data, tmp_path / "run", f"bridge:{tmp_path / 'qwen'}", steps=1, view_side=64, holdout=0)
    assert read_record(checkpoint).curve[0]["heatmaps"] == pytest.approx(np.log(64**2), rel=0.2)


def their_tensors(folder):
    """A random PaliGemma from `transformers`, and heads under the released names."""
    import transformers

    vision = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 16}
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8}
    config = transformers.PaliGemmaConfig(
        vision_config=vision | {"image_size": 28, "patch_size": 14, "projection_dim": 16, "vision_use_head": False},
        text_config=text | {"num_key_value_heads": 1, "vocab_size": 64, "model_type": "gemma"},
        image_token_index=63,
        projection_dim=16,
    )
    model, nn = randomize(transformers.PaliGemmaForConditionalGeneration(config)), torch.nn
    heads = {"up0": ConvexUpsampler(16, 32, 14), "feat_fc_init_bn": nn.BatchNorm1d(96)}
    for name, size in {"x": 72, "y": 72, "z": 72, "ex_rot": 4}.items():
        heads[f"feat_fc_{name}"] = nn.Sequential(
            nn.Linear(96, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, size)
        )
    gemma = {
        name.replace("language_model.", "language_model.model."): x for name, x in model.model.state_dict().items()
    }
    write_tokenizer(folder, 64)
    return model, gemma, nn.ModuleDict(heads)


@torch.no_grad()
def test_released_tensors_give_what_transformers_gives(tmp_path):
    model, gemma, heads = their_tensors(tmp_path)
    named = {f"mvt1.model.{name}": x for name, x in gemma.items()} | heads.state_dict(prefix="mvt1.")
    torch.save({"epoch": 80, "model_state": named}, tmp_path / "model_80.pth")
    policy, pictures = deft.load(tmp_path, device="cpu"), torch.randint(256, (1, 3, 28, 28, 3), dtype=torch.uint8)
    prompt = policy.model._prompts(["turn left"])
    ids = torch.cat([torch.full((1, 12), 63), prompt], 1)
    hidden = model.model(ids, pictures[0].movedim(-1, 1) / 127.5 - 1, token_type_ids=0 * ids).last_hidden_state
    expected = heads["up0"](hidden[0, :12].view(3, 2, 2, 16).movedim(-1, 1))
    torch.testing.assert_close(policy.model.network.look(pictures, prompt).logits[0], expected, atol=1e-4, rtol=0)
    chunk = policy.session().act(random_observation(policy, [(128, 128)] * 4))
    np.testing.assert_allclose(np.linalg.norm(chunk["pose"][:, 3:], axis=1), np.ones(32), atol=1e-5)


def test_the_released_pretraining_is_a_start(depth_data, tmp_path):
    _, gemma, heads = their_tensors(tmp_path)
    tensors = gemma | heads["up0"].state_dict(prefix="up0.")
    save_file(tensors, tmp_path / "part.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(tensors, "part.safetensors")})
    )
    checkpoint = train(depth_data, tmp_path / "run", tmp_path, steps=1, picture_side=32, holdout=0)
    assert {name.partition(".")[0] for name in read_record(checkpoint).new} == {"flags"}
