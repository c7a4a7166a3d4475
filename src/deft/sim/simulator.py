"""What collecting and evaluating ask of a simulator."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from deft.errors import require
from deft.robot.robot import Robot
from deft.robot.scaling import Signals

Split = Literal["demonstration", "practice", "synthesis", "validation", "evaluation"]


class Status(NamedTuple):
    progress: float
    """The share of the task's stages that were reached."""
    has_failed: bool = False
    """Beyond repair, so that the episode ends."""

    @property
    def succeeded(self) -> bool:
        return self.progress == 1 and not self.has_failed

    @property
    def is_over(self) -> bool:
        return self.succeeded or self.has_failed


class Simulator(ABC):
    """One task's scene. Use it from the thread that made it."""

    name: str
    robot: Robot
    max_steps: int
    packages: tuple[str, ...]
    """Those whose versions a score depends on."""
    replan: int | None = None
    """Steps between plans, if the benchmark has a convention."""
    filming: tuple[int, int] = (3, 14)
    """For videos: steps a picture, and pictures a second."""

    @abstractmethod
    def reset(self, split: Split, seed: int, episode: int) -> None:
        """The start state depends on these and the task alone."""

    @abstractmethod
    def observe(self, cameras: Iterable[str] | None = None) -> dict[str, Any]:
        """What the robot senses, through these cameras or all, as `Session.act` takes it."""

    @abstractmethod
    def step(self, action: Signals) -> Status: ...

    @abstractmethod
    def picture(self) -> np.ndarray:
        """A larger view, for people."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Scripted(Simulator):
    """A task with an expert, which knows where everything is."""

    @abstractmethod
    def expert_action(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def demonstration(self, random: np.random.Generator) -> Iterator[tuple[Signals, Signals]]:
        """At each step, the expert's action and a disturbed one to execute, so that the data shows how to recover.

        It ends when an expert that is not done has fumbled.
        """

    def reset_restyled(self, split: Split, seed: int, episode: int) -> None:
        """The same start state, with other textures and light if the simulator has any."""
        self.reset(split, seed, episode)

    def labels(self) -> dict[str, Any]:
        """What a demonstration records about this step and no policy sees, by column."""
        return {}


def episode_random(task: str, split: Split, seed: int, episode: int) -> np.random.Generator:
    """Splits never share a random stream."""
    require(seed >= 0, f"The seed must not be negative, got {seed}.")
    return np.random.default_rng([zlib.crc32(f"{split} {task}".encode()), seed, episode])
