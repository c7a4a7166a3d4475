"""RLDX: a backbone that perceives, an optional memory, and an action model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deft.models.model import Answer, Query
from deft.models.rldx.action import ActionModel, Condition
from deft.models.rldx.backbone import Backbone, Context
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.memory import Memory
from deft.nn import flow


class RLDX(nn.Module):
    def __init__(self, config: RLDXConfig, robots: int = 1) -> None:
        super().__init__()
        self.config, self.backbone, self.action = config, Backbone(config), ActionModel(config, robots)
        self.memory = Memory(config.memory) if config.memory else None

    def forward(self, context: Context, images: Sequence[Tensor], query: Query) -> Answer:
        return self.decide(self.backbone.perceive(context, images), query)

    def decide(self, cognition: Tensor, query: Query) -> Answer:
        condition, entry = self.consider(cognition, query)
        return Answer(self.sample(condition, query.noise, query.leftover, query.columns), entry)

    def consider(self, cognition: Tensor, query: Query) -> tuple[Condition, Tensor | None]:
        """Also returns the entry for memory."""
        entry = None
        if query.earlier is not None and query.is_present is not None:
            entry = self.entry(cognition)
            earlier = torch.where(query.is_present[..., None, None], entry[:, None], query.earlier)
            cognition = self.recall(cognition, earlier)
        return self.action.condition(cognition, query.state, query.physics, query.has_physics), entry

    def sample(
        self, condition: Condition, noise: list[Tensor], leftover: flow.Leftover, columns: Tensor | None
    ) -> list[Tensor]:
        times = self.config.flow.times(noise[0].device)[:, None].expand(-1, len(noise[0]))

        def velocity(xs: Sequence[Tensor], step: int) -> list[Tensor]:
            return self.action(condition, xs, times[step], flow.action_times(times[step], leftover.frozen))

        return flow.sample(velocity, noise, self.config.flow, leftover, columns)

    def remember(self, context: Context, images: Sequence[Tensor]) -> Tensor:  # -> [B, M, D]
        return self.entry(self.backbone.perceive(context, images))

    def entry(self, cognition: Tensor) -> Tensor:  # [..., C, D] -> [..., M, D]
        assert self.memory
        return cognition[..., -self.memory.config.tokens :, :]

    def recall(self, cognition: Tensor, earlier: Tensor) -> Tensor:
        """The cognition tokens with what memory makes of the `earlier` entries and the present one."""
        assert self.memory
        recalled = self.memory(torch.cat([earlier, self.entry(cognition)[:, None]], 1))
        return torch.cat([cognition if self.memory.config.concat else cognition[:, : -recalled.shape[1]], recalled], 1)
