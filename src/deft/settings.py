"""Settings that are dataclass fields with a range and a line of help, so that each is also a command's flag."""

import math
from dataclasses import field, fields
from typing import Any

from deft.errors import require

UP_TO_ONE = {"least": 0, "below": math.nextafter(1, 2)}
POSITIVE = {"least": math.ulp(0)}
SHARE = {"least": 0, "below": 1}


def setting(default: Any, help: str, least: float = 0, below: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "below": below})


def require_ranges(settings: Any) -> None:
    for spec in fields(settings):
        if isinstance(value := getattr(settings, spec.name), int | float):
            least, below = spec.metadata["least"], spec.metadata["below"]
            limit = " and at most 1" if below == UP_TO_ONE["below"] else f" and below {below}" * (below < math.inf)
            wanted = "positive" if 0 < least < 1 else f"at least {least}{limit}"
            require(least <= value < below, f"{spec.name} must be {wanted}, got {value}.")
