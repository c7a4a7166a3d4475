"""What a language model is asked: a task's sub-goals, and hints while exploring."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from deft.adapt.settings import Settings, require_subgoals
from deft.assist.chat import Chat, InvalidReply
from deft.assist.meter import Meter
from deft.errors import require, require_line

UNNAMED = 4
LONGEST = 80  # characters
# These give no example, since a small model would only repeat it.
SUBGOALS = (
    "The user's message is an instruction to a robot arm. Do not follow it. Split it into two to six sub-goals, in "
    "order. Each is a few words for one motion whose result a camera can see."
)
HINT = (
    "The picture is what a robot arm sees, and the user's message is its instruction. Give it one short hint on how "
    "to move next."
)
Line = Annotated[str, Field(min_length=1, max_length=LONGEST)]


@dataclass(frozen=True)
class Plan:
    subgoals: Annotated[list[Line], Field(min_length=2, max_length=6)]

    def __post_init__(self) -> None:
        require_subgoals(self.subgoals)
        require(len(set(self.subgoals)) == len(self.subgoals), "The sub-goals must differ.")


@dataclass(frozen=True)
class Hint:
    hint: Line

    def __post_init__(self) -> None:
        require_line(self.hint, LONGEST, "The hint")


def find_subgoals(settings: Settings, instruction: str, meter: Meter) -> list[str]:
    if settings.subgoals or not settings.chat:
        return list(settings.subgoals) or [f"part {k} of {UNNAMED}" for k in range(1, UNNAMED + 1)]
    return Chat(settings.chat, settings.endpoint, meter).ask(SUBGOALS, instruction, Plan).subgoals


def hint_chance(settings: Settings, reward: float, done: float) -> float:
    """`reward` counts the sub-goals of a mean rollout. The last quarter of a run practises without hints."""
    return 0.8 * math.exp(-0.5 * reward) if settings.chat and "hints" not in settings.without and done < 0.75 else 0


class Hints:
    def __init__(self, settings: Settings) -> None:
        self._settings, self.meter = settings, Meter()

    def ask(self, observation: Mapping[str, Any]) -> str:
        """Empty if the model has nothing usable to say, which the meter counts."""
        pictures = list(observation["images"].values())[:1]
        try:
            return self._chat.ask(HINT, observation["instruction"], Hint, pictures).hint
        except InvalidReply:
            with self.meter.call("hints given up on"):
                return ""

    @functools.cached_property
    def _chat(self) -> Chat:
        return Chat(self._settings.chat or "", self._settings.endpoint, self.meter)
