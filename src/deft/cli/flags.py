"""A dataclass of settings as options, each of which counts only if it is given."""

from dataclasses import fields, make_dataclass
from typing import Annotated, Any

import tyro


def flags(settings: Any) -> Any:
    return make_dataclass("Flags", [_flag(spec) for spec in fields(settings) if spec.metadata])


def given(options: Any) -> dict[str, Any]:
    found = {name: value for name, value in vars(options).items() if value is not False and value is not None}
    return {name.removeprefix("no_"): False if name.startswith("no_") else value for name, value in found.items()}


def _flag(spec: Any) -> tuple[str, Any, bool | None]:
    if spec.type is bool and spec.default:
        return f"no_{spec.name}", Annotated[bool, tyro.conf.arg(help=f"Do not {spec.metadata['help'].lower()}")], False
    kind, unset = (bool, False) if spec.type is bool else (spec.type | None, None)
    return spec.name, Annotated[kind, tyro.conf.arg(help=spec.metadata["help"], help_behavior_hint="")], unset
