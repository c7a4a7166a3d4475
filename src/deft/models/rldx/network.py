"""RLDX: a backbone that perceives, an optional memory, and an action model."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deft.models.rldx.action import ActionModel, Condition
from deft.models.rldx.backbone import Backbone, Context
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.memory import Memory
from deft.nn import flow


class Query(NamedTuple):
    """One call's inputs, beside its context and images. Values are scaled and padded."""

    state: Tensor  # [B, state width]
    noise: list[Tensor]  # [B, H, A], then [B, H, P] if the physical signal is predicted
    leftover: flow.Leftover
    physics: Tensor | None = None  # [B, L, P]
    has_physics: Tensor | None = None  # bool [B]
    earlier: Tensor | None = None  # [B, K - 1, M, D]: memory entries, oldest first
    is_present: Tensor | None = None  # bool [B, K - 1]: slots that the present entry fills, as an episode starts
    columns: Tensor | None = None  # [B, 1, A]: 0 on padding columns, if they are held at zero


class Answer(NamedTuple):
    flows: list[Tensor]  # float32, shaped as the noise
    entry: Tensor | None  # [B, M, D]: what memory should keep of this moment


class RLDX(nn.Module):
    def __init__(self, config: RLDXConfig, robots: int = 1) -> None:
        super().__init__()
        self.config, self.backbone, self.action = config, Backbone(config), ActionModel(config, robots)
        self.memory = Memory(config.memory) if config.memory else None

    def forward(self, context: Context, images: Sequence[Tensor], query: Query) -> Answer:
        return self.decide(self.backbone.perceive(context, images), query)

    def decide(self, cognition: Tensor, query: Query) -> Answer:
        entry = None
        if query.earlier is not None and query.is_present is not None:
            entry = self.entry(cognition)
            earlier = torch.where(query.is_present[..., None, None], entry[:, None], query.earlier)
            cognition = self.recall(cognition, earlier)
        condition = self.action.condition(cognition, query.state, query.physics, query.has_physics)
        return Answer(self.sample(condition, query.noise, query.leftover, query.columns), entry)

    def sample(
        self, condition: Condition, noise: list[Tensor], leftover: flow.Leftover, columns: Tensor | None
    ) -> list[Tensor]:
        def masked(xs: Sequence[Tensor]) -> list[Tensor]:
            return [xs[0] if columns is None else xs[0] * columns, *xs[1:]]

        def velocity(xs: Sequence[Tensor], t: Tensor, action_t: Tensor) -> list[Tensor]:
            return masked(self.action(condition, masked(xs), t, action_t))

        return flow.sample(velocity, masked(noise), self.config.flow.steps, leftover, self.config.flow.guided_steps)

    def entry(self, cognition: Tensor) -> Tensor:  # [..., C, D] -> [..., M, D]
        assert self.memory
        return cognition[..., -self.memory.config.tokens :, :]

    def recall(self, cognition: Tensor, earlier: Tensor) -> Tensor:
        """The cognition tokens with what memory makes of the `earlier` entries and the present one."""
        assert self.memory
        recalled = self.memory(torch.cat([earlier, self.entry(cognition)[:, None]], 1))
        return torch.cat([cognition if self.memory.config.concat else cognition[:, : -recalled.shape[1]], recalled], 1)
