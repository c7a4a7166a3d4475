"""Where a call's time goes, beside the least that this machine could take."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deft.evaluate.timing import Budget, timed
from deft.models.model import Job, Run
from deft.models.rldx.model import RLDXModel
from deft.nn.linear import CompactLinear, compact
from deft.runtime.devices import DTYPES
from deft.runtime.graphs import eagerly
from deft.runtime.policy import Policy


@dataclass(frozen=True)
class Stage:
    ms: float
    limit_ms: float
    """Its linear layers alone, each at this machine's best arithmetic or memory rate, whichever binds."""


@torch.no_grad()
def time_stages(policy: Policy, window: dict[str, Any], budget: Budget) -> tuple[dict[str, Stage], dict[str, Stage]]:
    """For a whole window, and for its newest frame."""
    model, device, session = policy.model, policy.device, policy.session(0)
    flops, bandwidth = _peak_rates(policy)

    def measure(work: Callable[[Run], object]) -> Stage:
        limits: list[float] = []

        def count(layer: Any, _: object, output: Tensor) -> None:
            work = 2 * output.numel() * layer.in_features
            limits.append(max(work / flops, layer.weight.numel() * layer.weight.element_size() / bandwidth))

        hooks = [
            m.register_forward_hook(count) for m in model.network.modules() if isinstance(m, nn.Linear | CompactLinear)
        ]
        first = timed(lambda: work(functools.partial(eagerly, device)), device)
        for hook in hooks:
            hook.remove()
        call = functools.partial(work, session.engine.run)
        is_slow = device.type == "cpu" and first > budget.seconds
        return Stage(
            1000 * first if is_slow else budget.measure(lambda: timed(call, device)).p50_ms, 1000 * sum(limits)
        )

    def split(job: Job) -> dict[str, Stage]:
        """Each stage is timed together with those before it."""
        totals = {"tower": measure(lambda run: model.look(run, job))} if job.images else {}
        if isinstance(model, RLDXModel):
            totals["decoder"] = measure(lambda run: run(model.network.backbone.perceive, job.context, job.images))
        totals["action"] = measure(lambda run: model.act(run, job))
        steps = zip(totals, itertools.pairwise([Stage(0, 0), *totals.values()]), strict=True)
        return {name: Stage(max(0, b.ms - a.ms), b.limit_ms - a.limit_ms) for name, (a, b) in steps}

    whole = split(job := session.prepare(window).job)
    return whole, split(session.engine.work_ahead(job)) if job.images and len(policy.window.frames) > 1 else whole


def _peak_rates(policy: Policy) -> tuple[float, float]:
    """Operations a second of a large product in the policy's precision, and bytes a second read from memory."""
    device, dtype = policy.device, DTYPES[policy.dtype]
    side, floats = (1536, 1 << 26) if device.type == "cpu" else (8192, 1 << 27)
    layer = compact(nn.Linear(side, side, bias=False, device=device, dtype=dtype), policy.dtype == "fp8")
    x, memory = torch.randn(side, side, device=device, dtype=dtype), torch.ones(floats, device=device)
    product, reading = (min(timed(work, device) for _ in range(8)) for work in (lambda: layer(x), memory.sum))
    return 2 * side**3 / product, memory.nbytes / reading
