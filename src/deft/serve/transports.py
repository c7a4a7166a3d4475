"""Sockets. Who may connect is decided here; what is said is the protocols' business."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from urllib.parse import parse_qs, urlsplit

import zmq
import zmq.asyncio
from prometheus_client import generate_latest
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from deft.errors import DeftError
from deft.runtime.wire import MAX_MESSAGE, pack_rldx
from deft.serve import rldx
from deft.serve.openpi import OpenPI
from deft.serve.service import MAX_SESSIONS, Service
from deft.serve.vla_eval import VlaEval

HEALTH = {"/healthz": "OK\n", "/health": '{"status": "ok"}'}  # openpi's and vla-eval's
QUIET = logging.Logger("deft.serve.sockets", logging.CRITICAL)  # a client that vanishes is no news


@contextlib.asynccontextmanager
async def websocket(
    service: Service, host: str, port: int, converse: Callable[[], OpenPI | VlaEval] | None, idle_seconds: float
) -> AsyncIterator[int]:
    """Health and metrics; and with `converse`, a protocol. Yields the port."""

    def screen(connection: ServerConnection, request: Request) -> Response | None:
        address = urlsplit(request.path)
        keys = [
            value.removeprefix("Api-Key ").removeprefix("Bearer ") for value in request.headers.get_all("Authorization")
        ]
        if address.path in HEALTH:
            return connection.respond(HTTPStatus.OK, HEALTH[address.path])
        if request.headers.get_all("Origin"):  # which browsers always send, and robots' clients do not
            return connection.respond(HTTPStatus.FORBIDDEN, "A web page may not connect.\n")
        if not service.admits(next(iter(keys + parse_qs(address.query).get("key", [])), None)):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Api-Key <key>`.\n")
        if address.path == "/metrics":
            return connection.respond(HTTPStatus.OK, generate_latest(service.metrics).decode())
        if not converse:
            return connection.respond(HTTPStatus.NOT_FOUND, "This port has only /healthz and /metrics.\n")
        if len(server.connections) >= MAX_SESSIONS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "The server is full.\n")
        return None

    async def talk(connection: ServerConnection) -> None:
        assert converse
        protocol = converse()
        try:
            if greeting := protocol.greeting():
                await connection.send(greeting)
            while True:
                # A session that remembers ends with its connection, so that its robot hears of it.
                async with asyncio.timeout(idle_seconds if service.policy.window.reach else None):
                    frame = await connection.recv()
                try:
                    reply: bytes | str | None = await protocol.answer(frame)
                except Exception as error:
                    reply = protocol.refusal(service.explain(error))
                if reply is not None:
                    with contextlib.suppress(ConnectionClosed):  # what it sent before leaving must still be recorded
                        await connection.send(reply)
        except TimeoutError:
            await connection.close(reason=f"The session was idle for {idle_seconds:g} s.")
        except ConnectionClosed:
            pass
        finally:
            service.forget(protocol)

    options = {"max_size": MAX_MESSAGE, "max_queue": 2, "compression": None, "close_timeout": 2, "ping_timeout": None}
    async with serve(talk, host, port, process_request=screen, logger=QUIET, **options) as server:  # type: ignore[arg-type]
        yield next(iter(server.sockets)).getsockname()[1]


@contextlib.asynccontextmanager
async def zeromq(service: Service, host: str, port: int) -> AsyncIterator[int]:
    """A router looks to each client like the original's reply socket, and serves them all at once. Yields the port."""
    waiting: dict[bytes, asyncio.Task[None]] = {}

    async def reply(envelope: list[bytes], frame: bytes) -> None:
        try:
            content = await rldx.answer(service, envelope[0], frame)
        except Exception as error:
            content = {"error": service.explain(error)}
        del waiting[envelope[0]]
        await socket.send_multipart([*envelope, pack_rldx(content)])

    async def listen() -> None:
        while True:
            *envelope, frame = await socket.recv_multipart()
            if envelope[0] in waiting or len(waiting) >= MAX_SESSIONS:
                await socket.send_multipart(
                    [*envelope, pack_rldx({"error": service.explain(DeftError("The server is busy."))})]
                )
            else:
                waiting[envelope[0]] = asyncio.create_task(reply(envelope, frame))
            await asyncio.sleep(0)  # receiving does not yield while messages are ready

    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.maxmsgsize, socket.rcvhwm, socket.sndhwm, socket.linger, socket.ipv6 = (
            MAX_MESSAGE,
            2,
            8,
            500,
            ":" in host,
        )
        try:
            socket.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        except zmq.ZMQError as error:
            raise DeftError(f"Cannot listen on {host}:{port}: {error}") from error
        listener = asyncio.create_task(listen())
        try:
            yield int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        finally:
            listener.cancel()
            await asyncio.gather(listener, *waiting.values(), return_exceptions=True)
