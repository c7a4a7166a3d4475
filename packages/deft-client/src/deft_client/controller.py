"""A control loop that keeps the robot moving while its next chunk is worked out."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from deft_client.handover import hand_over
from deft_client.link import Link, ServerError

Action = dict[str, np.ndarray]
FIRST_ANSWER_SECONDS = 120  # a GPU records its graphs during the first call
RETRY_SECONDS = 0.5
log = logging.getLogger("deft_client")


@dataclass
class _Episode:
    step: int = 0
    chunk: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    row: int = 0
    """The next of `chunk` to execute."""
    asked: tuple[int, int, float] | None = None
    """The step, the row and the time of the plan that is on its way."""
    last: np.ndarray | None = None
    """The policy's latest command, all groups joined."""


class Controller:
    """Call `tick` once a control step, or let `run` do it.

    Args:
        address: Of `deft serve`, such as `ws://127.0.0.1:8000`.
        key: If the server has one.
        timeout: Seconds without an answer after which the server counts as lost.
        smooth: Ask for Real-Time Chunking and fade out what gap remains, so that each chunk continues the last.
    """

    def __init__(self, address: str, key: str | None = None, timeout: float = 2, smooth: bool = True) -> None:
        self._address, self._key, self._timeout, self._smooth = address, key, timeout, smooth
        self._link, self._episode, self._retry_at = Link(address, key), _Episode(), 0.0
        self._delays: deque[int] = deque(maxlen=10)
        self._stale, self._is_lost = 0, False
        self.plans = 0
        """Chunks received so far."""
        self.subtask: str | None = None
        """What the present chunk is for, if the policy says. An observation's own `subtask` overrides the policy's."""

    def describe(self) -> dict[str, Any]:
        """Wait for the server, and return what it says of its `robot` and `window`."""
        while not (self._link.metadata or self._link.failure):
            time.sleep(0.01)
        if isinstance(self._link.failure, ServerError):
            raise self._link.failure
        if not self._link.metadata:
            raise ConnectionError(f"No server at {self._address}: {self._link.failure}")
        return self._link.metadata

    def tick(self, observation: Mapping[str, Any], correction: Mapping[str, Any] | None = None) -> Action | None:
        """This step's action, at once. None means that there is none, and the robot should hold still.

        A `correction` is what a person does in the policy's place. It is returned, and the policy then plans afresh.
        """
        if not self._is_connected():
            return None if correction is None else dict(correction)
        facts, episode = self._link.metadata or {}, self._episode
        self._adopt_replies()
        if correction is not None:
            self._abandon_plan()
        row, action = episode.row, dict(correction) if correction is not None else self._next_action(facts)
        message = {key: x for key, x in observation.items() if key != "instruction"}
        message |= {"prompt": observation.get("instruction"), "step": episode.step, "reset": episode.step == 0}
        if facts["recording"] and action is not None:
            message |= {"action": action, "corrected": correction is not None}
        window = facts["window"]
        delay = max(self._delays, default=0) + 1
        is_due = not len(episode.chunk) or row >= min(window["horizon"] // 2, window["horizon"] - 2 * delay)
        if is_due and not episode.asked and correction is None:
            executed = row if len(episode.chunk) else window["horizon"]
            self._link.send(message | {"delay": min(delay, facts["max_delay"]) * self._smooth, "executed": executed})
            episode.asked = episode.step, row, time.monotonic()
        elif (
            facts["recording"]
            or episode.step == 0
            or any(map(any, (window[k] for k in ("frames", "memory", "physics"))))
        ):
            self._link.send(message | {"observe": True})
        episode.step += 1
        return action

    def run(
        self,
        read: Callable[[], Mapping[str, Any]],
        command: Callable[[Action], object],
        fps: float,
        steps: int | None = None,
    ) -> int:
        """Tick at a steady rate, for `steps` or for ever. Returns how many ticks came a whole period late."""
        due, late = time.monotonic(), 0
        for _ in itertools.count() if steps is None else range(steps):
            if (action := self.tick(read())) is not None:
                command(action)
            due += 1 / fps
            if time.monotonic() > due + 1 / fps:  # never catch up in a burst
                due, late = time.monotonic(), late + 1
            time.sleep(max(0, due - time.monotonic()))
        return late

    def reset(self, success: bool | None = None) -> None:
        """End the episode. A server that records it keeps `success` as its label."""
        if success is not None and self._link.metadata:
            self._link.send({"success": bool(success)})
        self._abandon_plan()
        self._episode, self.subtask = _Episode(), None

    def close(self) -> None:
        self._link.close(self._timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_connected(self) -> bool:
        link, asked, now = self._link, self._episode.asked, time.monotonic()
        if (
            asked
            and link.replies.empty()
            and now - asked[2] > (self._timeout if self._delays else FIRST_ANSWER_SECONDS)
        ):
            link.failure = link.failure or TimeoutError("no answer")
        if isinstance(link.failure, ServerError):
            raise link.failure
        if link.failure:
            if not self._is_lost:
                log.warning("No server at %s (%s). Commands stop until it is back.", self._address, link.failure)
            self._episode, self._stale, self._is_lost = _Episode(), 0, True
            self._delays.clear()
            if now > self._retry_at:
                link.close()
                self._link, self._retry_at = Link(self._address, self._key), now + RETRY_SECONDS
            return False
        if link.metadata and self._is_lost:
            log.warning("Reconnected to %s. The policy begins a new episode.", self._address)
            self._is_lost = False
        return link.metadata is not None

    def _adopt_replies(self) -> None:
        episode = self._episode
        while not self._link.replies.empty():
            actions = (reply := self._link.replies.get()).get("actions")
            if actions is not None and self._stale:
                self._stale -= 1
            elif actions is not None and episode.asked:
                step, row, _ = episode.asked
                if not np.isfinite(actions).all():
                    raise ServerError("The server sent NaN or infinity.")
                # Skip as many rows as were really executed meanwhile. A robot that stood still starts at the first.
                episode.chunk, episode.row, episode.asked = actions.copy(), episode.row - row, None
                if episode.last is not None:
                    groups = (self._link.metadata or {})["robot"]["action"]
                    hand_over(episode.chunk, episode.row, episode.last, groups, self._smooth)
                self._delays.append(min(episode.step - step, len(actions) // 2))
                self.plans, self.subtask = self.plans + 1, reply.get("subtask")

    def _abandon_plan(self) -> None:
        episode = self._episode
        self._stale += bool(episode.asked)
        episode.chunk, episode.row, episode.asked, episode.last = episode.chunk[:0], 0, None, None

    def _next_action(self, facts: dict[str, Any]) -> Action | None:
        episode, groups = self._episode, facts["robot"]["action"]
        if episode.row >= len(episode.chunk):
            return None
        parts = np.split(episode.chunk[episode.row].copy(), np.cumsum([group["width"] for group in groups])[:-1])
        episode.row, episode.last = episode.row + 1, episode.chunk[episode.row]
        return {group["name"]: part for group, part in zip(groups, parts, strict=True)}
