"""New instructions for a scene, from a vision-language model that sees it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

import numpy as np

from deft.assist.chat import Chat
from deft.errors import require_line
from deft.synth.quality import LONGEST, Line

MOST_KNOWN = 64  # instructions that are split into parts
EXAMPLES = 4
SPLIT = (
    "The user's message is an instruction to a robot. Do not follow it. Split it into its behaviour (a verb), the "
    "target object, the placement and the hand. Leave a part empty if it has none."
)
WRITE = (
    "The picture is what a robot sees. Write one instruction for it in the style of the user's examples. {} "
    "Say whether the robot could carry it out in this very scene."
)
FROM_PARTS = "Use exactly the user's parts."
FROM_SKILL = "Use the user's skill on things in the picture, and make it differ from the examples."


@dataclass(frozen=True)
class Parts:
    behaviour: Line
    target: str
    placement: str
    hand: str


@dataclass(frozen=True)
class Proposal:
    instruction: Line
    is_feasible: bool

    def __post_init__(self) -> None:
        require_line(self.instruction, LONGEST, "The instruction")


class Instructor:
    """Each method gives None if the model thinks its own proposal infeasible."""

    def __init__(self, chat: Chat, instructions: Sequence[str]) -> None:
        known = [*filter(None, dict.fromkeys(instructions))]
        self._chat, self._known = chat, known[:: -(-len(known) // MOST_KNOWN) or 1] or ["move"]

    def recombine(self, picture: np.ndarray, random: np.random.Generator) -> str | None:
        """Each part comes from another recorded instruction."""
        parts = {spec.name: getattr(self._some_parts(random), spec.name) for spec in fields(Parts)}
        return self._write(FROM_PARTS, {"parts": asdict(Parts(**parts))}, picture, random)

    def by_skill(self, picture: np.ndarray, own: str, random: np.random.Generator) -> str | None:
        """Half of the time the skill is that of the scene's `own` instruction, and otherwise any that was recorded."""
        parts = self._chat.ask(SPLIT, own, Parts) if own and random.random() < 0.5 else self._some_parts(random)
        return self._write(FROM_SKILL, {"skill": parts.behaviour}, picture, random)

    def _some_parts(self, random: np.random.Generator) -> Parts:
        return self._chat.ask(SPLIT, self._known[random.integers(len(self._known))], Parts)

    def _write(
        self, rule: str, given: dict[str, object], picture: np.ndarray, random: np.random.Generator
    ) -> str | None:
        examples = [self._known[i] for i in random.permutation(len(self._known))[:EXAMPLES]]
        text = json.dumps(given | {"examples": examples}, ensure_ascii=False)
        proposal = self._chat.ask(WRITE.format(rule), text, Proposal, [picture])
        return proposal.instruction if proposal.is_feasible else None
