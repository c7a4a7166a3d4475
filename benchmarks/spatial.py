"""The figures in docs/3d.md: python -m benchmarks.spatial DIR [RUN...]

Each run uses one core. The same command again goes on from where it stopped.
"""

import json
import sys
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import torch

import deft
from deft.assist.detect import DETECTOR
from deft.assist.locate import locate
from deft.assist.segment import SAM
from deft.data.keyposes import Keyframes
from deft.data.steps import Steps
from deft.evaluate.intervals import wilson
from deft.evaluate.recorded import plan_along
from deft.files import read_json, write_json
from deft.models.bridge.views import best_point, render
from deft.robot.depth import View
from deft.sim.skills.suite import Skill
from deft.train.run import read_record

EPISODES = 100
DEMONSTRATIONS = {"place": 120, "handover": 200}  # place has 12 instructions, each in five wordings
PPI = {"thing": "bar", "steps": 1500}
RUNS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "bridge": ("place", "bridge-tiny", {"steps": 2000}),
    "rldx": ("place", "rldx-tiny", {"picture_side": 32, "shift": 0, "learning_rate": 2e-3}),
    "ppi": ("handover", "ppi-tiny", PPI),
    "ppi-no-keyposes": ("handover", "ppi-tiny", PPI | {"without": ["keyposes"]}),
    "ppi-no-flow": ("handover", "ppi-tiny", PPI | {"without": ["flow"]}),
}


def collected(root: Path, task: str, count: int, seed: int = 0) -> Path:
    folder = root / f"{task}-{seed}"
    return folder if folder.exists() else deft.collect(f"skills/{task}", folder, count, seed, depth=True)


def position_errors(policy: deft.Policy, data: Path) -> dict[str, Any]:
    """Along unseen demonstrations, a chunk apart."""
    errors = []
    for episode in deft.open_dataset(data).episodes:
        keyframes = Keyframes(Steps([episode]), 0)
        for step, chunk in plan_along(policy, [episode], 0)[0]:
            truth = episode.action["hand"][keyframes.following(np.array([step]), 1)[0][0, 0]]
            errors.append([np.linalg.norm(chunk.spatial[name] - truth) for name in ("first_estimate", "keyposes")])
    mm = 1000 * np.array(errors)
    return {"plans": len(mm), "median mm": np.median(mm, 0).tolist(), "mean mm": mm.mean(0).tolist()}


def finding() -> dict[str, Any]:
    """How often most of the points that PPI is given lie within 10 cm of the bar's middle."""
    found = 0
    with Skill("skills/handover") as task:
        for episode in range(EPISODES // 2):
            task.reset("evaluation", 0, episode)
            picture, depth = (task.observe(["scene"], depth=True)[kind]["scene"] for kind in ("images", "depth"))
            points = locate(picture, View(depth, *task.calibration()["scene"]), "bar", DETECTOR, SAM)
            found += bool(np.median(np.linalg.norm(points - task.task.world.at("bar"), axis=1)) < 0.1)
    return {"found": found, "interval": wilson(found, EPISODES // 2)}


def speeds() -> dict[str, float]:
    points, colours = torch.rand(1, 200_000, 3) * 2 - 1, torch.randint(256, (1, 200_000, 3), dtype=torch.uint8)
    maps = torch.rand(1, 3, 224, 224)
    calls = {"render ms": lambda: render(points, colours, 224, 1.34), "best cell ms": lambda: best_point(maps)}
    return {name: 1000 * float(np.median(timeit.repeat(call, number=1, repeat=30))) for name, call in calls.items()}


def measure(root: Path, run: str) -> dict[str, Any]:
    if run not in RUNS:
        return {"speed": speeds, "detector": finding}[run]()
    task, model, recipe = RUNS[run]
    checkpoint = deft.train_policy(model, collected(root, task, DEMONSTRATIONS[task]), root / run, holdout=0, **recipe)
    score = deft.evaluate_task(policy := deft.load(checkpoint), f"skills/{task}", EPISODES)
    found = {name: getattr(score, name) for name in ("success_rate", "interval", "progress", "latency_ms")}
    found["training minutes"] = read_record(checkpoint).seconds / 60
    return found | (position_errors(policy, collected(root, task, 50, 1)) if run == "bridge" else {})


if __name__ == "__main__":
    torch.set_num_threads(1)
    (folder := Path(sys.argv[1]).resolve()).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or ["speed", *RUNS, "detector"]:
        if not (path := folder / f"{name}.json").exists():
            write_json(path, measure(folder, name))
        print(name, json.dumps(read_json(path)), flush=True)
