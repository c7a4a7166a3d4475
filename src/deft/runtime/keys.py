"""From the keys that clients send to a policy's observation, and from its chunk back. Names decide, never order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from deft.errors import require
from deft.robot.depth import View
from deft.robot.robot import Camera, Robot, widths
from deft.robot.scaling import Signals, split
from deft.runtime.observation import numbers

SCENE = ("image", "agentview", "front_view", "front", "primary", "exterior_image_1_left")
WRIST = ("wrist_image", "image2", "eye_in_hand", "left_wrist_view", "wrist_view", "wrist", "wrist_image_left")
# What a well-known client sends, and the names that a policy may have for it.
CAMERAS: dict[str, tuple[str, ...]] = dict.fromkeys(
    ["observation/image", "observation/exterior_image_1_left", "agentview"], SCENE
)
CAMERAS |= dict.fromkeys(["observation/wrist_image", "observation/wrist_image_left", "wrist"], WRIST)
LIBERO_STATE = (
    (3, ("eef_pos_absolute", "eef_pos", "ee_pos")),
    (3, ("eef_rot_absolute", "eef_rot", "ee_ori")),
    (2, ("gripper_close", "gripper", "gripper_states")),
)
DROID_STATE = (
    (7, ("joint_position", "joints", "arm")),
    (1, ("gripper_position", "gripper")),
)
Parts = tuple[tuple[int, tuple[str, ...]], ...]


@dataclass(frozen=True)
class Translation:
    observation: dict[str, Any]
    is_libero: bool = False

    def actions(self, chunk: Signals) -> np.ndarray:  # [..., d] each -> [..., all groups]
        """RLDX-1's `gripper_close` runs from 0 to 1. LIBERO opens only below 0, so it would never let go."""
        signed = "gripper_close" if self.is_libero else None
        return np.concatenate([np.sign(2 * rows - 1) if name == signed else rows for name, rows in chunk.items()], -1)


def translate(message: Mapping[Any, Any], robot: Robot, is_libero: bool = False) -> Translation:
    """For LIBERO's, DROID's and ALOHA's clients, and for `images.<camera>` and the like, flat or nested."""
    is_libero = is_libero or "observation/state" in message
    images = section(message, "images") | {key: message[key] for key in CAMERAS if "/" in key and key in message}
    joined = next((message[key] for key in ("observation/state", "state", "states") if _is_given(message, key)), None)
    if "observation/joint_position" in message:
        parts = [numbers(message.get(f"observation/{name}_position"), name).ravel() for name in ("joint", "gripper")]
        state = _by_part(np.concatenate(parts), DROID_STATE, robot)
    elif joined is not None:
        state = _by_part(numbers(joined, "The state"), LIBERO_STATE if is_libero else (), robot)
    else:
        state = section(message, "state")
    prompt = message.get("prompt", message.get("task_description"))
    observation: dict[str, Any] = {
        "images": _pictures(images, robot),
        "state": state,
        "physics": section(message, "physics"),
    }
    if robot.depth_names:
        observation |= {kind: section(message, kind) for kind in View._fields} | {"thing": message.get("thing")}
    observation["instruction"] = prompt.decode(errors="replace") if isinstance(prompt, bytes) else prompt
    return Translation(observation, is_libero)


def section(message: Mapping[Any, Any], name: str) -> dict[str, Any]:
    """The entries under `name`, whether nested or written `name.entry`."""
    nested = message.get(name)
    flat = {
        key[len(name) + 1 :]: x for key, x in message.items() if isinstance(key, str) and key.startswith(f"{name}.")
    }
    return (dict(nested) if isinstance(nested, Mapping) else {}) | flat


def _is_given(message: Mapping[Any, Any], key: str) -> bool:
    return message.get(key) is not None and not isinstance(message[key], Mapping)


def _by_part(vector: np.ndarray, parts: Parts, robot: Robot) -> dict[str, np.ndarray]:
    """With no `parts`, the vector is the robot's groups joined, as they were recorded."""
    sizes = widths(robot.state)
    require(
        vector.shape == (sum(sizes.values()),), f"The state has shape {list(vector.shape)}. The policy takes {sizes}."
    )
    if not parts or len(sizes) == 1:
        return split(vector, sizes)
    return split(vector, {next((name for name in names if name in sizes), names[0]): width for width, names in parts})


def _pictures(images: Mapping[str, Any], robot: Robot) -> dict[str, Any]:
    """Stock clients send every camera that they have, so those that the policy lacks are dropped."""
    found = {}
    for camera in robot.cameras:
        known = [key for key in images if camera.name in CAMERAS.get(key, ()) and key not in robot.camera_names]
        key = camera.name if camera.name in images else next(iter(known), None)
        require(key and key not in found, f"Wrong cameras: got {list(images)}, expected {robot.camera_names}.")
        found[key] = _as_recorded(images[key], camera)  # type: ignore[index]
    return dict(zip(robot.camera_names, found.values(), strict=True))


def _as_recorded(image: Any, camera: Camera) -> Any:
    """Undo what openpi's clients do: channels first, values from 0 to 1, and a small square with black bars."""
    if not isinstance(image, np.ndarray) or image.ndim < 3 or not image.size:
        return image
    if image.shape[-3] == 3 and image.shape[-1] != 3:
        image = np.moveaxis(image, -3, -1)
    if image.dtype.kind == "f" and 0 <= image.min() <= image.max() <= 1:
        image = np.rint(255 * image).astype(np.uint8)
    if camera.size and image.shape == (224, 224, 3) and image.dtype == np.uint8 and camera.size != (224, 224):
        height, width = (int(side / (max(camera.size) / 224)) for side in camera.size)
        top, left = (224 - height) // 2, (224 - width) // 2
        inside = image[top : top + height, left : left + width]
        if np.count_nonzero(inside) == np.count_nonzero(image):
            return cv2.resize(
                inside, camera.size[::-1], interpolation=cv2.INTER_AREA if max(camera.size) < 224 else cv2.INTER_LINEAR
            )
    return image
