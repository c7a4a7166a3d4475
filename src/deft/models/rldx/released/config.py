"""The released `config.json`, `processor_config.json` and the VLM's config, as an `RLDXConfig`."""

import math
from typing import Any

from deft.errors import require
from deft.models.rldx.config import (
    ActionConfig,
    FlowConfig,
    MemoryConfig,
    MotionConfig,
    PhysicsConfig,
    PromptConfig,
    RLDXConfig,
)
from deft.nn.decoder import DecoderConfig
from deft.nn.tower import TowerConfig
from deft.robot.images import ImageRule

Json = dict[str, Any]


def read_config(model: Json, processor: Json, vlm: Json, added_tokens: Json, tag: str) -> RLDXConfig:
    """Absent keys take the official code's defaults, and unknown ones are ignored, as they are there."""
    _expect(model, format_version=1, mask_padded_action_dims=False)
    get, modalities = model.get, processor["modality_configs"][tag]
    require(
        modalities["state"]["delta_indices"] == [0], "Deft supports only policies that see the present state alone."
    )
    offsets = modalities["action"]["delta_indices"]
    require(offsets == list(range(len(offsets))), f"Deft supports only actions at steps 0, 1, 2..., not {offsets}.")
    decoder, tokens = _decoder(vlm["text_config"], get("select_layer", 18)), get("n_cog_tokens", 64)
    steps = get("num_inference_timesteps", 4)
    guided_steps = get("rtc_jacobian_steps_only", 3)
    return RLDXConfig(
        _tower(vlm["vision_config"]),
        decoder,
        PromptConfig(
            vlm["text_config"]["vocab_size"],
            (added_tokens["<|im_start|>"], added_tokens["<|im_end|>"]),
            (added_tokens["<|vision_start|>"], added_tokens["<|vision_end|>"]),
            processor.get("formalize_language", True),
            bool(get("conversation_image_first") or processor.get("conversation_image_first")),
        ),
        ImageRule(
            processor.get("image_max_area") or processor.get("resize_max_area") or 65536,
            processor.get("image_resize_m") or processor.get("resize_align_multiple") or 32,
            processor.get("random_crop_fraction") or processor.get("crop_fraction"),
        ),
        _action(model),
        FlowConfig(
            steps,
            (get("noise_beta_alpha", 1.5), get("noise_beta_beta", 1.0)),
            get("noise_s", 0.999),
            get("rtc_training_max_delay", 0),
            steps if guided_steps is None else guided_steps,
        ),
        tokens,
        get("video_length", 4),
        get("video_stride", 2),
        chunk_length=len(offsets),
        motion=_motion(model) if get("use_motion") else None,
        memory=_memory(model, decoder.width, tokens) if get("use_memory") else None,
        physics=_physics(model, processor, modalities) if get("use_physics") else None,
    )


def physics_keys(model: Json, processor: Json) -> list[str]:
    return (processor.get("physics_keys") or model.get("physics_keys") or []) if model.get("use_physics") else []


def _expect(content: Json, **only: object) -> None:
    for key, value in only.items():
        found = content.get(key, value)
        require(found == value, f"The checkpoint sets {key} to {found!r}. Deft supports only {value!r}.")


def _tower(vision: Json) -> TowerConfig:
    _expect(vision, spatial_merge_size=2, temporal_patch_size=2, hidden_act="gelu_pytorch_tanh")
    sizes = (vision[key] for key in ("hidden_size", "depth", "num_heads", "intermediate_size", "patch_size"))
    width, depth, heads, mlp_width, patch = sizes
    grid, taps = math.isqrt(vision["num_position_embeddings"]), tuple(vision["deepstack_visual_indexes"])
    return TowerConfig(width, depth, heads, mlp_width, patch, grid, taps)


def _decoder(text: Json, depth: int) -> DecoderConfig:
    rope = {"rope_theta": text.get("rope_theta")} | (text.get("rope_parameters") or text["rope_scaling"])
    _expect(text | rope, hidden_act="silu", attention_bias=False, rope_type="default", mrope_interleaved=True)
    return DecoderConfig(
        text["hidden_size"],
        depth,
        text["num_attention_heads"],
        text["num_key_value_heads"],
        text["head_dim"],
        text["intermediate_size"],
        float(rope["rope_theta"]),
        text["rms_norm_eps"],
        sections=tuple(rope["mrope_section"]),
    )


def _action(model: Json) -> ActionConfig:
    get, msat = model.get, model.get("diffusion_model_cfg") or {}
    _expect(msat, positional_embeddings="rope_sa_only", temb_type="input_token", use_swiglu=True, remove_bias=False)
    _expect(msat, pre_norm="layer_norm", qk_norm="rms_norm")
    _expect({"post_norm": msat.get("post_norm") or "none"}, post_norm="none")
    return ActionConfig(
        heads=msat.get("num_attention_heads", 24),
        head_width=msat.get("attention_head_dim", 64),
        double_depth=msat.get("depth_multi_stream", 4),
        single_depth=msat.get("depth_single_stream", 8),
        mlp_ratio=msat.get("mlp_ratio", 4.0),
        output_width=msat.get("output_dim", 1024),
        robot_width=get("hidden_size", 1024),
        state_width=get("max_state_dim", 64),
        action_width=get("max_action_dim", 64),
        horizon=get("action_horizon", 16),
        positions=get("max_seq_len", 1024) if get("add_pos_embed", True) else 0,
        theta=msat.get("rope_theta", 10_000.0),
        norm_cognition=get("use_vlln", False),
        dropout=msat.get("dropout", 0.2),
        state_dropout=get("state_dropout_prob", 0.0),
    )


def _motion(model: Json) -> MotionConfig:
    _expect(model, motion_corr_func="cosine", motion_n_encoders=1, motion_use_layerscale=False)
    _expect(model, motion_injection_point="vision_encoder")
    get = model.get
    (span, rows, columns), features = get("motion_window", (5, 9, 9)), get("motion_ext_chnls", [256])
    require(
        rows == columns and len(features) == 1, "Deft supports only a square motion_window and one extraction layer."
    )
    return MotionConfig(
        get("motion_insert_layer", 9),
        get("motion_d_hid", 512),
        (span, rows),
        features[0],
        get("motion_int_chnls", [512])[-1],
        get("motion_use_layernorm", False),
    )


def _memory(model: Json, width: int, cognition_tokens: int) -> MemoryConfig:
    get, own = model.get, model.get("memory_cfg") or {}
    _expect(own, use_rope=True)
    heads = own.get("num_attention_heads", 16)
    decoder = DecoderConfig(
        width,
        own.get("num_hidden_layers", 2),
        heads,
        own.get("num_key_value_heads", 16),
        width // heads,
        own.get("intermediate_size", 16384) if own.get("hidden_size", 4096) == width else 4 * width,
        eps=own.get("rms_norm_eps", 1e-5),
        qk_norm=False,
    )
    return MemoryConfig(
        decoder,
        get("memory_n_cog_tokens") or cognition_tokens,
        get("memory_length", 4),
        get("memory_stride", 16),
        get("concat_memory", False),
        own.get("use_causal_attn", True),
        get("memory_dropout_prob", 0.0),
    )


def _physics(model: Json, processor: Json, modalities: Json) -> PhysicsConfig:
    get = model.get
    offsets = get("physics_delta_indices") or modalities[physics_keys(model, processor)[0]]["delta_indices"]
    history, future = tuple(i for i in offsets if i <= 0), [i for i in offsets if i > 0]
    predict = bool(future) and get("physics_use_flow_matching", True)
    require(history, "Deft supports only a physics stream that sees the present or the past.")
    require(
        not predict or future == list(range(1, get("action_horizon", 16) + 1)),
        f"The future physics_delta_indices should count from 1 to the action horizon, not {future}.",
    )
    return PhysicsConfig(
        sum(processor.get("physics_dims") or model["physics_dims"]),
        history,
        predict,
        bool(processor.get("allow_missing_physics", get("allow_missing_physics"))),
        get("physics_loss_weight", 0.1),
        get("physics_dropout_prob", 0.0),
    )
