"""The `deft` command. Each file here turns options into one call and prints the result."""

import sys
from collections.abc import Callable, Sequence

import tyro

from deft.cli import bench, collect, demo, evaluate, train
from deft.errors import DeftError

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.main,
    "collect": collect.main,
    "train": train.main,
    "eval": evaluate.main,
    "bench": bench.main,
}


def main(args: Sequence[str] | None = None) -> int:
    try:
        tyro.extras.subcommand_cli_from_dict(
            COMMANDS,
            prog="deft",
            description="Train, adapt and serve vision-language-action robot policies.",
            args=args,
            config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
        )
    except (DeftError, OSError) as error:
        print(f"deft: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("deft: stopped. Training goes on from its last checkpoint when you repeat the command.", file=sys.stderr)
        return 130
    return 0
