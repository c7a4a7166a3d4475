"""Strict loading of weights: every tensor is used or declared unused, and none is missing."""

import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deft.errors import require
from deft.files import read_json, reading
from deft.progress import progress


class TensorFiles:
    """The `model.safetensors` of a folder, or its shards. A tensor is read only when it is asked for."""

    def __init__(self, folder: Path, has_safetensors: bool = True) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}
        index, shards = folder / "model.safetensors.index.json", ["model.safetensors"] * has_safetensors
        if index.exists():
            with reading(index):
                shards = sorted(set(read_json(index)["weight_map"].values()))
        for shard in shards:
            require(Path(shard).name == shard, f"{index} names {shard!r}, which is outside its folder.")
            require((folder / shard).exists(), f"{folder / shard} is missing, so the checkpoint is incomplete.")
            with reading(f"{folder / shard}, which is damaged or cut short", SafetensorError):
                file = safe_open(folder / shard, "pt")
            self._files |= dict.fromkeys(file.keys(), file)
        self._unused = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def add_pickled(self, path: Path, prefix: str = "", entry: str | None = None) -> None:
        """Also the tensors of a file from `torch.save`. One that holds anything else is refused, not run."""
        with reading(f"{path} as plain tensors", pickle.UnpicklingError, RuntimeError, EOFError):
            tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
            tensors = tensors[entry] if entry else tensors
            require(all(isinstance(x, Tensor) for x in tensors.values()), f"{path} holds more than tensors.")
            named = {prefix + name.removeprefix("module."): x for name, x in tensors.items()}
        self._files |= named
        self._unused |= set(named)

    def shape(self, name: str) -> list[int]:
        found = self._find(name)
        return list(found.shape) if isinstance(found, Tensor) else found.get_slice(name).get_shape()

    def count(self, prefix: str) -> int:
        """Of the layers that are numbered after `prefix`."""
        return 1 + max((int(name[len(prefix) :].split(".")[0]) for name in self if name.startswith(prefix)), default=0)

    def read(self, name: str, row: int | None = None) -> Tensor:
        """A whole tensor, or one row of it."""
        found = self._find(name)
        self._unused.discard(name)
        if isinstance(found, Tensor):
            return found if row is None else found[row]
        return found.get_tensor(name) if row is None else found.get_slice(name)[row]

    def _find(self, name: str) -> Any:
        require(name in self, f"The checkpoint {self.folder} lacks the tensor {name}, which its config calls for.")
        return self._files[name]

    def require_all_used(self, but: str | None = None) -> None:
        unused = sorted(name for name in self._unused if not (but and re.search(but, name)))
        require(
            not unused,
            f"The checkpoint {self.folder} holds {len(unused)} tensors that its config has no place for, "
            f"such as {', '.join(unused[:2])}.",
        )


def require_room(needed: int, device: torch.device, advice: str) -> None:
    """Refuse at once a network that would otherwise be killed for lack of memory, minutes later and without a word."""
    room = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    require(
        needed < 0.9 * room,
        f"The model needs {needed / 1e9:.0f} GB on {device}, which has {room / 1e9:.0f} GB. {advice}",
    )


def fill(network: nn.Module, read: Callable[[str], Tensor], source: object, device: torch.device) -> None:
    """Give a network built on the meta device each of its tensors from `read(name)`, in the type that it has."""
    tensors, done = network.state_dict(), 0
    require_room(sum(tensor.nbytes for tensor in tensors.values()), device, "A narrower dtype needs less.")
    with progress("Loading weights", sum(tensor.numel() for tensor in tensors.values())) as report:
        for name, blank in tensors.items():
            with reading(f"the weights for {name} in {source}", RuntimeError, SafetensorError):
                tensor = read(name)
            require(
                tensor.shape == blank.shape,
                f"{source} does not match its config: {name} is {list(tensor.shape)}, expected {list(blank.shape)}.",
            )
            # A copy, so that the policy does not depend on a file that may later be replaced.
            tensors[name] = tensor.to(device, blank.dtype, copy=True, memory_format=torch.contiguous_format)
            report(done := done + tensor.numel())
    network.load_state_dict(tensors, assign=True)


class Undrawn(TorchFunctionMode):
    """For the meta device, where drawing and scaling first weights does nothing but import SymPy, for half a second."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        if function is Tensor.mul and args[0].is_meta and isinstance(args[1], float):
            return args[0]
        return (torch.empty if function is torch.randn else function)(*args, **kwargs or {})
