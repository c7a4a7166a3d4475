"""Small robots, recordings and models for tests."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import deft
from deft.data.writer import Recording, write_dataset
from deft.evaluate.bench import random_policy
from deft.files import locate
from deft.models.rldx.presets import PRESETS
from deft.nn.tokens import read_qwen_tokenizer
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.runtime.checkpoint import HUB_FILES
from tests.cases import PLAIN

ARM = Robot(
    "arm",
    (Camera("top", (32, 32)),),
    (Group("joints", 3), Group("hand", 1)),
    (ActionGroup("joints", 3), ActionGroup("speed", 1, delta=True)),
    fps=10,
)


def arm_recording(seed, length=20):
    """Two joints turn at a speed that only the instruction tells, and the third never moves."""
    random, direction = np.random.default_rng(seed), 1 if seed % 2 else -1
    joints = random.normal(size=3) + 0.05 * direction * np.arange(length + 1)[:, None]
    joints[:, 2] = 0.25
    return Recording(
        "turn left" if seed % 2 else "turn right",
        {"top": random.integers(256, size=(length, 32, 32, 3), dtype=np.uint8)},
        {"joints": joints[:-1] + random.normal(0, 1e-3, (length, 3)), "hand": random.random((length, 1))},
        {"joints": joints[1:], "speed": np.full((length, 1), direction)},
    )


def write_arm_dataset(folder, episodes=20):
    write_dataset(folder, ARM, map(arm_recording, range(episodes)))
    return folder


def arm_observation(**changes):
    images, state = {"top": np.zeros((32, 32, 3), np.uint8)}, {"joints": np.zeros(3), "hand": np.zeros(1)}
    return {"images": images, "state": state, "instruction": "turn left"} | changes


def lively_policy(sizes=((32, 32),), modules=(), **changes):
    """Tiny, with weights large enough that every input shows in the actions."""
    policy = random_policy(replace(PRESETS["rldx-tiny"], **changes), sizes, None, modules, "cpu")
    for tensor in policy.model.network.state_dict().values():
        if tensor.ndim > 1:
            tensor.mul_(5)
    return policy


def hub_model(name):
    try:
        return locate(name, "model", HUB_FILES)
    except deft.DeftError as error:
        pytest.skip(str(error))


def copy_of(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / folder.name, copy_function=shutil.copyfile)
    for path in [copy, *filter(lambda path: path.is_dir(), copy.rglob("*"))]:
        path.chmod(0o755)
    return copy


def edit_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content))


def randomize(module):
    torch.manual_seed(0)
    for tensor in module.parameters():
        tensor.data = torch.randn_like(tensor) * (0.1 if tensor.ndim > 1 else 0.3) + (tensor.ndim == 1)
    return module.eval()


def write_qwen(folder, depth):
    """A random Qwen3-VL as the Hub would hold it, in other sizes than the golden one."""
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    vlm = PLAIN.folder / "vlm"
    config = json.loads((vlm / "config.json").read_bytes())
    config["vision_config"] |= {"hidden_size": 48, "num_heads": 4, "depth": 3, "deepstack_visual_indexes": [0, 2]}
    config["vision_config"]["out_hidden_size"] = 40
    config["text_config"] |= {"hidden_size": 40, "num_attention_heads": 6, "num_hidden_layers": depth}
    model = randomize(Qwen3VLForConditionalGeneration(Qwen3VLConfig(**config)))
    model.save_pretrained(folder)
    tokenizer = read_qwen_tokenizer(vlm)
    tokenizer.add_special_tokens(list(json.loads((vlm / "added_tokens.json").read_bytes())))
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(vlm / "preprocessor_config.json", folder / "preprocessor_config.json")
    return model


def train(data, out, model="rldx-tiny", **options):
    return deft.train_policy(model, data, out, **{"steps": 6, "batch_size": 2, "device": "cpu"} | options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_tokenizer(folder, size, special=()):
    """Whole words, and each digit alone, with the special tokens first as Gemma and Llama have them."""
    words = "Task|State|Action|Subtask|turn|left|right|Q|A|In|Out|what"
    marks = " \n:;,-?0123456789\N{LOWER ONE EIGHTH BLOCK}"
    names = [*(special or ("<pad>", "<eos>", "<bos>")), "<unk>", *words.split("|"), *marks]
    names += [f"word{i}" for i in range(size - len(names))]
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"word\d+|[A-Za-z]+|[^A-Za-z]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(names[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_named_dataset(folder, episodes=6):
    """`ARM` with groups that RDT can place, and with subtasks and boxes."""
    robot = replace(
        ARM, state=(Group("joints", 3), Group("gripper", 1)), action=(ARM.action[0], ActionGroup("base", 1, delta=True))
    )

    def recording(seed):
        made = arm_recording(seed)
        side = made.instruction.split()[1]
        columns = {
            "subtask": np.array([f"face the {side} wall"] * 20),
            "objects.names": np.array(["floor, left wall, right wall"] * 20),
            "objects.boxes.top": np.tile([[0, 0.5, 1, 1], [0, 0, 0.25, 0.5], [0.75, 0, 1, 0.5]], (20, 1, 1)),
        }
        state = {"joints": made.state["joints"], "gripper": made.state["hand"]}
        action = {"joints": made.action["joints"], "base": made.action["speed"]}
        return replace(made, state=state, action=action, columns=columns)

    write_dataset(folder, robot, map(recording, range(episodes)))
    return folder


def named_observation(**changes):
    return arm_observation(state={"joints": np.zeros(3), "gripper": np.zeros(1)}) | changes
