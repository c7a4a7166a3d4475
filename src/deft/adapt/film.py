"""What a critic is shown of an episode, which is only what the robot sensed, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np


@dataclass(frozen=True)
class Film:
    instruction: str
    images: dict[str, np.ndarray]  # uint8 [T, h, w, 3]
    state: dict[str, np.ndarray]  # [T, d]

    def __len__(self) -> int:
        return len(next(iter(self.state.values())))

    @staticmethod
    def of(observations: Sequence[Mapping[str, Any]]) -> "Film":
        return Film(observations[0]["instruction"], stacked(observations, "images"), stacked(observations, "state"))


def stacked(observations: Sequence[Mapping[str, Any]], kind: str) -> dict[str, np.ndarray]:
    return {name: np.stack([each[kind][name] for each in observations]) for name in observations[0].get(kind, {})}


class Verdict(NamedTuple):
    progress: np.ndarray  # [T, K]: how much of each sub-goal has been reached by each frame, from 0 to 1
    pleased: bool
    """Whether the critic took some frame for the end."""
    finished_at: int | None
    """The first such frame that a second check also passes."""


class Critic(Protocol):
    name: str

    def judge(self, film: Film, subgoals: Sequence[str]) -> Verdict: ...
