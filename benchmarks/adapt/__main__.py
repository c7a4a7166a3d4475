"""The figures in docs/adapting.md: python -m benchmarks.adapt DIR [RUN...]

Each run uses one core. The same command again goes on from where it stopped, and several may share the folder.
"""

import functools
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

import deft
from benchmarks.adapt.tasks import Dawdler, open_any
from deft.data.writer import write_dataset
from deft.files import read_json, write_json
from deft.sim.collect import demonstrate

EPISODES = 100
TINY = {"picture_side": 32, "holdout": 0, "state_noise": 0.2}
PLAIN = TINY | {"state_noise": 0, "shift": 0, "learning_rate": 2e-3}
STARTS = {  # task, demonstrations, recipe
    "hand": ("skills/hand", 60, TINY | {"steps": 900}),
    "handover": ("skills/handover", 20, PLAIN | {"steps": 600}),
    "push": ("metaworld/push", 25, TINY | {"steps": 800}),
    "mixed": ("skills/hand", 150, TINY | {"steps": 1500}),
}
SHORT = {"rounds": 1}
BRIEF = SHORT | {"rollouts": 192, "steps": 300, "episodes": 32}  # a hint takes seconds on a CPU
SUBGOALS = ["reach the ball", "grasp it", "carry it to the tray", "let go"]
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "hand": ("hand", {}),
    "hand-1": ("hand", SHORT | {"seed": 1}),
    "hand-2": ("hand", SHORT | {"seed": 2}),
    "handover": ("handover", {"rounds": 2}),
    "push": ("push", {"rollouts": 512, "rounds": 2}),
    "sparse": ("hand", {"critic": "truth", "without": ["rehearsal"], "group": 8}),
    "no-weights": ("hand", SHORT | {"without": ["weights"]}),
    "no-hints": ("hand", BRIEF),
    "hints": ("hand", BRIEF | {"chat": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "subgoals": SUBGOALS}),
    "can": ("hand", SHORT | {"task": "can"}),
    "banked": ("hand", SHORT | {"bank": "bank"}),
    "visit": ("hand", {"task": "visit", "bank": "bank", "critic": "truth", "rounds": 1, "rollouts": 256, "steps": 200}),
    "memory": ("hand", SHORT | {"task": "can", "bank": "memory"}),
    "random-memory": ("hand", SHORT | {"task": "can", "bank": "random-memory", "without": ["similarity"]}),
    "recap": ("mixed", {"method": "recap", "rollouts": 96, "value_steps": 400, "steps": 1000}),
}


def start_of(root: Path, name: str) -> Path:
    (task, count, recipe), data = STARTS[name], root / "data" / name
    with FileLock(root / f"{name}.lock"):
        if not data.exists():
            with Dawdler(task) if name == "mixed" else open_any(task) as simulator:
                write_dataset(data, simulator.robot, (demonstrate(simulator, 0, i) for i in range(count)))
        return deft.train_policy("rldx-tiny", data, root / "starts" / name, **recipe)


def score(checkpoint: Path, task: str) -> dict[str, Any]:
    path = checkpoint.parent / f"{task.replace('/', '-')}.score.json"
    if not path.exists():
        found = deft.evaluate_task(checkpoint, functools.partial(open_any, task), EPISODES)
        write_json(path, {name: getattr(found, name) for name in ("success_rate", "interval", "steps_to_finish")})
    return read_json(path)


def measure(root: Path, name: str) -> dict[str, Any]:
    start, settings = RUNS[name][0], dict(RUNS[name][1])
    checkpoint, task, out = start_of(root, start), settings.pop("task", STARTS[start][0]), root / "runs" / name
    if bank := settings.get("bank"):
        settings["bank"] = str(root / bank)
        if bank == name and not (root / bank).exists():  # a copy, so that no run recalls another's result
            shutil.copytree(root / "bank", root / bank)
    make = functools.partial(open_any, task)
    result = deft.adapt_policy(checkpoint, make, out, data=root / "data" / start, workers=1, **settings)
    record = read_json(out / "report" / "record.json")
    return {
        "run": name,
        "before": score(checkpoint, task),
        "after": score(Path(result.checkpoint), task),
        "is_kept": result.is_kept,
        "rollouts": result.rollouts,
        "minutes": result.seconds / 60,
        "held out, by round": [np.mean(tally["succeeded"]) for tally in (record["before"], *record["rounds"])],
        "judged": [np.mean(tally["finished"]) for tally in (record["before"], *record["rounds"])],
    } | {key: record[key] for key in ("subgoals", "recalled", "is_warm", "meter")}


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    (folder := Path(sys.argv[1]).resolve()).mkdir(parents=True, exist_ok=True)
    for run in sys.argv[2:] or RUNS:
        try:
            print(json.dumps(measure(folder, run)), flush=True)
        except deft.DeftError as error:
            print(json.dumps({"run": run, "refused": str(error)}), flush=True)
