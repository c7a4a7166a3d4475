"""Starting, resuming and concluding `deft synth`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from deft.assist.segment import SAM
from deft.data.dataset import Dataset, Episode, open_dataset
from deft.data.outcomes import COLUMNS
from deft.data.writer import Recording, write_dataset
from deft.errors import require
from deft.evaluate.page import write_page
from deft.jobs import claim, remove_drafts
from deft.pool import open_pool
from deft.progress import progress
from deft.synth.clips import Note, Plan, worker

MOST_EPISODES = 100_000
SHOWN = 100  # kept clips, and as many rejected ones


@dataclass(frozen=True)
class Synthesis:
    dataset: str
    review: str
    recorded: int
    kept: int
    rejected: int


def synthesize(
    data: str | Path,
    out: str | Path,
    *,
    episodes: int | None = None,
    seed: int = 0,
    segmenter: str = SAM,
    restyler: str | None = None,
    steps: int = 30,
    chat: str | None = None,
    endpoint: str | None = None,
    workers: int = 1,
    ray: str | None = None,
    robot: str | Path | None = None,
) -> Synthesis:
    """Write a recording with restyled copies of its episodes. The arguments are those of `deft synth`."""
    dataset, out = open_dataset(data, robot), Path(out)
    own, count = len(dataset.episodes), 3 * len(dataset.episodes) if episodes is None else episodes
    require(0 < count <= MOST_EPISODES, f"Ask for 1 to {MOST_EPISODES} episodes, not {count}.")
    require(seed >= 0 and min(steps, workers) > 0, "The seed must not be negative, and steps and workers are positive.")
    require(chat or not endpoint, "Name the endpoint's model with --chat.")
    require(not out.resolve().is_relative_to(dataset.root.resolve()), f"{out} is inside the dataset {data}.")
    sizes = [camera.size or (1, 1) for camera in dataset.robot.cameras]
    require(
        sizes and not np.any(np.mod(sizes, 2)), f"H.264 needs cameras whose sides are even, and {data} has {sizes}."
    )
    for name in dataset.robot.camera_names:
        require(
            "/" not in name and "\\" not in name,
            f"The camera {name!r} cannot name a folder. Rename it in a robot file.",
        )
    paths = str(dataset.root.resolve()), str(Path(robot).resolve()) if robot else None, str(out.resolve())
    plan = Plan(*paths, seed, segmenter, restyler, steps, chat, endpoint)
    job = asdict(plan) | {"out": None, "endpoint": None, "episodes": count, "recorded frames": len(dataset)}
    gpus = int(bool(restyler) and torch.cuda.is_available())
    with open_pool(functools.partial(worker, plan), workers, ray, gpus) as spread, claim(out, job, "synth.json"):
        remove_drafts(out / "clips")
        missing = [number for number in range(own + count) if not plan.folder(number).exists()]
        with progress("Making clips", len(missing)) as report:
            for done, _ in enumerate(spread(missing), 1):
                report(done)
        notes = [Note.read(plan.folder(number)) for number in range(own + count)]
        if not (out / "dataset").exists():
            write_dataset(out / "dataset", dataset.robot, _recordings(dataset, plan, notes))
        kept, rejected = ([note for note in notes[own:] if note.is_kept == is_kept] for is_kept in (True, False))
        shown = {"kept": kept, "rejected": rejected, "most": SHOWN, "recorded": own, "judge": chat}
        write_page(out, "synth/review.html", **shown, cameras=dataset.robot.camera_names)
    return Synthesis(str(out / "dataset"), str(out / "index.html"), own, len(kept), len(rejected))


def _recordings(dataset: Dataset, plan: Plan, notes: Sequence[Note]) -> Iterator[Recording]:
    for note in (note for note in notes if note.is_kept):
        episode = dataset.episodes[note.number % len(dataset.episodes)]
        videos = {name: plan.folder(note.number) / f"{i}.mp4" for i, name in enumerate(dataset.robot.camera_names)}
        facts = {
            "synth.source": note.source,
            "synth.generator": note.generator,
            "synth.plausibility": note.plausibility or 0,
            "synth.recaptioned": bool(note.caption),
        }
        columns = _labels(episode) | {name: np.full(len(episode), value) for name, value in facts.items()}
        yield Recording(
            note.caption or episode.instructions, videos, episode.state, episode.action, episode.physics, columns
        )


def _labels(episode: Episode) -> dict[str, np.ndarray]:
    """Those that training reads. They hold for a restyled copy too."""
    names = (name for name in episode.rows.columns() if name in (*COLUMNS, "subtask") or name.startswith("objects."))
    return {name: episode.column(name) for name in names}
