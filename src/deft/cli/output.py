"""Results go to standard output, as a table for people or as one JSON object."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table


def unused_path(folder: str | Path, pattern: str) -> Path:
    """With the first number from 1 that gives a new name."""
    return next(path for i in itertools.count(1) if not (path := Path(folder, pattern.format(i))).exists())


def print_json(result: Any, **more: object) -> None:
    print(json.dumps(dataclasses.asdict(result) | more, default=dataclasses.asdict))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, str) else f"{cell:.{4 if cell < 1e4 else 6}g}" for cell in row))
    Console(markup=False, highlight=False, emoji=False).print(table)


def print_scores(scores: Iterable[Any]) -> None:
    print_table(
        ["Task", "Succeeded", "95% interval", "Progress", "Time to plan"],
        [
            (
                score.task,
                f"{score.success_rate:.0%} ({score.successes} of {score.episodes})",
                "{:.0%} to {:.0%}".format(*score.interval),
                f"{score.progress:.0%}",
                f"{score.latency_ms['p50']:.1f} ms",
            )
            for score in scores
        ],
    )


def print_answers(score: Any) -> None:
    rows = [
        (kind, f"{each.accuracy:.0%} of {each.questions}", "{:.0%} to {:.0%}".format(*each.interval))
        for kind, each in (*score.kinds.items(), ("all", score))
    ]
    print_table(["Questions", "Right", "95% interval"], rows)
