"""The figures in docs/navigation.md: python -m benchmarks.navigation DIR [RUN...]

Each run uses one core. The same command again goes on from where it stopped.
"""

import json
import sys
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

import deft
from deft.files import read_json, write_json
from deft.navigation.search import Search
from deft.navigation.settings import Settings

RUNS: dict[str, tuple[int, dict[str, Any]]] = {
    "two": (100, {}),
    "one": (100, {"robots": 1}),
    "four": (30, {"robots": 4}),
    "drop-out": (30, {"drop_out": 20}),
    "cost-utility": (30, {}),
    "nearest": (30, {"assigner": "nearest"}),
    "model": (30, {"chat": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"}),
    "drift": (30, {"drift": 0.02}),
    "drift-lidar": (10, {"drift": 0.02, "lidar": True}),
}


def speed() -> dict[str, Any]:
    """At 640x480, for all 500 steps: the target is nearly always missed."""
    times = []
    for number in range(2):
        deque((search := Search(Settings(miss=0.9999), number, None)).run(is_filmed=False), 0)
        times.append(search.outcome.step_ms)
    return {"ms by hundred steps": np.reshape(times, (2, 5, -1)).mean((0, 2)).tolist(), "p99": np.quantile(times, 0.99)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or ["speed", *RUNS]:
        if not (path := folder / f"{name}.json").exists():
            write_json(
                path, speed() if name == "speed" else asdict(deft.navigate(RUNS[name][0], width=160, **RUNS[name][1]))
            )
        print(name, json.dumps(read_json(path)), flush=True)
