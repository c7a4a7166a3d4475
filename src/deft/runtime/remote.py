"""A policy behind a Deft server's openpi protocol, with the face of a local one."""

import os
from typing import Any

from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from deft.errors import DeftError, require
from deft.files import parse
from deft.robot.robot import Robot, widths
from deft.robot.scaling import split
from deft.robot.window import Window
from deft.runtime.chunk import Chunk
from deft.runtime.observation import Observation, numbers
from deft.runtime.wire import MAX_MESSAGE, pack_openpi, unpack

PATIENCE = 300  # seconds for an answer


class RemoteSession:
    """One connection. The key, if the server has one, is the environment's `DEFT_KEY`."""

    def __init__(self, address: str, seed: int | None = None) -> None:
        self._address, self._first = address, {"reset": True, "seed": seed}
        headers = {"Authorization": f"Api-Key {key}"} if (key := os.environ.get("DEFT_KEY")) else None
        try:
            opening = connect(address, additional_headers=headers, compression=None, max_size=MAX_MESSAGE)
            self._connection = opening.__enter__()
        except (OSError, WebSocketException) as error:
            raise DeftError(f"Cannot connect to {address}: {error}") from error
        facts = self._exchange(None)
        require({"robot", "window"} <= set(facts), f"{address} does not describe its robot, as a Deft server does.")
        self.robot, self.window = parse(Robot, facts["robot"], address), parse(Window, facts["window"], address)

    def observe(self, observation: Observation, step: int) -> None:
        self._send(observation, {"step": step, "observe": True})

    def act(
        self, observation: Observation, step: int | None = None, *, delay: int = 0, subtask: str | None = None
    ) -> Chunk:
        reply = self._send(observation, {"step": step, "delay": delay, "subtask": subtask})
        actions = numbers(reply.get("actions"), f"The answer of {self._address}")
        return Chunk(split(actions, widths(self.robot.action)), {}, {}, reply.get("subtask"), reply.get("finished"))

    def reset(self) -> None:
        self._first = {"reset": True}

    def close(self) -> None:
        self._connection.close()

    def _send(self, observation: Observation, more: dict[str, Any]) -> dict[Any, Any]:
        message = {"prompt" if key == "instruction" else key: value for key, value in observation.items()}
        first, self._first = self._first, {"reset": False}
        return self._exchange(pack_openpi(message | first | more))

    def _exchange(self, message: bytes | None) -> dict[Any, Any]:
        try:
            if message:
                self._connection.send(message)
            reply = self._connection.recv(PATIENCE)
        except (OSError, WebSocketException) as error:
            raise DeftError(f"Lost {self._address}: {error}") from error
        require(isinstance(reply, bytes), f"{self._address} answered: {reply[:500]!s}")
        return unpack(reply)


class RemotePolicy:
    dtype = "the server's"

    def __init__(self, address: str) -> None:
        self.device, self.source, probe = address, address, RemoteSession(address)
        self.robot, self.window = probe.robot, probe.window
        probe.close()

    def session(self, seed: int | None = None) -> RemoteSession:
        return RemoteSession(self.device, seed)


def is_address(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("ws://", "wss://"))
