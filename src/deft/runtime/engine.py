"""Runs a model for many sessions: one stage at a time, batched where it can be, and as graphs on a GPU."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from deft.models.model import Answer, Job, Model
from deft.progress import progress
from deft.runtime.graphs import Replayed, signature

T = TypeVar("T")
KEPT_INSTRUCTIONS = 32


class Engine:
    """Its jobs and answers are batches of one."""

    def __init__(self, model: Model, device: torch.device, looks_ahead: bool = True) -> None:
        """Unless it `looks_ahead`, each job holds its whole window."""
        self.model, self.device, self.looks_ahead = model, device, looks_ahead
        self.records_graphs = device.type == "cuda"
        self.background = ThreadPoolExecutor(1, "deft-lookahead")
        self._rehearsed: set[Hashable] = set()
        pool = torch.cuda.graph_pool_handle() if self.records_graphs else None
        # Nothing here refers to the engine, so the GPU's memory is freed as soon as the policy is dropped.
        stages = functools.cache(lambda function: Replayed(function, device, pool))
        self.run = run = functools.partial(_run, threading.Lock(), stages)
        self.advance, self.entry = functools.partial(model.advance, run), functools.partial(model.entry, run)
        self.read = functools.lru_cache(KEPT_INSTRUCTIONS)(lambda text: model.read(run, [text]))

    def act(self, jobs: Sequence[Job]) -> list[Answer]:
        """Flows come back on the host."""
        groups, answers = defaultdict(list), dict[int, Answer]()
        for i, job in enumerate(jobs):
            groups[signature(job.tensors) if len(jobs) > 1 else None].append(i)
        for members in groups.values():
            answer = self.model.act(self.run, join([jobs[i] for i in members]))
            answers |= dict(zip(members, split(answer), strict=True))
        return [answers[i] for i in range(len(jobs))]

    def rehearse(self, job: Job) -> None:
        """Given a whole window, record the graphs that a control loop will need, so that it never pauses for one."""
        key = signature(job.tensors)
        if key in self._rehearsed or not job.images:
            return
        self._rehearsed.add(key)
        with progress("Recording CUDA graphs", 3) as report:
            self.act([job])
            report(1)
            self.act([self.work_ahead(job)])
            report(2)
            if job.query.earlier is not None:
                self.entry(job.context, job.images)
            report(3)

    def work_ahead(self, job: Job) -> Job:
        """A whole window's job, with all but its newest frame done as a control loop would do them."""
        context = job.context
        for frame in range(len(self.model.config.window.frames) - 1):
            context = self.advance(context, [images[:, frame : frame + 1] for images in job.images])
        return job._replace(context=context, images=[images[:, -1:] for images in job.images])


def _run(lock: threading.Lock, stages: Callable[..., Callable[..., T]], function: Callable[..., T], *args: object) -> T:
    # Not inference mode, even if the caller is in it: guided chunking takes gradients through these tensors.
    with lock, torch.inference_mode(False), torch.no_grad():
        return stages(function)(*args)


def split(answer: Answer) -> list[Answer]:
    """Into batches of one, with their flows on the host."""
    flows, answers = [flow.cpu() for flow in answer.flows], []
    for row in range(len(flows[0])):
        own: list[Any] = [None if rows is None else rows[row : row + 1] for rows in answer[1:-1]]
        own.append(answer.spatial and {name: x[row : row + 1] for name, x in answer.spatial.items()})
        answers.append(Answer([flow[row : row + 1] for flow in flows], *own))
    return answers


def concatenate(trees: Sequence[T]) -> T:
    """Their tensors along the first axis. Anything else is the first one's."""
    return tree_map(lambda *rows: torch.cat(rows) if isinstance(rows[0], Tensor) else rows[0], *trees)


def join(jobs: Sequence[Job]) -> Job:
    if len(jobs) == 1:
        return jobs[0]
    context, images, query = concatenate([job.tensors for job in jobs])
    texts = [text for job in jobs for text in job.instructions]
    return Job(context, images, query, texts, [subtask for job in jobs for subtask in job.subtasks])
