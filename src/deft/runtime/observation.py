"""Checking what a robot sends. Arrays are copied, since drivers reuse their buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deft.errors import DeftError, require, require_choice, require_names
from deft.robot.depth import Calibration, View, in_metres, require_calibration
from deft.robot.images import PictureRule
from deft.robot.robot import Camera, Group, Robot, widths
from deft.robot.window import Window

Observation = Mapping[str, Any]
KEYS = ("images", "state", "physics", "instruction", *View._fields, "thing")


@dataclass(frozen=True)
class Reading:
    """A checked observation. Images and physics have a first axis of time: the present alone, or a whole window."""

    images: dict[str, np.ndarray]  # uint8 [1 or F, h, w, 3]
    physics: dict[str, np.ndarray]  # [1 or L, d]
    state: dict[str, np.ndarray]  # [d]
    instruction: str | None
    views: dict[str, View] = field(default_factory=dict)
    thing: np.ndarray | None = None  # [n, 3]


def check(observation: Observation, robot: Robot, window: Window, rule: PictureRule, to_act: bool) -> Reading:
    """To act takes a state and an instruction; to observe does not."""
    require(isinstance(observation, Mapping), f"An observation is a mapping with the keys {', '.join(KEYS)}.")
    for key in observation:
        require_choice("key in the observation:", key, KEYS)
    instruction = observation.get("instruction")
    if to_act or instruction is not None:
        require(
            isinstance(instruction, str), f"The observation's instruction should be a string, got {instruction!r:.60}."
        )

    given = _section(observation, "images", "cameras", robot.camera_names)
    images = {camera.name: _pictures(given[camera.name], camera, len(window.frames), rule) for camera in robot.cameras}
    state, physics = {}, {}
    if to_act:
        given = _section(observation, "state", "state groups", list(widths(robot.state)))
        state = {group.name: _signal(given[group.name], "state", group, 1)[0] for group in robot.state}
    sensed = observation.get("physics")
    if robot.physics and sensed is not None and not (isinstance(sensed, Mapping) and not sensed):
        given = _section(observation, "physics", "physics groups", list(widths(robot.physics)))
        physics = {g.name: _signal(given[g.name], "physics", g, len(window.physics)) for g in robot.physics}
    for kind, arrays in (("cameras", images), ("physics groups", physics)):
        require(len(set(map(len, arrays.values()))) < 2, f"Give a window for all {kind}, or for none.")
    cameras = [camera for camera in robot.cameras if camera.depth and to_act]
    views, thing = {c.name: _view(observation, c, images[c.name].shape[1:3]) for c in cameras}, observation.get("thing")
    if thing is not None:
        thing = numbers(thing, "The thing")
        require(thing.size and thing.shape[1:] == (3,), f"The thing is points [n, 3], not {list(thing.shape)}.")
    return Reading(images, physics, state, instruction, views, thing)


def check_actions(actions: Mapping[str, Any], robot: Robot, rows: int) -> dict[str, np.ndarray]:  # [rows, d]
    given = _section({"prefix": actions}, "prefix", "action groups", list(widths(robot.action)))
    return {g.name: np.broadcast_to(_signal(given[g.name], "prefix", g, rows), (rows, g.width)) for g in robot.action}


def check_picture(picture: object, rule: PictureRule) -> np.ndarray:  # -> [h, w, 3]
    return _pictures(picture, Camera("picture"), 1, rule)[0]


def numbers(value: object, name: str) -> np.ndarray:
    """A finite float32 copy."""
    array = _array(value, name)
    require(array.dtype.kind in "fiub", f"{name} should hold real numbers, got {array.dtype}.")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    require(np.isfinite(array).all(), f"{name} holds NaN or infinity.")
    return array


def _array(value: object, name: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DeftError(f"{name} is not an array: {error}") from error


def _section(observation: Observation, key: str, kind: str, names: list[str]) -> Mapping[str, Any]:
    given = observation.get(key, {})
    require(isinstance(given, Mapping), f"The observation's {key} should be a mapping with the keys {names}.")
    require_names(kind, given, names)
    return given


def _view(observation: Observation, camera: Camera, size: tuple[int, ...]) -> View:
    """Floats are metres, and uint16 is millimetres. Calibration that is not given is the robot's own."""
    name, given = f"camera {camera.name!r}", []
    for kind in View._fields:
        section = observation.get(kind, {})
        require(isinstance(section, Mapping), f"The observation's {kind} should be a mapping by camera.")
        given.append(section.get(camera.name, getattr(camera.depth, kind, None) or None))
        require(given[-1] is not None, f"The observation lacks the {kind} of {name}, which this 3D policy needs.")
    depth = _array(given[0], f"The depth of {name}")
    require(
        depth.shape in (size, (*size, 1)), f"The depth of {name} has shape {list(depth.shape)}, and its picture {size}."
    )
    is_metres = depth.dtype.kind == "f"
    require(
        is_metres or depth.dtype == np.uint16,
        f"The depth of {name} is float metres or uint16 millimetres, not {depth.dtype}.",
    )
    calibration = Calibration(*(numbers(x, f"The calibration of {name}") for x in given[1:]))
    require(all(x.ndim == 2 for x in calibration), f"The calibration of {name} is a 3x3 and a 4x4 matrix.")
    require_calibration(calibration, size, name)
    return View(in_metres(depth.reshape(size), "m" if is_metres else "mm", name), *calibration)


def _signal(value: object, kind: str, group: Group, length: int) -> np.ndarray:  # -> [1 or length, d]
    name = f"The {kind} {group.name!r}"
    array = numbers(value, name)
    allowed = f"[{group.width}]" + (f" or [{length}, {group.width}]" if length > 1 else "")
    is_right = np.atleast_1d(array).shape in ((group.width,), (length, group.width))
    require(is_right, f"{name} has shape {list(array.shape)}, expected {allowed}.")
    return np.atleast_2d(array)


def _pictures(value: object, camera: Camera, frames: int, rule: PictureRule) -> np.ndarray:  # -> [1 or F, h, w, 3]
    name = f"Camera {camera.name!r}"
    array = _array(value, name)
    require(array.dtype == np.uint8, f"{name} gave {array.dtype}, expected uint8 RGB from 0 to 255.")
    allowed = "[h, w, 3]" + (f" or [{frames}, h, w, 3]" if frames > 1 else "")
    is_right = array.ndim >= 3 and array.shape[-1] == 3 and array.shape[:-3] in ((), (frames,))
    require(is_right, f"{name} gave shape {list(array.shape)}, expected {allowed}.")
    height, width = array.shape[-3:-1]
    size = rule.size(height, width)
    if camera.size and size != rule.size(*camera.size):
        trained = "x".join(map(str, camera.size))
        raise DeftError(f"{name} gave a {height}x{width} picture, and the policy was trained on {trained}.")
    return array.reshape(-1, height, width, 3).copy()
