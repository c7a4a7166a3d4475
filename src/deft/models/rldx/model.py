"""RLDX's inputs: the prompt around its pictures, the physical signal, and batches of several windows a sample."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deft.errors import require
from deft.models.model import Answer, Job, Model, Run, pad_to
from deft.models.rldx import loss
from deft.models.rldx.backbone import Context, Prompt
from deft.models.rldx.network import RLDX
from deft.nn.flow import Field, FlowConfig
from deft.nn.tokens import pad_ids
from deft.robot.scaling import Signals
from deft.robot.window import Samples


@dataclass(frozen=True, eq=False)
class RLDXModel(Model):
    network: RLDX

    def __post_init__(self) -> None:
        super().__post_init__()
        config, name = self.config, self.robot.name
        width = sum(group.width for group in self.robot.physics)
        expected = config.physics.width if config.physics else 0
        require(
            width in (0, expected),
            f"The physics of {name!r} is {width} wide, and this model takes {expected}. A robot file can choose it.",
        )
        require(
            width or not config.physics or config.physics.optional,
            f"This model needs force or touch signals, and {name!r} has none.",
        )
        markers = *config.prompt.turn_markers, *config.prompt.image_markers
        require(
            max(self.tokenizer.get_vocab_size() - 1, *markers) < config.prompt.vocabulary,
            f"The tokenizer has more tokens than the model's {config.prompt.vocabulary}.",
        )

    @property
    def flow(self) -> FlowConfig:
        return self.config.flow

    @property
    def needs_physics(self) -> bool:
        return bool(self.config.physics) and not self.config.physics.optional

    def read(self, run: Run, instructions: Sequence[str]) -> Context:
        # Instructions within one bucket share a graph and a batch. Padding before the images is nearly free.
        bucket = 128 if self.is_on_gpu and not self.config.prompt.image_first else 32
        return run(self.network.backbone.read, self.prompt(instructions, bucket))

    def advance(self, run: Run, context: Context, images: list[Tensor]) -> Context:
        return run(self.network.backbone.advance, context, images)

    def look(self, run: Run, job: Job) -> list[Tensor]:
        return run(self.network.backbone.look, job.context, job.images)

    def act(self, run: Run, job: Job) -> Answer:
        return run(self.network, *job.tensors)

    def field(self, run: Run, job: Job) -> tuple[Field, Answer]:
        network = self.network
        condition, entry = run(network.consider, run(network.backbone.perceive, job.context, job.images), job.query)
        return lambda xs, t: run(network.action, condition, xs, t, t[:, None]), Answer([], entry)

    def entry(self, run: Run, context: Context, images: list[Tensor]) -> Tensor:
        return run(self.network.remember, context, images)

    def blank_entry(self) -> Tensor | None:
        return self.network.entry(self.network.backbone.cognition[None] * 0) if self.config.memory else None

    def prompt(self, instructions: Sequence[str], bucket: int = 1) -> Prompt:
        """The part that holds the instruction is padded to a multiple of `bucket`."""
        heads, tails = zip(*map(self._tokenize, instructions), strict=True)
        image_first = self.config.prompt.image_first
        return Prompt(pad_ids(heads, 1 if image_first else bucket), pad_ids(tails, bucket if image_first else 1))

    def columns(self) -> Tensor | None:  # -> [1, 1, A]
        ones = np.ones((1, 1, self.scaling.action_width), np.float32)
        return pad_to(ones, self.config.action.action_width) if self.config.action.mask_padding else None

    def physics(self, physics: Signals, count: int) -> tuple[Tensor | None, Tensor | None]:
        config, window = self.config.physics, self.config.window
        if not config:
            return None, None
        if not physics or not self.robot.physics:
            length = len(window.physics + window.physics_future)
            return torch.zeros(count, length, config.width), torch.zeros(count, dtype=torch.bool)
        scaled = torch.from_numpy(self.scaling.encode_physics(physics))
        if not config.optional:
            return scaled, None
        # Such models learned that a sense which reads exactly zero throughout is unplugged.
        live: dict[str, Any] = {}
        for group in self.robot.physics:
            sense = group.name.partition(".")[0]
            reads = physics[group.name][:, : len(window.physics)].any(axis=(1, 2))
            live[sense] = live.get(sense, sense not in ("torque", "tactile")) | reads
        present = torch.from_numpy(np.all(list(live.values()), axis=0))
        return scaled * present[:, None, None], present

    def batch(self, samples: Samples, jitter: np.ndarray | float = 0) -> loss.Batch:
        distinct = {text: row for row, text in enumerate(dict.fromkeys(samples.instructions))}
        return loss.Batch(
            self.slot,
            self.prompt(list(distinct)),
            torch.tensor([distinct[text] for text in samples.instructions]),
            self.pictures(samples),
            self.state(samples.state, jitter),
            *self.targets(samples),
            *self.physics(samples.physics, len(samples.action_valid)),
            torch.from_numpy(samples.future_valid),
            None if samples.is_new.all() else loss.distinct_windows(samples.is_new),
        )

    def draw(self, count: int, random: np.random.Generator) -> loss.Draws:
        return loss.draw(self.config, count, random)

    def divisors(self, batch: loss.Batch, draws: loss.Draws) -> Tensor:
        return loss.divisors(self.config, batch, draws)

    def losses(self, batch: loss.Batch, draws: loss.Draws, over: Tensor) -> dict[str, Tensor]:
        terms = zip(("loss", "action", "physics"), loss.losses(self.network, batch, draws, over), strict=True)
        return {name: term for name, term in terms if term is not None}

    def predict(self, run: Run, samples: Samples, noise: list[Tensor]) -> Tensor:
        return run(loss.predict, self.network, self.batch(samples), noise)

    def _tokenize(self, instruction: str) -> tuple[list[int], list[int]]:
        config = self.config.prompt
        text = formalize(instruction) if config.formalize else instruction
        before, after = ("", text) if config.image_first else (text, "")
        head, tail, newline = map(self.tokenize, (config.header + before, after, "\n"))
        return [config.turn_markers[0], *head], [*tail, config.turn_markers[1], *newline]


def formalize(instruction: str) -> str:
    return re.sub(r"[^\w\s]", "", instruction.lower())
