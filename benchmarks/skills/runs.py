"""The runs behind the skills table. Each uses one core, and its data and scores are kept in a folder."""

import functools
import json
import subprocess
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

import deft
from deft.files import new_file, read_json, write_json
from deft.sim.skills.suite import SKILLS, Skill
from deft.train.run import read_record

EPISODES = 100
DEMONSTRATIONS = {
    "place": 2000,
    "sequence": 800,
    "conveyor": 1500,
    "ball": 1500,
    "box": 700,
    "shell": 600,
    "plug": 800,
    "fragile": 500,
    "handover": 300,
    "hand": 300,
}
MODULE_MINUTES = {
    "conveyor": ("motion", 5),
    "ball": ("motion", 5),
    "box": ("memory", 6),
    "shell": ("memory", 8),
    "plug": ("physics", 1.5),
    "fragile": ("physics", 2.5),
}
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Run:
    weights: dict[str, float]
    """The tasks that it learns, and their shares."""
    minutes: float
    recipe: str = "tiny"
    start: str | None = None
    """The run that it goes on from."""
    preset: str = "rldx-tiny"
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def all_minutes(self) -> float:
        return self.minutes + (RUNS[self.start].all_minutes if self.start else 0)


def _shares(*weights: float) -> dict[str, float]:
    return dict(zip(SKILLS, weights, strict=True))


# Every colour is named in a sequence, so what the colours mean has to be learned from single moves first.
RUNS = {
    "place": Run({"place": 1}, 4, settings={"batch_size": 64, "learning_rate": 3e-3}),
    "sequence": Run({"place": 1, "sequence": 5}, 11, start="place", settings={"batch_size": 64}),
    "handover": Run({"handover": 1}, 2.5),
    "hand": Run({"hand": 1}, 2),
}
for _task, (_module, _minutes) in MODULE_MINUTES.items():
    RUNS[_task] = Run({_task: 1}, _minutes, settings={"modules": [_module]})
    RUNS[f"{_task}-without"] = Run({_task: 1}, _minutes)
RUNS["conveyor-frames"] = Run({"conveyor": 1}, RUNS["conveyor"].minutes, settings={"frames": 4})
RUNS["plug-no-future"] = Run({"plug": 1}, RUNS["plug"].minutes, settings={"modules": ["physics"], "physics_weight": 0})
RUNS["pretrain"] = Run(_shares(1, 4, 1, 1, 0.5, 0.5, 0.5, 1, 1.5, 1), 15, "pretrain", "sequence")
RUNS["midtrain"] = Run(_shares(1, 3, 3, 3, 1, 3, 0.7, 1.3, 0.7, 0.5), 70, "midtrain", "pretrain")
RUNS["finetune"] = Run(_shares(0.3, 4, 2.5, 2, 2.5, 1.2, 0.4, 1.2, 1, 1), 20, "finetune", "midtrain")

FAMILY_MINUTES = {"pi0": 4, "pi05": 6, "pi0-fast": 10, "rdt": 6, "rt2": 11, "oft": 5}
for _family, _minutes in FAMILY_MINUTES.items():
    RUNS[_family] = Run({"place": 1}, _minutes, "family", preset=f"{_family}-tiny")
RUNS["oft"] = replace(RUNS["oft"], settings={"head": "tokens"})
RUNS["rdt-handover"] = Run({"handover": 1}, 4, "family", preset="rdt-tiny", settings={"batch_size": 32})
RUNS["pi05-sequence"] = Run({"place": 1, "sequence": 3}, 14, "family", "pi05", "pi05-tiny", {"modules": ["subtasks"]})


class Swapped(Skill):
    """Gives each episode the instruction of another."""

    def start(self, random: np.random.Generator) -> None:
        decoy, own = np.random.default_rng(random.integers(2**63)), random
        super().start(decoy)
        instruction = self.task.instruction
        super().start(own)
        self.task.instruction = instruction


@dataclass(frozen=True)
class Folder:
    root: Path

    def data(self, task: str) -> Path:
        path = self.root / "data" / task
        with FileLock(self.root / f"{task}.lock"):
            return path if path.exists() else deft.collect(f"skills/{task}", path, DEMONSTRATIONS[task])

    @functools.cache  # noqa: B019 (one folder lives as long as the process)
    def checkpoint(self, name: str) -> Path:
        run = RUNS[name]
        with FileLock(self.root / f"{name}.run.lock"):  # another process may be training the run that this goes on from
            return deft.train_policy(
                self.checkpoint(run.start) if run.start else run.preset,
                [self.data(task) for task in run.weights],
                self.root / "runs" / name,
                recipe=HERE / f"{run.recipe}.toml",
                minutes=run.minutes,
                weights=list(run.weights.values()),
                **run.settings,
            )

    def policy(self, name: str, task: str) -> deft.Policy:
        return deft.load(self.checkpoint(name), robot=SKILLS[task.removesuffix("-hard")].body.name)

    def score(self, name: str, task: str, swapped: bool = False, delay: int = 0, rtc: bool = True) -> dict[str, Any]:
        def measure() -> dict[str, Any]:
            make = functools.partial(Swapped if swapped else Skill, f"skills/{task}")
            score = deft.evaluate_task(self.policy(name, task), make, EPISODES, delay=delay, rtc=rtc)
            return asdict(score) | {"steps": read_record(self.checkpoint(name)).step}

        return self._kept(f"{name} {task}" + " swapped" * swapped + f" late {delay} rtc {rtc}" * bool(delay), measure)

    def diffusion_score(self, task: str, python: str) -> dict[str, Any]:
        def measure() -> dict[str, Any]:
            arguments = self.data(task), f"skills/{task}", RUNS[task].minutes, EPISODES
            command = [python, HERE / "diffusion_policy.py", *map(str, arguments)]
            return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

        return self._kept(f"diffusion {task}", measure)

    def _kept(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self.root / "scores" / f"{name}.json"
        if not path.exists():
            found = measure()
            path.parent.mkdir(exist_ok=True)
            with new_file(path) as draft:
                write_json(draft, found)
        return read_json(path)
