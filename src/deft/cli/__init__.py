"""The `deft` command. Each file here turns options into one call and prints the result."""

import io
import sys
from collections.abc import Callable, Sequence

import tyro

from deft.cli import adapt, bench, collect, data, demo, evaluate, navigate, serve, share, standup, synth, train, verify
from deft.errors import DeftError

COMMANDS: dict[str, Callable[..., int | None]] = {
    "demo": demo.main,
    "collect": collect.main,
    "data check": data.check,
    "data view": data.view,
    "data import": data.import_hdf5,
    "data reword": data.reword,
    "train": train.main,
    "eval": evaluate.main,
    "adapt": adapt.main,
    "synth": synth.main,
    "synth vqa": synth.vqa,
    "navigate": navigate.main,
    "navigate map": navigate.map_bags,
    "standup train": standup.train,
    "standup eval": standup.evaluate,
    "standup play": standup.play,
    "standup export": standup.export,
    "serve": serve.main,
    "verify": verify.main,
    "bench": bench.main,
    "export": share.export,
    "push": share.push,
}


def main(args: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names come from users' files, and terminals may be ASCII
    words = list(sys.argv[1:] if args is None else args)
    if " ".join(words[:2]) in COMMANDS:
        words[:2] = [" ".join(words[:2])]
    try:
        status = tyro.extras.subcommand_cli_from_dict(
            COMMANDS,
            prog="deft",
            description="Train, adapt and serve vision-language-action robot policies.",
            args=words,
            config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
        )
    except (DeftError, OSError) as error:
        print(f"deft: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("deft: stopped. Repeat the command to go on from what was saved.", file=sys.stderr)
        return 130
    return status or 0
