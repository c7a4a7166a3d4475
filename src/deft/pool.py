"""Work spread over local processes or a Ray cluster. A worker that dies is replaced, and its work is done again."""

import functools
import os
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import psutil

from deft.errors import DeftError, require
from deft.extras import import_extra

A = TypeVar("A")
B = TypeVar("B")
Make = Callable[[], AbstractContextManager[Callable[[A], B]]]
RETRIES = 3
AHEAD = 2  # items in flight for each worker, so that results do not pile up in memory
_workers: dict[str, tuple[Any, Any]] = {}  # of this process, by pool


@contextmanager
def open_pool(
    make: Make[A, B], workers: int, ray: str | None = None, gpus: int = 0
) -> Iterator[Callable[[Iterable[A]], Iterator[B]]]:
    """Yield a `map`, whose results come in order. Each process enters `make()` once, and calls what that gives.

    One local worker is this process itself. On Ray, each worker takes one core and `gpus`.
    """
    work = functools.partial(_work, uuid.uuid4().hex, make)
    if ray:
        with _on_ray(ray, work, gpus) as spread:
            yield spread
    elif workers > 1:
        with _in_processes(work, workers) as spread:
            yield spread
    else:
        with make() as worker:
            yield functools.partial(map, worker)


def _work(key: str, make: Make[A, B], item: A) -> B:
    if key not in _workers:
        _workers[key] = (context := make()), context.__enter__()
    return _workers[key][1](item)


def _in_order(items: Iterable[A], submit: Callable[[A], Any], fetch: Callable[[A, Any], B], most: int) -> Iterator[B]:
    pending: deque[tuple[A, Any]] = deque()
    for item in items:
        pending.append((item, submit(item)))
        if len(pending) >= most:
            yield fetch(*pending.popleft())
    while pending:
        yield fetch(*pending.popleft())


@contextmanager
def _in_processes(work: Callable[[A], B], workers: int) -> Iterator[Callable[[Iterable[A]], Iterator[B]]]:
    """loky's, since those of the standard library would run the user's script again."""
    import loky

    def submit(item: A) -> Any:
        threads = {"OMP_NUM_THREADS": str(max(1, loky.cpu_count() // workers))}
        executor = loky.get_reusable_executor(workers, timeout=None, initializer=_end_with_parent, env=threads)
        return executor.submit(work, item)

    def fetch(item: A, future: Any) -> B:
        for _ in range(RETRIES):
            if not isinstance(future.exception(), loky.BrokenProcessPool):
                return future.result()
            future = submit(item)
        raise DeftError(f"A worker died {RETRIES} times at one piece of work. If memory ran out, lower --workers.")

    try:
        yield lambda items: _in_order(items, submit, fetch, AHEAD * workers)
    finally:
        loky.get_reusable_executor(workers, reuse=True).shutdown(kill_workers=True)


def _end_with_parent() -> None:
    parent = psutil.Process(os.getppid())

    def watch() -> None:
        parent.wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _on_ray(address: str, work: Callable[[A], B], gpus: int) -> Iterator[Callable[[Iterable[A]], Iterator[B]]]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # which would upload the working folder
    ray = import_extra("ray", "ray")
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise DeftError(f"There is no Ray cluster at {address}: {error}") from error

    def fetch(item: A, reference: Any) -> B:
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise DeftError(f"Ray gave up on a piece of work: {error}") from error

    try:
        room = ray.cluster_resources()
        require(room.get("GPU", 0) >= gpus, f"The Ray cluster at {address} has no GPU. Add --device cpu.")
        remote = ray.remote(num_gpus=gpus, max_retries=RETRIES, max_calls=0)(lambda item: work(item))
        yield lambda items: _in_order(items, remote.remote, fetch, AHEAD * int(room.get("CPU", 1)))
    finally:
        ray.shutdown()
