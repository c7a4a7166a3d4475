import json
import re

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import (
    Dinov2WithRegistersConfig,
    Dinov2WithRegistersModel,
    LlamaConfig,
    LlamaForCausalLM,
    SiglipVisionConfig,
    SiglipVisionModel,
)

import deft
from tests.cases import assert_close
from tests.factories import named_observation, randomize, train, write_qwen, write_tokenizer
from tests.train.test_recipes import model_of

WIDTH, WORDS = 32, 320
BOUNDS = {"q01": [-2.0] * 8, "q99": [1.0] * 8}


class Reference(nn.Module):
    """OpenVLA-OFT from `transformers`' parts and its published description."""

    def __init__(self):
        super().__init__()
        sizes = {"num_hidden_layers": 3, "num_attention_heads": 16, "image_size": 28, "patch_size": 14}
        self.dino = Dinov2WithRegistersModel(Dinov2WithRegistersConfig(hidden_size=32, **sizes))
        self.siglip = SiglipVisionModel(
            SiglipVisionConfig(hidden_size=48, intermediate_size=56, hidden_act="gelu", **sizes)
        )
        text = {"hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS + 64, **text))
        self.projector = nn.ModuleDict(
            {"fc1": nn.Linear(80, 320), "fc2": nn.Linear(320, WIDTH), "fc3": nn.Linear(WIDTH, WIDTH)}
        )
        self.proprio = nn.ModuleDict({"fc1": nn.Linear(8, WIDTH), "fc2": nn.Linear(WIDTH, WIDTH)})
        blocks = nn.ModuleList(
            nn.ModuleDict({"ffn": nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU())})
            for _ in range(2)
        )
        first = {
            "layer_norm1": nn.LayerNorm(7 * WIDTH),
            "fc1": nn.Linear(7 * WIDTH, WIDTH),
            "mlp_resnet_blocks": blocks,
        }
        self.head = nn.ModuleDict(first | {"layer_norm2": nn.LayerNorm(WIDTH), "fc2": nn.Linear(WIDTH, 7)})
        randomize(self).dino.embeddings.position_embeddings.data[:, 0] = 0  # timm has this inside the class token

    def hidden(self, pictures, state, ids):
        pixels, gelu = torch.tensor(pictures).permute(0, 3, 1, 2) / 255, nn.functional.gelu
        mean, deviation = (torch.tensor(x)[:, None, None] for x in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
        dino = self.dino((pixels - mean) / deviation, output_hidden_states=True).hidden_states[-2][:, 5:]
        x = torch.cat([dino, self.siglip(2 * pixels - 1, output_hidden_states=True).hidden_states[-2]], -1)
        x = self.projector.fc3(gelu(self.projector.fc2(gelu(self.projector.fc1(x))))).flatten(0, 1)
        embed, states = (
            self.llama.model.embed_tokens,
            [] if state is None else [self.proprio.fc2(gelu(self.proprio.fc1(state)))[None]],
        )
        x = torch.cat(
            [
                embed(torch.tensor([1])),
                x,
                *states,
                embed(torch.tensor(ids)),
                torch.zeros(56, WIDTH),
                embed(torch.tensor([2])),
            ]
        )
        everything = torch.zeros(1, 1, len(x), len(x))
        return self.llama.model(inputs_embeds=x[None], attention_mask=everything).last_hidden_state[0, -58:-2]

    def regress(self, hidden):
        x = self.head.fc1(self.head.layer_norm1(hidden.view(8, -1))).relu()
        for block in self.head.mlp_resnet_blocks:
            x = x + block.ffn(x)
        return self.head.fc2(self.head.layer_norm2(x))

    def save(self, folder, with_heads):
        tensors = {f"language_model.{name}": x for name, x in self.llama.state_dict().items()}
        tensors |= {f"projector.{name}": x for name, x in self.projector.state_dict().items()}
        tensors |= timm_names(self.dino, "featurizer") | timm_names(self.siglip, "fused_featurizer")
        save_file({name: x.contiguous().clone() for name, x in tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(
            json.dumps({"model_type": "openvla", "text_config": {"num_attention_heads": 4}})
        )
        action = {key: x[:7] for key, x in BOUNDS.items()} | {"mask": [True] * 6 + [False]}
        (folder / "dataset_statistics.json").write_text(
            json.dumps({"libero_goal_no_noops": {"action": action, "proprio": BOUNDS}})
        )
        for name, part, prefix in (
            ("action_head", self.head, "model."),
            ("proprio_projector", self.proprio, ""),
        ) * with_heads:
            torch.save(
                {f"module.{prefix}{n}": x for n, x in part.state_dict().items()},
                folder / f"{name}--50000_checkpoint.pt",
            )
        return write_tokenizer(folder, WORDS, ("<pad>", "<s>", "</s>"))


TIMM = {
    r"^(vision_model\.)?(embeddings\.|encoder\.)?": "",
    r"patch_embeddings\.projection|patch_embedding": "patch_embed.proj",
    r"position_embeddings|position_embedding\.weight": "pos_embed",
    "register_tokens": "reg_token",
    r"^layers?\.": "blocks.",
    r"layer_norm(\d)": r"norm\1",
    r"^(post_)?layernorm": "norm",
    r"^head": "attn_pool",
    r"layer_scale(\d)\.lambda1": r"ls\1.scale_factor",
    r"attention\.(output\.dense|o_proj)|self_attn\.out_proj": "attn.proj",
    r"(attention\.attention|attention|self_attn)\.([qkv])(uery|ey|alue|_proj)": r"attn.\2",
}


def timm_names(model, prefix):
    found = {}
    for name, x in model.state_dict().items():
        for pattern, replacement in TIMM.items():
            name = re.sub(pattern, replacement, name, count=1)
        found[name] = x[:, 1:] if name == "pos_embed" and x.ndim == 3 else x[None] if name == "pos_embed" else x
    for name in [name for name in found if ".attn.q." in name]:
        found[name.replace(".q.", ".qkv.")] = torch.cat([found.pop(name.replace(".q.", f".{part}.")) for part in "qkv"])
    return {f"vision_backbone.{prefix}.{name}": x for name, x in found.items() if name != "mask_token"}


@pytest.mark.parametrize("head", ["l1", "tokens"])
@torch.no_grad()
def test_an_oft_checkpoint_acts_as_its_description_says(tmp_path, head):
    reference, random = Reference(), np.random.default_rng(0)
    tokenizer, robot = reference.save(tmp_path, head == "l1"), None
    if head == "tokens":
        with pytest.raises(deft.DeftError, match="Describe the robot"):
            deft.load(tmp_path)
        groups = "state = {eef_pos = 3, eef_rot = 3, gripper = 2}\naction = {move = 6, gripper = 1}"
        (robot := tmp_path / "libero.toml").write_text(
            f'cameras = ["image", "wrist_image"]\nhorizon = 8\nhead = "tokens"\n{groups}'
        )
    policy = deft.load(tmp_path, robot=robot and str(robot), device="cpu")
    pictures, state = random.integers(256, size=(2, 40, 40, 3), dtype=np.uint8), random.uniform(-3, 2, 8)
    groups = dict(zip(("eef_pos", "eef_rot", "gripper"), np.split(state, [3, 6]), strict=True))
    chunk = policy.session().act(
        {"images": {"image": pictures[0], "wrist_image": pictures[1]}, "state": groups, "instruction": "Turn LEFT"}
    )

    ids = tokenizer.encode("In: What action should the robot take to turn left?\nOut:\N{LOWER ONE EIGHTH BLOCK}").ids
    scaled = torch.tensor((2 * (state + 2) / 3 - 1).clip(-1, 1)).float() if head == "l1" else None
    hidden = reference.hidden(np.stack(list(map(policy.model.config.images.apply, pictures))), scaled, ids)
    edges, best = (
        np.linspace(-1, 1, 256),
        reference.llama.lm_head(hidden)[:, WORDS - 256 : WORDS].argmax(1).numpy() + WORDS - 256,
    )
    middles = ((edges[:-1] + edges[1:]) / 2)[(WORDS - best - 1).clip(0, 254)].reshape(8, 7)
    actions = reference.regress(hidden).numpy() if head == "l1" else middles
    expected = np.hstack([(actions[:, :6] + 1) / 2 * 3 - 2, 1 - 2 * actions[:, 6:]])
    assert_close(np.concatenate(list(chunk.values()), 1), expected)
    values = torch.tensor([-1.5, -1, -0.3, 0.001, 0.999, 1])
    assert (policy.model.to_bins(values) + 1).tolist() == np.digitize(values.clip(-1, 1), edges).tolist()


def write_questions(folder):
    folder.mkdir()
    lines = []
    for colour, bgr in (("red", (0, 0, 255)), ("blue", (255, 0, 0))):
        cv2.imwrite(str(folder / f"{colour}.png"), np.full((20, 30, 3), bgr, np.uint8))
        lines.append(
            json.dumps({"image": f"{colour}.png", "question": "What colour is it?", "answer": f"It is {colour}."})
        )
    (folder / "questions.jsonl").write_text("\n".join(lines))
    return folder / "questions.jsonl"


def test_a_co_trained_policy_plans_acts_and_answers(named_data, tmp_path):
    options = {
        "questions": str(write_questions(tmp_path / "qa")),
        "question_share": 0.2,
        "modules": ["subtasks"],
        "holdout": 0,
    }
    policy = deft.load(
        train(named_data, tmp_path / "run", "rt2-tiny", steps=150, batch_size=8, picture_side=8, **options),
        device="cpu",
    )
    for side, speed in (("left", 1), ("right", -1)):
        chunk = policy.session().act(named_observation(instruction=f"turn {side}"))
        assert (chunk.subtask, chunk.finished) == (f"face the {side} wall", False)
        assert_close(chunk["base"], [[speed * 255 / 256]], 0.05)
    for colour, rgb in (("red", (255, 0, 0)), ("blue", (0, 0, 255))):
        assert policy.ask(np.full((20, 30, 3), rgb, np.uint8), "What colour is it?") == f"It is {colour}."


def test_a_pretrained_backbone_gives_up_its_rarest_tokens(named_data, tmp_path):
    write_qwen(tmp_path / "qwen", 4)
    with pytest.raises(deft.DeftError, match="no single token for each integer"):
        train(named_data, tmp_path / "run", f"rt2:{tmp_path / 'qwen'}", action_tokens="integers")
    model = model_of(train(named_data, tmp_path / "run", f"rt2:{tmp_path / 'qwen'}", steps=1, picture_side=32))
    size = model.tokenizer.get_vocab_size()
    assert model.config.bins == tuple(range(size - 1, size - 257, -1))
    assert model.to_bins(torch.tensor([-1, -0.001, 0, 1])).tolist() == [0, 127, 128, 255]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "line 3"),
        ('{"image": "red.png", "question": "?", "answer": " "}', "line 3: the question or the answer is empty"),
        ('{"image": "red.png", "question": "?"}', "line 3 has no entry 'answer'"),
        ('{"image": "green.png", "question": "?", "answer": "!"}', "line 3: there is no picture"),
        ('{"image": "../qa/red.png", "question": "?", "answer": "!"}', "outside its folder"),
    ],
)
def test_a_bad_question_is_named(named_data, tmp_path, line, cause):
    path = write_questions(tmp_path / "qa")
    path.write_text(f"{path.read_text()}\n{line}")
    with pytest.raises(deft.DeftError, match=cause):
        train(named_data, tmp_path / "run", "rt2-tiny", questions=str(path))
