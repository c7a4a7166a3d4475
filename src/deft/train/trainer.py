"""Starting or resuming a run. All that can be refused is refused before its folder is made."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from deft.data.dataset import Dataset
from deft.data.detections import Detections
from deft.data.questions import Questions
from deft.errors import require
from deft.files import read_json
from deft.jobs import SETTINGS, claim, is_resumed
from deft.models.families import family_of
from deft.progress import console
from deft.runtime.checkpoint import Checkpoint, Manifest, run_checkpoints
from deft.train import run
from deft.train.corpus import Part, Source, digest, open_parts, summarize
from deft.train.feed import Feed
from deft.train.learner import Learner
from deft.train.loop import run_steps
from deft.train.monitor import HeldOut, loggers, require_loggers
from deft.train.recipe import MAY_CHANGE, Recipe, ask, resolve
from deft.train.start import Origin
from deft.train.team import Team, join

Paths = str | Path | Sequence[str | Path]


def train_policy(
    model: str | Path,
    data: Source | Sequence[Source],
    out: str | Path,
    *,
    recipe: str | Path | None = None,
    robot: Paths = (),
    device: str | None = None,
    **overrides: Any,
) -> Path:
    """Train a policy and return its last checkpoint. The same call again resumes.

    Args:
        model: A preset, a vision-language model or a checkpoint.
        data: One or more LeRobot datasets: folders, Hub ids, or what `open_dataset` returns.
        out: The run's folder.
        recipe: A built-in recipe's name, or a TOML file. The default depends on the model's size.
        robot: A robot file for all datasets, or one for each.
        device: By default the GPU, if there is one.
        overrides: Settings of the recipe, such as `steps=` or `modules=`.
    """
    asked, out, sources = ask(recipe, overrides), Path(out), _several(data)
    for source in (each.root if isinstance(each, Dataset) else each for each in sources):
        require(not out.resolve().is_relative_to(Path(source).resolve()), f"{out} is inside the dataset {source}.")
    free = {key: value for key, value in asked.items() if key in MAY_CHANGE}
    settings = {key: value for key, value in asked.items() if key not in free} | {"model": str(model)}
    if (out / SETTINGS).exists() and Path(begun := str(read_json(out / SETTINGS).get("model"))).resolve() == Path(
        model
    ).resolve():
        settings["model"] = begun  # the same folder, perhaps spelled otherwise
    with join(device) as team, torch.random.fork_rng([team.device] if team.device.type == "cuda" else []):
        saved = run_checkpoints(out)[-1:] if is_resumed(out, settings, ignoring="data") else []
        origin = None if saved else Origin.open(model)
        chosen = (
            resolve(asked, origin.default_recipe()) if origin else replace(run.read_record(saved[0]).recipe, **free)
        )
        require_loggers(chosen)
        parts = open_parts(sources, _several(robot), chosen)
        file = chosen.questions or chosen.detections
        questions = (Questions if chosen.questions else Detections)(Path(file)) if file else None
        is_resumed(out, settings := settings | {"data": digest(parts) + (f"; {questions}" if questions else "")})
        torch.manual_seed(chosen.seed)
        if origin:
            texts = questions.texts if questions else ()
            _train(out, settings, parts, questions, team, *begin(origin, parts, texts, chosen, team))
        elif (record := replace(run.read_record(saved[0]), recipe=chosen)).done < 1:
            console.print(f"Resuming {out} at step {record.step}.")
            _train(out, settings, parts, questions, team, *_resume(saved[0], record, team))
        else:
            console.print(f"{out} has already finished, at step {record.step}.")
    return run_checkpoints(out)[-1]


def _several(paths: Any) -> Sequence[Any]:
    return [paths] if isinstance(paths, Source) else paths or ()


def _blank(manifest: Manifest) -> torch.nn.Module:
    return family_of(manifest.config).blank(manifest.config, manifest.slots)


def begin(
    origin: Origin, parts: list[Part], more_texts: Sequence[str], recipe: Recipe, team: Team
) -> tuple[Manifest, Learner, run.Record]:
    config = origin.configure(parts, recipe)
    subtasks = [text for part in parts for text in part.labels.texts] if getattr(config, "subtasks", False) else []
    manifest = origin.manifest(config, parts, recipe, [*subtasks, *more_texts])
    network, new = _blank(manifest), origin.new_tensors(manifest)
    blanks, source = network.state_dict(), origin.stored.folder if origin.stored else "the preset"
    learner = Learner(network, lambda n: origin.read(n, blanks[n], manifest, n in new), source, new, recipe, team)
    origin.require_all_used(manifest, new)
    console.print(f"Starting from {source if origin.stored else 'random weights'}.")
    return manifest, learner, run.Record(recipe, new, [0] * len(parts), data=[part.origin for part in parts])


def _resume(folder: Path, record: run.Record, team: Team) -> tuple[Manifest, Learner, run.Record]:
    stored = Checkpoint(folder)
    learner = Learner(_blank(stored.manifest), stored.files.read, folder, record.new, record.recipe, team)
    run.restore(folder, learner, team)
    return stored.manifest, learner, record


def _train(
    out: Path,
    settings: dict[str, Any],
    parts: list[Part],
    questions: Questions | None,
    team: Team,
    manifest: Manifest,
    learner: Learner,
    record: run.Record,
) -> None:
    kind = family_of(manifest.config).model
    robots = {s.robot.name: kind(learner.network, manifest.tokenizer, s, i) for i, s in enumerate(manifest.scalings)}
    models, recipe = [robots[part.robot.name] for part in parts], record.recipe
    for texts in (
        *(part.steps.texts for part in parts),
        *recipe.paraphrases.values(),
        questions.texts if questions else (),
    ):
        for text in texts:
            models[0].tokenize(text)  # refuses one that is too long
    summarize(parts)
    feed, held_out = Feed(parts, models, recipe, team, questions), HeldOut(parts, models, recipe)
    with ExitStack() as stack:
        team.wait()
        if team.leads:
            stack.enter_context(claim(out, settings))
            last = run_checkpoints(out)[-1:]
            require(not last or run.read_record(last[0]).step == record.step, f"Another process has worked in {out}.")
        logs = stack.enter_context(loggers(out, recipe, record.step)) if team.leads else []
        team.wait()
        run_steps(learner, feed, held_out, record, team, lambda: run.save(out, manifest, learner, record, team), logs)
