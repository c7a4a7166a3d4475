"""Stages, mixtures, adapters and the other settings of a recipe."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import deft
from deft.cli import main
from deft.data.windows import gather_once
from deft.data.writer import Recording, write_dataset
from deft.models.rldx.loss import draw, losses
from deft.robot.robot import ActionGroup, Group, Robot
from deft.runtime.checkpoint import open_checkpoint
from deft.train import run
from deft.train.augment import augment
from deft.train.learner import Learner
from deft.train.recipe import RECIPES, Recipe, ask, resolve
from tests.cases import FULL, PLAIN, assert_same_chunk
from tests.data.test_windows import moments_of
from tests.factories import arm_observation, copy_of, edit_json, train, write_qwen

TOUCH = '[physics."torque.hand"]\ncolumn = "observation.state"\nstart = 3'


def weights(checkpoint):
    return load_file(checkpoint / "model.safetensors")


def model_of(checkpoint, robot=None):
    model = open_checkpoint(checkpoint).load(robot, torch.device("cpu"), torch.float32)
    model.network.eval()
    return model


@pytest.fixture
def touch(tmp_path):
    (tmp_path / "touch.toml").write_text(TOUCH)
    return tmp_path / "touch.toml"


@pytest.fixture(scope="module")
def cart_data(tmp_path_factory):
    """Another robot, wider than the arm and with no camera, whose wheels always go at 100 to 101."""
    robot, random = (
        Robot("cart", (), (Group("place", 6),), (ActionGroup("wheels", 5, delta=True),), fps=5),
        np.random.default_rng(0),
    )
    recordings = [
        Recording("drive", {}, {"place": random.random((9, 6))}, {"wheels": 100 + random.random((9, 5))})
        for _ in range(4)
    ]
    write_dataset(folder := tmp_path_factory.mktemp("data") / "cart", robot, recordings)
    return folder


def test_flags_override_a_file_which_overrides_its_base(tmp_path, arm_data):
    (tmp_path / "mine.toml").write_text('Base = "small"\r\nlearning-rate = 0.5\r\nbatch_size = 8\r\nminutes = 9\r\n')
    command = f"train --model rldx-tiny --data {arm_data} --out {tmp_path / 'run'} --recipe {tmp_path / 'mine.toml'}"
    assert main(f"{command} --steps 1 --batch-size 2 --no-trim-idle".split()) == 0
    recipe = run.read_record(tmp_path / "run/checkpoint-000000001").recipe
    assert (recipe.optimizer, recipe.learning_rate, recipe.batch_size, recipe.trim_idle) == ("muon", 0.5, 2, False)
    assert [resolve(ask(name, {}), "small").optimizer for name in RECIPES] == ["muon", *["adamw"] * 7, "muon"]


@pytest.mark.parametrize(
    ("text", "cause"), [("stepz = 1", "stepz"), ("ema = 1", "below 1"), ('base = "x"', "pretrain")]
)
def test_a_bad_recipe(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(deft.DeftError, match=cause):
        ask(tmp_path / "mine.toml", {})


@pytest.mark.parametrize(("given", "share"), [({}, 18**0.43 / (18**0.43 + 1.35**0.43)), ({"weights": (1, 3)}, 0.25)])
def test_a_mixture_of_robots(arm_data, cart_data, tmp_path, given, share):
    checkpoint = train([arm_data, cart_data], tmp_path / "run", steps=20, batch_size=4, general_share=0.2, **given)
    record = run.read_record(checkpoint)
    assert record.positions[0] / 80 == pytest.approx(share, abs=0.03)
    assert {"held_out/arm", "held_out/cart"} < set(record.curve[-1])
    with pytest.raises(deft.DeftError, match="arm, cart"):
        deft.load(checkpoint)
    wheels = (
        deft.load(checkpoint, robot="cart").session().act({"state": {"place": np.zeros(6)}, "instruction": "drive"})
    )
    assert 100 <= wheels["wheels"].min() <= wheels["wheels"].max() <= 101

    (tmp_path / "new.toml").write_text('name = "newcomer"')
    for name, robot, slot in (("known", (), 1), ("new", tmp_path / "new.toml", 2)):
        tuned = train(cart_data, tmp_path / name, checkpoint, steps=1, learning_rate=1e-9, robot=robot)
        layer = "action.robots.{}.state.up.weight"
        torch.testing.assert_close(weights(tuned)[layer.format(0)], weights(checkpoint)[layer.format(slot)])


def test_a_wider_robot_gets_new_layers(arm_run, cart_data, tmp_path):
    assert deft.evaluate_data(train(cart_data, tmp_path, arm_run), cart_data).error.policy < 1


def test_added_modules_change_nothing_while_masked_and_learn_alone_at_first(arm_data, touch, tmp_path):
    base = train(arm_data, tmp_path / "base", PLAIN.folder, steps=1)
    options = {"recipe": "midtrain", "robot": touch, "new_only": 0.99}
    added = model_of(train(arm_data, tmp_path / "added", base, steps=1, learning_rate=1e-30, **options))
    velocities, moments = [], moments_of(arm_data, touch)
    for model in (model_of(base), added):
        samples = gather_once(moments.steps, model.config.window, model.config.images, np.array([9, 55]))
        batch, draws = model.batch(samples), draw(added.config, 2, np.random.default_rng(0))
        hidden = torch.zeros(2, dtype=torch.bool) if model is added else None
        draws = draws._replace(
            noise=draws.noise[: 1 + (model is added)], has_state=None, has_history=None, has_memory=hidden
        )
        model.network.action.register_forward_hook(lambda *call: velocities.append(call[2][0]))
        losses(model.network, batch._replace(has_physics=hidden), draws)
    torch.testing.assert_close(*velocities)

    before, after = weights(base), weights(train(arm_data, tmp_path / "warm", base, steps=4, **options))
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items())
    assert after["backbone.motion.out.weight"].any()


def test_pretraining_starts_from_a_qwen3_vl(arm_data, tmp_path):
    theirs = write_qwen(tmp_path / "qwen", 12).model.language_model.layers
    with pytest.raises(deft.DeftError, match="not a policy"):
        deft.load(tmp_path / "qwen")
    ours = weights(train(arm_data, tmp_path / "run", tmp_path / "qwen", recipe="pretrain", steps=2))
    is_kept = [
        torch.equal(ours[f"backbone.decoder.layers.{i}.out.weight"], theirs[i].self_attn.o_proj.weight)
        for i in range(6)
    ]
    assert is_kept == [True] * 2 + [False] * 4
    assert deft.load(tmp_path / "run").session().act(arm_observation(), 0)["joints"].shape == (16, 3)


def test_lora_leaves_the_base_alone_and_is_merged_on_loading(arm_data, arm_run, tmp_path):
    learners, save = [], run.save
    with mock.patch.object(run, "save", lambda *args: (learners.append(args[2]), save(*args))):
        checkpoint = train(arm_data, tmp_path, arm_run, lora_rank=4, lora_alpha=12)
    before, after = weights(next(arm_run.glob("checkpoint-*"))), weights(checkpoint)
    assert {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])} == {
        "robots",
        "cognition",
    }
    model = model_of(checkpoint)
    batch = model.batch(gather_once(moments_of(arm_data).steps, model.config.window, model.config.images, np.arange(4)))
    draws = draw(model.config, 4, np.random.default_rng(0))
    torch.testing.assert_close(losses(model.network, batch, draws), losses(learners[-1].network, batch, draws))
    assert after["backbone.decoder.layers.0.qkv.lora_b"].any()


@pytest.mark.parametrize("options", [{"micro_batch": 1}, {"activation_checkpointing": True}])
def test_saving_memory_changes_no_result(arm_data, tmp_path, options):
    shared = {"batch_size": 4, "steps": 3, "modules": ["memory"], "state_noise": 0.1, "hue": 0.1, "trained_delay": 3}
    plain, other = (
        run.read_record(train(arm_data, tmp_path / str(i), **shared, **o)) for i, o in enumerate(({}, options))
    )
    for key in ("loss", "gradient"):
        assert [point[key] for point in other.curve] == pytest.approx([point[key] for point in plain.curve], rel=1e-4)


def test_bfloat16_keeps_float32_masters(arm_data, touch, tmp_path):
    options = {"model": FULL.folder, "recipe": "lora", "steps": 1}
    wide, narrow = (train(arm_data, tmp_path / kind, precision=kind, **options) for kind in ("float32", "bfloat16"))
    assert run.read_record(narrow).curve[0]["loss"] == pytest.approx(run.read_record(wide).curve[0]["loss"], rel=0.03)
    kinds = {name: weights(narrow)[f"backbone.decoder.layers.0.qkv.{name}"].dtype for name in ("weight", "lora_a")}
    assert kinds == {"weight": torch.bfloat16, "lora_a": torch.float32}


def test_the_saved_weights_are_the_moving_average(arm_data, tmp_path):
    seen, step = [], Learner.step

    def watched(self, *args):
        seen.append(self.network.backbone.cognition.detach().clone())
        return step(self, *args)

    with mock.patch.object(Learner, "step", watched):
        checkpoint = train(arm_data, tmp_path, steps=4, ema=0.2, schedule="constant")
    seen.append(load_file(checkpoint / "state-00000.safetensors")["backbone.cognition/value"])
    average = seen[0]
    for decay, value in zip((1 / 10, 2 / 11, 0.2, 0.2), seen[1:], strict=True):
        average = decay * average + (1 - decay) * value
    torch.testing.assert_close(weights(checkpoint)["backbone.cognition"], average, atol=1e-6, rtol=0)


def test_paraphrases_are_learned(arm_data, tmp_path):
    with mock.patch.object(Learner, "step", autospec=True, side_effect=Learner.step) as step:
        model = model_of(train(arm_data, tmp_path, steps=1, batch_size=32, paraphrases={"turn left": ["go port"]}))
    heads = step.call_args.args[1][0].batch.prompt.head
    assert sorted(heads.tolist()) == sorted(model.prompt(["turn left", "turn right", "go port"]).head.tolist())


def test_picture_changes():
    def changed(place, **limits):
        draws = torch.zeros(1, 7)
        draws[0, place] = 1
        return augment(images, draws, Recipe(**{"shift": 0} | limits)).float()

    images = torch.randint(80, 160, (1, 2, 20, 20, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    grey = (images.float() @ torch.tensor([0.299, 0.587, 0.114]))[..., None]
    for actual, expected in (
        (changed(0, shift=0.1)[:, :, :-2], images[:, :, 2:]),
        (changed(2, rotation=90), images.rot90(1, (2, 3))),
        (changed(3, brightness=0.3), images * 1.3),
        (changed(4, contrast=0.4), grey.mean() + 1.4 * (images - grey.mean())),
        (changed(5, saturation=0.5), grey + 1.5 * (images - grey)),
        (changed(6, hue=0.5), 2 * grey - images),
    ):
        torch.testing.assert_close(actual, expected.float(), atol=0.6, rtol=0)


def test_curves_reach_tensorboard_and_wandb(arm_data, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    record = run.read_record(train(arm_data, tmp_path / "run", steps=2, log=["tensorboard", "wandb"]))
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([point["loss"] for point in record.curve])
    assert b"held_out/arm" in next(tmp_path.glob("run/wandb/offline*/*.wandb")).read_bytes()


@pytest.mark.parametrize("modules", [[], ["motion", "memory", "physics"]])
def test_an_export_acts_like_its_run(arm_data, touch, tmp_path, modules):
    checkpoint = train(arm_data, tmp_path / "run", PLAIN.folder, modules=modules, robot=touch, lora_rank=2, steps=2)
    exported = deft.export(checkpoint, tmp_path / "released", dtype="float32")
    observation = arm_observation(physics={"torque.hand": [0.5]})
    assert_same_chunk(*(deft.load(path).session(0).act(observation, 0) for path in (exported, checkpoint)), 1e-5)
    names = json.loads(((FULL if modules else PLAIN).folder / "model.safetensors.index.json").read_bytes())[
        "weight_map"
    ]
    assert set(weights(exported)) == {name for name in names if "mask_token" not in name}


def test_export_restores_the_released_tensors(case, tmp_path):
    exported = deft.export(case.folder, tmp_path / "again", case.tag, "float32")
    original = {name: x for shard in case.folder.glob("*.safetensors") for name, x in load_file(shard).items()}
    for name, tensor in weights(exported).items():
        assert tensor.shape == original[name].shape
        assert torch.equal(tensor, original[name].type_as(tensor)) or name.endswith(
            (".W", ".b", "head.weight", "embed.proj.weight")
        )


def test_push_is_private_and_uploads_what_acting_needs(arm_run, tmp_path):
    with mock.patch("huggingface_hub.HfApi", autospec=True) as api:
        hub = api.return_value
        hub.create_repo.return_value.repo_id, hub.file_exists.return_value = "me/arm", False
        deft.push(arm_run, "me/arm")
        hub.repo_info.return_value.private = False
        with pytest.raises(deft.DeftError, match="is public"):
            deft.push(arm_run, "me/arm")
    assert hub.create_repo.call_args.kwargs["private"]
    (commit,) = hub.create_commit.call_args_list
    for operation in commit.args[1]:
        with operation.as_file() as file:
            (tmp_path / operation.path_in_repo).write_bytes(file.read())
    assert "`joints` (3)" in (tmp_path / "README.md").read_text()
    assert_same_chunk(*(deft.load(path).session(0).act(arm_observation()) for path in (tmp_path, arm_run)))


def test_rldx_1_1s_nested_config_and_padding_rule(tmp_path):
    def nest(config):
        config |= {"format_version": 2, "memory_concat": config.pop("concat_memory")}
        for module in ("memory", "motion", "physics"):
            keys = [key for key in config if key.startswith(f"{module}_")]
            config[module] = {key.removeprefix(f"{module}_"): config.pop(key) for key in keys}
            del config[f"use_{module}"]

    folder, observation, noise = copy_of(FULL.folder, tmp_path), FULL.observation(0, 0), FULL.noise(0, 0)
    edit_json(folder / "config.json", nest)
    assert_same_chunk(FULL.load(folder).session().act(observation, noise=noise), FULL.actions(0, 0))
    edit_json(folder / "config.json", lambda config: config.update(mask_padded_action_dims=True))
    other = noise | {"action": np.concatenate([noise["action"][:, :9], np.full((8, 7), 5)], 1)}
    chunks = [FULL.load(folder).session().act(observation, noise=start) for start in (noise, other)]
    assert_same_chunk(*chunks, 0)
    assert not chunks[0].scaled["action"][:, 9:].any()


def test_picture_side_frames_and_physics_weight_shape_the_model(arm_data, touch, tmp_path):
    settings = {"picture_side": 16, "frames": 2, "physics_weight": 0, "modules": ["physics"], "steps": 1}
    policy = deft.load(train(arm_data, tmp_path / "run", robot=touch, **settings))
    assert (policy.model.config.images.size(32, 32), policy.window.frames) == ((16, 16), (-2, 0))
    assert not policy.session().act(arm_observation(physics={"torque.hand": np.ones(1)}), 0).physics
    with pytest.raises(deft.DeftError, match="at least 16 pixels"):
        train(arm_data, tmp_path / "small", picture_side=8)
