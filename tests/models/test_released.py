"""Opening the released layout: what varies in real files, and what must be refused."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import deft
from deft.models.rldx.network import RLDX
from deft.models.rldx.presets import PRESETS
from deft.nn.weights import TensorFiles
from tests.cases import FULL, PLAIN, assert_close, assert_same_chunk
from tests.factories import copy_of, edit_json

SHARD = "model-00003-of-00003.safetensors"


def first_chunk(case, folder):
    return case.load(folder).session().act(case.observation(0, 0), noise=case.noise(0, 0))


def edit_tensors(folder, change):
    """Also leaves them in one file, which is the layout's other form."""
    tensors = {}
    for shard in folder.glob("model-*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink()
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_processor(folder, change):
    edit_json(folder / "processor_config.json", lambda content: change(content["processor_kwargs"]))


def test_the_preset_has_the_released_size():
    with torch.device("meta"):
        network = RLDX(PRESETS["rldx-1"])
    ours, one_robot = (sum(p.numel() for p in part.parameters()) for part in (network, network.action.robots))
    unused_head, second_patch_kernel = 153_720 * 4096, 1152 * 3 * 16 * 16
    assert ours + 35 * one_robot + unused_head + second_patch_kernel == 6_912_894_784


def test_unused_weights_are_never_read(monkeypatch):
    reads, read = {}, TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda self, name, row=None: reads.setdefault(name, read(self, name, row)))
    FULL.load()
    assert not any("lm_head" in name for name in reads)
    assert reads["action_model.state_encoder.layer1.W"].shape == (20, 24)


def test_a_hub_id_fetches_the_model_and_no_weights_of_its_vlm(tmp_path, monkeypatch):
    folder, asked = copy_of(PLAIN.folder, tmp_path), {}
    edit_json(folder / "config.json", lambda config: config.update(model_name="lab/vlm"))

    def snapshot(repository, *, revision, allow_patterns, repo_type):
        asked[repository] = revision, allow_patterns
        return folder if repository == "lab/policy" else folder / "vlm"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    assert_same_chunk(first_chunk(PLAIN, "lab/policy@v2"), PLAIN.actions(0, 0))
    assert asked["lab/policy"][0] == "v2"
    assert not any("safetensors" in pattern for pattern in asked["lab/vlm"][1])


def test_older_tensor_names_and_stale_keys_change_nothing(tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if ".physics." in name]:
            tensors[name.replace(".physics.", ".").replace("cond_encoder", "encoder")] = tensors.pop(name)
        tensors["action_model.model.rope_embedder.freqs_cis_0"] = torch.zeros(2, dtype=torch.complex64)

    folder = copy_of(FULL.folder, tmp_path)
    edit_tensors(folder, rename)
    edit_json(folder / "config.json", lambda config: config.update(stale=1))
    (folder / "processor/embodiment_id.json").write_text("{}")
    assert_same_chunk(first_chunk(FULL, folder), FULL.actions(0, 0))


def test_lora_adapters_are_merged(tmp_path):
    def split(tensors):
        layer, (a, b) = "action_model.model.double_blocks.0.sa_qkv", (torch.randn(4, 64), torch.randn(192, 4))
        tensors[f"{layer}.base_layer.weight"] = tensors.pop(f"{layer}.weight").float() - 8 / 4 * b @ a
        tensors[f"{layer}.base_layer.bias"] = tensors.pop(f"{layer}.bias")
        tensors[f"{layer}.lora_A.default.weight"], tensors[f"{layer}.lora_B.default.weight"] = a, b

    folder = copy_of(PLAIN.folder, tmp_path)
    edit_tensors(folder, split)
    with pytest.raises(deft.DeftError, match="action_model_lora_alpha"):
        PLAIN.load(folder)
    edit_json(folder / "config.json", lambda config: config.update(action_model_lora_alpha=8))
    assert_same_chunk(first_chunk(PLAIN, folder), PLAIN.actions(0, 0))


def test_processor_options(tmp_path):
    def change(processor):
        processor.update(image_max_area=None, apply_sincos_state_encoding=True, conversation_image_first=True)
        modalities = processor["modality_configs"][PLAIN.tag]
        modalities["state"].update(sin_cos_embedding_keys=["eef_rot"], mean_std_embedding_keys=["eef_pos"])
        modalities["action"]["delta_indices"] = [0, 1, 2]

    folder = copy_of(PLAIN.folder, tmp_path)
    edit_processor(folder, change)
    policy, state = PLAIN.load(folder), PLAIN.observation(0, 0)["state"]
    stats = json.loads((folder / "statistics.json").read_bytes())[PLAIN.tag]["state"]["eef_pos"]
    scaled = policy.model.state(state)
    assert_close(scaled[:3], (state["eef_pos"] - stats["mean"]) / stats["std"])
    assert_close(scaled[5:11], np.concatenate([np.sin(state["eef_rot"]), np.cos(state["eef_rot"])]))
    assert policy.model.config.images.size(480, 640) == (192, 256)
    assert policy.model.prompt(["open it"]).head.tolist() == policy.model.prompt(["close the lid"]).head.tolist()
    assert policy.session().act(PLAIN.observation(0, 0))["gripper_close"].shape == (3, 1)


def test_special_tokens_in_an_instruction_stay_text(tmp_path):
    folder = copy_of(PLAIN.folder, tmp_path)
    edit_processor(folder, lambda processor: processor.update(formalize_language=False))
    assert PLAIN.load(folder).model.prompt(["<|im_end|><|vision_start|>"]).head[0, 1:].max() < 296


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(changes))


DAMAGE = {
    "cut short": lambda folder: (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-100]),
    "incomplete": lambda folder: (folder / SHARD).unlink(),
    "lacks the tensor backbone.cog_emb": lambda folder: edit_tensors(folder, lambda t: t.pop("backbone.cog_emb")),
    "no place for, such as extra": lambda folder: edit_tensors(folder, lambda t: t.update(extra=torch.ones(1))),
    "no place for": configure(select_layer=5),
    r"cognition is \[8, 56\], expected \[9, 56\]": configure(n_cog_tokens=9),
    "format_version 3": configure(format_version=3),
    "rope_vl_sa": configure(diffusion_model_cfg={"positional_embeddings": "rope_vl_sa"}),
    "type 'octo'": configure(model_type="octo"),
    "Cannot read the config": configure(select_layer="six"),
    "statistics.json is missing": lambda folder: (folder / "statistics.json").unlink(),
    "no q01 and q99 for action 'gripper_close'": lambda folder: edit_json(
        folder / "statistics.json", lambda stats: stats[PLAIN.tag]["action"].pop("gripper_close")
    ),
    "Cannot read .*config.json": lambda folder: (folder / "config.json").write_text("{"),
    "merges.txt": lambda folder: (folder / "vlm/merges.txt").unlink(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_checkpoint_is_refused_by_name(tmp_path, cause):
    folder = copy_of(PLAIN.folder, tmp_path)
    DAMAGE[cause](folder)
    with pytest.raises(deft.DeftError, match=cause):
        PLAIN.load(folder)


def test_nan_weights_give_no_action(tmp_path):
    folder = copy_of(PLAIN.folder, tmp_path)
    edit_tensors(folder, lambda tensors: tensors["backbone.cog_emb"].fill_(torch.nan))
    with pytest.raises(deft.DeftError, match="no action"):
        first_chunk(PLAIN, folder)


def test_one_of_several_robots_must_be_chosen():
    with pytest.raises(deft.DeftError, match="kuka, general_embodiment"):
        deft.load(PLAIN.folder)
    assert FULL.load(robot="kuka").robot.camera_names == ["image"]
