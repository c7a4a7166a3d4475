"""Each of our tensors, made from the released ones."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deft.errors import require
from deft.models.rldx.config import RLDXConfig
from deft.nn.weights import TensorFiles

VISION, TEXT = "backbone.qwen_model.model.visual.", "backbone.qwen_model.model.language_model."
MOTION, ACTION, MSAT = VISION + "motion_block.stss_encoders.0.", "action_model.", "action_model.model."
UNUSED = r"lm_head\.weight$|rope_embedder\.freqs_cis"
UNUSED_WITHOUT_PREDICTION = r"|physics_fut_encoder|physics_decoder|proj_out_physics"

# A name is translated one piece at a time from the left: a pattern, what it becomes, and the table for the rest.
# Braces list the tensors that are packed into one of ours.
Table = list[tuple[str, str, "Table"]]


def _leaves(**names: str) -> Table:
    return [(ours.replace("__", r"\.") + r"\b", theirs, []) for ours, theirs in names.items()]


def _mlp(ours: str, up: str, down: str) -> Table:
    return [(ours + r"\.up", up, []), (ours + r"\.down", down, [])]


def _encoder(ours: str, theirs: str) -> Table:
    return [(ours + r"\.embed", theirs + ".W1", []), *_mlp(ours + r"\.mlp", theirs + ".W2", theirs + ".W3")]


def _serial(i: int, s: str) -> Table:
    names = _leaves(qkv=f"{s}_qkv", out=f"{s}_proj", q_norm=f"q_norm_{s}.weight", k_norm=f"k_norm_{s}.weight")
    return [(rf"streams\.{i}\.", "", names + _mlp("mlp", f"{s}_mlp.w12", f"{s}_mlp.w3"))]


def _parallel(i: int, s: str) -> Table:
    norms = _leaves(q_norm=f"{s}q_norm.weight", k_norm=f"{s}k_norm.weight")
    return [(rf"streams\.{i}\.", "", norms + _leaves(up=f"{s}linear1", narrow=f"{s}mlp_proj", out=f"{s}linear2"))]


MERGER = _mlp("mlp", "linear_fc1", "linear_fc2")
TOWER: Table = [
    *_leaves(patches="patch_embed.proj", positions="pos_embed.weight"),
    (r"blocks\.(\d+)\.", r"blocks.\1.", [*_leaves(qkv="attn.qkv", out="attn.proj"), (r"(?=mlp)", "mlp.", MERGER)]),
    (r"taps\.(\d+)\.", r"deepstack_merger_list.\1.", MERGER),
    (r"merger\.", "merger.", MERGER),
]
LAYER = _mlp("mlp", "mlp.{gate,up}_proj", "mlp.down_proj") + _leaves(
    norm1="input_layernorm",
    norm2="post_attention_layernorm",
    qkv="self_attn.{q,k,v}_proj",
    out="self_attn.o_proj",
    q_norm="self_attn.q_norm.weight",
    k_norm="self_attn.k_norm.weight",
)
MOTION_NAMES = _leaves(
    norm="ln_pre",
    project="in_proj",
    extract="stss_extraction.conv0.0",
    extract_norm="stss_extraction.conv0.1",
    fuse="stss_integration.fuse.1",
    mix="out_proj",
)
ROBOT = [
    *_mlp("state", "state_encoder.layer1", "state_encoder.layer2"),
    *_encoder("action", "action_encoder"),
    *_mlp("velocity", "action_decoder.layer1", "action_decoder.layer2"),
]
PHYSICS = [
    *_encoder("history", "physics.physics_cond_encoder"),
    *_encoder("future", "physics.physics_fut_encoder"),
    *_mlp("velocity", "physics.physics_decoder.net.0", "physics.physics_decoder.net.2"),
    *_leaves(blank="physics.physics_mask_token"),
    *_leaves(readout__modulate="model.proj_out_physics_1", readout__out="model.proj_out_physics_2"),
]
ACTION_NAMES: Table = [
    (r"robot\.", "", ROBOT),
    (r"physics\.", "", PHYSICS),
    (r"double_blocks\.(\d+)\.", r"model.double_blocks.\1.", _serial(0, "vl") + _serial(1, "sa") + _serial(2, "p")),
    (r"single_blocks\.(\d+)\.", r"model.single_blocks.\1.", _parallel(0, "") + _parallel(1, "p_")),
    (r"(?=time)", "model.timestep_encoder.timestep_embedder.", _mlp("time", "linear_1", "linear_2")),
    *_leaves(norm_cognition="vlln", blank_state="mask_token", positions="position_embedding.weight"),
    *_leaves(join="model.vl_proj_to_sa", readout__modulate="model.proj_out_1", readout__out="model.proj_out_2"),
]
NAMES: Table = [
    *_leaves(backbone__words=TEXT + "embed_tokens.weight", backbone__cognition="backbone.cog_emb"),
    *_leaves(backbone__motion__out=VISION + "motion_block.out_proj"),
    (r"backbone\.tower\.", VISION, TOWER),
    (r"backbone\.motion\.", MOTION, MOTION_NAMES),
    (r"backbone\.decoder\.", TEXT, [(r"layers\.(\d+)\.", r"layers.\1.layer.", LAYER)]),
    (r"memory\.decoder\.", "memory.", [(r"layers\.(\d+)\.", r"layers.\1.", LAYER)]),
    (r"action\.", ACTION, ACTION_NAMES),
]


def released_names(name: str) -> list[str]:
    """The released tensors that our tensor `name` is made of."""
    theirs = _translate(name, NAMES)
    if name.startswith("action.robot."):
        return [theirs.replace(".weight", ".W").replace(".bias", ".b")]
    before, *packed = re.split("[{}]", theirs)
    return [before + part + packed[1] for part in packed[0].split(",")] if packed else [theirs]


def _translate(name: str, table: Table) -> str:
    for pattern, replacement, rest in table:
        if match := re.match(pattern, name):
            return match.expand(replacement) + _translate(name[match.end() :], rest)
    return name


@dataclass
class ReleasedWeights:
    files: TensorFiles
    config: RLDXConfig
    settings: dict[str, Any]
    """The released `config.json`."""
    slot: int

    def read(self, name: str) -> Tensor:
        sources = released_names(name)
        if name.startswith("action.robot."):
            return self.files.read(sources[0], row=self.slot).t()
        parts = [self._merged(source) for source in sources]
        if name == "backbone.tower.patches.weight":  # an image is fed as two equal moments, so their kernels add
            return parts[0].float().sum(2).permute(0, 2, 3, 1).flatten(1)
        if re.match(r"backbone\.tower\..*\.qkv\.", name):
            parts = list(parts[0].chunk(3))
        if re.match(r"(backbone|memory)\..*\.(qkv\.|[qk]_norm)", name):
            parts[:2] = (_pair_neighbours(part, self._head_width(name)) for part in parts[:2])
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        return tensor.flatten(1) if tensor.ndim == 5 else tensor  # the motion module's 1x1x1 convolutions

    def _head_width(self, name: str) -> int:
        if name.startswith("memory.") and self.config.memory:
            return self.config.memory.decoder.head_width
        tower = self.config.tower
        return tower.width // tower.heads if ".tower." in name else self.config.decoder.head_width

    def _merged(self, name: str) -> Tensor:
        """A tensor under any of its spellings, with its LoRA adapter added."""
        layer, _, kind = name.rpartition(".")
        if f"{layer}.base_layer.{kind}" not in self.files:
            older = name.replace(".physics.physics_", ".physics_")
            spellings = name, older, *(n.replace("physics_cond_encoder", "physics_encoder") for n in (name, older))
            return self.files.read(next((n for n in spellings if n in self.files), name))
        base = self.files.read(f"{layer}.base_layer.{kind}")
        if kind != "weight":
            return base
        key = f"{name.partition('.')[0]}_lora_alpha"
        require(key in self.settings, f"The checkpoint has LoRA weights, but its config.json does not give {key}.")
        a, b = (self.files.read(f"{layer}.lora_{side}.default.weight").float() for side in "AB")
        return base + self.settings[key] / len(a) * (b @ a)


def _pair_neighbours(rows: Tensor, head_width: int) -> Tensor:
    """Qwen rotates channel i with i + d/2. Reordering queries and keys alike leaves their products as they were."""
    return rows.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)
