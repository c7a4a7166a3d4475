"""The released `config.json`, `processor_config.json` and the VLM's config, as an `RLDXConfig`."""

from dataclasses import replace

from deft.errors import require, require_choice
from deft.models.rldx.config import (
    ActionConfig,
    MemoryConfig,
    MotionConfig,
    PhysicsConfig,
    PromptConfig,
    RLDXConfig,
)
from deft.nn.decoder import DecoderConfig
from deft.nn.flow import FlowConfig
from deft.nn.hub import Json, expect, qwen_tower, text_decoder
from deft.robot.images import ImageRule

MSAT_FORM = {"positional_embeddings": "rope_sa_only", "temb_type": "input_token", "use_swiglu": True}
MSAT_FORM |= {"pre_norm": "layer_norm", "qk_norm": "rms_norm"}
RENAMED = {"memory_concat": "concat_memory", "physics_allow_missing": "allow_missing_physics"}


def flatten(model: Json) -> Json:
    """RLDX-1.1 nests each module's keys. This gives them their RLDX-1 names."""
    require_choice("format_version", model.get("format_version", 1), (1, 2))
    if model.get("format_version", 1) == 1:
        return model
    flat = {"motion_use_layernorm": True} | model
    for section in ("memory", "motion", "physics", "action_model_lora", "backbone_lora", "image"):
        flat[f"use_{section}"] = model.get(section) is not None
        for key, value in (model.get(section) or {}).items():
            flat[RENAMED.get(f"{section}_{key}", f"{section}_{key}")] = value
    return flat


def chunk_length(modalities: Json) -> int:
    require(
        modalities["state"]["delta_indices"] == [0], "Deft supports only policies that see the present state alone."
    )
    offsets = modalities["action"]["delta_indices"]
    require(offsets == list(range(len(offsets))), f"Deft supports only actions at steps 0, 1, 2..., not {offsets}.")
    return len(offsets)


def qwen_prompt(vocabulary: int, special: dict[str, int]) -> PromptConfig:
    turn, image = ("<|im_start|>", "<|im_end|>"), ("<|vision_start|>", "<|vision_end|>")
    return PromptConfig(vocabulary, (special[turn[0]], special[turn[1]]), (special[image[0]], special[image[1]]))


def read_config(model: Json, processor: Json, vlm: Json, special: Json, modalities: Json) -> RLDXConfig:
    """Absent keys take the official code's defaults, and unknown ones are ignored, as they are there."""
    get, image = model.get, model.get("image") or {}
    decoder, tokens = text_decoder(vlm["text_config"], get("select_layer", 18), "qwen3_vl"), get("n_cog_tokens", 64)
    steps = get("num_inference_timesteps", 4)
    guided_steps = get("rtc_jacobian_steps_only", 3)
    return RLDXConfig(
        qwen_tower(vlm["vision_config"]),
        decoder,
        replace(
            qwen_prompt(vlm["text_config"]["vocab_size"], special),
            formalize=processor.get("formalize_language", True),
            image_first=bool(get("conversation_image_first") or processor.get("conversation_image_first")),
        ),
        ImageRule(
            processor.get("image_max_area") or processor.get("resize_max_area") or image.get("max_area") or 65536,
            processor.get("image_resize_m") or processor.get("resize_align_multiple") or image.get("resize_m") or 32,
            processor.get("random_crop_fraction") or processor.get("crop_fraction") or image.get("crop_fraction"),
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
        motion=_motion(model) if get("use_motion") else None,
        memory=_memory(model, decoder.width, tokens) if get("use_memory") else None,
        physics=_physics(model, processor, modalities) if get("use_physics") else None,
    )


def physics_keys(model: Json, processor: Json) -> list[str]:
    return (processor.get("physics_keys") or model.get("physics_keys") or []) if model.get("use_physics") else []


def _action(model: Json) -> ActionConfig:
    get, msat = model.get, model.get("diffusion_model_cfg") or {}
    expect(msat, **MSAT_FORM, remove_bias=False)
    expect({"post_norm": msat.get("post_norm") or "none"}, post_norm="none")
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
        mask_padding=get("mask_padded_action_dims", False),
    )


def _motion(model: Json) -> MotionConfig:
    expect(model, motion_corr_func="cosine", motion_n_encoders=1, motion_use_layerscale=False)
    expect(model, motion_injection_point="vision_encoder")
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
    expect(own, use_rope=True)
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
