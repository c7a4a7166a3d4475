"""Each step's samples. All that is random follows from the seed and the step, so a resumed run is the same run."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deft.data.frames import bytes_per_step, frame_shapes
from deft.data.questions import Questions
from deft.data.windows import Shuffled, Streamed, gather_once
from deft.errors import require
from deft.models.model import Model
from deft.robot.depth import DepthRule
from deft.train.augment import DRAWS
from deft.train.corpus import Part
from deft.train.recipe import Recipe
from deft.train.team import Team

BUFFER_BYTES = 2e9  # of decoded frames, for data that is not cached
MIXED_PIECES = 4  # a step of a mixture has at least this many pieces, if the batch divides so


class Piece(NamedTuple):
    """Samples of one dataset that go through the network together."""

    model: Model
    batch: Any
    draws: Any
    picture_draws: Tensor | None  # [B, 7]
    rows: np.ndarray
    name: Callable[[np.ndarray], str]
    """Says where some of the `rows` come from."""


class Feed:
    def __init__(
        self,
        parts: Sequence[Part],
        models: Sequence[Model],
        recipe: Recipe,
        team: Team,
        questions: Questions | None = None,
    ) -> None:
        """`models` holds each part's robot."""
        self._parts, self._models, self._recipe, self._team = parts, models, recipe, team
        require(
            not questions or getattr(recipe, models[0].learns_from or "", None),
            "Only pi and RT-2 can learn to answer questions, and only BridgeVLA learns from detections.",
        )
        self._questions = questions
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
            if model.robot.depth_names:  # faults of calibration show before a run's folder is made
                require(part.robot.depth_names == model.robot.depth_names, f"{part.source} has other depth cameras.")
                rows = part.learned[np.zeros(1, int)]
                model.batch(part.label(gather_once(part.steps, window, rule, rows), rows, model))

    def prepare(self, step: int, positions: Sequence[int]) -> tuple[list[Piece], list[int]]:
        """This process's pieces of a step. `positions` counts each dataset's samples, before and after."""
        recipe, team, config = self._recipe, self._team, self._models[0].config
        # Drawn for the whole batch and then cut up, so that it does not matter how many share the work.
        random, total, positions = np.random.default_rng([recipe.seed, step]), recipe.batch_size, list(positions)
        draws = self._models[0].draw(total * recipe.draws, random)
        pictures = torch.from_numpy(random.uniform(-1, 1, (total, DRAWS))).float()
        if isinstance(config.images, DepthRule):
            pictures[:, :3] = 0  # a picture that moves no longer lies on its depth
        wording, jitter = random.random(total), random.normal(0, recipe.state_noise, (total, config.state_width))
        pieces, size = [], total // self._pieces
        for first in range(0, total * (recipe.question_share < 1), size):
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
            samples = replace(samples, instructions=list(map(self._reword, samples.instructions, choices)))
            model = replace(model, slot=self._general) if random.random() < recipe.general_share else model
            batch = model.batch(self._parts[i].label(samples, rows, model), jitter[own, : model.scaling.state_width])
            cut = operator.itemgetter(slice(own.start * recipe.draws, own.stop * recipe.draws))
            pieces.append(
                Piece(model, batch, tree_map_only(Tensor, cut, draws), pictures[own], rows, self._parts[i].name)
            )
        return [*pieces, *self._asked(step)], positions

    def _asked(self, step: int) -> list[Piece]:
        """Their pictures are left as they are, since a question may be about a colour or a place."""
        recipe, team, questions, model = self._recipe, self._team, self._questions, self._models[0]
        if not questions or not recipe.question_share:
            return []
        each = max(1, round(recipe.batch_size * recipe.question_share / (1 - recipe.question_share or 1) / team.size))
        own = questions.shuffled(recipe.seed, (step * team.size + team.rank) * each, each)
        return [
            Piece(
                model,
                model.question_batch(*questions.take(rows, model.config.images)),
                None,
                None,
                rows,
                questions.name,
            )
            for rows in np.array_split(own, -(-each // recipe.micro_batch))
        ]

    def _reword(self, instruction: str, choice: float) -> str:
        wordings = instruction, *self._recipe.paraphrases.get(instruction, ())
        return wordings[int(choice * len(wordings))]


def count_pieces(recipe: Recipe, processes: int, datasets: int) -> int:
    share, rest = divmod(recipe.batch_size, processes)
    require(not rest, f"The batch size, {recipe.batch_size}, must divide among the {processes} processes.")
    least = min(share, max(-(-share // recipe.micro_batch), min(datasets, MIXED_PIECES)))
    return next(count for count in range(least, share + 1) if share % count == 0)
