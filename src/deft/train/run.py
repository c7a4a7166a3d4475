"""A run's folder: its latest checkpoint with what it takes to go on."""

import itertools
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from deft.errors import require
from deft.files import new_folder, parse, read_json, reading, write_json, writing
from deft.runtime.checkpoint import Manifest, run_checkpoints
from deft.train.learner import Learner
from deft.train.recipe import Recipe
from deft.train.team import Team, local

RECORD = "training.json"


@dataclass
class Record:
    """How far a run has come."""

    recipe: Recipe
    new: list[str]
    """Tensors that the run's origin lacked."""
    positions: list[int]
    """Samples taken from each dataset."""
    step: int = 0
    seconds: float = 0.0
    curve: list[dict[str, float]] = field(default_factory=list)
    """Step, seconds and the mean losses since the entry before."""
    data: list[tuple[str, str | None]] = field(default_factory=list)
    """Where each dataset lay, and its robot file."""

    @property
    def done(self) -> float:
        return self.seconds / (60 * self.recipe.minutes) if self.recipe.minutes else self.step / self.recipe.steps


def save(folder: Path, manifest: Manifest, learner: Learner, record: Record, team: Team) -> None:
    """Every process writes its own rows of the training state. The older checkpoint goes once the new one is whole."""
    shards = folder / ".state.partial"
    shards.mkdir(exist_ok=True)
    try:
        with writing(folder, SafetensorError):
            state = {name: local(tensor).contiguous() for name, tensor in learner.optimizer.state().items()}
            save_file(state, shards / f"state-{team.rank:05}.safetensors")
            weights = learner.weights()
            team.wait()
            if team.leads:
                with new_folder(folder / f"checkpoint-{record.step:09}") as draft:
                    manifest.write(draft, weights)
                    write_json(draft / RECORD, asdict(record))
                    for shard in shards.iterdir():
                        shard.rename(draft / shard.name)
                for older in run_checkpoints(folder)[:-1]:
                    shutil.rmtree(older.rename(folder / f".{older.name}.partial"))
    finally:
        if team.leads:
            shutil.rmtree(shards, ignore_errors=True)
    team.wait()


def read_record(checkpoint: Path) -> Record:
    return parse(Record, read_json(checkpoint / RECORD), checkpoint / RECORD)


@torch.no_grad()
def restore(checkpoint: Path, learner: Learner, team: Team) -> None:
    """From any number of processes, reading only this one's rows. PyTorch's own format would unpickle its index."""
    with reading(f"the training state in {checkpoint}", SafetensorError, RuntimeError):
        files = [safe_open(path, "pt") for path in sorted(checkpoint.glob("state-*.safetensors"))]
        for name, tensor in learner.optimizer.state().items():
            if not tensor.ndim:
                tensor.copy_(files[0].get_tensor(name))
                continue
            own, shards = local(tensor), [file.get_slice(name) for file in files]
            edges = np.cumsum([0] + [shard.get_shape()[0] for shard in shards]).tolist()
            require(edges[-1] == len(tensor), f"Part of the training state in {checkpoint} is missing.")
            first = team.rank * -(-len(tensor) // team.size)
            for shard, (start, end) in zip(shards, itertools.pairwise(edges), strict=True):
                if (low := max(start, first)) < (high := min(end, first + len(own))):
                    own[low - first : high - first] = shard[low - start : high - start]
