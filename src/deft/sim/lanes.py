"""Running episodes side by side."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

T = TypeVar("T")


def in_lanes(
    make: Callable[[], Any], work: Callable[[Any, int], T], episodes: Sequence[int], lanes: int
) -> Iterator[T]:
    """`work(simulator, episode)` for each episode, in order.

    Rendering releases the interpreter, so threads suffice. A simulator must stay on the thread that made it.
    """
    with ExitStack() as stack:
        made = []
        for _ in range(min(lanes, len(episodes))):
            thread = stack.enter_context(ThreadPoolExecutor(1))
            simulator = thread.submit(make).result()
            stack.callback(thread.submit, simulator.close)
            made.append((thread, simulator))
        pending: deque[Future[T]] = deque()
        stack.callback(lambda: [future.cancel() for future in pending])
        for i, episode in enumerate(episodes):
            thread, simulator = made[i % len(made)]
            pending.append(thread.submit(work, simulator, episode))
            if len(pending) > 4 * len(made):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
