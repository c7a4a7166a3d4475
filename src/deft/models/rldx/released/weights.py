"""Which released tensors each of ours is made of."""

from deft.models.rldx.config import RLDXConfig
from deft.nn.hub import DECODER, LAYER, QWEN_TOWER, Table, leaves, translate

VISION, TEXT = "backbone.qwen_model.model.visual.", "backbone.qwen_model.model.language_model."
LM_HEAD = "backbone.qwen_model.lm_head.weight"
PER_ROBOT = "action.robots."  # stored as [slots, in, out] and [slots, out]


def _mlp(ours: str, up: str, down: str) -> Table:
    return [(ours + r"\.up", up, []), (ours + r"\.down", down, [])]


def _encoder(ours: str, theirs: str) -> Table:
    return [(ours + r"\.embed", theirs + ".W1", []), *_mlp(ours + r"\.mlp", theirs + ".W2", theirs + ".W3")]


def _serial(i: int, s: str) -> Table:
    names = leaves(qkv=f"{s}_qkv", out=f"{s}_proj", q_norm=f"q_norm_{s}.weight", k_norm=f"k_norm_{s}.weight")
    return [(rf"streams\.{i}\.", "", names + _mlp("mlp", f"{s}_mlp.w12", f"{s}_mlp.w3"))]


def _parallel(i: int, s: str) -> Table:
    norms = leaves(q_norm=f"{s}q_norm.weight", k_norm=f"{s}k_norm.weight")
    return [(rf"streams\.{i}\.", "", norms + leaves(up=f"{s}linear1", narrow=f"{s}mlp_proj", out=f"{s}linear2"))]


MOTION = leaves(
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
    *leaves(blank="physics.physics_mask_token"),
    *leaves(readout__modulate="model.proj_out_physics_1", readout__out="model.proj_out_physics_2"),
]
ACTION: Table = [
    (r"robots\.\d+\.", "", ROBOT),
    (r"physics\.", "", PHYSICS),
    (r"double_blocks\.(\d+)\.", r"model.double_blocks.\1.", _serial(0, "vl") + _serial(1, "sa") + _serial(2, "p")),
    (r"single_blocks\.(\d+)\.", r"model.single_blocks.\1.", _parallel(0, "") + _parallel(1, "p_")),
    (r"(?=time)", "model.timestep_encoder.timestep_embedder.", _mlp("time", "linear_1", "linear_2")),
    *leaves(norm_cognition="vlln", blank_state="mask_token", positions="position_embedding.weight"),
    *leaves(join="model.vl_proj_to_sa", readout__modulate="model.proj_out_1", readout__out="model.proj_out_2"),
]
NAMES: Table = [
    *leaves(backbone__words=TEXT + "embed_tokens.weight", backbone__cognition="backbone.cog_emb"),
    *leaves(backbone__motion__out=VISION + "motion_block.out_proj"),
    (r"backbone\.tower\.", VISION, QWEN_TOWER),
    (r"backbone\.motion\.", VISION + "motion_block.stss_encoders.0.", MOTION),
    (r"backbone\.decoder\.", TEXT, [(r"layers\.(\d+)\.", r"layers.\1.layer.", LAYER)]),
    (r"memory\.decoder\.", "memory.", DECODER),
    (r"action\.", "action_model.", ACTION),
]


def released_names(name: str) -> list[str]:
    names = translate(name, NAMES)
    return [names[0].replace(".weight", ".W").replace(".bias", ".b")] if name.startswith(PER_ROBOT) else names


def head_layout(config: RLDXConfig, name: str) -> tuple[int | None, int | None]:
    """For a tensor of an attention that rotates halves: its head width, and its rows of queries."""
    if ".tower." in name:
        return config.tower.width // config.tower.heads, config.tower.width
    decoder = config.memory.decoder if config.memory and name.startswith("memory.") else config.decoder
    return (decoder.head_width, decoder.heads * decoder.head_width) if ".decoder." in name else (None, None)
