"""Starting, resuming and concluding `deft synth`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deft.data.dataset import Dataset, open_dataset
from deft.errors import require
from deft.evaluate.page import write_page
from deft.files import parse
from deft.jobs import claim, remove_drafts
from deft.pool import open_pool
from deft.progress import progress
from deft.sim.simulator import Scripted
from deft.sim.tasks import open_task
from deft.synth.clips import Note, Plan, worker
from deft.synth.consistency import Calibration, Probe
from deft.synth.gather import write_clips
from deft.synth.generators import Scene, Videos
from deft.synth.inverse import InverseModel, label_scenes, train_inverse
from deft.synth.replay import disturbed, replay
from deft.synth.settings import Settings
from deft.train.start import Origin

SHOWN = 100  # kept clips, and as many rejected ones
SIMULATED_CLIPS = 1000
LABEL_ERROR = 0.1  # of an action's deviation: what the probe learns to let pass


@dataclass(frozen=True)
class Synthesis:
    dataset: str
    review: str
    recorded: int
    kept: int
    rejected: int
    completed: float | None = None
    """The share of replays that did the task."""
    probe: Calibration | None = None


def synthesize(
    data: str | Path,
    out: str | Path,
    task: str | Callable[[], Scripted] | None = None,
    *,
    workers: int = 1,
    ray: str | None = None,
    robot: str | Path | None = None,
    **chosen: Any,
) -> Synthesis:
    """Write a recording with new episodes. The arguments are those of `deft synth`; `task` may make a simulator."""
    settings, dataset, out = parse(Settings, chosen, "The settings"), open_dataset(data, robot), Path(out)
    require(workers > 0, f"Ask for at least one worker, not {workers}.")
    require(not (task and settings.restyler), "--restyler keeps the recorded actions, so it has no use for --task.")
    require(task or not settings.video_encoder, "The probe needs replays, so --video-encoder needs --task.")
    _require_usable(dataset, out)
    make = functools.partial(open_task, task) if isinstance(task, str) else task
    plan = Plan(
        str(dataset.root.resolve()), str(Path(robot).resolve()) if robot else None, out.resolve(), settings, make
    )
    with plan.simulator() as simulator:
        if simulator:
            dataset.robot.without_depth().require_signals_of(simulator.robot, f"the task {simulator.name}")
    if plan.makes_motion:
        require(
            Origin.open(settings.inverse_model).family.name in ("inverse", "rldx", "pi"),
            "The inverse model is inverse-tiny, an RLDX or a pi.",
        )
    own = len(dataset.episodes)
    total = own + (settings.episodes or (SIMULATED_CLIPS if task and not settings.animator else 3 * own))
    job = asdict(settings) | {"data": plan.data, "robot": plan.robot, "task": simulator and simulator.name}
    gpus = int(bool(settings.restyler or settings.animator) and torch.cuda.is_available())
    job |= {"endpoint": None, "recorded frames": len(dataset)}
    with open_pool(functools.partial(worker, plan), workers, ray, gpus) as spread, claim(out, job, "synth.json"):
        calibration = _prepare(plan, dataset) if plan.makes_motion else None
        remove_drafts(out / "clips")
        missing = [number for number in range(total) if not plan.folder(number).exists()]
        with progress("Making clips", len(missing)) as report:
            for done, _ in enumerate(spread(missing), 1):
                report(done)
        notes = [Note.read(plan.folder(number)) for number in range(total)]
        if not (out / "dataset").exists():
            write_clips(out / "dataset", dataset, plan, (note for note in notes if note.is_kept))
        kept, rejected = ([note for note in notes[own:] if note.is_kept == is_kept] for is_kept in (True, False))
        replays = [note.completes for note in notes if note.completes is not None]
        completed = float(np.mean(replays)) if replays else None
        made = Synthesis(
            str(out / "dataset"), str(out / "index.html"), own, len(kept), len(rejected), completed, calibration
        )
        shown = {"kept": kept, "rejected": rejected, "most": SHOWN, "judge": settings.chat}
        write_page(out, "synth/review.html", **shown, made=made, cameras=dataset.robot.camera_names)
    return made


def _require_usable(dataset: Dataset, out: Path) -> None:
    require(not out.resolve().is_relative_to(dataset.root.resolve()), f"{out} is inside the dataset {dataset.root}.")
    sizes = [camera.size or (1, 1) for camera in dataset.robot.cameras]
    is_even = sizes and not np.any(np.mod(sizes, 2))
    require(is_even, f"H.264 needs cameras whose sides are even, and {dataset.root} has {sizes}.")
    for name in dataset.robot.camera_names:
        require(not {*name} & {*"/\\"}, f"The camera {name!r} cannot name a folder. Rename it in a robot file.")


def _prepare(plan: Plan, dataset: Dataset) -> Calibration | None:
    """Train the inverse model and the probe, unless that is done."""
    settings = plan.settings
    with plan.simulator() as simulator:
        model, steps = settings.inverse_model, settings.inverse_steps
        train_inverse(
            dataset,
            plan.inverse.parent,
            model,
            steps,
            simulator,
            settings.replays,
            settings.seed,
            settings.inverse_side,
        )
        if not simulator:
            return None
        probe = Probe(dataset.robot.fps or 1, settings.video_encoder)
        if not plan.probe.exists():
            probe.fit(_alike(plan, simulator, dataset.robot.camera_names), settings.seed)
            probe.write(plan.probe)
        return probe.read(plan.probe).calibration


def _alike(plan: Plan, simulator: Scripted, cameras: list[str]) -> Iterator[tuple[Videos, Videos]]:
    """Nearly the same actions in two looks of one scene.

    A recorded clip and its replay would not do: its start state is unknown, and a demonstrator may have been pushed.
    """
    seed, count = plan.settings.seed, plan.settings.replays // 2
    random, scenes = np.random.default_rng(seed), (Scene("validation", seed, number) for number in range(count))
    with progress("Making examples for the probe", count) as report:
        for scene, action in label_scenes(InverseModel(plan.inverse), simulator, scenes, cameras):
            near = disturbed(action, LABEL_ERROR * random.random(), random, is_steady=False)
            yield (
                replay(simulator, scene, action, cameras, True)[0].videos,
                replay(simulator, scene, near, cameras)[0].videos,
            )
            report(scene.number + 1)
