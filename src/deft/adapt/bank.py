"""Experience memory: a folder of adapters, one file a task, that many runs may use at once."""

import json
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from deft.adapt.adapter import Adapter
from deft.errors import require
from deft.files import new_file, parse, reading

FORMAT_VERSION = 1
CAPACITY = 100
NEAREST = 3
TEMPERATURE = 0.1
EMBEDDING = "embedding"


@dataclass(frozen=True)
class Entry:
    instruction: str
    success_rate: float
    """On held-out rollouts, by the critic."""
    encoder: str


@dataclass(frozen=True)
class Recalled:
    instruction: str
    similarity: float
    share: float


class Bank:
    """Each starting policy has a shelf of its own, named by its fingerprint."""

    def __init__(self, folder: Path, fingerprint: str, encoder: str) -> None:
        self._shelf, self._encoder = folder / fingerprint, encoder
        self._shelf.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._shelf / ".lock")

    def recall(self, embedding: Tensor, random: np.random.Generator | None = None) -> list[tuple[Recalled, Adapter]]:
        """The nearest entries. With `random`, others take their places, as a control."""
        with self._lock:
            paths, entries, embeddings = self._index()
            if not paths:
                return []
            similarities, nearest = (embeddings @ embedding).topk(min(NEAREST, len(paths)))
            turn = 0 if random is None or len(paths) == 1 else int(random.integers(1, len(paths)))
            chosen = ((nearest + turn) % len(paths)).tolist()
            shares = (similarities / TEMPERATURE).softmax(0).tolist()
            return [
                (Recalled(entries[i].instruction, float(embeddings[i] @ embedding), share), _read(paths[i])[1])
                for i, share in zip(chosen, shares, strict=True)
            ]

    def keep(self, name: str, instruction: str, success_rate: float, embedding: Tensor, adapter: Adapter) -> None:
        """Once for each `name`. Past the capacity, the weaker of the two most similar entries goes."""
        entry, path = Entry(instruction, success_rate, self._encoder), self._shelf / f"{name}.safetensors"
        metadata = {"format_version": str(FORMAT_VERSION), "entry": json.dumps(asdict(entry))}
        tensors = {name: tensor.to(torch.bfloat16).contiguous() for name, tensor in adapter.items()}
        with self._lock:
            if not path.exists():
                with new_file(path) as draft:
                    save_file(tensors | {EMBEDDING: embedding}, draft, metadata)
            paths, entries, embeddings = self._index()
            if len(paths) > CAPACITY:
                pair = divmod(int((embeddings @ embeddings.T).fill_diagonal_(-2).argmax()), len(paths))
                paths[min(pair, key=lambda i: entries[i].success_rate)].unlink()

    def _index(self) -> tuple[list[Path], list[Entry], Tensor]:
        paths = sorted(self._shelf.glob("[!.]*.safetensors"))
        found = [_read(path, EMBEDDING) for path in paths]
        for entry, _ in found:
            problem = f"The bank {self._shelf.parent} was indexed by {entry.encoder}. Give that as --encoder."
            require(entry.encoder == self._encoder, problem)
        embeddings = torch.stack([tensors[EMBEDDING] for _, tensors in found]) if found else torch.empty(0)
        return paths, [entry for entry, _ in found], embeddings


def new_name() -> str:
    return uuid.uuid4().hex[:16]


def _read(path: Path, *names: str) -> tuple[Entry, dict[str, Tensor]]:
    with reading(path, SafetensorError), safe_open(path, "pt") as file:
        version = file.metadata()["format_version"]
        require(version == str(FORMAT_VERSION), f"{path} has format version {version}, which this Deft predates.")
        entry = parse(Entry, json.loads(file.metadata()["entry"]), path)
        return entry, {name: file.get_tensor(name).to(torch.float32, copy=True) for name in names or file.keys()}
