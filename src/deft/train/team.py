"""The processes that `torchrun` starts for one run. Alone, each method does nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, distribute_tensor

from deft.progress import console
from deft.runtime.devices import choose_device

PATIENCE = timedelta(hours=2)  # one process may be decoding frames or writing a checkpoint


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, x: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(x := x.to(self.device, copy=True))
        return x

    def wait(self) -> None:
        self.sum(torch.zeros(1)).item()


@contextmanager
def join(device: str | None) -> Iterator[Team]:
    where, size = choose_device(device), int(os.environ.get("WORLD_SIZE", 1))
    if where.type == "cuda":
        where = where if size == 1 else torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(where)
    if size == 1:
        yield Team(where)
        return
    distributed.init_process_group("nccl" if where.type == "cuda" else "gloo", timeout=PATIENCE)
    console.quiet = distributed.get_rank() > 0
    try:
        yield Team(where, distributed.get_rank(), size)
    finally:
        distributed.destroy_process_group()


def whole(tensor: Tensor) -> Tensor:
    """Every process must ask together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """This process's rows."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def spread_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Every process holds all of `tensor`, and keeps the rows that it has of `like`."""
    if isinstance(like, DTensor):
        return distribute_tensor(tensor.contiguous(), like.device_mesh, like.placements, src_data_rank=None)
    return tensor
