"""What the protocols share: a session for each robot, and one thread that runs waiting calls as a batch."""

import asyncio
import contextlib
import hmac
import queue
import threading
import time
import traceback
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from deft.errors import DeftError, require
from deft.progress import console
from deft.runtime.chunk import Chunk
from deft.runtime.policy import Policy
from deft.runtime.session import Request, Session
from deft.serve.recorder import Recorder

MAX_SESSIONS = 256  # each has at most one call waiting, so this bounds the queue too
MAX_BATCH = 8
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.2, 0.5, 1, 5)


@dataclass(frozen=True)
class Call:
    observation: Mapping[str, Any]
    step: int | None = None
    reset: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    """For `Session.act`, or for `Session.observe` if this call `only_observes`."""
    only_observes: bool = False
    seed: int | None = None
    """For the noise from this reset on."""


@dataclass
class _Robot:
    session: Session
    used: float
    is_waiting: bool = False


Job = tuple[Session, Call, Future[Chunk | None]]


class Service:
    """All but the worker runs on the event loop's thread."""

    def __init__(
        self, policy: Policy, key: str | None, idle_seconds: float, rtc: Any, recorder: Recorder | None
    ) -> None:
        self.policy, self._key, self._idle_seconds = policy, key, idle_seconds
        self.recorder, self._rtc, self.max_delay = recorder, rtc, policy.session(rtc=rtc).max_delay
        self._robots: dict[Hashable, _Robot] = {}
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._work, name="deft-serve", daemon=True)
        self.metrics = registry = CollectorRegistry()
        self._errors = Counter("deft_errors", "Messages answered with an error", ["fault"], registry=registry)
        self._seconds = Histogram("deft_act_seconds", "From a call to its chunk", buckets=SECONDS, registry=registry)
        self._batches = Histogram("deft_batch_size", "Calls in one pass", buckets=(1, 2, 4, 8), registry=registry)
        Gauge("deft_sessions", "Robots with a session", registry=registry).set_function(self._robots.__len__)
        Gauge("deft_queue", "Calls that wait", registry=registry).set_function(self._jobs.qsize)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._worker.start()
        try:
            yield
        finally:
            self._jobs.put(None)
            self._worker.join()
            if self.recorder:
                self.recorder.close()

    def admits(self, key: object) -> bool:
        return not self._key or (isinstance(key, str) and hmac.compare_digest(ascii(key), ascii(self._key)))

    async def call(self, name: Hashable, call: Call) -> Chunk | None:
        """`name` says whose session this is. Protocols put the connection in it, so no client can name another's."""
        robot, began = self._robots.get(name) or self._admit(name), time.monotonic()
        require(not robot.is_waiting, "This session already has a call waiting.")
        if call.reset:
            self.end_episode(name, None)
        future: Future[Chunk | None] = Future()
        robot.is_waiting = True
        self._jobs.put((robot.session, call, future))
        try:
            return await asyncio.wrap_future(future)
        finally:
            robot.is_waiting, robot.used = False, time.monotonic()
            if not call.only_observes:
                self._seconds.observe(robot.used - began)

    def names(self) -> list[Any]:
        return list(self._robots)

    def forget(self, name: Hashable) -> None:
        self._robots.pop(name, None)
        self.end_episode(name, None)

    def end_episode(self, name: Hashable, success: bool | None) -> None:
        if self.recorder:
            self.recorder.finish(name, success)

    def expire(self) -> None:
        for name, robot in list(self._robots.items()):
            if not robot.is_waiting and time.monotonic() - robot.used > self._idle_seconds:
                self.forget(name)

    def explain(self, error: Exception) -> str:
        """What a client is told. Only the server's own log learns more of a fault that is not the client's."""
        self._errors.labels("client" if isinstance(error, DeftError) else "server").inc()
        if isinstance(error, DeftError):
            return str(error)[:2000].encode(errors="replace").decode()
        console.print("".join(traceback.format_exception(error)))
        return "The server failed on this request. Its log has the cause."

    def _admit(self, name: Hashable) -> _Robot:
        require(len(self._robots) < MAX_SESSIONS, f"The server is full, with {MAX_SESSIONS} sessions. Try again later.")
        return self._robots.setdefault(name, _Robot(self.policy.session(rtc=self._rtc), time.monotonic()))

    def _work(self) -> None:
        while True:
            jobs = [self._jobs.get()]
            # In powers of two, because a GPU records a graph for each size of batch.
            size = min(MAX_BATCH, 1 << (self._jobs.qsize() + 1).bit_length() - 1)
            jobs += [self._jobs.get() for _ in range(size - 1)]
            self._run([job for job in jobs if job and job[2].set_running_or_notify_cancel()])
            if None in jobs:
                return

    def _run(self, jobs: list[Job]) -> None:
        """One robot's bad call fails alone."""
        ready: list[tuple[Session, Request, Future[Chunk | None]]] = []
        for session, call, future in jobs:
            with _reporting_to(future):
                if call.reset:
                    session.reset(call.seed)
                if call.only_observes:
                    session.observe(call.observation, call.step, **call.options)  # type: ignore[arg-type]
                    future.set_result(None)
                else:
                    ready.append((session, session.prepare(call.observation, call.step, **call.options), future))
        if ready:
            self._answer(ready)

    def _answer(self, ready: list[tuple[Session, Request, Future[Chunk | None]]]) -> None:
        try:
            answers = ready[0][0].engine.act([request.job for _, request, _ in ready])
        except Exception as error:
            if len(ready) == 1:
                ready[0][2].set_exception(error)
            for each in ready if len(ready) > 1 else ():
                self._answer([each])
            return
        self._batches.observe(len(ready))
        for (session, request, future), answer in zip(ready, answers, strict=True):
            with _reporting_to(future):
                future.set_result(session.conclude(request, answer))


@contextlib.contextmanager
def _reporting_to(future: Future[Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        future.set_exception(error)
