"""How a run is going: its error on held-out episodes, and its curves in other tools."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from deft.data.windows import gather_once
from deft.extras import import_extra
from deft.models.model import Model
from deft.train.corpus import Part
from deft.train.learner import Learner
from deft.train.recipe import Recipe

MOMENTS = 64  # over all datasets, and at least a piece of each


class HeldOut:
    """Sampled actions against recorded ones. The loss says little about this, since most of it is noise."""

    def __init__(self, parts: Sequence[Part], models: Sequence[Model], recipe: Recipe) -> None:
        self._pieces, size = [], min(recipe.micro_batch, recipe.batch_size)
        for part, model in zip(parts, models, strict=True):
            count = min(len(part.held_out), max(1, min(MOMENTS, 4 * recipe.batch_size) // len(parts)))
            rows = part.held_out[np.linspace(0, len(part.held_out) - 1, count).astype(int)]
            for first in range(0, count, size):
                some = rows[first : first + size]
                samples = gather_once(part.steps, model.config.window, model.config.images, some)
                self._pieces.append((model, part.label(samples, some, model)))

    @torch.no_grad()
    def score(self, learner: Learner) -> dict[str, float]:
        """Each robot's mean absolute error, in its own units, with the weights that would be saved."""
        errors, random = defaultdict(list), np.random.default_rng(0)
        learner.network.eval()
        with learner.optimizer.averaged():
            for model, samples in self._pieces:
                noise = [
                    torch.from_numpy(random.standard_normal((len(samples.action_valid), *shape), np.float32))
                    for shape in model.config.noise_shapes.values()
                ]
                scaled = model.predict(learner.call, samples, noise).float().cpu().numpy()
                planned = model.actions(np.nan_to_num(scaled), samples.state)
                error = np.concatenate([np.abs(x - samples.action[name]) for name, x in planned.items()], -1)
                errors[model.robot.name].append(error[samples.action_valid])
        learner.network.train()
        return {f"held_out/{name}": float(np.concatenate(parts).mean()) for name, parts in errors.items()}


def require_loggers(recipe: Recipe) -> None:
    for name in recipe.log:
        import_extra(name, name)


@contextmanager
def loggers(folder: Path, recipe: Recipe, step: int) -> Iterator[list[Callable[[dict[str, float]], None]]]:
    """Functions that send one point of the curve. A resumed run continues its curves from `step`."""
    with ExitStack() as stack:
        found: list[Callable[[dict[str, float]], None]] = []
        if "tensorboard" in recipe.log:
            from torch.utils.tensorboard import SummaryWriter

            writer = stack.enter_context(SummaryWriter(folder / "tensorboard", purge_step=step + 1))

            def to_tensorboard(point: dict[str, float]) -> None:
                for name, value in point.items():
                    writer.add_scalar(name, value, point["step"])

            found.append(to_tensorboard)
        if "wandb" in recipe.log:
            identity = hashlib.sha256(f"{folder.resolve()} {(folder / 'run.json').stat().st_mtime_ns}".encode())
            options = {"id": identity.hexdigest()[:16], "resume": "allow", "dir": str(folder), "config": asdict(recipe)}
            run = stack.enter_context(import_extra("wandb", "wandb").init(name=folder.resolve().name, **options))
            found.append(lambda point: run.log(point, step=int(point["step"])))
        yield found
