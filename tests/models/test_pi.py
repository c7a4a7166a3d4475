import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file

import deft
from deft.data.steps import Steps
from deft.data.windows import gather_once
from deft.models.model import Query
from deft.models.talker import as_command
from deft.nn.flow import Leftover
from deft.nn.tokens import PADDING
from deft.nn.weights import fill
from deft.runtime.checkpoint import open_checkpoint
from deft.train.corpus import open_parts
from deft.train.recipe import Recipe
from tests.cases import GOLDEN, assert_close, assert_same_chunk
from tests.factories import copy_of, edit_json, named_observation, train, write_tokenizer
from tests.train.test_recipes import model_of

CAMERAS = ("base_0_rgb", "left_wrist_0_rgb")


@pytest.fixture(params=["pi0", "pi05"])
def folder(request):
    return GOLDEN.parent / request.param


def network_of(folder):
    stored = open_checkpoint(folder)
    network = stored.family.blank(stored.config(None))
    fill(network, lambda name: stored.read(name, None), folder, torch.device("cpu"))
    stored.require_all_used()
    return network


def sample(network, pictures, prompt, state, noise):
    """`pictures` are [h, w, 3] from 0 to 255."""
    seen = network.backbone.look([torch.as_tensor(x)[None, None] for x in pictures])
    return network.sample(seen, prompt, Query(state, [noise], Leftover.nothing(noise)))[0]


@pytest.mark.parametrize("row", [0, 1])
@torch.no_grad()
def test_golden(folder, row):
    """An absent camera is left out, which must equal masking it."""
    network, (given, expected) = (
        network_of(folder),
        (load_file(folder / f"{n}.safetensors") for n in ("inputs", "outputs")),
    )
    one = {name: x[row : row + 1] for name, x in (given | expected).items() if x.ndim}
    pictures = (given["images"][row][given["image_mask"][row]].permute(0, 2, 3, 1) + 1) * 127.5
    prompt, state, vlm = (
        one["tokens"].where(one["token_mask"], PADDING),
        one.get("state", torch.zeros(1, 32)),
        network.backbone,
    )
    seen = vlm.look([x[None, None].clone() for x in pictures])
    reading = vlm(seen, vlm.embed(prompt), prompt != PADDING, 0, None)
    assert_close(torch.cat([seen.x, vlm.embed(prompt)], 1)[reading.valid], one["prefix_embeddings"][one["prefix_mask"]])
    assert_close(reading.hidden[reading.valid], one["prefix_hidden"][one["prefix_mask"]])
    errors = network.errors(vlm.read(seen, prompt), state, one["actions"], one["noise"], 1 - one["time"])
    assert_close(errors.sqrt(), (one["velocity"] - one["noise"] + one["actions"]).abs())
    assert_close(sample(network, pictures, prompt, state, one["noise"]), one["sampled_actions"])

    raw = [network.config.images.apply(255 * given[f"raw.{name}"][row].permute(1, 2, 0).numpy()) for name in CAMERAS]
    assert_close(np.stack(raw) / 127.5 - 1, expected["raw.images"][row, :2].permute(0, 2, 3, 1), 1e-5)
    state = torch.nn.functional.pad(one.get("raw.state", torch.zeros(1, 7)), (0, 25))
    assert_close(sample(network, raw, prompt, state, one["noise"])[..., :7], one["raw.sampled_actions"])


STATISTICS = {
    "mean": 0.5 + np.arange(7.0),
    "std": np.full(7, 2.0),
    "q01": np.arange(7.0) - 3,
    "q99": np.arange(7.0) + 5,
}
STATE = np.array([-9, 1, 2.5, 3, 4, 9.99, 40])


def with_processors(folder, tmp_path, relative=False, extra=()):
    """As LeRobot 0.6.1 saves a fine-tune on a recording that has two cameras, under other names."""
    folder = copy_of(folder, tmp_path)
    write_tokenizer(folder, 320)
    settings = json.loads((folder / "config.json").read_bytes())
    renamed = {"observation.images.top": "observation.images.base_0_rgb"}
    scaling = {
        "config": {"eps": 1e-8, "norm_map": settings["normalization_mapping"]},
        "state_file": "policy_x.safetensors",
    }
    offsets = {"enabled": relative, "exclude_joints": ["gripper"], "action_names": [*"abcdef", "Gripper.pos"]}
    before = {
        "rename_observations_processor": {"config": {"rename_map": renamed}},
        "relative_actions_processor": {"config": offsets},
    }
    for kind, steps in (
        ("pre", before | {"normalizer_processor": scaling} | dict(extra)),
        ("post", {"unnormalizer_processor": scaling}),
    ):
        content = {"steps": [{"registry_name": name} | step for name, step in steps.items()]}
        (folder / f"policy_{kind}processor.json").write_text(json.dumps(content))
    found = {f"{key}.{name}": x for key in ("observation.state", "action") for name, x in STATISTICS.items()}
    save_file(found | {"observation.images.left_wrist_0_rgb.mean": np.zeros(3)}, folder / "policy_x.safetensors")
    return folder


def by_hand(folder, pictures, noise, text=None):
    """The actions for `STATE` and "turn_left", with the published prompts and normalisation."""
    network, tokenizer = network_of(GOLDEN.parent / folder.name), write_tokenizer(folder, 320)
    if network.config.state == "token":
        state, low, span = (STATE - STATISTICS["mean"]) / 2, STATISTICS["mean"], 2
    else:
        state, low, span = STATE * 0, STATISTICS["q01"] + 4, 4
        text = text or "Task: turn left, State: -1 96 112 96 96 255 255;\nAction: "
    prompt = torch.tensor([[2, *tokenizer.encode(text or "turn left\n").ids]])
    state = torch.tensor(np.pad(state, (0, 25)))[None].float()
    with torch.no_grad():
        return sample(network, pictures, prompt, state, noise[None])[0, :, :7].numpy() * span + low


@pytest.fixture
def inputs():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (2, 56, 56, 3), generator=generator).byte().numpy(), torch.randn(
        10, 32, generator=generator
    )


@pytest.mark.parametrize("relative", [False, True])
def test_a_lerobot_checkpoint_acts_in_the_recordings_own_terms(folder, tmp_path, inputs, relative):
    folder, (pictures, noise) = with_processors(folder, tmp_path, relative), inputs
    state = {"part0": STATE[:6], "part1": STATE[6:]} if relative else {"state": STATE}
    seen = {
        "images": {"left_wrist_0_rgb": pictures[1], "top": pictures[0]},
        "state": state,
        "instruction": " turn_left",
    }
    chunk = deft.load(folder, device="cpu").session().act(seen, noise={"action": noise})
    expected = by_hand(folder, pictures, noise) + relative * STATE * (np.arange(7) < 6)
    assert_close(np.concatenate(list(chunk.values()), 1), expected, 5e-4)


def test_a_lerobot_pi0_fast_is_pi05_without_its_expert(tmp_path, inputs):
    folder = with_processors(GOLDEN.parent / "pi05", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    kept = {name: x.numpy() for name, x in tensors.items() if ".paligemma." in name}
    kept |= {name: np.tile(x, (2, 1)) for name, x in kept.items() if x.ndim == 2 and len(x) == 320}  # room for FAST
    save_file(kept, folder / "model.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(type="pi0_fast", action_tokenizer_name="fast"))
    fast = deft.FastTokenizer.fit(np.random.default_rng(0).normal(0, 0.1, (50, 10, 7)), size=256)
    fast.save(folder / "fast")
    policy, whole = deft.load(folder, device="cpu"), network_of(GOLDEN.parent / "pi05")
    torch.testing.assert_close(network_of(folder).backbone.decoder.state_dict(), whole.backbone.decoder.state_dict())
    # LeRobot counts FAST's tokens down from the vocabulary's end, past 128 special ones.
    assert policy.model.spelling.grammar.choices[:2].tolist() == [640 - 1 - 128, 640 - 2 - 128]
    images = dict(zip(("top", "left_wrist_0_rgb"), inputs[0], strict=True))
    chunk = policy.session().act({"images": images, "state": {"state": STATE}, "instruction": "turn left"})
    assert chunk["action"].shape == (10, 7)


def test_guided_chunking_pulls_toward_the_last_chunk(folder, tmp_path, inputs):
    policy, (pictures, noise) = deft.load(with_processors(folder, tmp_path), device="cpu"), inputs
    seen = {
        "images": dict(zip(policy.robot.camera_names, pictures, strict=True)),
        "state": {"state": STATE},
        "instruction": "",
    }
    last = (session := policy.session(0)).act(seen)["action"]
    chunks = (s.act(seen, noise={"action": noise}, delay=2, executed=3) for s in (session, policy.session()))
    guided, free = (np.abs(chunk["action"][:2] - last[3:5]).mean() for chunk in chunks)
    assert guided < free / 3


def as_openpi(folder, tmp_path, asset, settings):
    folder = copy_of(folder, tmp_path)
    write_tokenizer(folder, 320)
    (folder / "config.json").write_text(json.dumps(settings)) if settings else (folder / "config.json").unlink()
    (folder / "assets" / asset).mkdir(parents=True)
    padded = {name: np.pad(x, (0, 25)).tolist() for name, x in STATISTICS.items()}
    (folder / "assets" / asset / "norm_stats.json").write_text(
        json.dumps({"norm_stats": {"state": padded, "actions": padded}})
    )
    return folder


def test_an_openpi_checkpoint_needs_its_robot_described(folder, tmp_path, inputs):
    folder, (pictures, noise) = as_openpi(folder, tmp_path, "lab/mug", None), inputs
    with pytest.raises(deft.DeftError, match="Describe the robot in a TOML file"):
        deft.load(folder)
    text = 'cameras = ["a", "b"]\nhorizon = 10\nrelative = ["arm"]\nstate_in_prompt = false\n'
    (tmp_path / "mug.toml").write_text(text + "state = {arm = 6, grip = 1}\naction = {arm = 6, grip = 1}")
    policy = deft.load(folder, robot=str(tmp_path / "mug.toml"), device="cpu")
    seen = {"images": dict(zip("ab", pictures, strict=True)), "state": {"arm": STATE[:6], "grip": STATE[6:]}}
    chunk = policy.session().act(seen | {"instruction": "turn left"}, noise={"action": noise})
    expected = by_hand(folder, pictures, noise, "turn left\n")
    assert_same_chunk(chunk, {"arm": expected[:, :6] + STATE[:6], "grip": expected[:, 6:]}, 5e-4)
    (tmp_path / "mug.toml").write_text(text + "state = {arm = 6}\naction = {arm = 6}")
    with pytest.raises(deft.DeftError, match="state of 'mug' is 6 wide, and its statistics"):
        deft.load(folder, robot=str(tmp_path / "mug.toml"))


def test_openpis_libero_checkpoints_are_known(folder, tmp_path):
    settings = {"action_horizon": 10, "paligemma_variant": "gemma_2b"}
    policy = deft.load(as_openpi(folder, tmp_path, "physical-intelligence/libero", settings), device="cpu")
    relative = ["eef_pos", "eef_rot", None] if folder.name == "pi0" else [None] * 3
    assert [group.relative_to for group in policy.robot.action] == relative
    assert policy.model.acting_prompt("open it", None, np.zeros(32)) == "open it\n"


def test_what_a_checkpoint_lacks_is_named(tmp_path, monkeypatch):
    golden = GOLDEN.parent / "pi05"
    with pytest.raises(deft.DeftError, match=r"no statistics.*start for `deft train"):
        deft.load(golden)
    with pytest.raises(deft.DeftError, match=r"Unknown processor step.*'my_step'"):
        deft.load(with_processors(golden, tmp_path / "odd", extra={"my_step": {}}))
    folder = with_processors(golden, tmp_path)
    edit_json(folder / "config.json", lambda settings: settings.update(max_period=9))
    with pytest.raises(deft.DeftError, match="max_period"):
        deft.load(folder)
    (folder := with_processors(golden, tmp_path / "gated")).joinpath("tokenizer.json").unlink()

    def refuse(*args, **options):
        raise OSError("401 Client Error")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(
        deft.DeftError, match=r"gated\. Accept its terms at .*paligemma.*hf auth login.*tokenizer\.json"
    ):
        deft.load(folder)


def test_a_released_base_model_is_fine_tuned(folder, named_data, tmp_path):
    write_tokenizer(base := copy_of(folder, tmp_path), 320)
    tuned = model_of(train(named_data, tmp_path / "run", base, recipe="lora", steps=2)).network.state_dict()
    for name, before in network_of(folder).state_dict().items():
        if name.startswith(("backbone.tower", "backbone.words", "expert.out.w", "expert.decoder.layers.0.qkv")):
            assert torch.equal(tuned[name], before) == name.startswith("backbone"), name


@pytest.fixture(scope="module")
def two_stages(named_data, tmp_path_factory):
    runs, options = tmp_path_factory.mktemp("runs"), {"batch_size": 8, "picture_side": 8, "holdout": 0}
    first = train(
        named_data, runs / "1", "pi05-tiny", modules=["fast", "subtasks", "boxes"], flow_weight=0, steps=100, **options
    )
    return first, train(
        named_data, runs / "2", first, modules=["fast", "subtasks"], flow_weight=10, insulate=True, steps=150, **options
    )


def test_both_stages_write_the_subtask_and_act_on_it(two_stages):
    assert [model_of(stage).network.expert is None for stage in two_stages] == [True, False]
    session = deft.load(two_stages[1], device="cpu").session(0)
    for side, speed in (("left", 1), ("right", -1)):
        chunk = session.act(named_observation(instruction=f"turn {side}"))
        assert (chunk.subtask, round(chunk["base"].mean())) == (f"face the {side} wall", speed)
    chunk = session.act(named_observation(instruction="turn right"), subtask="No, face the left wall instead!")
    assert (chunk.subtask, round(chunk["base"].mean())) == ("face the left wall", 1)


def test_insulation_keeps_the_flow_loss_out_of_the_backbone_and_fast_out_of_the_expert(two_stages, named_data):
    model, steps = model_of(two_stages[1]), Steps(deft.open_dataset(named_data).episodes)
    (part,), rows = open_parts([named_data], [], Recipe()), np.array([0, 25])
    batch = model.batch(part.label(gather_once(steps, model.config.window, model.config.images, rows), rows, model))
    draws = model.draw(2, np.random.default_rng(0))
    terms = model.losses(batch, draws, over := model.divisors(batch, draws))
    terms["action"].sum().backward()
    assert {name.split(".")[0] for name, x in model.network.named_parameters() if x.grad is not None} == {"expert"}
    other = batch._replace(acting=batch.acting._replace(answer=batch.acting.answer.flip(0)))
    assert_close(model.losses(other, draws, over)["action"], terms["action"].detach(), 1e-6)


def test_a_box_is_written_top_left_bottom_right_before_its_subtask(two_stages, named_data):
    model, (part,), rows = model_of(two_stages[0]), open_parts([named_data], [], Recipe()), np.array([0, 1])
    samples = part.label(gather_once(part.steps, model.config.window, model.config.images, rows), rows, model)
    _, (boxed, plain) = model.plans(samples, np.zeros((2, 4)))
    assert boxed == [model.config.last_spare - 1023 + place for place in (0, 768, 512, 1023)] + plain


def test_subtasks_need_their_column(arm_data, tmp_path):
    with pytest.raises(deft.DeftError, match="needs a text column 'subtask'"):
        train(arm_data, tmp_path / "run", "pi05-tiny", modules=["subtasks"])


@pytest.mark.parametrize(
    ("said", "meant"),
    [
        ("Wait, no. Could you pick up the fork first, please?", "pick up the fork"),
        ("  put it   down ", "put it down"),
        ("stop the belt", "stop the belt"),
        ("Stop!", "Stop!"),
    ],
)
def test_a_spoken_correction_becomes_a_command(said, meant):
    assert as_command(said) == meant
