"""A run's datasets: checked, split, weighted and sorted by robot."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from deft.data.check import check_data
from deft.data.dataset import Dataset, open_dataset, spell
from deft.data.keyposes import Keyframes, Tracks
from deft.data.labels import Labels
from deft.data.steps import Moments, Steps
from deft.errors import DeftError, require
from deft.models.model import Model
from deft.models.spatial import SpatialModel
from deft.progress import console
from deft.robot.robot import Robot, widths
from deft.robot.window import Samples
from deft.train.recipe import Recipe

Source = str | Path | Dataset
SIZE_POWER = 0.43  # pi0's: a dataset ten times as large is drawn 2.7 times as often
KEPT_IDLE = 2  # steps before the first motion


@dataclass(frozen=True)
class Part:
    source: str
    learned: Moments
    held_out: Moments
    fingerprints: list[str]
    """Of the episodes that are learned."""
    weight: float
    notes: list[str]
    origin: tuple[str, str | None]
    """The dataset's folder and its robot file, as absolute paths."""

    @property
    def steps(self) -> Steps:
        return self.learned.steps

    @property
    def robot(self) -> Robot:
        return self.steps.robot

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.steps, self.source)

    @functools.cached_property
    def _spatial(self) -> Callable[[SpatialModel], tuple[Keyframes, Tracks | None]]:
        @functools.cache
        def find(model: SpatialModel) -> tuple[Keyframes, Tracks | None]:
            keyframes, config, camera = Keyframes(steps, model.keyframes[1]), model.config, model.robot.camera_names[0]
            if not model.follows_thing:
                return keyframes, None
            return keyframes, Tracks(steps, config.thing, camera, config.queries, model.find_thing)

        steps = self.steps
        return find

    def label(self, samples: Samples, rows: np.ndarray, model: Model) -> Samples:
        """With what else the model learns of these `rows`: subtasks and boxes, or keyposes and a thing's points."""
        if isinstance(model, SpatialModel):
            keyframes, tracks = self._spatial(model)
            later, is_direct = keyframes.following(rows, model.keyframes[0])
            keyposes = {name: x[later] for name, x in self.steps.action.items()}
            return replace(samples, keyposes=keyposes, is_direct=is_direct, tracks=tracks.at(later) if tracks else None)
        if not model.writes_subtasks:
            return samples
        boxes = self.labels.boxes(rows) if getattr(model.config, "boxes", False) else ()
        return replace(samples, subtasks=self.labels.subtasks(rows), boxes=boxes)

    def name(self, rows: np.ndarray) -> str:
        indexes = [self.steps.episodes[place].index for place in np.unique(self.steps.episode_of(rows))]
        return f"episodes {spell(indexes)} of {self.source}"


def open_parts(sources: Sequence[Source], robots: Sequence[str | Path], recipe: Recipe) -> list[Part]:
    """`robots` holds no robot file, one for all datasets, or one for each, where `-` means none."""
    count = len(sources)
    require(count, "Give at least one dataset.")
    require(len(robots) in (0, 1, count), f"Give one robot file, or one for each of the {count} datasets.")
    require(len(recipe.weights) in (0, count), f"Give one weight for each of the {count} datasets.")
    files = [None if file == "-" else file for file in robots] * (count // max(len(robots), 1)) or [None] * count
    parts = list(map(_open, sources, files, recipe.weights or [None] * count, [recipe] * count))
    known = robots_of(parts)
    for part in parts:
        first = known[part.robot.name]
        try:
            first.without_depth().require_signals_of(part.robot, part.source)
            ours, theirs = ({g.name for g in robot.action if g.delta} for robot in (first, part.robot))
            require(
                ours == theirs, f"The delta actions of {part.source} are {sorted(theirs)}, expected {sorted(ours)}."
            )
        except DeftError as error:
            raise DeftError(
                f"{error} If that is another robot than {first.name!r}, name it in a robot file."
            ) from error
    return parts


def robots_of(parts: Sequence[Part]) -> dict[str, Robot]:
    """Datasets whose robots have one name share its layers and statistics. The first describes it."""
    robots: dict[str, Robot] = {}
    for part in parts:
        first = robots.setdefault(part.robot.name, part.robot)
        if not set(widths(first.physics).items()) <= set(widths(part.robot.physics).items()):
            robots[first.name] = replace(first, physics=())
    return robots


def digest(parts: Sequence[Part]) -> str:
    """Changes when the data does, but not when it is moved."""
    content = repr([(part.fingerprints, part.robot, part.steps.texts) for part in parts])
    content += "".join(str(c.depth) for p in parts for c in p.robot.cameras if c.depth and c.depth.intrinsics)
    return (
        f"{sum(len(part.fingerprints) for part in parts)} episodes, {hashlib.sha256(content.encode()).hexdigest()[:8]}"
    )


def summarize(parts: Sequence[Part]) -> None:
    for part in parts:
        share = f", {part.weight / sum(p.weight for p in parts):.0%} of samples" * (len(parts) > 1)
        counts = f"{len(part.fingerprints)} episodes ({len(part.learned)} frames), {len(part.held_out.starts)} held out"
        console.print(f"Learning {part.robot.name!r} from {part.source}: {counts}{share}.", *part.notes)


def _open(source: Source, robot: str | Path | None, weight: float | None, recipe: Recipe) -> Part:
    dataset = source if isinstance(source, Dataset) else open_dataset(source, robot, skip_damaged=True)
    source = dataset.root if isinstance(source, Dataset) else source
    report = check_data(dataset, quick=True)
    bad, errors = report.bad_episodes, "\n  ".join([str(f) for f in report.findings if f.is_error][:5])
    require(
        not bad or recipe.skip_bad, f"{source} has faults:\n  {errors}\nMend them, or pass --skip-bad to go on without."
    )
    episodes = [episode for episode in dataset.episodes if episode.index not in bad]
    require(episodes, f"Every episode of {source} has faults:\n  {errors}")
    steps = Steps(episodes)
    held = min(int(np.ceil(recipe.holdout * len(episodes))), len(episodes) - 1)
    is_held = np.random.default_rng(recipe.seed).permutation(len(episodes)) < held
    starts = steps.starts + (steps.idle_starts() - KEPT_IDLE).clip(0) * recipe.trim_idle
    learned, held_out = (Moments(steps, starts[chosen], steps.ends[chosen]) for chosen in (~is_held, is_held))
    fingerprints = [episodes[i].fingerprint for i in np.flatnonzero(~is_held)]
    notes = [f"Leaving out episodes {spell(sorted(bad))}:\n  {errors}"] * bool(bad)
    if kinds := sorted({finding.kind for finding in report.findings if not finding.is_error}):
        notes.append(f"`deft data check` has more on: {', '.join(kinds)}.")
    origin = str(dataset.root.resolve()), str(Path(robot).resolve()) if robot else None
    return Part(str(source), learned, held_out, fingerprints, weight or len(learned) ** SIZE_POWER, notes, origin)
