"""Starting, resuming and concluding `deft adapt`."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deft.adapt import practice, recap
from deft.adapt.adapter import save_policy
from deft.adapt.agentic import Agentic
from deft.adapt.record import Adaptation, Record
from deft.adapt.report import write_report
from deft.adapt.rounds import Rounds
from deft.adapt.settings import Settings
from deft.adapt.setup import Setup, Start, set_up
from deft.data.dataset import Dataset, open_dataset
from deft.errors import require
from deft.files import new_file, new_folder, parse, read_json, write_json
from deft.jobs import claim, is_resumed
from deft.pool import open_pool
from deft.progress import console
from deft.runtime.checkpoint import open_checkpoint
from deft.sim.simulator import Simulator

MOST_WORKERS = 8
JOB, RESULT, CHECKPOINT = "adapt.json", "result.json", "checkpoint-000000000"


def adapt_policy(
    checkpoint: str | Path,
    task: str | Callable[[], Simulator] | None,
    out: str | Path,
    *,
    data: str | Path | Sequence[str | Path] = (),
    robot: str | None = None,
    device: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    **overrides: Any,
) -> Adaptation:
    """Improve a policy from its own rollouts. The same call again resumes.

    The arguments are those of `deft adapt`, but `task` may also be a function that makes a `Simulator`.
    """
    settings, out = parse(Settings, overrides, "The settings"), Path(out)
    require(workers is None or (workers > 0 and not ray), "--workers is a positive count, and does not go with --ray.")
    require(task or (data and settings.method == "recap"), "Give --task, or else --method recap with --data.")
    start = Start.open(checkpoint, robot, device, settings)
    given = [open_dataset(source, start.robot) for source in ([data] if isinstance(data, str | Path) else data)]
    setup, datasets = set_up(start, task, given) if task else (None, given)
    for root in (dataset.root for dataset in datasets):
        require(not out.resolve().is_relative_to(root.resolve()), f"{out} is inside the dataset {root}.")
    job = asdict(settings) | {"micro_batch": None, "endpoint": None}  # these may change when it resumes
    job |= {"policy": f"{start.checkpoint} {start.robot.name}", "task": setup and setup.task}
    job |= {"recorded frames": list(map(len, datasets))}
    if is_resumed(out, job, JOB) and (out / RESULT).exists():
        console.print(f"{out} has already finished.")
        return parse(Adaptation, read_json(out / RESULT), out / RESULT)
    with torch.random.fork_rng([start.device] if start.device.startswith("cuda") else []):
        torch.manual_seed(settings.seed)
        result = _online(setup, datasets, out, job, workers, ray) if setup else _offline(start, datasets, out, job)
    with new_file(out / RESULT) as draft:
        write_json(draft, asdict(result))
    return result


def _offline(start: Start, datasets: Sequence[Dataset], out: Path, job: dict[str, Any]) -> Adaptation:
    began, trainer = time.monotonic(), recap.Trainer(start, datasets)
    with claim(out, job, JOB):
        trained = trainer.train(datasets, out / "round-1")
        if not (out / CHECKPOINT).exists():
            save_policy(open_checkpoint(trained), start.robot.name, out / CHECKPOINT)
    return Adaptation(str(out / CHECKPOINT), True, time.monotonic() - began)


def _online(
    setup: Setup, datasets: Sequence[Dataset], out: Path, job: dict[str, Any], workers: int | None, ray: str | None
) -> Adaptation:
    method = (Agentic if setup.start.settings.method == "grpo" else Rounds)(setup, datasets)
    gpus = int(setup.start.device.startswith("cuda"))
    workers = workers or (1 if gpus else min(os.cpu_count() or 1, MOST_WORKERS))
    with open_pool(functools.partial(practice.worker, setup), workers, ray, gpus) as spread, claim(out, job, JOB):
        result = _result(record := method.run(out, spread), out)
        if not (out / CHECKPOINT).exists():
            method.conclude(out / CHECKPOINT, result.is_kept)
        if not (out / "report").exists():
            with new_folder(out / "report") as draft:
                write_report(draft, record, result)
    return result


def _result(record: Record, out: Path) -> Adaptation:
    assert record.before
    before, after = record.before, record.rounds[record.offered]
    chosen = after if after.beats(before) else before
    return Adaptation(
        str(out / CHECKPOINT),
        chosen is after,
        record.seconds,
        record.judge,
        (float(np.mean(before.finished)), float(np.mean(after.finished))),
        (before.success_rate, after.success_rate),
        chosen.success_rate,
        chosen.interval,
        len(before.finished),
        record.points[-1].rollouts,
        str(out / "report" / "index.html"),
    )
