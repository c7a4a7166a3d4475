"""How a policy is adapted. Each setting is also a flag of `deft adapt`."""

from dataclasses import dataclass, fields
from typing import Literal

from deft.errors import require, require_line
from deft.settings import POSITIVE, SHARE, UP_TO_ONE, require_ranges, setting

MAX_SUBGOALS = 12
MAX_CHARACTERS = 200
FOR_RECAP = ("positive_share", "value_model", "value_steps")
FOR_BOTH = (
    "method",
    "seed",
    "rounds",
    "rollouts",
    "steps",
    "episodes",
    "replan",
    "max_steps",
    "critic",
    "vlac",
    "micro_batch",
)


@dataclass(frozen=True)
class Settings:
    method: Literal["grpo", "recap"] = setting("grpo", "Agentic-VLA's GRPO, or RECAP's advantage-conditioned training.")
    seed: int = setting(0, "Decides the start states and all noise.")
    rounds: int = setting(3, "Each makes rollouts, and then trains on what has been kept of all so far.", 1)
    rollouts: int = setting(1024, "In a round.", 1)
    steps: int = setting(1200, "Of training, in a round.", 1)
    episodes: int = setting(100, "Held-out rollouts that decide whether the result is kept.", 2)
    replan: int | None = setting(None, "Steps between plans. By default as in `deft eval`.", 1)
    max_steps: int | None = setting(None, "Of a rollout. By default 1.6 times the median demonstration.", 1)
    critic: Literal["learned", "vlac", "truth"] = setting(
        "learned", "What judges rollouts. truth is the simulator's flag: a baseline, or a stand-in for a person."
    )
    vlac: str | None = setting(None, "For --critic vlac: a TOML file with its model, endpoint and prompts.")

    group: Literal[2, 4, 8, 16] = setting(4, "Rollouts that share a start state.")
    batch: int = setting(64, "Rollouts for each of GRPO's updates: a multiple of the group.", 2)
    rank: int | None = setting(None, "Of the adapters. By default 16, or 64 in a tiny model.", 1, 257)
    micro_batch: int | None = setting(None, "The most samples that the device takes at once.", 1)
    noise: float | None = setting(None, "Of Flow-SDE. By default 0.5 on deltas, or else 0.1.", **POSITIVE)
    temperature: float = setting(1.2, "Of a token policy's draws.", **POSITIVE)
    discount: float = setting(0.8, "Of the reward, from one plan to the next.", **UP_TO_ONE)
    subgoals: tuple[str, ...] = setting((), "In order. By default from --chat, or else four unnamed ones.")
    chat: str | None = setting(None, "A vision-language model for sub-goals and hints: a folder or a Hub id.")
    endpoint: str | None = setting(None, "Ask for --chat at this OpenAI-compatible address, such as http://host/v1.")
    hint_steps: int = setting(50, "Steps between chances of a hint.", 1)
    bank: str | None = setting(None, "A folder of earlier tasks' adapters to start from. The result joins them.")
    encoder: str = setting("sentence-transformers/all-mpnet-base-v2", "Finds the bank's nearest instructions.")
    without: tuple[Literal["weights", "hints", "similarity", "rehearsal", "gradient"], ...] = setting(
        (), "For ablations. Without similarity, the bank's entries are drawn at random."
    )

    positive_share: float = setting(0.2, "Of the frames, which RECAP labels as better than usual.", **SHARE)
    value_model: str = setting("rt2-tiny", "RECAP's critic: rt2-tiny, or a vision-language model's folder or Hub id.")
    value_steps: int = setting(1000, "Of training that critic in each round.", 1)

    def __post_init__(self) -> None:
        require_ranges(self)
        for spec in fields(self):
            applies = spec.name in FOR_BOTH or (spec.name in FOR_RECAP) == (self.method == "recap")
            require(
                applies or getattr(self, spec.name) == spec.default, f"{spec.name} does not apply to {self.method}."
            )
        require(
            self.batch % self.group == 0, f"The batch, {self.batch}, must be a multiple of the group, {self.group}."
        )
        require((self.critic == "vlac") == bool(self.vlac), "--critic vlac and --vlac FILE go together.")
        require(self.chat or not self.endpoint, "Name the endpoint's model with --chat.")
        require_subgoals(self.subgoals)


def require_subgoals(subgoals: tuple[str, ...] | list[str]) -> None:
    require(len(subgoals) <= MAX_SUBGOALS, f"There may be at most {MAX_SUBGOALS} sub-goals, not {len(subgoals)}.")
    for subgoal in subgoals:
        require_line(subgoal, MAX_CHARACTERS, "Each sub-goal")
