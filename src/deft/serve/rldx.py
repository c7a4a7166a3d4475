"""RLDX-1's ZeroMQ protocol, in its nested form and in the flat one that its simulator clients use."""

import asyncio
from typing import Any

import numpy as np

from deft.errors import DeftError, require, require_choice
from deft.models.rldx.released.export import LANGUAGE_KEY, modality_configs
from deft.robot.robot import Robot, widths
from deft.robot.scaling import split
from deft.runtime.keys import section, translate
from deft.runtime.observation import numbers
from deft.runtime.wire import unpack
from deft.serve.openpi import noise_of
from deft.serve.service import Call, Service

MAX_ROWS = 64
AXES = ("x", "y", "z", "roll", "pitch", "yaw")
VIEWS = {"res256_image_side_0": "left_view", "res256_image_side_1": "right_view", "res256_image_wrist_0": "wrist_view"}
VIEWS |= dict.fromkeys(["ego_view_bg_crop_pad_res256_freq20", "ego_view_pad_res256_freq20"], "ego_view")
Json = dict[Any, Any]


async def answer(service: Service, connection: bytes, frame: bytes) -> object:
    """Session ids are the connection's own, so two clients may use the same ones."""
    request = unpack(frame)
    require(service.admits(request.get("api_token")), "Unauthorized: Invalid API token")
    endpoint, data = str(request.get("endpoint", "get_action")), _mapping(request.get("data"), "data")
    options = _mapping(data.get("options"), "options")
    require(endpoint != "kill", "A client cannot stop this server.")
    require_choice("endpoint", endpoint, ("ping", "get_modality_config", "reset", "get_action"))
    if endpoint == "ping":
        return {"status": "ok", "message": "Server is running"}
    if endpoint == "get_modality_config":
        window = service.policy.window
        found = modality_configs(service.policy.model.scaling, window.frames, window.horizon, window.physics)
        return {name: {"__ModalityConfig_class__": True, "as_json": entry} for name, entry in found.items()}
    if endpoint == "reset":
        asked = options.get("session_ids")
        own = [
            name for owner, name in service.names() if owner == connection and (asked is None or name in _ids(asked))
        ]
        for name in own:
            service.forget((connection, name))
        return {"cleared_sessions": own}
    return [await _act(service, connection, _mapping(data.get("observation"), "observation"), options), {}]


async def _act(service: Service, connection: bytes, observation: Json, options: Json) -> dict[str, np.ndarray]:
    robot, is_flat = service.policy.robot, "state" not in observation
    is_libero = is_flat and "state.x" in observation and "x" not in widths(robot.state)
    rows = _rows(observation, robot, is_libero)
    ids = _ids(options["session_ids"]) if options.get("session_ids") is not None else None
    ids = ids or [f"default_{i}" for i in range(len(rows))]
    resets = numbers(
        options.get("reset_memory") if options.get("reset_memory") is not None else [0] * len(rows), "reset_memory"
    )
    require(
        len(set(ids)) == len(ids) == len(rows) and resets.shape == (len(rows),),
        "Give one distinct id and one reset a row.",
    )
    calls = [Call(row, None, bool(resets[i]), _options(options, robot, i, len(rows))) for i, row in enumerate(rows)]
    chunks = await asyncio.gather(
        *map(service.call, [(connection, name) for name in ids], calls), return_exceptions=True
    )
    actions: dict[str, list[np.ndarray]] = {group.name: [] for group in robot.action}
    for chunk in chunks:
        if isinstance(chunk, BaseException):
            raise chunk
        for name, values in (chunk or {}).items():
            actions[name].append(values)
    stacked = {name: np.stack(values) for name, values in actions.items()}
    if is_libero:
        joined = np.concatenate(list(stacked.values()), -1)
        require(
            joined.shape[-1] == 7 and "gripper_close" in stacked, "LIBERO's client needs a pose step and gripper_close."
        )
        stacked = split(joined, dict.fromkeys(AXES, 1)) | {"gripper": 1 - stacked["gripper_close"]}
    return {f"action.{name}": values for name, values in stacked.items()} if is_flat else stacked


def _rows(observation: Json, robot: Robot, is_libero: bool) -> list[Json]:
    images = {
        key if key in robot.camera_names else VIEWS.get(key, key): x for key, x in section(observation, "video").items()
    }
    state, physics = section(observation, "state"), section(observation, "physics")
    texts = [*section(observation, "language").values(), *(x for k, x in observation.items() if _is_language(k))]
    require(texts and isinstance(texts[0], list), f"The observation needs a list of instructions, as {LANGUAGE_KEY}.")
    count, arrays = len(texts[0]), [*images.values(), *state.values(), *physics.values()]
    require(0 < count <= MAX_ROWS, f"A call may have 1 to {MAX_ROWS} rows, not {count}.")
    is_batched = all(isinstance(x, np.ndarray) and x.ndim >= 3 and len(x) == count for x in arrays)
    require(is_batched, f"For {count} instructions, video is [{count}, F, h, w, 3] and signals are [{count}, T, d].")
    rows = []
    for i, text in enumerate(texts[0]):
        own = [{name: x[i] for name, x in kind.items()} for kind in (images, state, physics)]
        message: Json = dict(zip(("images", "state", "physics"), own, strict=True))
        message["prompt"] = text[0] if isinstance(text, list) and len(text) == 1 else text
        if is_libero:
            message["state"] = np.concatenate([numbers(own[1].get(name), name).ravel() for name in (*AXES, "gripper")])
            message["images"] = {f"observation/{name}": x for name, x in own[0].items()}
        rows.append(translate(message, robot, is_libero).observation)
    return rows


def _options(options: Json, robot: Robot, row: int, count: int) -> Json:
    def own(value: object, name: str) -> np.ndarray:
        array = numbers(value, name)
        require(
            array.ndim == 2 or (array.ndim == 3 and len(array) == count), f"{name} is [T, d], or that for each row."
        )
        return array if array.ndim == 2 else array[row]

    noise, delay = noise_of(options)["noise"] or {}, options.get("rtc_prefix_len")
    require(delay is None or isinstance(delay, int), "rtc_prefix_len is a count of steps.")
    found: Json = {"noise": {name: own(value, "noise") for name, value in noise.items()}, "delay": delay or 0}
    if options.get("action_prefix") is not None:
        prefix, sizes = own(options["action_prefix"], "action_prefix")[:delay], widths(robot.action)
        require(prefix.shape[1] == sum(sizes.values()), f"action_prefix should join these groups: {sizes}.")
        found |= {"prefix": split(prefix, sizes), "delay": len(prefix)}
    return found


def _is_language(key: object) -> bool:
    return isinstance(key, str) and key.startswith(("annotation.", "task"))


def _ids(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) and len(name) <= 256 for name in value):
        raise DeftError("session_ids is a list of strings, of up to 256 characters each.")
    return value


def _mapping(value: object, name: str) -> Json:
    if value is not None and not isinstance(value, dict):
        raise DeftError(f"{name} should be a map.")
    return value or {}
