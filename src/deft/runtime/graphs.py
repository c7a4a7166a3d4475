"""Running any function of tensors as a CUDA graph."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

T = TypeVar("T")
WARM_UPS = 2  # plans are made, kernels compiled and libraries set up before a capture


def signature(tree: object) -> Hashable:
    """Equal for arguments that take the same path through a network."""
    leaves, structure = tree_flatten(tree)
    return structure, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)


class Replayed(Generic[T]):
    """Records `function` once for each signature and then replays it. Off a CUDA device, it just calls it.

    Arguments may be on any device. Results are copies, so graphs can share a memory `pool`. Calls must not overlap.
    """

    def __init__(self, function: Callable[..., T], device: torch.device, pool: Any) -> None:
        self._function, self._device, self._pool = function, device, pool
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], T]] = {}

    def __call__(self, *args: object) -> T:
        if self._device.type != "cuda":
            return self.eagerly(*args)
        with torch.cuda.device(self._device):
            key = signature(args)
            if key not in self._graphs:
                self._graphs[key] = self._record(args)
            graph, inputs, outputs = self._graphs[key]
            for buffer, tensor in zip(inputs, _tensors(args), strict=True):
                buffer.copy_(tensor, non_blocking=True)
            graph.replay()
            return tree_map_only(Tensor, torch.clone, outputs)

    def eagerly(self, *args: object) -> T:
        return self._function(*tree_map_only(Tensor, lambda x: x.to(self._device), args))

    def _record(self, args: tuple[object, ...]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], T]:
        buffers = tree_map_only(Tensor, lambda x: x.to(self._device, copy=True), args)
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UPS):
                self._function(*buffers)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            outputs = self._function(*buffers)
        return graph, _tensors(buffers), outputs


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
