"""A released pi's robot and statistics: from LeRobot's processor files, or from openpi's `norm_stats.json`."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from deft.errors import require, require_choice
from deft.files import read_json, reading
from deft.models.described import Description, libero, split_scaling, unclipped
from deft.nn.hub import Json
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.robot.scaling import Scale, Scaling

RANGES = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
STATE, ACTION = "observation.state", "action"
KNOWN_STEPS = (
    *("rename_observations_processor", "to_batch_processor", "device_processor", "tokenizer_processor"),
    *("normalizer_processor", "unnormalizer_processor", "relative_actions_processor", "absolute_actions_processor"),
    *("pi0_new_line_processor", "action_tokenizer_processor"),
    *("pi05_prepare_state_tokenizer_processor_step", "pi0_fast_prepare_state_tokenizer_processor_step"),
)


def lerobot(folder: Path, settings: Json) -> Scaling | None:
    """None for a base model, which has no statistics."""
    paths = [folder / f"policy_{kind}processor.json" for kind in ("pre", "post")]
    if not any(map(Path.exists, paths)):
        return None
    steps = {step.get("registry_name") or step["class"]: step for path in paths for step in read_json(path)["steps"]}
    for name in steps:
        require_choice(f"processor step in {folder}:", name, KNOWN_STEPS)
    inward, outward = steps["normalizer_processor"], steps["unnormalizer_processor"]
    if not inward.get("state_file") and not outward.get("state_file"):
        return None
    seen = _stored(folder, inward)
    state, action = (
        _step_scale(inward, seen, STATE, "STATE"),
        _step_scale(outward, _stored(folder, outward), ACTION, "ACTION"),
    )
    renamed = steps.get("rename_observations_processor", {}).get("config", {}).get("rename_map", {})
    relative = steps.get("relative_actions_processor", {}).get("config", {})
    groups = _groups(len(state.center), len(action.center), relative)
    return split_scaling(Robot("lerobot", _cameras(settings, renamed, seen), *groups), state, action)


def openpi_robots(folder: Path, settings: Json, is_pi05: bool) -> dict[str, Description]:
    """Those of openpi's own LIBERO and DROID checkpoints. Only a converted checkpoint says what its horizon is."""
    names, horizon = list(_assets(folder)), settings.get("action_horizon")
    if horizon and names == ["physical-intelligence/libero"]:
        return {"libero": libero(horizon, state_in_prompt=False, relative=() if is_pi05 else ("eef_pos", "eef_rot"))}
    if horizon and names == ["droid"]:
        parts = {"joint_position": 7, "gripper_position": 1}
        action = {"joint_velocity": 7, "gripper_position": 1}
        return {"droid": Description(("exterior_image_1_left", "wrist_image_left"), parts, action, horizon)}
    return {}


def openpi(folder: Path, name: str, description: Description, is_pi05: bool) -> Scaling:
    assets = _assets(folder)
    require(assets, f"{folder} has no assets/<name>/norm_stats.json, so there are no statistics to act with.")
    chosen = description.statistics or next(iter(assets))
    require(description.statistics or len(assets) == 1, f"Set statistics to one of {list(assets)} for {name!r}.")
    require_choice("set of statistics", chosen, assets)
    with reading(assets[chosen]):
        found, mode = read_json(assets[chosen])["norm_stats"], "QUANTILES" if is_pi05 else "MEAN_STD"
        state, action = (_scale(found[key], mode, 1e-6, 1e-6) for key in ("state", "actions"))
    return split_scaling(description.robot(name), state, action)


def _assets(folder: Path) -> dict[str, Path]:
    found = sorted(folder.glob("assets/**/norm_stats.json"))
    return {path.parent.relative_to(folder / "assets").as_posix(): path for path in found}


def _stored(folder: Path, step: Json) -> dict[str, np.ndarray]:
    with reading(path := folder / Path(step["state_file"]).name, SafetensorError):
        return load_file(path)


def _step_scale(step: Json, stored: Mapping[str, np.ndarray], key: str, kind: str) -> Scale:
    found = {name.rpartition(".")[2]: x for name, x in stored.items() if name.rpartition(".")[0] == key}
    require(
        found,
        f"{step['state_file']} has no statistics of {key}, only of {sorted({n.rpartition('.')[0] for n in stored})}.",
    )
    mode, eps = step["config"]["norm_map"].get(kind, "IDENTITY"), step["config"].get("eps", 1e-8)
    require_choice("normalisation", mode, ["IDENTITY", "MEAN_STD", *RANGES])
    return _scale(found, mode, 0, eps)


def _scale(found: Mapping[str, Any], mode: str, added: float, least: float) -> Scale:
    """A range has `added` to it, and is at least `least`, exactly as in training: a constant then scales to -1."""
    if mode in RANGES:
        low, high = (np.array(found[key], float) for key in RANGES[mode])
        half = np.maximum(high - low + added, least) / 2
        return unclipped(low + half, half)
    mean, deviation = (np.array(found[key], float) for key in ("mean", "std"))
    if mode == "IDENTITY":
        return unclipped(np.zeros_like(mean), np.ones_like(mean))
    return unclipped(mean, np.where(deviation > 1e-7, deviation + added, 0))


def _cameras(settings: Json, renamed: Mapping[str, str], statistics: Mapping[str, object]) -> tuple[Camera, ...]:
    """By the recording's own names. A base model's camera that the recording lacked was masked, which equals absent."""
    origin = {new: old for old, new in renamed.items()}
    keys = [key for key, feature in settings["input_features"].items() if feature["type"] == "VISUAL"]
    keys = [key for key in keys if ".empty_camera_" not in key]
    recorded = [key for key in keys if key in origin or f"{key}.mean" in statistics]
    columns = (origin.get(key, key) for key in recorded or keys)
    return tuple(Camera(c.removeprefix("observation.").removeprefix("images."), column=c) for c in columns)


def _groups(state: int, action: int, relative: Json) -> tuple[tuple[Group, ...], tuple[ActionGroup, ...]]:
    """One group each, unless only some actions are relative. Then each run of them is a group, `part0` and on."""
    names, excluded = (
        relative.get("action_names") or [],
        [word.lower() for word in relative.get("exclude_joints", ()) if word],
    )
    is_relative = [
        bool(relative.get("enabled"))
        and not any(word in name.lower() for name in names[i : i + 1] for word in excluded)
        for i in range(action)
    ]
    if not any(is_relative):
        return (Group("state", state, column=STATE),), (ActionGroup("action", action, column=ACTION),)
    states, actions, start = [], [], 0
    for i, (is_offset, run) in enumerate(itertools.groupby(is_relative)):
        name, width = f"part{i}", len(list(run))
        actions.append(ActionGroup(name, width, (), ACTION, start, relative_to=name if is_offset else None))
        states += [Group(name, min(width, state - start), (), STATE, start)] * (start < state)
        start += width
    return (*states, *[Group("rest", state - start, (), STATE, start)] * (start < state)), tuple(actions)
