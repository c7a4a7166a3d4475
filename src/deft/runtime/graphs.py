"""Running any function of tensors as a CUDA graph."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

T = TypeVar("T")
WARM_UPS = 2  # plans are made, kernels compiled and libraries set up before a capture


def signature(tree: object) -> Hashable:
    """Equal for arguments that take the same path through a network."""
    return _take_apart(tree)[0]


def _take_apart(tree: object) -> tuple[Hashable, list[Tensor]]:
    leaves, structure = tree_flatten(tree)
    kinds = ((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return (structure, *kinds), [leaf for leaf in leaves if isinstance(leaf, Tensor)]


@dataclass
class Recording(Generic[T]):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: T
    sources: list[Tensor]
    """What `inputs` were last copied from. An instruction's keys and values are the same tensors call after call."""

    def replay(self, tensors: list[Tensor]) -> T:
        for buffer, tensor, source in zip(self.inputs, tensors, self.sources, strict=True):
            if tensor is not source:
                buffer.copy_(tensor, non_blocking=True)
        self.sources = tensors
        self.graph.replay()
        return tree_map_only(Tensor, torch.clone, self.outputs)


def eagerly(device: torch.device, function: Callable[..., T], *args: object) -> T:
    return function(*tree_map_only(Tensor, lambda x: x.to(device), args))


class Replayed(Generic[T]):
    """Records `function` once for each signature and then replays it. Off a CUDA device, it just calls it.

    Arguments may be on any device, and must not be changed in place afterwards. Results are copies, so graphs can
    share a memory `pool`. Calls must not overlap.
    """

    def __init__(self, function: Callable[..., T], device: torch.device, pool: Any) -> None:
        self._function, self._device, self._pool = function, device, pool
        self._recordings: dict[Hashable, Recording[T]] = {}

    def __call__(self, *args: object) -> T:
        if self._device.type != "cuda":
            return eagerly(self._device, self._function, *args)
        key, tensors = _take_apart(args)
        with torch.cuda.device(self._device):
            if (recording := self._recordings.get(key)) is None:
                recording = self._recordings[key] = self._record(args)
            return recording.replay(tensors)

    def _record(self, args: tuple[object, ...]) -> Recording[T]:
        buffers = tree_map_only(Tensor, lambda x: x.to(self._device, copy=True), args)
        stream, graph = _capture_stream(self._device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UPS):
                self._function(*buffers)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            outputs = self._function(*buffers)
        return Recording(graph, _take_apart(buffers)[1], outputs, _take_apart(args)[1])


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs reuse each other's memory only if they were recorded on the same stream."""
    return torch.cuda.Stream(device)
