"""Each command at a usual size and at ten times that: python -m benchmarks.commands DIR [NAME...]

Prints wall seconds and peak memory, start-up included. DIR must be new, unless names are given.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np

COMMANDS = {  # the usual size, and the command, in which {n} is a size and {x} is 1 or 10
    "help": (0, "--help"),
    "collect": (20, "collect --task skills/place --episodes {n} --out collect-{x}"),
    "import": (10, "data import demos-{x}.hdf5 --instruction lift --out import-{x}"),
    "check": (20, "data check collect-{x}"),
    "view": (20, "data view collect-{x} --save view-{x}.rrd"),
    "train": (20, "train --model rldx-tiny --data collect-{x} --steps 20 --out train-{x}"),
    "score": (20, "eval train-1 --data collect-{x} --plot score-{x}.png"),
    "rollouts": (3, "eval train-1 --task skills/place --episodes {n}"),
    "vqa": (300, "synth vqa --data collect-10 --count {n} --out vqa-{x}"),
    "navigate": (1, "navigate --width 160 --episodes {n} --json"),
    "standup": (100, "standup eval --episodes {n}"),
    "play": (0, "standup play --out play-{x}.mp4"),
}


def write_demonstrations(path: Path, count: int) -> None:
    """Of LIBERO's size."""
    ramp = np.add.outer(np.arange(150), np.arange(128 * 128 * 3) // 400).astype(np.uint8).reshape(150, 128, 128, 3)
    with h5py.File(path, "w") as file:
        for i in range(count):
            numbers = np.random.default_rng(i).normal(size=(150, 7))
            for name, x in {"actions": numbers, "obs/robot0_eef_pos": numbers[:, :3], "obs/top_image": ramp}.items():
                file[f"data/demo_{i}/{name}"] = x


def measure(words: str, folder: Path) -> str:
    began, environment = time.perf_counter(), os.environ | {"DEFT_CACHE": str(folder.resolve() / "cache")}
    with (folder / "log.txt").open("a") as log:
        command = [sys.executable, "-m", "deft", *words.split()]
        _, status, usage = os.wait4(
            subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log).pid, 0
        )
    seconds = time.perf_counter() - began
    return f"failed: see {log.name}" if status else f"{seconds:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB"


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=len(sys.argv) > 2)
    for name in sys.argv[2:] or COMMANDS:
        size, words = COMMANDS[name]
        for times in (1, 10) if size else (1,):
            if name == "import":
                write_demonstrations(folder / f"demos-{times}.hdf5", size * times)
            print(name, size * times, measure(words.format(n=size * times, x=times), folder), flush=True)
