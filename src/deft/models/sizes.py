"""Refusing a config that no model could have, before time or memory is spent on it."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from deft.errors import require

MOST_REPEATS = 4096  # layers, frames or steps, each of which is looped over
MOST = 1 << 26  # of anything else: the pixels of the largest picture
REPEATS = r"(depth|frames|horizon|length|steps)$"
NEVER_ZERO = r"(heads|patch|merge|multiple|max_area|memory\.tokens|length|horizon|\.steps)$"


def require_sizes(config: object) -> None:
    for name, value in _counts(config, "config"):
        least, most = int(bool(re.search(NEVER_ZERO, name))), MOST_REPEATS if re.search(REPEATS, name) else MOST
        require(least <= value <= most, f"The model's {name} is {value}, and must be {least} to {most}.")


def _counts(content: object, name: str) -> Iterator[tuple[str, int]]:
    if is_dataclass(content):
        for spec in fields(content):
            yield from _counts(getattr(content, spec.name), f"{name}.{spec.name}")
    elif isinstance(content, tuple):
        for item in content:
            yield from _counts(abs(item) if isinstance(item, int) else item, name)  # offsets count backwards
    elif isinstance(content, int) and not name.endswith("min_token"):  # FAST's is a coefficient, and negative
        yield name, content
