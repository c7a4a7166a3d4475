"""Starting and stopping a server."""

import asyncio
import contextlib
import functools
import ipaddress
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from deft.errors import DeftError, require, require_choice
from deft.runtime.policy import Policy, load
from deft.serve.openpi import OpenPI
from deft.serve.recorder import Recorder
from deft.serve.service import Service
from deft.serve.transports import websocket, zeromq
from deft.serve.vla_eval import VlaEval

PORTS = {"openpi": 8000, "vla-eval": 8000, "rldx": 5555}


class Server:
    """Serves from a thread of its own, until `close` or the end of a `with` block.

    Args:
        policy: Or what `deft.load` takes.
        protocol: `openpi`, `rldx` or `vla-eval`.
        host: Any address but loopback needs a key.
        port: By default the protocol's usual one; 0 for any that is free.
        key: What clients must present. By default the environment's `DEFT_KEY`, if it has one.
        replan: For vla-eval, the steps between plans. By default half a chunk.
        idle_seconds: A session that is silent for this long is forgotten.
        rtc: As for `Policy.session`.
        record: A new folder in which to keep the served episodes.
        record_fps: Their rate, if the checkpoint does not know it.
    """

    def __init__(
        self,
        policy: Policy | str | Path,
        protocol: str = "openpi",
        host: str = "127.0.0.1",
        port: int | None = None,
        key: str | None = None,
        replan: int | None = None,
        idle_seconds: float = 600,
        rtc: str | None = None,
        record: str | Path | None = None,
        record_fps: float | None = None,
    ) -> None:
        key = key or os.environ.get("DEFT_KEY")
        self.protocol, self.host = protocol, check_address(protocol, host, port, key)
        require(idle_seconds > 0, f"idle_seconds must be positive, got {idle_seconds}.")
        policy = policy if isinstance(policy, Policy) else load(policy)
        require(
            not record or protocol != "rldx",
            "RLDX-1's clients do not say what they executed, so there is nothing to record.",
        )
        recorder = Recorder(Path(record), policy, record_fps) if record else None
        self._service, self._replan = Service(policy, key, idle_seconds, rtc, recorder), policy.window.interval(replan)
        self._stop: Future[None] = Future()
        started: Future[tuple[int, int]] = Future()
        serving = self._serve(PORTS[protocol] if port is None else port, idle_seconds, started)
        self._thread = threading.Thread(target=asyncio.run, args=[serving], name="deft-sockets", daemon=True)
        self._thread.start()
        self.port, self.http_port = started.result()

    @property
    def address(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'tcp' if self.protocol == 'rldx' else 'ws'}://{host}:{self.port}"

    def close(self) -> None:
        """Finish the calls that are under way, and tell clients that the server is going."""
        if not self._stop.done():
            self._stop.set_result(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _serve(self, port: int, idle_seconds: float, started: Future[tuple[int, int]]) -> None:
        service, host = self._service, self.host
        talks: dict[str, Callable[[], OpenPI | VlaEval]] = {
            "openpi": functools.partial(OpenPI, service),
            "vla-eval": functools.partial(VlaEval, service, self._replan),
        }
        async with contextlib.AsyncExitStack() as stack:
            try:
                stack.enter_context(service.running())
                own = await stack.enter_async_context(zeromq(service, host, port)) if self.protocol == "rldx" else None
                web = websocket(service, host, port + bool(own and port), talks.get(self.protocol), idle_seconds)
                http_port = await stack.enter_async_context(web)
            except Exception as error:
                is_address = isinstance(error, OSError)
                started.set_exception(DeftError(f"Cannot listen on {host}: {error}") if is_address else error)
                return
            started.set_result((own or http_port, http_port))
            stop = asyncio.wrap_future(self._stop)
            while not (await asyncio.wait([stop], timeout=idle_seconds / 10))[0]:
                service.expire()


def check_address(protocol: str, host: str, port: int | None, key: str | None) -> str:
    """Returns the numeric address that will be listened on."""
    require_choice("protocol", protocol, PORTS)
    require(port is None or 0 <= port < 65535, f"A port is from 0 to 65534, not {port}.")
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError as error:
        raise DeftError(f"The host should be an address of this machine, such as 0.0.0.0, not {host!r}.") from error
    require(key or address.is_loopback, f"Anyone who reaches {host} could use the policy. Set a key in DEFT_KEY.")
    return str(address)
