"""Open-loop evaluation: a policy's chunks against what a recording did next."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deft.data.dataset import Episode, open_dataset
from deft.errors import require
from deft.evaluate.intervals import around_mean
from deft.evaluate.plots import plot_actions
from deft.progress import progress
from deft.robot.depth import as_observed
from deft.robot.robot import ActionGroup, Robot, widths
from deft.robot.scaling import Signals
from deft.runtime.checkpoint import open_checkpoint
from deft.runtime.chunk import Chunk
from deft.runtime.observation import Observation
from deft.runtime.policy import Policy, load
from deft.runtime.session import Session

AT_ONCE = 8  # episodes in a batch


@dataclass(frozen=True)
class Errors:
    """Mean absolute errors, in the robot's units."""

    policy: float
    hold: float
    """Of a robot that holds its current state."""


@dataclass(frozen=True)
class DataScore:
    episodes: list[int]
    unseen: bool | None
    """Whether the policy was trained on none of them. None if the checkpoint does not say."""
    chunks: int
    error: Errors
    """Over all action dimensions, averaged over episodes."""
    interval: tuple[float, float] | None
    """95%, of the policy's error. One episode gives none."""
    groups: dict[str, Errors]


def evaluate_data(
    checkpoint: str | Path,
    data: str | Path,
    episodes: int | None = None,
    seed: int = 0,
    plot: str | Path | None = None,
    **loading: Any,
) -> DataScore:
    """Score the episodes of `data` that the checkpoint never learned from, or all if there are none.

    `episodes` limits their number. `plot` names a picture to draw of the first. Further arguments go to `load`.
    """
    require(episodes is None or episodes > 0, f"Ask for at least one episode, not {episodes}.")
    require(
        not plot or Path(plot).suffix.lower() in (".png", ".svg", ".pdf"), f"{plot} should end in .png, .svg or .pdf."
    )
    policy, learned = load(checkpoint, **loading), set(open_checkpoint(checkpoint).trained_on)
    recorded = open_dataset(data, policy.robot).episodes
    unseen = [episode for episode in recorded if episode.fingerprint not in learned]
    chosen, sizes = (unseen or recorded)[:episodes], widths(policy.robot.action)
    errors: list[np.ndarray] = []  # [episodes, groups, policy and hold]
    with progress("Scoring", len(chosen)) as report:
        for first in range(0, len(chosen), AT_ONCE):
            batch = chosen[first : first + AT_ONCE]
            for episode, plans in zip(batch, plan_along(policy, batch, seed), strict=True):
                if plot and not errors:
                    plot_actions(Path(plot), policy.robot, episode, plans)
                errors.append(_score(policy, episode, plans))
            report(len(errors))
    overall = np.average(errors, axis=1, weights=list(sizes.values()))
    return DataScore(
        [episode.index for episode in chosen],
        bool(unseen) if learned else None,
        sum(len(range(0, len(episode), policy.window.horizon)) for episode in chosen),
        Errors(*overall.mean(0).tolist()),
        around_mean(overall[:, 0].tolist()),
        {name: Errors(*pair) for name, pair in zip(sizes, np.mean(errors, axis=0).tolist(), strict=True)},
    )


def plan_along(policy: Policy, episodes: Sequence[Episode], seed: int) -> list[list[tuple[int, Chunk]]]:
    """Show the policy what the robots saw. Plans are a chunk apart, so each recorded action is predicted once."""
    plans: dict[Session, list[tuple[int, Chunk]]] = {policy.session(seed): [] for _ in episodes}
    for step, moment in enumerate(itertools.zip_longest(*(_observations(policy, episode) for episode in episodes))):
        seen = {session: observation for session, observation in zip(plans, moment, strict=True) if observation}
        if step % policy.window.horizon:
            for session, observation in seen.items():
                session.observe(observation, step)
        else:
            for session, chunk in zip(
                seen, policy.act_batch([*seen], [*seen.values()], [step] * len(seen)), strict=True
            ):
                plans[session].append((step, chunk))
    return list(plans.values())


def _observations(policy: Policy, episode: Episode) -> Iterator[Observation]:
    state, physics = episode.state, episode.physics
    cameras = {name: episode.frames(name) for name in policy.robot.camera_names}
    views = {name: episode.views(name) for name in policy.robot.depth_names}
    for step, instruction in enumerate(episode.instructions):
        yield {
            "images": {name: next(frames) for name, frames in cameras.items()},
            "state": _at(state, step),
            "physics": _at(physics, step),
            "instruction": instruction,
        } | as_observed({name: next(each) for name, each in views.items()})


def _score(policy: Policy, episode: Episode, plans: list[tuple[int, Chunk]]) -> np.ndarray:  # -> [groups, 2]
    state, truth, groups = episode.state, episode.action, policy.robot.action
    require(all(np.isfinite(x).all() for x in truth.values()), f"The actions of episode {episode.index} hold NaN.")
    totals = np.zeros((len(groups), 2))
    for step, chunk in plans:
        for total, group in zip(totals, groups, strict=True):
            recorded = truth[group.name][step : step + policy.window.horizon]
            held = _hold(policy.robot, group, _at(state, step), _at(truth, max(step - 1, 0)))
            total += [np.abs(guess - recorded).mean(1).sum() for guess in (chunk[group.name][: len(recorded)], held)]
    return totals / len(episode)


def _hold(robot: Robot, group: ActionGroup, state: Signals, last_action: Signals) -> np.ndarray:
    """The command that means "stay": no step, the measured position, or else the last command again."""
    if group.delta:
        return np.zeros(group.width)
    position = robot.position_of(group)
    return state[position] if position else last_action[group.name]


def _at(signals: Signals, step: int) -> dict[str, np.ndarray]:
    return {name: rows[step] for name, rows in signals.items()}
