"""RT-2's prompts, its 256 bins, and its losses."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from deft.models.model import Answer, Query, Run, pad_to
from deft.models.rt2.network import RT2
from deft.models.talker import Batch, Talker
from deft.nn.vlm import Seen
from deft.nn.writing import Spelling, slots, write
from deft.robot.window import Samples

BINS = 256


@dataclass(frozen=True, eq=False)
class RT2Model(Talker):
    network: RT2

    def planning_prompt(self, instruction: str, state: np.ndarray) -> str:
        return f"{self.acting_prompt(instruction, None, state)} Plan:"

    def acting_prompt(self, instruction: str, subtask: str | None, state: np.ndarray) -> str:
        plan = f" Plan: {subtask}. Action:" if subtask else ""
        if self.config.is_openvla:
            return f"In: What action should the robot take to {instruction.lower()}?\nOut:{plan}"
        return f"Q: what action should the robot take to {instruction.strip()}? A:{plan}"

    def to_bins(self, x: Tensor) -> Tensor:
        """OpenVLA has 256 edges, so its last bin holds only 1 itself."""
        return ((x + 1) / 2 * self._cells).floor().long().clamp(0, BINS - 1)

    def from_bins(self, bins: Tensor) -> Tensor:
        return (bins.clamp(max=self._cells - 1) + 0.5) / self._cells * 2 - 1

    def decide(self, run: Run, seen: Seen, prompt: Tensor, query: Query) -> Answer:
        if self.spelling:
            return self.from_tokens(write(run, self.network.backbone, seen, prompt, *self.spelling))
        found = self.in_one_pass(run, seen, prompt, query)
        return Answer([found if self.config.head == "l1" else self.from_bins(found.argmax(-1))])

    def in_one_pass(self, run: Run, seen: Seen, prompt: Tensor, query: Query) -> Tensor:
        return run(self.network, seen, prompt, query.state, self._ids)

    @functools.cached_property
    def spelling(self) -> Spelling | None:
        allowed = [2] * self._flags + [BINS] * (self.config.horizon * self.scaling.action_width)
        return Spelling(slots(self.config.bins, allowed), len(allowed)) if self.config.head == "serial" else None

    def from_tokens(self, rows: Sequence[Sequence[int]]) -> Answer:
        config = self.config
        bins = torch.tensor([list(map(config.bins.index, row)) for row in rows])
        actions = self.from_bins(bins[:, self._flags :]).view(len(rows), config.horizon, -1)
        return Answer([pad_to(actions.numpy(), config.action_width)], finished=bins[:, 0] == 1 if self._flags else None)

    def action_tokens(self, samples: Samples) -> Sequence[Sequence[int]] | None:
        """The terminate flag, then each step's bins, up to the episode's end."""
        if self.config.head != "serial":
            return None
        bins = self.to_bins(torch.from_numpy(self.scaling.encode_action(samples.action, samples.state))).numpy()
        rows = zip(samples.left <= self.config.horizon, bins, samples.action_valid, strict=True)
        return [
            [self.config.bins[i] for i in [int(last)] * self._flags + list(own[valid].flat)]
            for last, own, valid in rows
        ]

    def draw(self, count: int, random: np.random.Generator) -> None:
        return None

    def acting_losses(self, seen: Seen, batch: Batch, draws: None, over: Tensor) -> dict[str, Tensor]:
        assert batch.acting
        assert batch.action is not None
        vlm, (prompt, answer) = self.network.backbone, batch.acting
        if answer is not None:
            return dict.fromkeys(
                ("loss", "tokens"), vlm.surprise(vlm.read(seen, prompt, answer).hidden, answer) / over[1]
            )
        found = self.network(seen, prompt, batch.state, self._ids.to(prompt.device))
        if self.config.head == "l1":
            errors = (found - batch.action).abs()
        else:
            errors = F.cross_entropy(found.movedim(-1, 1), self.to_bins(batch.action), reduction="none")
        return dict.fromkeys(("loss", "action"), (errors * batch.action_mask).sum((1, 2)) / over[0])

    @property
    def _cells(self) -> int:
        return BINS - self.config.is_openvla

    @property
    def _flags(self) -> int:
        return int(not self.config.is_openvla)

    @functools.cached_property
    def _ids(self) -> Tensor:
        return torch.tensor(self.config.bins)
