"""pi: a PaliGemma, and an action expert that attends to its keys and values, layer by layer.

Pictures and prompt never see the expert's tokens, so they are read once a chunk.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.models.model import Query
from deft.models.pi.config import PiConfig
from deft.nn import flow
from deft.nn.decoder import Decoder, DecoderConfig
from deft.nn.layers import MLP, to_bias
from deft.nn.vlm import VLM, Reading, Seen
from deft.ops.fused import Cache

SHORTEST_PERIOD, LONGEST_PERIOD = 0.004, 4.0


class Condition(NamedTuple):
    """What stays the same from one flow step to the next."""

    caches: list[Cache]
    rope: Tensor  # [B, T, d / 2]
    bias: Tensor  # [B, 1, T or 1, S + T]
    state: Tensor | None  # [B, 1, D]


class Expert(nn.Module):
    def __init__(self, config: PiConfig, decoder: DecoderConfig) -> None:
        super().__init__()
        self.config, self.sizes, width = config, decoder, decoder.width
        self.embed, self.out = nn.Linear(config.action_width, width), nn.Linear(width, config.action_width)
        self.state = nn.Linear(config.state_width, width) if config.state == "token" else None
        self.time = MLP(width if decoder.adaptive else 2 * width, width, width, nn.SiLU())
        # For each norm: a weight, a bias and a gate.
        self.modulate = nn.Linear(width, (2 * decoder.depth + 1) * 3 * width) if decoder.adaptive else None
        self.decoder = Decoder(decoder)

    def condition(self, caches: list[Cache], valid: Tensor, end: Tensor, state: Tensor) -> Condition:
        """`valid` [B, S] and `end` [B, 1] are those of the prompt."""
        dtype, count = caches[0][0].dtype, self.config.horizon + (self.state is not None)
        index = torch.arange(count, device=end.device)
        visible, rope = F.pad(valid, (0, count), value=True)[:, None, None], self.sizes.rope((end + index)[..., None])
        if self.state is None:
            return Condition(caches, rope, to_bias(visible, dtype), None)
        is_seen = F.pad(
            (index[:, None] > 0) | (index == 0), (valid.shape[1], 0), value=True
        )  # the state sees no action
        return Condition(caches, rope, to_bias(visible & is_seen, dtype), self.state(state.to(dtype))[:, None])

    def timing(self, t: Tensor) -> Tensor:  # [N] -> [N, vectors, D]
        """All that depends on the time alone. The released weights count it from the data, not from the noise."""
        rates = _rates(self.sizes.width // 2, t.device)
        angles = (1 - t.type_as(rates))[:, None] * rates
        code = torch.cat([angles.sin(), angles.cos()], -1).type_as(self.out.bias)
        if self.modulate is None:
            return code[:, None]
        return self.modulate(F.silu(self.time(code))).view(len(t), -1, self.sizes.width)

    def forward(self, condition: Condition, x: Tensor, t: Tensor, timing: Sequence[Tensor]) -> Tensor:
        """The velocity of `x` [B, H, A]. Each of `timing` is [D], or [B, 1, D] where the samples' times differ."""
        tokens = self.embed(x.type_as(condition.bias))
        if self.modulate is None:
            tokens, timing = self.time(torch.cat([tokens, timing[0].type_as(tokens).expand_as(tokens)], -1)), ()
        if condition.state is not None:
            tokens = torch.cat([condition.state, tokens], 1)
        hidden, _ = self.decoder(tokens, condition.rope, condition.bias, None, condition.caches, modulation=timing)
        return self.config.flow.velocity(self.out(hidden[:, -x.shape[1] :]), x, t)


class Pi(nn.Module):
    def __init__(self, config: PiConfig) -> None:
        super().__init__()
        self.config, self.backbone = config, VLM(config.vlm)
        self.expert = Expert(config, config.expert) if config.expert else None

    def consider(self, seen: Seen, prompt: Tensor, state: Tensor) -> Condition:
        assert self.expert
        _, caches, valid, end = self.backbone.read(seen, prompt)
        return self.expert.condition(caches, valid, end, state)

    def velocity(self, condition: Condition, x: Tensor, t: Tensor) -> Tensor:  # [B, H, A], [B] -> [B, H, A]
        assert self.expert
        return self.expert(condition, x, t, self.expert.timing(t)[:, None].unbind(2))

    def sample(self, seen: Seen, prompt: Tensor, query: Query) -> list[Tensor]:
        assert self.expert
        expert, condition = self.expert, self.consider(seen, prompt, query.state)
        times = self.config.flow.times(prompt.device)
        timing = expert.timing(times)

        def velocity(xs: Sequence[Tensor], step: int) -> list[Tensor]:
            return [expert(condition, xs[0], times[step, None], timing[step].unbind())]

        return flow.sample(velocity, query.noise, self.config.flow, query.leftover)

    def errors(self, reading: Reading, state: Tensor, action: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """Of the flow, squared, [N, H, A]. `noise` and `t` may hold several draws for each sample."""
        assert self.expert
        # A FAST answer is cut off, or the expert would read the actions from it.
        length, repeats = reading.valid.shape[1] - reading.hidden.shape[1] + 1, len(t) // len(state)

        def spread(x: Tensor) -> Tensor:
            return (x.detach() if self.config.insulated else x).repeat_interleave(repeats, 0)

        caches = [(spread(k[:, :length]), spread(v[:, :length])) for k, v in reading.caches]
        condition = self.expert.condition(caches, *map(spread, (reading.valid[:, :length], reading.end, state)))
        action = spread(action)
        velocity = self.velocity(condition, flow.mix(noise, action, t[:, None]), t)
        return self.config.flow.errors(velocity, noise, action, t)


@functools.cache
def _rates(count: int, device: torch.device) -> Tensor:
    """In float64 where there is one, since the angles reach 1,571."""
    periods = torch.from_numpy(np.geomspace(SHORTEST_PERIOD, LONGEST_PERIOD, count))
    return (2 * math.pi / periods).to(device, torch.float32 if device.type == "mps" else None)
