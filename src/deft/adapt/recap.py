"""RECAP: the policy learns from all that was done, told which actions were better than usual.

The others go unlabelled, as in RLinf. A tiny model did not learn to tell "negative" from "positive".
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from deft.adapt.setup import Start
from deft.adapt.value import TextCritic, open_value_model
from deft.data.dataset import Dataset, Episode
from deft.data.outcomes import SUCCESS, Outcome, outcome
from deft.data.tables import Rows
from deft.errors import require
from deft.files import new_file, reading
from deft.models.advantage import POSITIVE
from deft.progress import progress
from deft.train.trainer import train_policy

BEST_SHARE = 0.4  # of the samples, which come from episodes that are mostly positive
UNTOLD_SHARE = 0.3


def advantages(left: np.ndarray, ahead: int, has_succeeded: bool) -> np.ndarray:  # [T] -> [T]
    """The steps that the next `ahead` actions gained, beyond those that they took. Near the end, at that pace."""
    now = np.arange(len(left))
    then = np.minimum(now + ahead, len(left) - (not has_succeeded))
    return ahead * ((left - np.append(left, 0)[then]) / np.maximum(then - now, 1) - 1)


def is_positive(
    gains: Sequence[np.ndarray], outcomes: Sequence[Outcome], share: float
) -> np.ndarray:  # -> bool [all steps]
    """A critic that knows only successes cannot see where a failure went wrong, so none of its steps is trusted."""
    gain, corrected = np.concatenate(gains), np.concatenate([each.corrected for each in outcomes])
    counts = ~np.repeat([each.has_failed for each in outcomes], list(map(len, gains)))
    return corrected | (counts & (gain >= np.quantile(gain[counts], 1 - share)))


class Trainer:
    """One round's training, always from the starting policy."""

    def __init__(self, start: Start, demonstrations: Sequence[Dataset]) -> None:
        self._start, self._origin = start, open_value_model(start.settings.value_model)
        require("subtasks" not in start.recipe.modules, "RECAP cannot yet train a policy that writes subtasks.")
        require(
            _successes(demonstrations), f"RECAP needs a success: a demonstration, or an episode with {SUCCESS} set."
        )

    def train(self, datasets: Sequence[Dataset], folder: Path) -> Path:
        path = folder / "advantages.safetensors"
        if not path.exists():
            labels = self._label(datasets)
            with new_file(path) as draft:
                save_file({"positive": labels}, draft)
        with reading(path, SafetensorError):
            each = iter(
                np.split(load_file(path)["positive"], np.cumsum([len(e) for d in datasets for e in d.episodes]))
            )
        told = [replace(dataset, episodes=list(_told(dataset.episodes, each))) for dataset in datasets]
        best = _only(told, lambda episode: np.mean([text.endswith(POSITIVE) for text in episode.instructions]) > 0.4)
        weights = [
            share * len(d) / sum(map(len, some))
            for some, share in ((told, 1 - BEST_SHARE), (best, BEST_SHARE))
            for d in some
        ]
        recipe = replace(self._start.recipe, holdout=0, skip_bad=True, paraphrases={}, trim_idle=False)
        recipe, told = replace(recipe, weights=tuple(weights)), told + best
        return train_policy(
            self._start.checkpoint, told, folder / "policy", device=self._start.device, **asdict(recipe)
        )

    def _label(self, datasets: Sequence[Dataset]) -> np.ndarray:
        start, episodes = self._start, [episode for dataset in datasets for episode in dataset.episodes]
        critic = TextCritic(self._origin, _successes(datasets), start.recipe, start.settings.value_steps, start.device)
        outcomes, gains = list(map(outcome, episodes)), []
        with progress("Labelling", len(episodes)) as report:
            for episode, own in zip(episodes, outcomes, strict=True):
                gains.append(advantages(critic.steps_left(episode), start.horizon, own.has_succeeded))
                report(len(gains))
        is_told = np.random.default_rng(start.settings.seed).random(sum(map(len, gains))) >= UNTOLD_SHARE
        return is_positive(gains, outcomes, start.settings.positive_share) & is_told


def _successes(datasets: Sequence[Dataset]) -> list[Dataset]:
    return _only(datasets, lambda episode: outcome(episode).has_succeeded)


def _only(datasets: Sequence[Dataset], is_kept: Callable[[Episode], object]) -> list[Dataset]:
    kept = (replace(dataset, episodes=list(filter(is_kept, dataset.episodes))) for dataset in datasets)
    return [dataset for dataset in kept if dataset.episodes]


def _told(episodes: Sequence[Episode], labels: Iterator[np.ndarray]) -> Iterator[Episode]:
    def read(episode: Episode, own: np.ndarray, _: Rows) -> list[str]:
        return [text + POSITIVE * bool(is_good) for text, is_good in zip(episode.instructions, own, strict=True)]

    return (replace(episode, read_instructions=functools.partial(read, episode, next(labels))) for episode in episodes)
