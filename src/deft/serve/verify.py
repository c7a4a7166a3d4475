"""Comparing Deft's actions with those of the server that a user runs today."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from deft.data.dataset import open_dataset
from deft.data.steps import Steps
from deft.errors import require, require_names
from deft.files import reading
from deft.progress import progress
from deft.robot.robot import widths
from deft.runtime.observation import Observation, numbers
from deft.runtime.policy import Policy, load
from deft.runtime.remote import PATIENCE, RemoteSession, is_address
from deft.runtime.wire import MAX_MESSAGE, pack_rldx, unpack

SAMPLES = 4  # from each side, at each moment
SHUFFLES = 999
ROUNDING = 0.02  # of a dimension's scale: about what bfloat16 alone changes
Ask = Callable[[Observation], Mapping[str, Any]]


@dataclass(frozen=True)
class Agreement:
    """Distances are mean absolute differences between two chunks, as a share of each dimension's scale."""

    agrees: bool
    between: float
    """From one of ours to one of theirs."""
    within: float
    """Between two from the same side, which differ only by their noise."""
    chance: float
    """How often shuffling who gave which chunk leaves as large a gap."""


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    moments: int
    groups: dict[str, Agreement]


def verify(policy: Policy | str | Path, against: str, data: str | Path, moments: int = 20) -> Verdict:
    """`against` is `tcp://host:port` for RLDX-1's server, or `ws://host:port`. Each moment starts a new episode."""
    require(moments >= 3, f"It takes at least 3 moments to tell, not {moments}.")
    policy = policy if isinstance(policy, Policy) else load(policy)
    steps, found = Steps(open_dataset(data, policy.robot).episodes), []
    with _connect(against) as ask, progress("Comparing", moments) as report:
        for i, row in enumerate(np.linspace(0, len(steps) - 1, moments).astype(int)):
            observation = _observation(policy, steps, row)
            ours = [policy.session(i * SAMPLES + k).act(observation) for k in range(SAMPLES)]
            found.append([*ours, *(_checked(ask(observation), ours[0], against) for _ in range(SAMPLES))])
            report(i + 1)
    groups = {}
    for name in widths(policy.robot.action):
        chunks = np.array([[chunk[name] for chunk in moment] for moment in found], float)
        scale = np.maximum(np.ptp(chunks[:, :SAMPLES], axis=(0, 1, 2)) / 2, 1e-3 + 0.1 * np.abs(chunks).mean((0, 1, 2)))
        groups[name] = _compare(chunks / scale, len(policy.robot.action))
    return Verdict(all(group.agrees for group in groups.values()), moments, groups)


def _compare(chunks: np.ndarray, tests: int) -> Agreement:  # [moments, ours then theirs, H, d]
    """A permutation test of the energy distance, over whole chunks and over each dimension alone."""
    distances = np.abs(chunks[:, :, None] - chunks[:, None]).mean(3)  # [moments, 2K, 2K, d]
    sides = np.tile(np.arange(2 * SAMPLES) < SAMPLES, (1 + SHUFFLES, len(chunks), 1))
    sides[1:] = np.random.default_rng(0).permuted(sides[1:], axis=2)
    across = sides[..., None] != sides[..., None, :]
    between = np.einsum("smij,mijd->sd", across, distances) / (len(chunks) * 2 * SAMPLES**2)
    within = np.einsum("smij,mijd->sd", ~across, distances) / (len(chunks) * 2 * SAMPLES * (SAMPLES - 1))
    gaps = (between - within).max(1)  # one wrong joint must not drown among right ones
    chance = float((gaps >= gaps[0]).mean())
    is_different = gaps[0] > ROUNDING and chance <= max(0.01 / tests, 1 / (1 + SHUFFLES))
    return Agreement(not is_different, float(between[0].mean()), float(within[0].mean()), chance)


def _observation(policy: Policy, steps: Steps, row: np.integer) -> dict[str, Any]:
    place, window = int(steps.episode_of(np.array(row))), policy.window
    frames, touch = (steps.around(np.array([row]), offsets)[0][0] for offsets in (window.frames, window.physics))
    episode, images = steps.episodes[place], {}
    for name in policy.robot.camera_names:
        images[name] = np.stack(list(episode.frames(name, frames - steps.starts[place])))
    return {
        "images": images,
        "state": {name: x[row] for name, x in steps.state.items()},
        "physics": {name: x[touch] for name, x in steps.physics.items() if name in widths(policy.robot.physics)},
        "instruction": steps.instructions(np.array([row]))[0],
    }


def _checked(theirs: Mapping[str, Any], ours: Mapping[str, np.ndarray], address: str) -> dict[str, np.ndarray]:
    require_names(f"action groups from {address}", theirs, ours)
    chunk = {name: numbers(theirs[name], f"The {name} from {address}") for name in ours}
    for name, rows in chunk.items():
        require(rows.size == ours[name].size, f"{address} gave {name} as {rows.shape}, and Deft as {ours[name].shape}.")
    return {name: rows.reshape(ours[name].shape) for name, rows in chunk.items()}


@contextlib.contextmanager
def _connect(address: str) -> Iterator[Ask]:
    if is_address(address):
        with contextlib.closing(RemoteSession(address)) as session:
            yield lambda observation: (session.reset(), session.act(observation))[1]  # type: ignore[func-returns-value]
        return
    require(address.startswith("tcp://"), f"An address starts with tcp:// or ws://, unlike {address!r}.")

    def call(endpoint: str, seconds: float, **data: object) -> Any:
        socket.send(pack_rldx({"endpoint": endpoint, "data": data, "api_token": os.environ.get("DEFT_KEY")}))
        require(socket.poll(int(1000 * seconds)), f"{address} did not answer in {seconds} s.")
        reply = unpack(socket.recv(), only_maps=False)
        require(not (isinstance(reply, dict) and "error" in reply), f"{address} answered: {reply!s:.500}")
        return reply

    def ask(observation: Observation) -> Mapping[str, Any]:
        rows = {"video": {name: x[None] for name, x in observation["images"].items()}}
        rows["state"] = {name: x[None, None] for name, x in observation["state"].items()}
        rows["language"] = {language: [[observation["instruction"]]]}
        if observation["physics"]:
            rows["physics"] = {name: x[None] for name, x in observation["physics"].items()}
        return call(
            "get_action", PATIENCE, observation=rows, options={"session_ids": ["deft-verify"], "reset_memory": [True]}
        )[0]

    with zmq.Context() as context, context.socket(zmq.REQ) as socket, reading(address, zmq.ZMQError):
        socket.linger, socket.maxmsgsize = 0, MAX_MESSAGE
        socket.connect(address)
        language = call("get_modality_config", 10)["language"]["as_json"]["modality_keys"][0]
        yield ask
