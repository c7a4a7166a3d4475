"""What a run starts from: a preset, a vision-language model or a checkpoint, fitted to the run's robots."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deft.data.steps import fit_scaling
from deft.data.windows import gather
from deft.errors import require
from deft.models.advantage import POSITIVE
from deft.models.families import family_of, find_preset
from deft.models.family import Corpus, Family
from deft.models.spatial import SpatialFamily
from deft.models.stored import Stored
from deft.robot.depth import DepthRule
from deft.robot.robot import Robot
from deft.robot.scaling import Scaling, Signals
from deft.runtime.checkpoint import ROBOT_LAYERS, Checkpoint, Manifest, open_checkpoint
from deft.train.corpus import Part, robots_of
from deft.train.recipe import Recipe

SAMPLED_CHUNKS = 10_000  # of each dataset, for a tokenizer of actions
SMALL_PARAMETERS = 20e6


@dataclass(frozen=True)
class Origin:
    config: Any
    stored: Stored | None

    @staticmethod
    def open(source: str | Path) -> "Origin":
        if preset := find_preset(source):
            return Origin(preset, None)
        stored = open_checkpoint(source, or_vlm=True)
        return Origin(stored.config(None), stored)

    @property
    def family(self) -> Family[Any]:
        return family_of(self.config)

    @property
    def is_small(self) -> bool:
        return sum(shape.numel() for shape in _shapes(self.config).values()) < SMALL_PARAMETERS

    def default_recipe(self) -> str:
        if self.is_small:
            return "3d" if isinstance(self.family, SpatialFamily) else "small"
        return "rdt" if self.family.name == "rdt" else "finetune"

    def configure(self, parts: Sequence[Part], recipe: Recipe) -> Any:
        return self.family.with_settings(self.config, list(robots_of(parts).values()), recipe.model_settings())

    def manifest(self, config: Any, parts: Sequence[Part], recipe: Recipe, more_texts: Sequence[str]) -> Manifest:
        """The statistics are always the new data's, never the origin's."""
        robots, stored, window = robots_of(parts), self.stored, config.window

        def fit(robot: Robot, is_plain: bool) -> Scaling:
            own = [part.learned for part in parts if part.robot.name == robot.name]
            return fit_scaling(own, robot if window.physics else replace(robot, physics=()), window.horizon, is_plain)

        def chunks(part: Part) -> np.ndarray:
            places = np.linspace(0, len(part.learned) - 1, min(len(part.learned), SAMPLED_CHUNKS)).astype(int)
            samples = gather(part.steps, window, part.learned[places], {})
            return scalings[part.robot.name].encode_action(samples.action, samples.state)

        def episodes() -> Iterator[tuple[Signals, Signals]]:
            return ((episode.state, episode.action) for part in parts for episode in part.steps.episodes)

        robots = {
            name: robot if isinstance(config.images, DepthRule) else robot.without_depth()
            for name, robot in robots.items()
        }
        scalings = {name: self.family.scaling(config, robot, fit) for name, robot in robots.items()}
        texts = [text for part in parts for text in part.steps.texts]
        for text in recipe.paraphrases:
            require(text in texts, f"The recipe has paraphrases of {text!r}, which is no instruction of the data.")
        texts += [text for wordings in recipe.paraphrases.values() for text in wordings]
        corpus = Corpus(list(scalings.values()), [*texts, *more_texts], lambda: list(map(chunks, parts)), episodes)
        return Manifest(
            *self.family.fit(config, corpus, stored.tokenizer if stored else None),
            corpus.scalings,
            len(robots) if recipe.general_share else None,
            recipe.lora_alpha / recipe.lora_rank if recipe.lora_rank else None,
            stored.vlm if stored else None,
            list(dict.fromkeys([*(stored.trained_on if stored else ()), *(f for p in parts for f in p.fingerprints)])),
            any(text.endswith(POSITIVE) for text in texts),
        )

    def new_tensors(self, manifest: Manifest) -> list[str]:
        """Those that the origin lacks. They are declared here, so that any other missing tensor is an error."""
        old, shapes = self._stored_shapes(), _shapes(manifest.config, manifest.slots)
        new = [
            name for name, shape in shapes.items() if old.get(re.sub(ROBOT_LAYERS, "action.robots.0.", name)) != shape
        ]
        if any(re.match(ROBOT_LAYERS, name) for name in new):  # the robot is wider than the origin had room for
            new += [name for name in shapes if re.match(ROBOT_LAYERS, name) and name not in new]
        return new

    def read(self, name: str, blank: Tensor, manifest: Manifest, is_new: bool) -> Tensor:
        if is_new or not self.stored:
            return self.family.initial(name, blank.shape, manifest.config, manifest.tokenizer, bool(self.stored))
        slot = int(name.split(".")[2]) if re.match(ROBOT_LAYERS, name) else len(manifest.scalings)
        is_named = isinstance(self.stored, Checkpoint) and slot < len(manifest.scalings)
        return self.stored.read(name, manifest.scalings[slot].robot.name if is_named else None)

    def require_all_used(self, manifest: Manifest, new: Sequence[str]) -> None:
        """But for those that the recipe has dropped or resized."""
        if self.stored:
            for name in self._stored_shapes().keys() - (_shapes(manifest.config).keys() - new):
                self.stored.read(name, None)
            self.stored.require_all_used()

    def _stored_shapes(self) -> dict[str, torch.Size]:
        shapes = _shapes(self.config).items()
        return {name: shape for name, shape in shapes if self.stored and re.match(self.stored.provides, name)}


def _shapes(config: Any, slots: int = 1) -> dict[str, torch.Size]:
    with warnings.catch_warnings(action="ignore"):  # a preset leaves the robot's widths at 0
        return {name: tensor.shape for name, tensor in family_of(config).blank(config, slots).state_dict().items()}
