"""Libraries that only some commands need."""

import importlib
from typing import Any

from deft.errors import DeftError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DeftError(f"{error.name} is not installed. In Deft's folder, run: pip install '.[{extra}]'") from error
