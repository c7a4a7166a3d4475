"""What Deft raises for input it cannot use."""

from collections.abc import Collection


class DeftError(ValueError):
    """Bad input. The message names the value, the cause and, where there is one, the fix."""


class BadClip(DeftError):
    """A fault of one generated clip, which its job survives."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise DeftError(message)


def require_choice(kind: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, f"Unknown {kind} {value!r}. Choose from: {', '.join(map(str, choices))}.")


def require_names(kind: str, given: Collection[str], expected: Collection[str]) -> None:
    """Names are matched as sets, never by order."""
    if set(given) != set(expected):
        raise DeftError(f"Wrong {kind}: got {list(given)}, expected {list(expected)}.")


def require_line(text: str, most: int, name: str) -> None:
    require(text.strip() and text.isprintable() and len(text) <= most, f"{name} is one line of 1 to {most} characters.")
