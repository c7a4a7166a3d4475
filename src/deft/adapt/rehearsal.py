"""Self-imitation: the policy is also trained, by its usual loss, on what it did in rollouts that went well.

A policy gradient learns one number from a rollout, once. A finished rollout is a demonstration from a new start.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from deft.adapt.adapter import Adapted
from deft.adapt.film import stacked
from deft.data.dataset import Episode
from deft.data.steps import Steps
from deft.data.windows import gather_once
from deft.errors import require
from deft.models.model import Model
from deft.robot.window import Samples
from deft.train.augment import DRAWS, augment
from deft.train.optimizer import Optimizer
from deft.train.recipe import Recipe

MOST_MOMENTS = 50_000
MOST_BYTES = 2e9
LOOSE_TABLES = 64
MOST_DEMONSTRATIONS = 200
DEMONSTRATED = 3.0  # the weight of a demonstration, beside a rollout's 1
KINDS = ("images", "state", "action", "physics")
Table = dict[str, np.ndarray]
"""Columns with a row for each moment. Those of a robot's groups are named `kind/group`."""


def moments(model: Model, seen: Mapping[int, Mapping[str, Any]], actions: Sequence[Any], steps: np.ndarray) -> Table:
    """Of one rollout, at the `steps` of its plans. `seen` holds the observations that those plans looked at."""
    window, rule, table = model.config.window, model.config.images, {}
    remembered = (steps[:, None] + window.memory).clip(0)
    for kind, at in (
        ("images", (remembered[..., None] + window.frames).clip(0)),
        ("state", steps),
        ("physics", (steps[:, None] + np.array(window.physics, int)).clip(0)),
    ):
        needed, places = np.unique(at, return_inverse=True)
        for name, x in stacked([seen[step] for step in needed], kind).items() if at.size else ():
            table[f"{kind}/{name}"] = (np.stack([*map(rule.apply, x)]) if kind == "images" else x)[
                places.reshape(at.shape)
            ]
    ahead = np.minimum(steps[:, None] + np.arange(window.horizon), len(actions) - 1)
    table |= {f"action/{name}": np.stack([action[name] for action in actions])[ahead] for name in actions[0]}
    return table | {"is_new": np.diff(remembered, prepend=-1) > 0}


class Rehearsal:
    """The newest moments. Their instructions carry no hint, so what a hint led to is learned without it."""

    def __init__(self, model: Model, table: Table, texts: list[str]) -> None:
        self._model, self._tables, self.texts = model, [table] * bool(table), texts

    @property
    def table(self) -> Table:
        self._gather()
        return self._tables[0] if self._tables else {}

    def add(self, table: Table, left: np.ndarray, subgoals: np.ndarray, weight: float, texts: Sequence[Any]) -> None:
        """The rows of `moments` that have steps `left` to the finish. `texts` holds their instructions and subtasks."""
        numbers = np.array([[self._number(text or "") for text in pair] for pair in texts])
        more = {"left": left, "subgoal": subgoals, "weight": np.full(len(left), weight), "texts": numbers}
        self._tables.append({name: column[left > 0] for name, column in (table | more).items()})
        if len(self._tables) > LOOSE_TABLES:
            self._gather()

    def add_demonstrations(self, episodes: Sequence[Episode], stride: int, subgoals: int) -> None:
        """They have no subtasks in the policy's own words, so one that writes them goes without."""
        model = self._model
        for episode in [] if model.writes_subtasks else episodes[:MOST_DEMONSTRATIONS]:
            steps, window, rows = Steps([episode]), model.config.window, np.arange(0, len(episode), stride)
            found = gather_once(steps, replace(window, physics_future=()), model.config.images, rows)
            table = {f"{kind}/{name}": x for kind in KINDS for name, x in getattr(found, kind).items() if x.size}
            texts = [(model.wording(text), None) for text in steps.instructions(rows)]
            left = len(episode) - rows
            self.add(table | {"is_new": found.is_new}, left, rows * subgoals // len(episode), DEMONSTRATED, texts)

    def train(
        self, adapted: Adapted, recipe: Recipe, weights: np.ndarray, random: np.random.Generator
    ) -> Iterator[float]:
        """Yields the loss of each of the recipe's steps. `weights` are the sub-goals'."""
        model, optimizer = self._model, Optimizer(self._model.network, recipe, adapted.adapter)
        chances = self.table["weight"] * weights[self.table["subgoal"]]
        for step in range(recipe.steps):
            rows, pieces = random.choice(len(chances), recipe.batch_size, p=chances / chances.sum()), []
            for own in np.array_split(rows, -(-len(rows) // recipe.micro_batch)):
                jitter = random.normal(0, recipe.state_noise, (len(own), model.scaling.state_width))
                batch, changes = model.batch(self._samples(own), jitter), 2 * torch.rand(len(own), DRAWS) - 1
                batch = batch._replace(images=[augment(images, changes, recipe) for images in batch.images])
                pieces.append((batch, model.draw(len(own) * recipe.draws, random)))
            over, total = sum(model.divisors(*piece) for piece in pieces), 0.0
            for piece in pieces:
                (loss := adapted.run(model.losses, *piece, over)["loss"].sum()).backward()
                total += loss.item()
            require(math.isfinite(total + optimizer.clip()), "Rehearsing gave a loss that is not finite.")
            optimizer.step(recipe.rate(step / recipe.steps), step)
            yield total

    def _gather(self) -> None:
        if len(self._tables) > 1:
            table = {name: np.concatenate([each[name] for each in self._tables]) for name in self._tables[0]}
            most = min(MOST_MOMENTS, int(MOST_BYTES / sum(column[0].nbytes for column in table.values())))
            self._tables = [{name: column[-most:] for name, column in table.items()}]

    def _number(self, text: str) -> int:
        if text not in self.texts:
            self.texts.append(text)
        return self.texts.index(text)

    def _samples(self, rows: np.ndarray) -> Samples:
        window = self._model.config.window

        def of(kind: str) -> Table:
            return {name[len(kind) + 1 :]: x[rows] for name, x in self.table.items() if name.startswith(f"{kind}/")}

        left, (instructions, subtasks) = self.table["left"][rows], self.table["texts"][rows].T
        future = (0, 0), (0, len(window.physics_future)), (0, 0)  # which was not observed, and does not count
        return Samples(
            of("images"),
            [self.texts[i] for i in instructions.repeat(len(window.memory))],
            of("state"),
            of("action"),
            np.arange(window.horizon) < left[:, None],
            {name: np.pad(x, future, "edge") for name, x in of("physics").items()},
            np.zeros((len(rows), len(window.physics_future)), bool),
            self.table["is_new"][rows],
            left,
            [self.texts[i] for i in subtasks] if self._model.writes_subtasks else (),
        )
