"""A released checkpoint's embodiments: their groups, statistics and weight slots."""

import numpy as np

from deft.errors import require
from deft.nn.hub import Json
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.robot.scaling import Scale, Scaling

GENERAL = "general_embodiment"  # the slot that new robots are fine-tuned in
LIMITS = "deft_action_limits"  # an exported `Scaling.limits`, in config.json; other readers ignore it
POSES: Json = {"XYZ_ROT6D": "rot6d", "XYZ_ROTVEC": "rotvec"}
DEFAULT_SLOTS = """general_embodiment fractal20220817_data kuka bridge_orig taco_play jaco_play berkeley_cable_routing
roboturk viola berkeley_autolab_ur5 toto language_table stanford_hydra_dataset* austin_buds_dataset*
nyu_franka_play_dataset* furniture_bench_dataset* ucsd_kitchen_dataset* austin_sailor_dataset* austin_sirius_dataset*
dlr_edan_shared_control* iamlab_cmu_pickup_insert* utaustin_mutex berkeley_fanuc_manipulation cmu_stretch bc_z
fmb_dataset dobbe droid agibot_dexhand agibot_gripper galaxea humanoid_everyday_g1 humanoid_everyday_h1 action_net
neural_gr1 new_embodiment""".replace("*", "_converted_externally_to_rlds").split()


def read_scaling(processor: Json, statistics: Json, tag: str, senses: list[str]) -> Scaling:
    modalities, clip = processor["modality_configs"][tag], processor.get("clip_outliers", True)
    bounds = ("q01", "q99") if processor.get("use_percentiles") else ("min", "max")

    def lookup(section: str, name: str, keys: tuple[str, str]) -> list[np.ndarray]:
        found = statistics.get(tag, {}).get(section, {}).get(name, {})
        require(
            set(keys) <= set(found), f"statistics.json has no {' and '.join(keys)} for {section} {name!r} of {tag!r}."
        )
        return [np.array(found[key], float) for key in keys]

    def scale(kind: str, name: str, section: str, keys: tuple[str, str]) -> Scale:
        if name not in (modalities[kind].get("mean_std_embedding_keys") or ()):
            low, high = lookup(section, name, keys)
            return Scale.between(low, high, clip)
        mean, std = lookup(section, name, ("mean", "std"))
        one = np.ones_like(mean)
        return Scale(mean * (std != 0), np.where(std == 0, 1, std), -one, one, clip and kind == "action", False)

    state = {name: scale("state", name, "state", bounds) for name in modalities["state"]["modality_keys"]}
    action, action_groups, names = {}, [], modalities["action"]["modality_keys"]
    for name, meaning in zip(names, modalities["action"].get("action_configs") or [{}] * len(names), strict=True):
        kind = meaning.get("rep", "ABSOLUTE").upper()
        relative = kind == "RELATIVE" and processor.get("use_relative_action")
        source = ("relative_action", ("min", "max")) if relative else ("action", bounds)
        action[name] = scale("action", name, *source)
        is_pose = relative and meaning["type"].upper() == "EEF"
        action_groups.append(
            ActionGroup(
                name,
                action[name].center.shape[-1],
                delta=kind == "DELTA",
                relative_to=(meaning.get("state_key") or name) if relative else None,
                rotation=POSES.get(meaning["format"].upper(), "rot6d") if is_pose else None,
            )
        )
    physics = {}
    for sense in senses if all(sense in modalities for sense in senses) else ():
        for name in sorted(modalities[sense]["modality_keys"]):
            low, high = lookup(sense, name, ("q01", "q99"))
            physics[f"{sense}.{name}"] = Scale.between(low, high)

    cameras = tuple(map(Camera, modalities["video"]["modality_keys"]))
    robot = Robot(tag, cameras, _groups(state), tuple(action_groups), _groups(physics))
    angles = processor.get("apply_sincos_state_encoding") and modalities["state"].get("sin_cos_embedding_keys")
    return Scaling(robot, state, action, physics, tuple(angles or ()))


def _groups(scales: dict[str, Scale]) -> tuple[Group, ...]:
    return tuple(Group(name, len(scale.center)) for name, scale in scales.items())
