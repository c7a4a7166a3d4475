"""What a run starts from: its episodes and its model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from deft.data.dataset import Episode, open_dataset
from deft.data.windows import Steps
from deft.errors import require
from deft.models.rldx.model import Model
from deft.models.rldx.presets import find_preset, new_model, with_modules
from deft.nn.weights import require_room
from deft.runtime.checkpoint import find_checkpoint, read_checkpoint


def split_episodes(
    sources: Sequence[str | Path], robot: str | Path | None, holdout: float, seed: int
) -> tuple[list[Episode], list[Episode]]:
    """The episodes to learn from, and those kept back for `deft eval --data`."""
    require(sources, "Give at least one dataset.")
    require(0 <= holdout < 1, f"The holdout is a share from 0 up to 1, got {holdout}.")
    first = open_dataset(sources[0], robot)
    episodes = first.episodes + [e for source in sources[1:] for e in open_dataset(source, first.robot).episodes]
    count = min(int(np.ceil(holdout * len(episodes))), len(episodes) - 1)
    held = set(np.random.default_rng(seed).permutation(len(episodes))[:count].tolist())
    return [e for i, e in enumerate(episodes) if i not in held], [episodes[i] for i in sorted(held)]


def first_model(
    source: str | Path, modules: Collection[str], episodes: Sequence[Episode], device: torch.device
) -> Model:
    """A preset with random weights, or a checkpoint's weights. Either way the statistics are these episodes'."""
    robot = episodes[0].robot

    def steps(has_physics: object) -> Steps:
        return Steps(episodes, robot if has_physics else replace(robot, physics=()))

    if preset := find_preset(source):
        config = with_modules(preset, modules, sum(group.width for group in robot.physics))
        data = steps(config.physics)
        scaling = data.fit_scaling(config.window.horizon)
        with torch.device("meta"):
            require_room(new_model(config, scaling, ()).network, device, 16)  # weights, gradients and two moments
        with device:
            return new_model(config, scaling, data.instructions)
    base = read_checkpoint(find_checkpoint(source), None, device, torch.float32, for_new_robot=True)
    lacking = [module for module in modules if not getattr(base.config, module, None)]
    require(not lacking, f"{source} has no {' or '.join(lacking)} module, and modules can be added only to a preset.")
    return replace(base, scaling=steps(base.config.physics).fit_scaling(base.config.window.horizon))
