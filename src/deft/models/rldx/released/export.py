"""Writing a model in the released layout, for RLDX-1's own code."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import save_torch_state_dict

from deft.errors import require
from deft.files import write_json
from deft.models.model import Model
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.released.config import MSAT_FORM
from deft.models.rldx.released.robots import DEFAULT_SLOTS, GENERAL, LIMITS, POSES
from deft.models.rldx.released.weights import LM_HEAD, PER_ROBOT, head_layout, released_names
from deft.nn import hub
from deft.nn.decoder import DecoderConfig
from deft.nn.hub import Json
from deft.robot.robot import ActionGroup, Group
from deft.robot.scaling import Scale, Scaling

LANGUAGE_KEY = "annotation.human.task_description"


def has_released_form(config: RLDXConfig) -> bool:
    form = config.tower.form, config.tower.patch, config.compress_layer, config.flow.predicts
    return form == ("qwen", 16, 4, "velocity")


def write_released(folder: Path, model: Model, vlm: str | None, dtype: torch.dtype) -> None:
    """The robot becomes `general_embodiment`. `vlm` is the Hub id of the tokenizer; without one it is written too."""
    config, scaling = model.config, model.scaling
    require(has_released_form(config), "Only a model that began as RLDX-1 or a Qwen3-VL fits the released layout.")
    senses = _senses(scaling.robot.physics)
    ordered = [f"{sense}.{name}" for sense, names in senses.items() for name in sorted(names)]
    require(ordered == list(scaling.physics), f"The released layout would reorder the physics groups as {ordered}.")
    for group in scaling.robot.action:
        require(group.rotation in (None, *POSES.values()), f"The released layout has no {group.rotation} rotations.")
        require(
            not (group.low or group.high or group.max_step), f"The released layout would lose {group.name}'s limits."
        )
    write_json(folder / "config.json", _settings(config, scaling, senses) | {"model_name": vlm or "vlm"})
    processor = _processor(config, scaling) | {"model_name": vlm or "vlm"}
    write_json(folder / "processor_config.json", {"processor_class": "RLDXProcessor", "processor_kwargs": processor})
    write_json(folder / "statistics.json", {GENERAL: _statistics(scaling)})
    write_json(folder / "embodiment_id.json", {GENERAL: 0})
    if not vlm:
        _write_vlm(folder / "vlm", model)
    tensors = {LM_HEAD: torch.zeros_like(model.network.backbone.words, dtype=dtype)}  # part of the layout; never used
    for name, tensor in model.network.state_dict().items():
        names = released_names(name)
        if name.startswith(PER_ROBOT):
            tensor = torch.stack([tensor.t()] * len(DEFAULT_SLOTS))
        elif name.endswith(("motion.extract.weight", "motion.fuse.weight")):
            tensor = tensor[..., None, None, None]
        for theirs, part in zip(names, hub.to_qwen(name, tensor, len(names), *head_layout(config, name)), strict=True):
            kind = dtype if part.is_floating_point() else part.dtype
            tensors[theirs] = part.to(kind, copy=True, memory_format=torch.contiguous_format)
    save_torch_state_dict(tensors, folder, max_shard_size="5GB")


def _senses(groups: tuple[Group, ...]) -> dict[str, dict[str, int]]:
    senses: dict[str, dict[str, int]] = {}
    for group in groups:
        sense, _, name = group.name.partition(".")
        senses.setdefault(sense, {})[name] = group.width
    return senses


def _settings(config: RLDXConfig, scaling: Scaling, senses: dict[str, dict[str, int]]) -> Json:
    action, flow = config.action, config.flow
    settings = {
        "model_type": "RLDX-1",
        "architectures": ["RLDX"],
        "backbone_model_type": "vtc_qwen3_vl",
        "select_layer": config.decoder.depth,
        "n_cog_tokens": config.cognition_tokens,
        "backbone_embedding_dim": config.decoder.width,
        "input_embedding_dim": action.width,
        "hidden_size": action.robot_width,
        "max_state_dim": action.state_width,
        "max_action_dim": action.action_width,
        "max_num_embodiments": len(DEFAULT_SLOTS),
        "add_pos_embed": bool(action.positions),
        "max_seq_len": action.positions or 1024,
        "use_vlln": action.norm_cognition,
        "action_horizon": action.horizon,
        "state_dropout_prob": action.state_dropout,
        "mask_padded_action_dims": action.mask_padding,
        "num_inference_timesteps": flow.steps,
        "noise_beta_alpha": flow.beta[0],
        "noise_beta_beta": flow.beta[1],
        "noise_s": flow.max_time,
        "rtc_training_max_delay": flow.trained_delay,
        "rtc_jacobian_steps_only": flow.guided_steps,
        "use_video": True,
        "video_length": config.frames,
        "video_stride": config.frame_stride,
        "diffusion_model_cfg": MSAT_FORM
        | {"num_attention_heads": action.heads, "attention_head_dim": action.head_width, "dropout": action.dropout}
        | {"depth_multi_stream": action.double_depth, "depth_single_stream": action.single_depth}
        | {"output_dim": action.output_width, "mlp_ratio": action.mlp_ratio, "rope_theta": action.theta},
        LIMITS: {name: pair.tolist() for name, pair in scaling.limits.items()},
    }
    if motion := config.motion:
        settings |= {"use_motion": True, "motion_insert_layer": motion.after_block, "motion_d_hid": motion.width}
        settings |= {"motion_window": [*motion.window, motion.window[1]], "motion_use_layernorm": motion.group_norm}
        settings |= {"motion_ext_chnls": [motion.features], "motion_int_chnls": [motion.features] * 2 + [motion.fused]}
    if memory := config.memory:
        own = memory.decoder
        settings |= {"use_memory": True, "memory_length": memory.length, "memory_n_cog_tokens": memory.tokens}
        settings |= {
            "concat_memory": memory.concat,
            "memory_stride": memory.stride,
            "memory_dropout_prob": memory.dropout,
        }
        settings["memory_cfg"] = _decoder(own) | {"use_causal_attn": memory.causal, "use_rope": True}
    if physics := config.physics:
        offsets = [*config.window.physics, *config.window.physics_future]
        settings |= {
            "use_physics": True,
            "physics_delta_indices": offsets,
            "physics_use_flow_matching": physics.predict,
        }
        settings |= {"physics_loss_weight": physics.loss_weight, "physics_dropout_prob": physics.dropout}
        sizes = {sense: sum(groups.values()) for sense, groups in senses.items()} or {"torque": physics.width}
        settings |= {"physics_keys": list(sizes), "physics_dims": list(sizes.values())}
    return settings


def _decoder(config: DecoderConfig) -> Json:
    heads = {"num_attention_heads": config.heads, "num_key_value_heads": config.kv_heads, "rms_norm_eps": config.eps}
    return heads | {
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.depth,
    }


def modality_configs(scaling: Scaling, frames: Sequence[int], horizon: int, physics: Sequence[int]) -> Json:
    """A robot as RLDX-1's code describes it, with these offsets."""

    def modality(offsets: Iterable[int], keys: Iterable[str]) -> Json:
        unset = dict.fromkeys(("sin_cos_embedding_keys", "mean_std_embedding_keys", "action_configs"))
        return {"delta_indices": list(offsets), "modality_keys": list(keys)} | unset

    robot = scaling.robot
    return {
        "video": modality(frames, robot.camera_names),
        "state": modality([0], scaling.state),
        "action": modality(range(horizon), scaling.action) | {"action_configs": list(map(_meaning, robot.action))},
        "language": modality([0], [LANGUAGE_KEY]),
    } | {sense: modality(physics, groups) for sense, groups in _senses(robot.physics).items()}


def _processor(config: RLDXConfig, scaling: Scaling) -> Json:
    window = config.window
    frames = [moment + frame for moment in window.memory for frame in window.frames]
    modalities = modality_configs(scaling, frames, window.horizon, window.physics + window.physics_future)
    return {
        "modality_configs": {GENERAL: modalities},
        "model_type": "vtc_qwen3_vl",
        "image_max_area": config.images.max_area,
        "image_resize_m": config.images.multiple,
        "random_crop_fraction": config.images.crop_fraction,
        "formalize_language": config.prompt.formalize,
        "conversation_image_first": config.prompt.image_first,
        "max_state_dim": config.action.state_width,
        "max_action_dim": config.action.action_width,
        "max_action_horizon": config.action.horizon,
        "use_percentiles": False,
        "clip_outliers": True,
        "use_relative_action": True,
        "memory_length": len(window.memory),
        "allow_missing_physics": bool(config.physics and config.physics.optional),
    }


def _meaning(group: ActionGroup) -> Json:
    forms = {ours: theirs for theirs, ours in POSES.items()}
    return {
        "rep": "DELTA" if group.delta else "RELATIVE" if group.relative_to else "ABSOLUTE",
        "type": "EEF" if group.rotation else "NON_EEF",
        "format": forms.get(group.rotation, "DEFAULT"),
        "state_key": group.relative_to,
    }


def _statistics(scaling: Scaling) -> Json:
    def entry(scale: Scale) -> Json:
        is_plain = scale.clip_encoded and scale.clip_decoded and (scale.low == -1).all() and (scale.high == 1).all()
        require(is_plain and not scaling.angles, "Only statistics that Deft fitted for such a model can be exported.")
        low, high = (scale.center - scale.spread).tolist(), (scale.center + scale.spread).tolist()
        return {
            "min": low,
            "q01": low,
            "max": high,
            "q99": high,
            "mean": scale.center.tolist(),
            "std": scale.spread.tolist(),
        }

    sections: Json = {"state": {name: entry(scale) for name, scale in scaling.state.items()}}
    sections |= {"action": {}, "relative_action": {}}
    for group in scaling.robot.action:
        scale = scaling.action[group.name]
        if group.relative_to:
            sections["relative_action"][group.name] = entry(scale)
            ones = np.ones(group.width)
            scale = Scale.between(*scaling.limits.get(group.name, (-ones, ones)))  # read only for its width
        sections["action"][group.name] = entry(scale)
    for name, scale in scaling.physics.items():
        sense, _, own = name.partition(".")
        sections.setdefault(sense, {})[own] = entry(scale)
    return sections


def _write_vlm(folder: Path, model: Model) -> None:
    tower, decoder, prompt = model.config.tower, model.config.decoder, model.config.prompt
    folder.mkdir()
    model.tokenizer.model.save(str(folder))
    names = "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"
    write_json(folder / "added_tokens.json", dict(zip(names, prompt.turn_markers + prompt.image_markers, strict=True)))
    write_json(folder / "preprocessor_config.json", {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": decoder.sections}
    text = _decoder(decoder) | {"vocab_size": prompt.vocabulary, "head_dim": decoder.head_width}
    vision = {"hidden_size": tower.width, "depth": tower.depth, "num_heads": tower.heads, "patch_size": tower.patch}
    vision |= {"intermediate_size": tower.mlp_width, "num_position_embeddings": tower.position_grid**2}
    write_json(
        folder / "config.json",
        {
            "model_type": "qwen3_vl",
            "text_config": text | {"rope_theta": decoder.theta, "rope_scaling": rope},
            "vision_config": vision | {"deepstack_visual_indexes": tower.taps, "out_hidden_size": decoder.width},
        },
    )
