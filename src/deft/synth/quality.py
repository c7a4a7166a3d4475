"""A vision-language model's view of a clip: whether it does as it was told, and whether it could be real."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from deft.assist.chat import Chat
from deft.errors import require_line

FRAMES = 16
LEAST_PLAUSIBLE = 3
LONGEST = 200  # characters
FOLLOWING = (
    "The pictures are frames of a robot's video, in order, and the user's message is its instruction. Say whether the "
    "robot carries it out. As the caption, write the instruction that it does carry out."
)
PLAUSIBILITY = (
    "The pictures are frames of a robot's video, in order. Say in a sentence what is physically wrong in it, if "
    "anything: depth, how the hand approaches, contact. Then score it from 1, impossible, to 5, like a real recording."
)
Line = Annotated[str, Field(min_length=1, max_length=LONGEST)]


@dataclass(frozen=True)
class Following:
    follows: bool
    caption: Line

    def __post_init__(self) -> None:
        require_line(self.caption, LONGEST, "The caption")


@dataclass(frozen=True)
class Plausibility:
    reason: Line
    score: Literal[1, 2, 3, 4, 5]


def judge_clip(chat: Chat, frames: Sequence[np.ndarray], instruction: str) -> tuple[Following, Plausibility]:
    """`frames` are up to `FRAMES`, evenly spread."""
    return chat.ask(FOLLOWING, instruction, Following, frames), chat.ask(
        PLAUSIBILITY, instruction, Plausibility, frames[::2]
    )
