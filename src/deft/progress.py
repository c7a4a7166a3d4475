"""Progress and time left, on standard error: a bar in a terminal, occasional lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[..., None]]:
    """Yield `report(done, note="")`."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, TextColumn("{task.fields[note]}", markup=False), console=console)
    task = bar.add_task(title, total=total, note="")
    first: tuple[float, float] | None = None  # a resumed job does not start from zero
    printed = time.monotonic()

    def report(done: float, note: str = "") -> None:
        nonlocal first, printed
        now = time.monotonic()
        first = first or (now, done)
        if first[1] < done < total:
            left = (now - first[0]) * (total - done) / (done - first[1])
            note = f"{timedelta(seconds=round(left))} left  {note}"
        bar.update(task, completed=done, note=note)
        if not console.is_terminal and now - printed > SECONDS_BETWEEN_LINES:
            printed = now
            console.print(f"{title} {done / total:4.0%}  {note}")

    if console.is_terminal:
        with bar:
            yield report
    else:
        yield report
