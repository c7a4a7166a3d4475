"""Samples a second over one shuffled epoch of 4-frame windows, 2 steps apart. Give it a LeRobot dataset's folder."""

import os
import sys
import tempfile
import time

import deft
from deft.data.steps import Moments, Steps
from deft.data.windows import Shuffled, Streamed
from deft.robot.images import ImageRule
from deft.robot.window import Window, spaced
from deft.train.feed import BUFFER_BYTES

BATCH = 32


def epoch(name: str, sampler: type[Shuffled | Streamed], room: float) -> None:
    began = time.perf_counter()
    steps = Steps(deft.open_dataset(sys.argv[1]).episodes)
    loader = sampler(Moments(steps, steps.starts, steps.ends), Window(16, spaced(4, 2)), ImageRule(), 0, room)
    count = sum(len(loader.take(first, BATCH)[0]) for first in range(0, len(steps) - BATCH + 1, BATCH))
    print(f"{name}: {count / (time.perf_counter() - began):.0f} samples a second, opening included", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["DEFT_CACHE"]:
        epoch("filling the cache", Shuffled, 50e9)
        epoch("cached", Shuffled, 50e9)
        epoch("no cache", Streamed, BUFFER_BYTES)
