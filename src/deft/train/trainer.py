"""The training loop."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deft.data.windows import Steps, Windows
from deft.errors import require
from deft.models.rldx.loss import draw, losses
from deft.models.rldx.model import Model
from deft.models.rldx.presets import PRESETS
from deft.progress import console, progress
from deft.runtime.checkpoint import find_checkpoint, read_checkpoint, run_checkpoints, trained_on
from deft.runtime.devices import choose_device, has_bfloat16
from deft.train import run
from deft.train.optimizer import Optimizer
from deft.train.recipe import Recipe, default_recipe, shift_images
from deft.train.start import first_model, split_episodes

STEPS_BETWEEN_POINTS = 25
SECONDS_BETWEEN_SAVES = 30
SAVING_SHARE = 0.03  # the most of a run's time that goes to saving it


def train_policy(
    model: str | Path,
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    steps: int | None = None,
    minutes: float | None = None,
    modules: Sequence[str] = (),
    robot: str | Path | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    holdout: float = 0.1,
    seed: int = 0,
    device: str | None = None,
) -> Path:
    """Train a preset, or fine-tune a checkpoint, and return the last checkpoint. The same call again resumes.

    The arguments are those of `deft train`.
    """
    require(steps is None or minutes is None, "Give steps or minutes, not both.")
    chosen: dict[str, Any] = {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}
    for name, value in (chosen | {"minutes": minutes}).items():
        require(value is None or 0 < value < math.inf, f"The {name.replace('_', ' ')} must be positive, got {value}.")
    require(seed >= 0, f"The seed must not be negative, got {seed}.")
    out, where, sources = Path(out), choose_device(device), [data] if isinstance(data, str | Path) else data
    for source in sources:
        require(not out.resolve().is_relative_to(Path(source).resolve()), f"{out} is inside the dataset {source}.")
    episodes, held = split_episodes(sources, robot, holdout, seed)
    learned = [episode.fingerprint for episode in episodes]
    content = repr((learned, episodes[0].robot, [sorted(set(episode.instructions)) for episode in episodes]))
    settings = chosen | {"minutes": minutes, "model": str(model), "modules": sorted(modules), "seed": seed}
    settings |= {
        "holdout": holdout,
        "data": f"{len(episodes)} episodes, {hashlib.sha256(content.encode()).hexdigest()[:8]}",
    }

    with torch.random.fork_rng([where] if where.type == "cuda" else []):
        torch.manual_seed(seed)
        saved = run_checkpoints(out)[-1:] if run.is_resumed(out, settings) else []
        if saved:
            trainee, record = read_checkpoint(saved[0], None, where, torch.float32), run.read_record(saved[0])
            learned = trained_on(saved[0])
        else:
            trainee = first_model(model, modules, episodes, where)
            recipe = default_recipe(trainee.network, is_pretrained=model not in PRESETS)
            record = run.Record(replace(recipe, **{name: value for name, value in chosen.items() if value}))
            learned += [] if model in PRESETS else trained_on(find_checkpoint(model))
        trainee.prompt(list({text for episode in episodes for text in episode.instructions}))  # refuse before starting
        if _share_done(record, minutes) >= 1:
            console.print(f"{out} has already finished, at step {record.step}.")
            return saved[0]
        record.recipe.freeze(trainee.network)
        optimizer = Optimizer(trainee.network, record.recipe)
        if saved:
            run.restore_optimizer(saved[0], optimizer)
            console.print(f"Resuming {out} at step {record.step}.")
        numbers = Steps(episodes, trainee.robot)
        console.print(f"Learning from {len(episodes)} episodes ({len(numbers)} frames), with {len(held)} held out.")
        with run.claim(out, settings):
            windows = Windows(numbers, trainee.config.window, trainee.config.images, out)
            _loop(
                trainee,
                optimizer,
                windows,
                record,
                minutes,
                seed,
                lambda: run.save(out, trainee, optimizer, record, learned),
            )
    return run_checkpoints(out)[-1]


def _share_done(record: run.Record, minutes: float | None) -> float:
    return record.seconds / (60 * minutes) if minutes else record.step / record.recipe.steps


def _loop(
    model: Model,
    optimizer: Optimizer,
    windows: Windows,
    record: run.Record,
    minutes: float | None,
    seed: int,
    save: Callable[[], None],
) -> None:
    model.network.train()
    recent: dict[str, list[float]] = defaultdict(list)
    origin, next_save, note = time.monotonic() - record.seconds, time.monotonic() + SECONDS_BETWEEN_SAVES, ""
    with progress("Training", 1) as report:
        while (done := _share_done(record, minutes)) < 1:
            report(done, note)
            terms = _losses(model, windows, record.recipe, seed, record.step)
            for name, term in terms.items():
                recent[name].append(term.item())
            require(math.isfinite(recent["loss"][-1]), f"The loss is not finite at step {record.step}. Lower the rate.")
            optimizer.step(terms["loss"], record.recipe.rate(done))
            record.step, record.seconds = record.step + 1, time.monotonic() - origin
            is_last = _share_done(record, minutes) >= 1
            if record.step % STEPS_BETWEEN_POINTS == 0 or is_last:
                means = {name: float(np.mean(recent.pop(name))) for name in list(recent)}
                record.curve.append({"step": record.step, "seconds": record.seconds} | means)
                note = f"step {record.step}, loss {means['loss']:.3f}"
            if (now := time.monotonic()) > next_save or is_last:
                save()
                next_save = time.monotonic() + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - now) / SAVING_SHARE)


def _losses(model: Model, windows: Windows, recipe: Recipe, seed: int, step: int) -> dict[str, Tensor]:
    """All that is random follows from the seed and the step, so a resumed run is the run that was not stopped."""
    random, device = np.random.default_rng([seed, step]), model.network.backbone.words.device
    torch.manual_seed(int(random.integers(2**63)))
    batch = model.batch(windows.gather(random.integers(len(windows.steps), size=recipe.batch_size)))
    batch = tree_map_only(Tensor, lambda x: x.to(device), batch)
    batch = batch._replace(images=[shift_images(images, recipe.shift) for images in batch.images])
    with torch.autocast("cuda", torch.bfloat16, enabled=has_bfloat16(device)):
        return losses(model.network, batch, draw(model.config, recipe.batch_size * recipe.draws, device))
