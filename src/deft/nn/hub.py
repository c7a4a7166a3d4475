"""Vision-language models as Hugging Face stores them: their configs, and each of our tensors made from theirs."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deft.errors import require
from deft.nn.decoder import DecoderConfig
from deft.nn.tower import TowerConfig
from deft.nn.vlm import Template, VLMConfig
from deft.nn.weights import TensorFiles

Json = dict[str, Any]
# A name is translated one piece at a time from the left: a pattern, what it becomes, and the table for the rest.
# Braces list the tensors that are packed into one of ours.
Table = list[tuple[str, str, "Table"]]


def leaves(**names: str) -> Table:
    """A double underscore in our name stands for a dot."""
    return [(ours.replace("__", r"\.") + r"\b", theirs, []) for ours, theirs in names.items()]


MERGER = leaves(mlp__up="linear_fc1", mlp__down="linear_fc2")
QWEN_BLOCK = leaves(qkv="attn.qkv", out="attn.proj", mlp__up="mlp.linear_fc1", mlp__down="mlp.linear_fc2")
QWEN_TOWER: Table = [
    *leaves(patches="patch_embed.proj", positions="pos_embed.weight"),
    (r"blocks\.(\d+)\.", r"blocks.\1.", QWEN_BLOCK),
    (r"taps\.(\d+)\.", r"deepstack_merger_list.\1.", MERGER),
    (r"merger\.", "merger.", MERGER),
]
SIGLIP_BLOCK = leaves(qkv="self_attn.{q,k,v}_proj", out="self_attn.out_proj", mlp__up="mlp.fc1", mlp__down="mlp.fc2")
SIGLIP: Table = [
    *leaves(patches="embeddings.patch_embedding", positions="embeddings.position_embedding.weight"),
    *leaves(merger__norm="post_layernorm"),
    (r"blocks\.(\d+)\.", r"encoder.layers.\1.", [*SIGLIP_BLOCK, ("norm", "layer_norm", [])]),
]
SMOL_TOWER: Table = [*leaves(merger__mlp="connector.modality_projection.proj"), ("", "vision_model.", SIGLIP)]
LAYER = leaves(
    norm1="input_layernorm",
    norm2="post_attention_layernorm",
    qkv="self_attn.{q,k,v}_proj",
    out="self_attn.o_proj",
    q_norm="self_attn.q_norm.weight",
    k_norm="self_attn.k_norm.weight",
    mlp__up="mlp.{gate,up}_proj",
    mlp__down="mlp.down_proj",
)
DECODER: Table = [(r"layers\.(\d+)\.", r"layers.\1.", LAYER)]


def paligemma_tower(files: TensorFiles) -> Table:
    return [*leaves(merger__mlp="multi_modal_projector.linear"), ("", f"vision_tower.{siglip_prefix(files)}", SIGLIP)]


def siglip_prefix(files: TensorFiles) -> str:
    """Later versions of `transformers` save SigLIP without it."""
    return "vision_model." * any("vision_model." in name for name in files)


def backbone(tower: str, table: Table, text: str, head: str) -> Table:
    """For a model that keeps its tower, its text model and its output table under these names."""
    tables = leaves(backbone__words=text + "embed_tokens.weight", backbone__head=head)
    return [*tables, (r"backbone\.tower\.", tower, table), (r"backbone\.decoder\.", text, DECODER)]


def read_backbone(files: TensorFiles, name: str, table: Table, config: VLMConfig) -> Tensor:
    tower, parts = config.tower, [files.read(part) for part in translate(name, table)]
    if ".tower" in name:
        return to_ours(name, parts, tower.width // tower.heads * (tower.form == "qwen"))
    is_gemma_norm = config.decoder.activation == "geglu" and re.search(r"norm\d?\.weight$", name)
    return 1 + parts[0].float() if is_gemma_norm else to_ours(name, parts, config.decoder.head_width)


def translate(name: str, table: Table) -> list[str]:
    """Their tensors that our tensor `name` is made of."""
    for pattern, replacement, rest in table:
        if match := re.match(pattern, name):
            before, *packed = re.split("[{}]", match.expand(replacement))
            heads = [before + part + packed[1] for part in packed[0].split(",")] if packed else [before]
            return [head + tail for head in heads for tail in translate(name[match.end() :], rest)]
    return [name]


def to_ours(name: str, parts: Sequence[Tensor], head_width: int | None) -> Tensor:
    """`head_width` is given where their attention rotates channel i with i + d/2.

    Ours rotates neighbours. Reordering queries and keys alike leaves their products as they were.
    """
    if name.endswith("patches.weight"):  # Qwen feeds an image as two equal moments, so their kernels add
        kernel = parts[0].float().sum(2) if parts[0].ndim == 5 else parts[0]
        return kernel.permute(0, 2, 3, 1).flatten(1)
    if head_width and re.search(r"\.(qkv\.|[qk]_norm)", name):
        parts = list(parts[0].chunk(3) if ".qkv." in name and len(parts) == 1 else parts)
        parts[:2] = (_regroup(part, 2, head_width // 2) for part in parts[:2])
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


def to_qwen(name: str, tensor: Tensor, count: int, head_width: int | None, q_rows: int | None) -> list[Tensor]:
    """The inverse of `to_ours`, into `count` tensors. `q_rows` is how many rows are queries, if not a third."""
    if name.endswith("patches.weight"):
        side = math.isqrt(tensor.shape[1] // 3)
        return [(tensor.view(-1, 1, side, side, 3) / 2).expand(-1, 2, -1, -1, -1).permute(0, 4, 1, 2, 3)]
    parts = list(tensor.chunk(count)) if count > 1 else [tensor]
    if head_width and ".qkv." in name:
        q = q_rows or len(tensor) // 3
        parts = list(tensor.split([q, (len(tensor) - q) // 2, (len(tensor) - q) // 2]))
    if head_width and re.search(r"\.(qkv\.|[qk]_norm)", name):
        parts[:2] = (_regroup(part, head_width // 2, 2) for part in parts[:2])
    return parts if len(parts) == count else [torch.cat(parts)]


def _regroup(rows: Tensor, outer: int, inner: int) -> Tensor:
    return rows.unflatten(0, (-1, outer, inner)).transpose(1, 2).flatten(0, 2)


def expect(content: Json, **only: object) -> None:
    for key, value in only.items():
        found = content.get(key, value)
        require(found == value, f"The checkpoint sets {key} to {found!r}. Deft supports only {value!r}.")


def qwen_tower(vision: Json) -> TowerConfig:
    expect(vision, spatial_merge_size=2, temporal_patch_size=2, hidden_act="gelu_pytorch_tanh")
    sizes = (vision[key] for key in ("hidden_size", "depth", "num_heads", "intermediate_size", "patch_size"))
    width, depth, heads, mlp_width, patch = sizes
    grid, taps = math.isqrt(vision["num_position_embeddings"]), tuple(vision["deepstack_visual_indexes"])
    return TowerConfig(width, depth, heads, mlp_width, patch, grid, taps)


def siglip_tower(vision: Json, merge: int, form: Any = "siglip") -> TowerConfig:
    """Absent keys have the defaults of `transformers` for SmolVLM."""
    expect(vision, hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6)
    get, patch = vision.get, vision.get("patch_size", 32)
    sizes = get("hidden_size", 1152), get("num_hidden_layers", 12), get("num_attention_heads", 16)
    return TowerConfig(*sizes, get("intermediate_size", 3072), patch, get("image_size", 224) // patch, (), merge, form)


def text_decoder(text: Json, depth: int, kind: str) -> DecoderConfig:
    """The first `depth` layers of the text model of a `qwen3_vl`, of a `paligemma`, or else of a Llama."""
    is_qwen, is_gemma = kind == "qwen3_vl", kind == "paligemma"
    rope: Json = {"rope_theta": text.get("rope_theta", 10_000)} | (
        text.get("rope_parameters") or text.get("rope_scaling") or {}
    )
    expect(text | rope, attention_bias=False, rope_type="default", mrope_interleaved=True)
    expect(text, **{"model_type": "gemma"} if is_gemma else {"hidden_act": "silu"})
    width, heads = text["hidden_size"], text.get("num_attention_heads", 32)
    return DecoderConfig(
        width,
        depth,
        heads,
        text.get("num_key_value_heads") or heads,
        text.get("head_dim") or (256 if is_gemma else width // heads),
        text["intermediate_size"],
        float(rope["rope_theta"]),
        text.get("rms_norm_eps", 1e-6),
        is_qwen,
        tuple(rope["mrope_section"]) if is_qwen else (0, 0, 0),
        "geglu" if is_gemma else "swiglu",
    )


def paligemma(tower: TowerConfig, decoder: DecoderConfig, vocabulary: int, template: Template) -> VLMConfig:
    return VLMConfig(tower, decoder, vocabulary, template, causal=False, word_gain=math.sqrt(decoder.width))


def require_unit_pixels(preprocessor: Json, source: object) -> None:
    require(
        preprocessor["image_mean"] == preprocessor["image_std"] == [0.5] * 3,
        f"{source} does not scale pixels to -1..1.",
    )
