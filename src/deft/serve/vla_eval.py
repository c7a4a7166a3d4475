"""vla-eval's protocol. Its client sends every step and takes one action, so the chunk is kept here."""

import time
from typing import Any

import numpy as np

from deft.errors import require, require_choice
from deft.runtime.chunk import Chunk
from deft.runtime.keys import translate
from deft.runtime.wire import pack_vla_eval, unpack
from deft.serve.openpi import noise_of
from deft.serve.service import Call, Service

LIBERO_PARAMS = {"send_wrist_image": True, "send_state": True, "quat_no_antipodal": True}


class VlaEval:
    def __init__(self, service: Service, replan: int) -> None:
        self._service, self._replan = service, replan
        self._seq, self._step, self._is_libero, self._chunk = 0, 0, False, Chunk({}, {}, {})

    def greeting(self) -> None:
        return None

    async def answer(self, frame: object) -> bytes | None:
        message = unpack(frame)
        kind, payload, seq = message.get("type"), message.get("payload"), message.get("seq")
        require(isinstance(kind, str) and isinstance(seq, int), "A message has a type, a payload and a seq.")
        self._seq = message["seq"]
        require(isinstance(payload, dict), "The payload is a map.")
        require_choice("message type", kind, ("hello", "episode_start", "observation", "episode_end"))
        if kind == "hello":
            self._is_libero = "libero" in str(message["payload"].get("benchmark")).lower()
            hello = {"protocol_version": 1, "harness_version": "0.8.0", "model_server": "deft", "capabilities": {}}
            return self._pack("hello", hello | {"observation_params": LIBERO_PARAMS if self._is_libero else {}})
        if kind == "observation":
            return self._pack("action", {"actions": await self._act(message["payload"])})
        metrics = message["payload"].get("metrics")
        success = metrics.get("success") if isinstance(metrics, dict) else None
        self._service.end_episode(self, bool(success) if isinstance(success, int | float) else None)
        self._step = 0
        return None

    def refusal(self, text: str) -> bytes:
        return self._pack("error", {"error": text})

    async def _act(self, payload: dict[Any, Any]) -> np.ndarray:
        policy, step = self._service.policy, self._step
        translation, row = translate(payload, policy.robot, self._is_libero), step % self._replan
        options = {"act_at": step - row + self._replan} if row else noise_of(payload)
        if chunk := await self._service.call(self, Call(translation.observation, step, step == 0, options, bool(row))):
            self._chunk = chunk
        if self._service.recorder:
            self._service.recorder.add(
                self, translation.observation, {name: x[row] for name, x in self._chunk.items()}, False
            )
        self._step += 1
        return translation.actions(self._chunk)[row]

    def _pack(self, kind: str, payload: dict[str, Any]) -> bytes:
        return pack_vla_eval({"type": kind, "payload": payload, "seq": self._seq, "timestamp": time.time()})
