"""What a run starts from: a preset, a vision-language model or a checkpoint, fitted to the run's robots."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from deft.data.steps import fit_scaling
from deft.errors import require
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.initial import initial
from deft.models.rldx.network import RLDX
from deft.models.rldx.presets import (
    PRETRAINED,
    find_preset,
    new_tokenizer,
    with_horizon,
    with_modules,
    with_pictures,
    with_room,
)
from deft.models.rldx.released.export import has_released_form
from deft.models.rldx.stored import Stored
from deft.models.rldx.vlm import StoredVLM
from deft.runtime.checkpoint import ROBOT_LAYERS, Checkpoint, Manifest, open_checkpoint
from deft.train.corpus import Part, robots_of
from deft.train.recipe import Recipe

SMALL_PARAMETERS = 20e6


@dataclass(frozen=True)
class Origin:
    config: RLDXConfig
    stored: Stored | None

    @staticmethod
    def open(source: str | Path) -> "Origin":
        if preset := find_preset(source):
            return Origin(preset, None)
        stored = open_checkpoint(PRETRAINED.get(str(source), source), or_vlm=True)
        return Origin(stored.config(None), stored)

    def default_recipe(self) -> str:
        is_small = sum(shape.numel() for shape in _shapes(self.config).values()) < SMALL_PARAMETERS
        return "small" if is_small else "finetune"

    def manifest(self, parts: Sequence[Part], recipe: Recipe) -> Manifest:
        """The statistics are always the new data's, never the origin's."""
        robots, stored = list(robots_of(parts).values()), self.stored
        sensed = {sum(group.width for group in robot.physics) for robot in robots}
        config = _configure(self.config, recipe, sensed)
        scalings = [
            fit_scaling(
                [part.learned for part in parts if part.robot.name == robot.name],
                robot if config.physics else replace(robot, physics=()),
                config.window.horizon,
                has_released_form(config),
            )
            for robot in robots
        ]
        texts = [text for part in parts for text in part.steps.texts]
        for text in recipe.paraphrases:
            require(text in texts, f"The recipe has paraphrases of {text!r}, which is no instruction of the data.")
        texts += [text for wordings in recipe.paraphrases.values() for text in wordings]
        return Manifest(
            with_room(config, scalings),
            stored.tokenizer if stored else new_tokenizer(config, texts),
            scalings,
            len(robots) if recipe.general_share else None,
            recipe.lora_alpha / recipe.lora_rank if recipe.lora_rank else None,
            stored.vlm if stored else None,
            list(dict.fromkeys([*(stored.trained_on if stored else ()), *(f for p in parts for f in p.fingerprints)])),
        )

    def new_tensors(self, manifest: Manifest) -> list[str]:
        """Those that the origin lacks. They are declared here, so that any other missing tensor is an error."""
        old = _shapes(self.config) if self.stored else {}
        if isinstance(self.stored, StoredVLM):
            old = {name: shape for name, shape in old.items() if re.match(r"backbone\.(tower|decoder|words)", name)}
        shapes = _shapes(manifest.config, manifest.slots)
        new = [
            name for name, shape in shapes.items() if old.get(re.sub(ROBOT_LAYERS, "action.robots.0.", name)) != shape
        ]
        if any(re.match(ROBOT_LAYERS, name) for name in new):  # the robot is wider than the origin had room for
            new += [name for name in shapes if re.match(ROBOT_LAYERS, name) and name not in new]
        return new

    def read(self, name: str, blank: Tensor, manifest: Manifest, is_new: bool) -> Tensor:
        if is_new or not self.stored:
            return initial(name, blank.shape, is_added=bool(self.stored))
        slot = int(name.split(".")[2]) if re.match(ROBOT_LAYERS, name) else len(manifest.scalings)
        is_named = isinstance(self.stored, Checkpoint) and slot < len(manifest.scalings)
        return self.stored.read(name, manifest.scalings[slot].robot.name if is_named else None)

    def require_all_used(self, new: Sequence[str]) -> None:
        if self.stored:
            replaced = r"|action_model\.(state_enc|action_enc|action_dec|position_emb)|^action\.positions" * bool(new)
            self.stored.files.require_all_used(but=f"{self.stored.unused}|mask_token$|\\.blank(_state)?${replaced}")


def _configure(config: RLDXConfig, recipe: Recipe, sensed: set[int]) -> RLDXConfig:
    """`sensed` holds the widths of the robots' physical signals."""
    absent = [module for module in recipe.modules if not getattr(config, module, None)]
    config = with_pictures(with_horizon(config, recipe.horizon), recipe.picture_side)
    config = with_modules(config, absent, max(sensed))
    action, flow, memory, physics = config.action, config.flow, config.memory, config.physics
    if recipe.state_dropout is not None:
        action = replace(action, state_dropout=recipe.state_dropout)
    if recipe.trained_delay is not None:
        require(
            recipe.trained_delay < action.horizon, f"trained_delay must be shorter than the horizon, {action.horizon}."
        )
        flow = replace(flow, trained_delay=recipe.trained_delay)
    if memory and recipe.memory_dropout is not None:
        memory = replace(memory, dropout=recipe.memory_dropout)
    if physics:
        dropout = physics.dropout if recipe.physics_dropout is None else recipe.physics_dropout
        physics = replace(physics, dropout=dropout, optional=physics.optional or 0 in sensed)
        if recipe.physics_weight is not None:
            physics = replace(physics, loss_weight=recipe.physics_weight, predict=recipe.physics_weight > 0)
    config = replace(config, frames=recipe.frames or config.frames)
    return replace(config, action=action, flow=flow, memory=memory, physics=physics, chunk_length=None)


def _shapes(config: RLDXConfig, slots: int = 1) -> dict[str, torch.Size]:
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # a preset leaves the robot's widths at 0
        return {name: tensor.shape for name, tensor in RLDX(config, slots).state_dict().items()}
