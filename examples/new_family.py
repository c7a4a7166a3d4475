"""A new family of policies: keypoints, a bag of words and the state, regressed to a chunk of actions.

This file stands in for the `deft` command, with the family added:

    python examples/new_family.py collect --task skills/place --episodes 100 --out runs/place
    python examples/new_family.py train --model plain-tiny --data runs/place --out runs/plain
    python examples/new_family.py eval runs/plain --task skills/place
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

import deft
from deft.cli import main
from deft.models.family import Corpus, Family
from deft.models.model import Answer, Job, Model, Run
from deft.nn.tokens import PADDING, fit_tokenizer, pad_ids
from deft.robot.images import SquareRule
from deft.robot.window import Samples, Window

CHANNELS, WIDTH, VOCABULARY = 32, 256, 512


@dataclass(frozen=True)
class Config:
    """All that fixes the network. It is saved in the checkpoint."""

    images: SquareRule
    horizon: int = 8
    cameras: int = 1
    state_width: int = 0
    action_width: int = 0

    @property
    def window(self) -> Window:
        return Window(self.horizon)

    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        return {"action": (self.horizon, self.action_width)}


class Network(nn.Module):
    """It reads no value on the host and branches on none, so a GPU can replay it as a graph."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, inputs = config, CHANNELS * (1 + 2 * config.cameras) + config.state_width
        self.words = nn.Parameter(torch.empty(VOCABULARY, CHANNELS))
        self.edges, self.maps = nn.Conv2d(3, CHANNELS, 4, 2, 1), nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        layers = nn.Linear(inputs, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU()
        self.head = nn.Sequential(*layers, nn.Linear(WIDTH, config.horizon * config.action_width))

    def look(self, ids: Tensor, images: list[Tensor]) -> Tensor:  # [B, T], and uint8 [B, 1, S, S, 3] each -> [B, D]
        words = (self.words[ids.clamp(min=0)] * (ids != PADDING)[..., None]).sum(1)
        pixels = [(image[:, 0].movedim(-1, 1) / 64 - 2).type_as(words) for image in images]
        maps = torch.cat([self.maps((1 + words[..., None, None]) * self.edges(x).relu()) for x in pixels], 1).float()
        axis = torch.linspace(-2, 2, maps.shape[-1], device=maps.device)
        keypoints = (4 * maps.flatten(2)).softmax(2) @ torch.cartesian_prod(axis, axis)
        return torch.cat([8 * words, keypoints.flatten(1)], 1)

    def forward(self, ids: Tensor, images: list[Tensor], state: Tensor) -> Tensor:  # -> [B, H, A]
        x = torch.cat([self.look(ids, images), state], 1).type_as(self.words)
        return self.head(x).float().unflatten(1, (self.config.horizon, -1))


class Batch(NamedTuple):
    ids: Tensor
    images: list[Tensor]
    state: Tensor
    action: Tensor  # [B, H, A], scaled
    is_valid: Tensor  # false past an episode's end


class PlainModel(Model):
    """Between a robot's observations and the network. `run` calls the network on its device."""

    def read(self, run: Run, instructions: Sequence[str]) -> Tensor:
        return pad_ids([self.tokenize(text) for text in instructions], 32)

    def look(self, run: Run, job: Job) -> Tensor:
        return run(self.network.look, job.context, job.images)

    def act(self, run: Run, job: Job) -> Answer:
        return Answer([run(self.network, job.context, job.images, job.query.state)])

    def batch(self, samples: Samples, jitter: np.ndarray | float = 0) -> Batch:
        ids = pad_ids([self.tokenize(text) for text in samples.instructions], 1)
        return Batch(ids, self.pictures(samples), self.state(samples.state, jitter), *self.targets(samples))

    def draw(self, count: int, random: np.random.Generator) -> tuple[()]:
        return ()  # nothing in this loss is random

    def divisors(self, batch: Batch, draws: tuple[()]) -> Tensor:
        return batch.is_valid.sum()[None].float()

    def losses(self, batch: Batch, draws: tuple[()], over: Tensor) -> dict[str, Tensor]:
        errors = (self.network(batch.ids, batch.images, batch.state) - batch.action).abs()
        return {"loss": (errors * batch.is_valid).sum((1, 2)) / over[0]}


class PlainFamily(Family[Config]):
    name, config, model, beside_adapters = "plain", Config, PlainModel, "."
    presets: ClassVar = {"plain-tiny": Config(SquareRule(32))}

    def network(self, config: Config, robots: int) -> Network:
        return Network(config)

    def configure(self, config: Config, robots: Sequence[deft.Robot], horizon: int | None = None) -> Config:
        """Its keyword arguments are the flags of `deft train` that this family takes."""
        return replace(config, horizon=horizon or config.horizon, cameras=len(robots[0].cameras))

    def fit(self, config: Config, corpus: Corpus, tokenizer: Tokenizer | None) -> tuple[Config, Tokenizer]:
        state, action = corpus.widths(0, 0)
        tokenizer = tokenizer or fit_tokenizer(corpus.texts, VOCABULARY)
        return replace(config, state_width=state, action_width=action), tokenizer


deft.add_family(PlainFamily())

if __name__ == "__main__":
    sys.exit(main())
