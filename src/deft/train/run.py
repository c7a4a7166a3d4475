"""A run's folder: its settings, and its latest checkpoint with what it takes to go on."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from deft.errors import DeftError, require
from deft.files import new_folder, parse, read_json, reading, write_json
from deft.models.rldx.model import Model
from deft.runtime.checkpoint import run_checkpoints, write_checkpoint
from deft.train.optimizer import Optimizer
from deft.train.recipe import Recipe

SETTINGS = "run.json"


@dataclass
class Record:
    """How far a run has come."""

    recipe: Recipe
    step: int = 0
    seconds: float = 0.0
    curve: list[dict[str, float]] = field(default_factory=list)
    """Step, seconds and the mean losses since the entry before."""


def is_resumed(folder: Path, settings: dict[str, Any], name: str = SETTINGS) -> bool:
    """Whether `folder` holds this very job. One that holds anything else is refused."""
    if not (folder / name).exists():
        is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
        require(is_free, f"{folder} already holds something else, and Deft never overwrites. Choose another folder.")
        return False
    stored, asked = read_json(folder / name), json.loads(json.dumps(settings))
    changes = [f"{key} was {stored.get(key)}, now {value}" for key, value in asked.items() if stored.get(key) != value]
    require(
        not changes, f"{folder} holds another run ({'; '.join(changes)}). Repeat its command, or choose another folder."
    )
    return True


@contextmanager
def claim(folder: Path, settings: dict[str, Any], name: str = SETTINGS) -> Iterator[None]:
    """Make or reopen a job's folder, and keep other processes out of it."""
    if not is_resumed(folder, settings, name):
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / name, settings)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise DeftError(f"Another process is working in {folder}.") from error
    with lock:
        for draft in folder.glob(".*.partial"):  # left by a killed process
            shutil.rmtree(draft)
        yield


def save(folder: Path, model: Model, optimizer: Optimizer, record: Record, trained_on: Sequence[str]) -> None:
    """The older checkpoint goes only once the new one is whole."""
    with new_folder(folder / f"checkpoint-{record.step:09}") as draft:
        write_checkpoint(draft, model, trained_on)
        save_file(optimizer.tensors(), draft / "optimizer.safetensors")
        write_json(draft / "training.json", asdict(record))
    for older in run_checkpoints(folder)[:-1]:
        shutil.rmtree(older)


def read_record(checkpoint: Path) -> Record:
    return parse(Record, read_json(checkpoint / "training.json"), checkpoint / "training.json")


def restore_optimizer(checkpoint: Path, optimizer: Optimizer) -> None:
    with reading(checkpoint / "optimizer.safetensors", SafetensorError):
        optimizer.restore(load_file(checkpoint / "optimizer.safetensors"))
