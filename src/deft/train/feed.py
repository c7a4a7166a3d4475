"""Each step's samples. All that is random follows from the seed and the step, so a resumed run is the same run."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deft.data.dataset import spell
from deft.data.frames import bytes_per_step, frame_shapes
from deft.data.windows import Shuffled, Streamed
from deft.errors import require
from deft.models.rldx.loss import Batch, Draws, draw
from deft.models.rldx.model import Model, pad_to
from deft.train.augment import DRAWS
from deft.train.corpus import Part
from deft.train.recipe import Recipe
from deft.train.team import Team

BUFFER_BYTES = 2e9  # of decoded frames, for data that is not cached
MIXED_PIECES = 4  # a step of a mixture has at least this many pieces, if the batch divides so


class Piece(NamedTuple):
    """Samples of one dataset that go through the network together."""

    batch: Batch
    draws: Draws
    picture_draws: Tensor  # [B, 7]
    part: Part
    rows: np.ndarray

    def episodes(self, chosen: np.ndarray) -> str:
        steps = self.part.steps
        indexes = [steps.episodes[place].index for place in np.unique(steps.episode_of(self.rows[chosen]))]
        return f"episodes {spell(indexes)} of {self.part.source}"


class Feed:
    def __init__(self, parts: Sequence[Part], models: Sequence[Model], recipe: Recipe, team: Team) -> None:
        """`models` holds each part's robot."""
        self._parts, self._models, self._recipe, self._team = parts, models, recipe, team
        window, rule = models[0].config.window, models[0].config.images
        self._pieces = count_pieces(recipe, team.size, len(parts))
        self._general = len({model.slot for model in models})
        self._samplers: list[Shuffled | Streamed] = []
        cache = room = recipe.cache_gb * 1e9
        for i, (part, model) in enumerate(zip(parts, models, strict=True)):
            shapes = frame_shapes(part.steps, rule)
            for camera in model.robot.cameras:
                is_same = not camera.size or shapes[camera.name][:2] == rule.size(*camera.size)
                require(is_same, f"Camera {camera.name!r} has another shape in {part.source} than in the other data.")
            size, seed = len(part.steps) * bytes_per_step(part.steps, rule), recipe.seed * len(parts) + i
            if size <= room:
                room -= size
                self._samplers.append(Shuffled(part.learned, window, rule, seed, cache))
            else:
                self._samplers.append(Streamed(part.learned, window, rule, seed, BUFFER_BYTES / len(parts)))

    def prepare(self, step: int, positions: Sequence[int]) -> tuple[list[Piece], list[int]]:
        """This process's pieces of a step. `positions` counts each dataset's samples, before and after."""
        recipe, team, config = self._recipe, self._team, self._models[0].config
        # Drawn for the whole batch and then cut up, so that it does not matter how many share the work.
        random, total, positions = np.random.default_rng([recipe.seed, step]), recipe.batch_size, list(positions)
        draws = draw(config, total * recipe.draws, random)
        pictures = torch.from_numpy(random.uniform(-1, 1, (total, DRAWS))).float()
        wording, jitter = random.random(total), random.normal(0, recipe.state_noise, (total, config.action.state_width))
        pieces, size = [], total // self._pieces
        for first in range(0, total, size):
            i = int(
                np.argmin(
                    [(taken + size / 2) / part.weight for taken, part in zip(positions, self._parts, strict=True)]
                )
            )
            rows, samples = self._samplers[i].take(positions[i], size, team.rank, team.size)
            positions[i] += size
            start, model = first + team.rank * len(rows), self._models[i]
            own = slice(start, start + len(rows))
            choices = wording[own].repeat(len(config.window.memory))
            batch = model.batch(replace(samples, instructions=list(map(self._reword, samples.instructions, choices))))
            noise = pad_to(jitter[own, : model.scaling.state_width], config.action.state_width).float()
            slot = self._general if random.random() < recipe.general_share else model.slot
            cut = operator.itemgetter(slice(own.start * recipe.draws, own.stop * recipe.draws))
            batch = batch._replace(state=batch.state + noise, slot=slot)
            pieces.append(Piece(batch, tree_map_only(Tensor, cut, draws), pictures[own], self._parts[i], rows))
        return pieces, positions

    def _reword(self, instruction: str, choice: float) -> str:
        wordings = instruction, *self._recipe.paraphrases.get(instruction, ())
        return wordings[int(choice * len(wordings))]


def count_pieces(recipe: Recipe, processes: int, datasets: int) -> int:
    share, rest = divmod(recipe.batch_size, processes)
    require(not rest, f"The batch size, {recipe.batch_size}, must divide among the {processes} processes.")
    least = min(share, max(-(-share // recipe.micro_batch), min(datasets, MIXED_PIECES)))
    return next(count for count in range(least, share + 1) if share % count == 0)
