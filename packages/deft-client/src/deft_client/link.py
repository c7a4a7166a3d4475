"""One connection, with threads of its own so that a control loop never waits for the network."""

import queue
import threading
from typing import Any

import msgpack
import numpy as np
from websockets.exceptions import InvalidStatus, InvalidURI
from websockets.sync.client import ClientConnection, connect

MAX_BACKLOG = 256  # unsent messages; a link that falls further behind is as good as lost


class ServerError(RuntimeError):
    """The server refused the key or an observation. Trying again would not help."""


class Link:
    def __init__(self, address: str, key: str | None) -> None:
        self.metadata: dict[str, Any] | None = None
        self.failure: Exception | None = None
        self.replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._run, args=(address, key), daemon=True)
        self._sender.start()

    def send(self, message: dict[str, Any]) -> None:
        if self._outbox.qsize() > MAX_BACKLOG:
            self.failure = self.failure or TimeoutError("the network cannot keep up")
        self._outbox.put(msgpack.packb(message, default=_encode))  # packed now, since drivers reuse their buffers

    def close(self, wait: float = 0) -> None:
        """After what has been sent."""
        self._outbox.put(None)
        self._sender.join(wait)

    def _run(self, address: str, key: str | None) -> None:
        headers = {"Authorization": f"Api-Key {key}"} if key else None
        try:
            with connect(address, additional_headers=headers, compression=None, open_timeout=5) as connection:
                self.metadata = _unpack(connection.recv(5))
                threading.Thread(target=self._receive, args=(connection,), daemon=True).start()
                for message in iter(self._outbox.get, None):
                    connection.send(message)
        except InvalidStatus as error:
            is_final = error.response.status_code in (401, 403)
            self.failure = ServerError(f"{address} wants another key.") if is_final else error
        except InvalidURI as error:
            self.failure = ServerError(str(error))
        except Exception as error:  # whatever it is, the loop must hear of it and stop
            self.failure = self.failure or error

    def _receive(self, connection: ClientConnection) -> None:
        try:
            while True:
                self.replies.put(_unpack(connection.recv()))
        except Exception as error:
            self.failure = self.failure or error


def _encode(value: Any) -> dict[bytes, Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Cannot send {type(value).__name__} of {array.dtype}.")
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _unpack(frame: str | bytes) -> dict[str, Any]:
    def decode(entry: dict[Any, Any]) -> Any:
        return (
            np.frombuffer(entry[b"data"], entry[b"dtype"]).reshape(entry[b"shape"])
            if b"__ndarray__" in entry
            else entry
        )

    if isinstance(frame, str):
        raise ServerError(frame)
    return msgpack.unpackb(frame, object_hook=decode)
