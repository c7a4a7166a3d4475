"""The figures in docs/standup.md: python -m benchmarks.standup DIR [RUN...]

Each run uses one core, and goes on from where it stopped. `g1` scores the policy that comes with Deft.
"""

import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import deft
from deft.evaluate.timing import timed
from deft.standup.checkpoint import load_controller
from deft.standup.environment import FINAL_BOUND, open_environment
from deft.standup.practice import Help, Practice
from deft.standup.scene import Detail
from deft.standup.settings import Settings
from deft.standup.tasks import TASKS

SHORT = {"steps": 7_500_000, "full_model": 0.05}
RUNS: dict[str, dict[str, Any]] = {
    "short": SHORT,
    "no-l2c2": SHORT | {"without": ("l2c2",)},
    "one-critic": SHORT | {"without": ("critics",)},
    "no-pull": SHORT | {"pull": 0.0},
}


@torch.no_grad()
def speed(detail: Detail, robots: int = 256, steps: int = 300) -> dict[str, float]:
    """Of training's environment, with rewards, observations and restarts, beside MuJoCo's own share of that time."""
    controller, cpu, inside, whole = load_controller(None), torch.device("cpu"), [], 0.0
    world = open_environment(controller.scene.humanoid, detail, ["ground"] * robots, cpu, np.random.default_rng(0))
    practice = Practice(world, Settings(), Help(torch.zeros(robots), torch.full((robots,), FINAL_BOUND)))
    rollout = world.physics._pool.rollout
    world.physics._pool = SimpleNamespace(rollout=lambda *a, **k: inside.append(timed(lambda: rollout(*a, **k))))
    for _ in range(steps):
        action, began = controller.actor(practice.seen[0]), time.perf_counter()
        practice.step(action)
        whole += time.perf_counter() - began
    return {"physics steps a second": robots * steps * len(world.ends) / whole, "share of raw": sum(inside) / whole}


def show(model: str | Path, **options: Any) -> None:
    print(model, options, json.dumps(asdict(deft.evaluate_standup(model, **options))), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:] or ["g1", "speed", *RUNS]:
        if name == "speed":
            print(name, {detail: speed(detail) for detail in ("simple", "full")})
        elif name == "g1":
            for options in (
                *({"task": task} for task in TASKS),
                {"ground_friction": 0.1},
                {"seed": 1, "episodes": 1000},
            ):
                show(name, **options)
        else:
            done = deft.train_standup(run := Path(sys.argv[1], name), device="cpu", **RUNS[name])
            print(name, f"{done.steps} steps in {done.seconds / 60:.1f} minutes")
            show(run)
