import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.spatial.transform import Rotation
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast, SiglipVisionConfig, SiglipVisionModel, T5Config, T5EncoderModel

import deft
from deft.data.steps import Steps
from deft.data.windows import gather_once
from deft.data.writer import Recording, write_dataset
from deft.models.rdt.diffusion import add_noise, solver
from deft.models.rdt.network import Denoiser
from deft.models.rdt.slots import camera_order, slots_of
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.runtime.checkpoint import open_checkpoint
from tests.cases import GOLDEN, assert_close
from tests.factories import ARM, copy_of, randomize, train, write_tokenizer
from tests.train.test_recipes import model_of


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The golden checkpoint with encoders of its sizes. Like the real one, this SigLIP leaves pixels over."""
    folder = copy_of(GOLDEN.parent / "rdt", tmp_path_factory.mktemp("rdt"))
    vision = SiglipVisionConfig(
        hidden_size=24, intermediate_size=40, num_hidden_layers=2, num_attention_heads=2, image_size=18, patch_size=8
    )
    randomize(SiglipVisionModel(vision)).save_pretrained(folder / "vision_encoder")
    randomize(
        T5EncoderModel(T5Config(vocab_size=64, d_model=40, d_kv=8, d_ff=32, num_layers=1, num_heads=2))
    ).save_pretrained(folder / "text_encoder")
    tokenizer = write_tokenizer(folder / "text_encoder", 64)
    tokenizer.post_processor = TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "text_encoder")
    return folder


@pytest.mark.parametrize(("norm", "prefix"), [("variance", ""), ("rms", "true_rms.")])
@torch.no_grad()
def test_golden(released, norm, prefix):
    stored, (given, expected) = (
        open_checkpoint(released),
        (load_file(released / f"{n}.safetensors") for n in ("inputs", "outputs")),
    )
    denoiser = Denoiser(replace(stored.config(None), norm=norm))
    denoiser.load_state_dict({name: stored.read(f"denoiser.{name}", None) for name in denoiser.state_dict()})
    stored.files.require_all_used()
    language, mask = denoiser.read(given["lang_tokens"], given["lang_mask"]), given["action_mask"]
    state = torch.cat([given["state"], mask], 2)[:, 0]
    condition = denoiser.condition(language, given["img_tokens"], state, mask, given["ctrl_freq"])
    noisy = add_noise(given["actions"], given["noise"], given["timesteps"])
    assert_close(noisy, expected["noisy_actions"])
    assert_close(denoiser(condition, noisy, given["timesteps"]), expected[f"{prefix}prediction"])
    assert solver(5, torch.device("cpu"))[0].tolist() == expected["sampler_timesteps"].tolist()
    assert_close(denoiser.sample(condition, given["noise"]), expected[f"{prefix}sampled_actions"])


@pytest.fixture(scope="module")
def posed(released, tmp_path_factory):
    """A released RDT, trained for no time on a left arm that moves by poses, with a gripper and a base."""
    folder, random = tmp_path_factory.mktemp("posed"), np.random.default_rng(0)
    action = ActionGroup("left_eef", 7), ActionGroup("left_gripper", 1), ActionGroup("base", 3, delta=True)
    robot = Robot(
        "posed", (Camera("left_wrist", (12, 18)),), (Group("left_eef", 7), Group("left_gripper", 1)), action, fps=25
    )
    pose = np.hstack([random.normal(size=(21, 3)), Rotation.random(21, rng=random).as_quat(canonical=True)])
    opening, images = np.linspace(0.01, 0.09, 21)[:, None], random.integers(256, size=(20, 12, 18, 3), dtype=np.uint8)
    actions = {"left_eef": pose[1:], "left_gripper": opening[1:], "base": random.normal(size=(20, 3))}
    write_dataset(
        folder / "data",
        robot,
        [
            Recording(
                "turn left", {"left_wrist": images}, {"left_eef": pose[:-1], "left_gripper": opening[:-1]}, actions
            )
        ],
    )
    groups = '[action]\nleft_eef = {end = 7, rotation = "xyzw", relative_to = "left_eef"}\n'
    (folder / "robot.toml").write_text(groups + "left_gripper = {start = 7, end = 8}\nbase = {start = 8, delta = true}")
    model = model_of(
        train(
            folder / "data",
            folder / "run",
            released,
            recipe="rdt",
            steps=1,
            robot=folder / "robot.toml",
            trim_idle=False,
        )
    )
    steps = Steps(deft.open_dataset(folder / "data", folder / "robot.toml").episodes)
    return model, gather_once(steps, model.config.window, model.config.images, np.array([3])), folder / "run"


def test_values_reach_their_slots_in_si_units_and_come_back(posed):
    model, samples, _ = posed
    target, state = model.targets(samples)[0][0, 0].numpy(), model.state(samples.state)[0].numpy()
    for slots, pose, opening in (
        (target, samples.action["left_eef"][0, 0], 3 / 19),
        (state, samples.state["left_eef"][0], 3 / 19),
    ):
        assert_close(slots[80:83], pose[:3])  # absolute, though the robot file asks for offsets
        assert_close(slots[83:89], Rotation.from_quat(pose[3:]).as_matrix()[:, :2].T.ravel())
        assert_close(slots[60], opening)
    assert_close(target[100:103], samples.action["base"][0, 0])
    assert np.flatnonzero(target).tolist() == [60, *range(80, 89), 100, 101, 102]
    for name, rows in model.actions(model.targets(samples)[0].numpy(), samples.state).items():
        assert_close(rows, samples.action[name])


@torch.no_grad()
def test_the_encoders_equal_their_libraries_and_absent_cameras_are_background(posed, released):
    model, samples, run = posed
    frames = torch.from_numpy(samples.images["left_wrist"][:, 0])
    assert (frames[0, :, :3] == 127).all()
    context = model.advance(call := lambda f, *args: f(*args), model.read(call, ["turn left"]), [frames])
    pixels = torch.full((2, 3, 18, 18, 3), 127.0).index_copy(1, torch.tensor([2]), frames[0, :, None].float())
    theirs = SiglipVisionModel.from_pretrained(released / "vision_encoder")
    assert_close(context.seen[0], theirs(pixels.flatten(0, 1).permute(0, 3, 1, 2) / 127.5 - 1).last_hidden_state)
    ids = PreTrainedTokenizerFast.from_pretrained(released / "text_encoder")("turn left", return_tensors="pt").input_ids
    words = T5EncoderModel.from_pretrained(released / "text_encoder")(ids).last_hidden_state
    torch.testing.assert_close(context.language, model.network.denoiser.read(words, ids >= 0))
    state = {name: rows[0] for name, rows in samples.state.items()}
    seen = {"images": {"left_wrist": np.zeros((12, 18, 3), np.uint8)}, "state": state, "instruction": "turn left"}
    assert_close(np.linalg.norm(deft.load(run, device="cpu").session().act(seen, 0)["left_eef"][:, 3:], axis=1), 1)


ALOHA = [
    f"{side}_{part}"
    for side in ("left", "right")
    for part in ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
]


@pytest.mark.parametrize(
    ("group", "slots"),
    [
        (Group("state", 14, tuple(ALOHA)), [*range(50, 56), 60, *range(6), 10]),
        (Group("state", 3, ("shoulder_pan.pos", "wrist_roll.pos", "gripper.pos")), [0, 1, 10]),
        (Group("action", 4, ("base_joint", "x.vel", "y.vel", "theta.vel")), [0, 100, 101, 102]),
        (Group("right_arm", 2), [0, 1]),
        (Group("hand", 3), [30, 31, 32]),
        (ActionGroup("left_hand", 3, ("x", "y", "z"), delta=True), [89, 90, 91]),
        (ActionGroup("joints", 2, delta=True), [15, 16]),
    ],
)
def test_slots(group, slots):
    assert slots_of([group], {}, "r") == slots


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        (Group("state", 6), "could be anything"),
        (Group("eef", 4, ("x", "y", "z", "roll")), "looks like a rotation"),
        (Group("joints", 11), "10 slots"),
    ],
)
def test_a_meaning_is_never_guessed(group, cause):
    with pytest.raises(deft.DeftError, match=cause):
        slots_of([group], {}, "r")


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["cam_left_wrist", "cam_high", "cam_right_wrist"], (1, 2, 0)),
        (["wrist"], (None, 0, None)),
        (["a", "b"], (0, 1, None)),
    ],
)
def test_camera_order(names, order):
    assert camera_order(replace(ARM, cameras=tuple(map(Camera, names))), 3) == order


def test_a_pickle_that_would_run_code_is_refused(released, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": Trap()}, (folder := copy_of(released, tmp_path)) / "pytorch_model.bin")
    with pytest.raises(deft.DeftError, match=r"pytorch_model\.bin as plain tensors"):
        open_checkpoint(folder)
    assert not (tmp_path / "ran").exists()
