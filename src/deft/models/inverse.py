"""A small flow model that reads no words, for inverse dynamics.

It finds keypoints in each picture. A transformer of its size, from random weights, places a hand far less exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from deft.errors import require
from deft.models.family import Corpus, Family
from deft.models.model import Answer, Job, Model, Run
from deft.nn.flow import FlowConfig, Leftover, mix, sample
from deft.nn.layers import MLP
from deft.nn.tokens import fit_tokenizer
from deft.robot.images import SquareRule
from deft.robot.robot import Robot
from deft.robot.window import Samples, Window

GRID = 16  # cells along a picture's side
SHARPNESS = 4


@dataclass(frozen=True)
class InverseConfig:
    images: SquareRule
    channels: int = 24
    width: int = 256
    flow: FlowConfig = field(default_factory=lambda: FlowConfig(steps=2, max_time=0.5, predicts="data"))
    horizon: int = 1
    cameras: int = 1
    state_width: int = 0
    action_width: int = 0

    @property
    def window(self) -> Window:
        return Window(self.horizon)

    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        return {"action": (self.horizon, self.action_width)}


class Keypoints(nn.Module):
    def __init__(self, config: InverseConfig) -> None:
        super().__init__()
        self.config, patch, channels, width = config, config.images.side // GRID, config.channels, config.width
        self.trunk = nn.Sequential(
            *(nn.Conv2d(3, channels, 2 * patch, patch, (patch + 1) // 2), nn.ReLU()),
            *(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU(), nn.Conv2d(channels, channels, 1)),
        )
        outputs = config.horizon * config.action_width
        self.read = nn.Linear(3 * channels * config.cameras + config.state_width, width)
        self.noisy, self.out = nn.Linear(outputs + 1, width), nn.Linear(width, outputs)
        self.blocks = nn.ModuleList(MLP(width, width, width, nn.functional.gelu) for _ in range(2))

    def look(self, images: list[Tensor], state: Tensor) -> Tensor:  # uint8 [B, 1, S, S, 3] each -> [B, D]
        pixels = torch.cat(images, 1).flatten(0, 1).movedim(-1, 1) / 64 - 2
        maps = self.trunk(pixels.type_as(self.out.weight))[..., :GRID, :GRID].flatten(2).float().contiguous()
        axis = torch.linspace(-2, 2, GRID, device=maps.device)
        places = (SHARPNESS * maps).softmax(2) @ torch.cartesian_prod(axis, axis)
        features = torch.cat([places, maps.mean(2, keepdim=True)], 2).view(len(state), -1)
        return self.read(torch.cat([features, state], 1).type_as(self.out.weight))

    def velocity(self, seen: Tensor, x: Tensor, t: Tensor) -> Tensor:  # [B, D], [B, H, A], [B] -> [B, H, A]
        hidden = seen + self.noisy(torch.cat([t[:, None] * x.flatten(1), t[:, None]], 1).type_as(seen))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.config.flow.velocity(self.out(hidden).view_as(x), x, t)

    def forward(self, images: list[Tensor], state: Tensor, noise: Tensor) -> list[Tensor]:
        seen, times = self.look(images, state), self.config.flow.times(noise.device)[:, None].expand(-1, len(noise))
        return sample(
            lambda xs, i: [self.velocity(seen, xs[0], times[i])], [noise], self.config.flow, Leftover.nothing(noise)
        )


class Batch(NamedTuple):
    images: list[Tensor]
    state: Tensor
    action: Tensor  # [B, H, A]
    is_valid: Tensor


@dataclass(frozen=True, eq=False)
class KeypointModel(Model):
    network: Keypoints

    def look(self, run: Run, job: Job) -> Tensor:
        return run(self.network.look, job.images, job.query.state)

    def act(self, run: Run, job: Job) -> Answer:
        return Answer(run(self.network, job.images, job.query.state, job.query.noise[0]))

    def batch(self, samples: Samples, jitter: np.ndarray | float = 0) -> Batch:
        return Batch(self.pictures(samples), self.state(samples.state, jitter), *self.targets(samples))

    def draw(self, count: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        noise = random.standard_normal((count, *self.config.noise_shapes["action"]), np.float32)
        return torch.from_numpy(noise), self.config.flow.draw_times(count, random)

    def divisors(self, batch: Batch, draws: tuple[Tensor, Tensor]) -> Tensor:
        return batch.is_valid.sum()[None].float()

    def losses(self, batch: Batch, draws: tuple[Tensor, Tensor], over: Tensor) -> dict[str, Tensor]:
        """Absolute errors, or the few actions that video leaves open would drown the rest."""
        (noise, t), seen = draws, self.network.look(batch.images, batch.state)
        seen, action = (x.repeat_interleave(len(t) // len(seen), 0) for x in (seen, batch.action))
        velocity = self.network.velocity(seen, mix(noise, action, t[:, None]), t)
        errors = (self.config.flow.errors(velocity, noise, action, t) + 1e-4).sqrt()
        shares = (errors.unflatten(0, (len(batch.state), -1)).mean(1) * batch.is_valid).sum((1, 2)) / over[0]
        return {"loss": shares, "action": shares}


class InverseFamily(Family[InverseConfig]):
    name, config, model, beside_adapters = "inverse", InverseConfig, KeypointModel, "."
    presets: ClassVar = {"inverse-tiny": InverseConfig(SquareRule(32))}

    def network(self, config: InverseConfig, robots: int) -> Keypoints:
        return Keypoints(config)

    def configure(
        self,
        config: InverseConfig,
        robots: Sequence[Robot],
        horizon: int | None = None,
        picture_side: int | None = None,
    ) -> InverseConfig:
        require(len(robots) == 1 and robots[0].cameras, "An inverse model learns one robot, which needs a camera.")
        images = config.images.resized(picture_side, GRID)
        return replace(config, images=images, horizon=horizon or config.horizon, cameras=len(robots[0].cameras))

    def fit(
        self, config: InverseConfig, corpus: Corpus, tokenizer: Tokenizer | None
    ) -> tuple[InverseConfig, Tokenizer]:
        state, action = corpus.widths(0, 0)
        return replace(config, state_width=state, action_width=action), tokenizer or fit_tokenizer(corpus.texts, 512)


INVERSE = InverseFamily()
