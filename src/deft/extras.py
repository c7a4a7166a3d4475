"""Libraries that only some commands need, and names that are imported on first use."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from deft.errors import DeftError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DeftError(f"{error.name} is not installed. Run: pip install 'deft-vla[{extra}]'") from error


def lazy_names(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A package's `__getattr__`, so that importing it does not wait for PyTorch."""

    def find(name: str) -> Any:
        for home, names in homes.items():
            if name in names:
                return getattr(importlib.import_module(f"{package}.{home}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
