"""From a job's clips to one LeRobot dataset."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from deft.data.dataset import Dataset
from deft.data.outcomes import COLUMNS, CORRECTED
from deft.data.writer import Recording, write_dataset
from deft.files import reading
from deft.synth.clips import LABELS, RECORDED, Note, Plan


def write_clips(folder: Path, dataset: Dataset, plan: Plan, notes: Iterable[Note]) -> None:
    """Video shows no forces, subtasks or poses of things. So where motions are new, no episode keeps those."""
    robot = replace(dataset.robot.without_depth(), physics=() if plan.makes_motion else dataset.robot.physics)
    write_dataset(folder, robot, (_recording(dataset, plan, note) for note in notes))


def _recording(dataset: Dataset, plan: Plan, note: Note) -> Recording:
    episode, folder = dataset.episodes[note.number % len(dataset.episodes)], plan.folder(note.number)
    videos = {name: folder / f"{i}.mp4" for i, name in enumerate(dataset.robot.camera_names)}
    names, state, action, length = episode.rows.columns(), episode.state, episode.action, len(episode)
    instruction: str | list[str] = episode.instructions
    columns: dict[str, Any] = {
        name: episode.column(name).reshape(length, -1).any(1) for name in COLUMNS if name in names
    }
    if not plan.makes_motion:
        columns |= {name: episode.column(name) for name in names if name == "subtask" or name.startswith("objects.")}
    elif note.generator != RECORDED:
        with reading(folder / LABELS, SafetensorError):
            labels = load_file(folder / LABELS)
            state, action = (
                {n: labels[f"{kind}/{n}"] for n in own} for kind, own in (("state", state), ("action", action))
            )
        instruction, length = note.instruction, len(next(iter(action.values())))
        columns = {name: np.full(length, name != CORRECTED) for name in columns}
    facts = {
        "synth.source": note.source,
        "synth.generator": note.generator,
        "synth.plausibility": note.plausibility or 0,
        "synth.consistency": note.consistency or 0.0,
        "synth.recaptioned": bool(note.caption),
    }
    columns |= {name: np.full(length, value) for name, value in facts.items()}
    physics = {} if plan.makes_motion else episode.physics
    return Recording(note.caption or instruction, videos, state, action, physics, columns)
