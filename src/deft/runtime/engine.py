"""Runs a network's stages for many sessions: one at a time, batched where they can be, and as graphs on a GPU."""

import functools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from deft.models.rldx.backbone import Context
from deft.models.rldx.model import Model
from deft.models.rldx.network import Answer, Query
from deft.progress import progress
from deft.runtime.graphs import Replayed, signature

T = TypeVar("T")
KEPT_INSTRUCTIONS = 32


class Job(NamedTuple):
    """A batch of one."""

    context: Context
    images: list[Tensor]  # uint8 [1, F, h, w, 3] for each camera: the frames that the context lacks
    query: Query


class Engine:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, network = model, model.network
        self.records_graphs = device.type == "cuda"
        self.background = ThreadPoolExecutor(1, "deft-lookahead")
        self._rehearsed: set[Hashable] = set()
        # Instructions within one bucket share a graph and a batch. Padding before the images is nearly free.
        bucket = 128 if self.records_graphs and not model.config.prompt.image_first else 32
        lock, pool = threading.Lock(), torch.cuda.graph_pool_handle() if self.records_graphs else None

        def stage(function: Callable[..., T]) -> Callable[..., T]:
            return functools.partial(_run, lock, Replayed(function, device, pool))

        read, self._act = stage(network.backbone.read), stage(network)
        self.advance = stage(network.backbone.advance)
        self.entry = stage(lambda context, images: network.entry(network.backbone.perceive(context, images)))
        self.read = functools.lru_cache(KEPT_INSTRUCTIONS)(lambda text: read(model.prompt([text], bucket)))

    def act(self, jobs: Sequence[Job]) -> list[Answer]:
        """Flows come back on the host."""
        groups, answers = defaultdict(list), {}
        for i, job in enumerate(jobs):
            groups[signature(job) if len(jobs) > 1 else None].append(i)
        for members in groups.values():
            batch = jobs[members[0]] if len(members) == 1 else tree_map(_join, *(jobs[i] for i in members))
            flows, entries = self._act(*batch)
            flows = [flow.cpu() for flow in flows]
            for row, i in enumerate(members):
                answers[i] = tree_map_only(Tensor, operator.itemgetter(slice(row, row + 1)), Answer(flows, entries))
        return [answers[i] for i in range(len(jobs))]

    def rehearse(self, job: Job) -> None:
        """Given a whole window, record the graphs that a control loop will need, so that it never pauses for one."""
        key = signature((job.context.prompt, job.images, job.query))
        if key in self._rehearsed or not job.images:
            return
        self._rehearsed.add(key)
        with progress("Recording CUDA graphs", 3) as report:
            self._act(*job)
            report(1)
            self._act(*self.work_ahead(job))
            report(2)
            if self.model.config.memory:
                self.entry(job.context, job.images)
            report(3)

    def work_ahead(self, job: Job) -> Job:
        """A whole window's job, with all but its newest frame done as a control loop would do them."""
        context = job.context
        for frame in range(self.model.config.frames - 1):
            context = self.advance(context, [images[:, frame : frame + 1] for images in job.images])
        return Job(context, [images[:, -1:] for images in job.images], job.query)


def _run(lock: threading.Lock, function: Callable[..., T], *args: object) -> T:
    # Not inference mode, even if the caller is in it: guided chunking takes gradients through these tensors.
    with lock, torch.inference_mode(False), torch.no_grad():
        return function(*args)


def _join(*rows: Tensor | None) -> Tensor | None:
    return None if rows[0] is None else torch.cat(rows)  # type: ignore[arg-type]
