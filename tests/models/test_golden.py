"""RLDX-1 against outputs of another implementation, to 1e-4."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from deft.models.rldx.loss import Draws, losses
from deft.nn.tokens import PADDING
from deft.nn.tower import cut_patches
from deft.nn.vlm import image_positions
from deft.ops.fused import Residual
from deft.robot.window import Samples
from tests.cases import FULL, assert_close, assert_same_chunk


def test_actions_from_raw_images(case):
    for row in range(2):
        session = case.policy.session()
        for call in range(case.facts["steps"]):
            if case.resets(call, row):
                session.reset()
            chunk = session.act(case.observation(call, row), noise=case.noise(call, row))
            assert_same_chunk(chunk, case.actions(call, row))
            assert_close(chunk.scaled["action"], case.outputs["actions_normalized"][call, row])
            assert all(rows.dtype == np.float32 for rows in chunk.values())
            if case is FULL and case.outputs["physics_mask"][call, row]:
                assert_close(chunk.scaled["physics"], case.outputs["physics_future"][call, row])
                assert chunk.physics["torque.torque"].shape == (8, 4)
            else:
                assert not chunk.physics


def test_a_padded_batch_gives_the_same_actions(case):
    sessions = [case.policy.session(), case.policy.session()]
    for call in range(case.facts["steps"]):
        for row in range(2):
            if case.resets(call, row):
                sessions[row].reset()
        observations, noises = ([get(call, row) for row in range(2)] for get in (case.observation, case.noise))
        for row, chunk in enumerate(case.policy.act_batch(sessions, observations, noises=noises)):
            assert_same_chunk(chunk, case.actions(call, row))


@pytest.mark.parametrize("kind", ["guided", "trained"])
@pytest.mark.parametrize("row", range(2))
def test_real_time_chunking(case, kind, row):
    session = case.policy.session(rtc=kind, reanchor=False)
    session.act(case.observation(0, row), noise=case.noise(0, row))
    options = {
        "delay": case.facts["rtc_delay"],
        "executed": case.facts["rtc_exec_horizon"],
        "noise": case.noise(1, row),
    }
    if f"rtc.{kind}" in case.outputs:
        assert_close(
            session.act(case.observation(1, row), **options).scaled["action"], case.outputs[f"rtc.{kind}"][row]
        )
    else:
        with pytest.raises(ValueError, match="trained for delays up to 0"):
            session.act(case.observation(1, row), **options)


def test_bfloat16_stays_within_its_rounding(case):
    chunk = case.load(dtype="bfloat16").session().act(case.observation(0, 0), noise=case.noise(0, 0))
    assert_close(chunk.scaled["action"], case.outputs["actions_normalized"][0, 0], 0.07)


def totals(tree):
    return tree_map_only(Residual, Residual.total, tree, lambda x: isinstance(x, Residual))


def test_traces(case):
    model, expected = case.model(), case.section("trace.", ..., case.outputs)
    backbone, observation, seen = model.network.backbone, case.observation(0, 0), {}
    for name, module in backbone.named_modules():
        module.register_forward_hook(lambda _, args, result, name=name: seen.update({name: totals((args[0], result))}))
    windows = [observation["images"][name] for name in model.robot.camera_names]
    images = [
        torch.tensor(np.stack([model.config.images.apply(image) for image in window]))[None] for window in windows
    ]
    prompt = model.prompt([observation["instruction"]])
    cognition = backbone.perceive(backbone.read(prompt), images)

    np.testing.assert_array_equal(torch.stack(images, 2)[0].flatten(0, 1), expected["images"])
    patches = cut_patches(torch.tensor(expected["images"][:2]), 16, 2).view(-1, 1, 16, 16, 3) / 127.5 - 1
    assert_close(patches.expand(-1, 2, -1, -1, -1).permute(0, 4, 1, 2, 3).flatten(1), expected["pixel_values"])
    head = prompt.head.shape[1]
    positions = image_positions(tuple((rows, columns) for _, rows, columns in expected["image_grid_thw"].tolist()), 2)
    np.testing.assert_array_equal(positions.T + head, expected["position_ids"][:, head : head + len(positions)])

    assert_close(seen["tower.blocks.0"][0].flatten(0, 2), expected["vision_block0_in"])
    if case is FULL:
        assert_close(seen["motion"][0].flatten(0, 2), expected["motion_in"])
        assert_close(seen["motion"][1].flatten(0, 2), expected["motion_out"])
    assert_close(seen["tower.merger"][1].flatten(0, 2), expected["vision_features"])
    assert_close(torch.stack([seen[f"tower.taps.{i}"][1].flatten(0, 2) for i in range(3)]), expected["deepstack"])
    assert_close(seen["decoder.layers.3"][1][0][0], expected["llm_before_compression"][head:])
    assert_close(seen["decoder.layers.4"][0][0], expected["llm_after_compression"][head:])
    assert_close(cognition[0], case.outputs["cognition"][0, 0])


def test_token_ids(case):
    prompt = case.policy.model.prompt(case.facts["instructions"])
    for row, (head, tail) in enumerate(zip(*prompt, strict=True)):
        ids = case.outputs["input_ids"][row][case.outputs["attention_mask"][row] == 1].tolist()
        assert head[head != PADDING].tolist() == ids[: ids.index(305)]
        assert tail.tolist() == ids[-2:]


def test_scaled_inputs_memory_and_first_velocity(case):
    policy, seen = case.load(), {"memory": [], "velocity": []}
    policy.model.network.action.register_forward_hook(lambda *call: seen["velocity"].append(call[2][0]))
    if case is FULL:
        policy.model.network.memory.register_forward_hook(lambda *call: seen["memory"].append(call[2]))
    session = policy.session()
    for call in range(case.facts["steps"]):
        observation = case.observation(call, 0)
        session.act(observation, noise=case.noise(call, 0))
        assert_close(policy.model.state(observation["state"]), case.outputs["state"][call, 0, 0])
        assert_close(seen["velocity"][-4][0], case.outputs["velocity0"][call, 0])
        if case is FULL:
            assert_close(seen["memory"][-1][0], case.outputs["memory"][call, 0])
            physics, present = policy.model.physics(case.section("physics.", call), 2)
            assert_close(physics, case.outputs["physics"][call])
            assert_close(present, case.outputs["physics_mask"][call])


def training_inputs(case, model):
    last, inputs = case.facts["train_step"], case.inputs
    calls = range(last + 1) if case is FULL else [last]
    frames = [[call + i for i in range(case.frames)] for call in calls]
    resize = np.vectorize(model.config.images.apply, signature="(h,w,c)->(a,b,c)")
    samples = Samples(
        {name: resize(video) for name, video in case.section("video.", (slice(None), frames)).items()},
        [text for text in case.facts["instructions"] for _ in calls],
        case.section("state.", (last, slice(None), 0)),
        case.section("train.action.", ...),
        np.ones((2, 8), bool),
        case.section("train.physics.", ...),
        np.ones((2, 8), bool),
        np.ones((2, len(calls)), bool),
        np.zeros(2, bool),
    )
    noise = [torch.tensor(inputs[key]) for key in ("train.noise", "train.physics_noise") if key in inputs]
    return model.batch(samples), Draws(torch.tensor(inputs["train.t"]), noise, torch.zeros(2))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_loss_and_gradient(case, is_frozen):
    model, expected = case.model(), case.section("train.", ..., case.outputs)
    model.network.requires_grad_(not is_frozen).backbone.cognition.requires_grad_()
    batch, draws = training_inputs(case, model)
    assert_close(batch.action, expected["action"])
    assert_close(batch.action_mask, expected["action_mask"])
    terms = losses(model.network, batch, draws)
    terms.total.sum().backward()
    assert_close(terms.total.sum(), expected["loss"])
    assert_close(model.network.backbone.cognition.grad, expected["grad_cog_emb"])
    if case is FULL:
        assert_close(batch.physics, expected["physics"])
        assert_close(terms.physics.sum(), expected["physics_loss"])


def test_loss_with_a_clean_prefix_dropped_memory_and_missing_physics():
    model = FULL.model()
    batch, draws = training_inputs(FULL, model)
    given = {name: torch.tensor(x) for name, x in FULL.section("train_masked.", ...).items()}
    batch = batch._replace(has_physics=given["physics_mask"].bool())
    draws = draws._replace(delay=given["prefix_len"], has_memory=given["memory_kept"].bool())
    assert_close(losses(model.network, batch, draws).total.sum(), FULL.outputs["train_masked.loss"])


def test_only_the_given_actions_are_roughened():
    model, seen = FULL.model(), []
    model.network.action.register_forward_pre_hook(lambda _, args: seen.append(args[1][0]))
    batch, draws = training_inputs(FULL, model)
    for roughness in (None, torch.tensor([0.5, 0.25])):
        losses(model.network, batch, draws._replace(delay=torch.tensor([2, 0]), roughness=roughness))
    expected = torch.zeros_like(seen[0])
    expected[0, :2] = 0.5 * draws.noise[0][0, :2]
    assert_close(seen[1] - seen[0], expected)
