"""Where a call's time goes, beside the least that this machine could take."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deft.evaluate.timing import Budget, timed
from deft.nn.linear import CompactLinear, compact
from deft.runtime.engine import Job
from deft.runtime.graphs import Replayed
from deft.runtime.policy import Policy


@dataclass(frozen=True)
class Stage:
    ms: float
    limit_ms: float
    """Its linear layers alone, each at this machine's best arithmetic or memory rate, whichever binds."""


@torch.no_grad()
def time_stages(policy: Policy, window: dict[str, Any], budget: Budget) -> tuple[dict[str, Stage], dict[str, Stage]]:
    """For a whole window, and for its newest frame."""
    network, device, session = policy.model.network, policy.device, policy.session(0)
    flops, bandwidth = _peak_rates(policy)

    def stage(function: Callable[..., object], *args: object) -> Stage:
        limits: list[float] = []

        def count(layer: Any, inputs: tuple[Tensor], _: object) -> None:
            work = 2 * inputs[0].numel() * layer.out_features
            limits.append(max(work / flops, layer.weight.numel() * layer.weight.element_size() / bandwidth))

        hooks = [m.register_forward_hook(count) for m in network.modules() if isinstance(m, nn.Linear | CompactLinear)]
        first = timed(lambda: Replayed(function, device, None).eagerly(*args), device)
        for hook in hooks:
            hook.remove()
        call = functools.partial(Replayed(function, device, None), *args)
        is_slow = device.type == "cpu" and first > budget.seconds
        return Stage(
            1000 * first if is_slow else budget.measure(lambda: timed(call, device)).p50_ms, 1000 * sum(limits)
        )

    def perception(job: Job) -> dict[str, Stage]:
        tower = stage(network.backbone.look, job.context, job.images) if job.images else Stage(0, 0)
        both = stage(network.backbone.perceive, job.context, job.images)
        return {"tower": tower, "decoder": Stage(max(0, both.ms - tower.ms), both.limit_ms - tower.limit_ms)}

    job = session.prepare(window).job
    action = {"action": stage(network.decide, network.backbone.cognition[None], job.query)}
    whole = perception(job)
    newest = perception(session.engine.work_ahead(job)) if job.images and len(policy.window.frames) > 1 else whole
    return whole | action, newest | action


def _peak_rates(policy: Policy) -> tuple[float, float]:
    """Operations a second of a large product in the policy's precision, and bytes a second read from memory."""
    device, dtype = policy.device, policy.model.network.backbone.cognition.dtype
    side, floats = (1536, 1 << 26) if device.type == "cpu" else (8192, 1 << 27)
    layer = compact(nn.Linear(side, side, bias=False, device=device, dtype=dtype), policy.dtype == "fp8")
    x, memory = torch.randn(side, side, device=device, dtype=dtype), torch.ones(floats, device=device)
    product, reading = (min(timed(work, device) for _ in range(8)) for work in (lambda: layer(x), memory.sum))
    return 2 * side**3 / product, memory.nbytes / reading
