"""openpi's websocket protocol: the server speaks first, then one chunk for each observation."""

import time
from dataclasses import asdict
from typing import Any

from deft.errors import require
from deft.runtime.keys import translate
from deft.runtime.wire import pack_openpi, unpack
from deft.serve.service import Call, Service


class OpenPI:
    """One connection. Beside a stock client's keys it takes those in docs/serving.md."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._timing: dict[str, float] = {}

    def greeting(self) -> bytes:
        service = self._service
        facts = {"robot": asdict(service.policy.robot), "window": asdict(service.policy.window)}
        return pack_openpi(facts | {"max_delay": service.max_delay, "recording": bool(service.recorder)})

    async def answer(self, frame: object) -> bytes:
        began, message, policy = time.perf_counter(), unpack(frame), self._service.policy
        if set(message) == {"success"}:
            self._service.end_episode(self, flag(message, "success"))
            return pack_openpi({})
        step, only_observes = message.get("step"), flag(message, "observe")
        require(
            step is not None or len(policy.window.memory) == 1 or "reset" in message,
            "The policy has memory. Send `step`; or whole windows with `reset`, true on an episode's first call.",
        )
        require(
            "reset" in message or not policy.model.follows_thing,
            "The policy finds its thing anew for each episode. Send `reset`, true on an episode's first call.",
        )
        translation = translate(message, policy.robot)
        options = (
            _take(message, "act_at")
            if only_observes
            else _take(message, "delay", "executed", "subtask") | noise_of(message)
        )
        call = Call(translation.observation, step, flag(message, "reset"), options, only_observes, message.get("seed"))
        chunk = await self._service.call(self, call)
        if self._service.recorder and "action" in message:
            self._service.recorder.add(self, call.observation, message["action"], flag(message, "corrected"))
        if chunk is None:
            return pack_openpi({})
        # Plain values: the stock client's broker slices every array in a result by step.
        spent = {"infer_ms": 1000 * (time.perf_counter() - began)}
        timing, self._timing = spent | self._timing, {"prev_total_ms": spent["infer_ms"]}
        said = {key: value for key in ("subtask", "finished") if (value := getattr(chunk, key)) is not None}
        return pack_openpi(
            {"actions": translation.actions(chunk), "policy_timing": spent, "server_timing": timing} | said
        )

    def refusal(self, text: str) -> str:
        return text


def flag(message: dict[Any, Any], key: str) -> bool:
    value = message.get(key, False)
    require(isinstance(value, int), f"{key} should be true or false.")
    return bool(value)


def noise_of(message: dict[Any, Any]) -> dict[str, Any]:
    """A lone array is the actions' noise."""
    noise = message.get("noise")
    return {"noise": noise if noise is None or isinstance(noise, dict) else {"action": noise}}


def _take(message: dict[Any, Any], *keys: str) -> dict[str, Any]:
    return {key: message[key] for key in keys if key in message}
