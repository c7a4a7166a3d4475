"""Everything that fixes a pi network and its inputs."""

from dataclasses import dataclass
from typing import Literal

from deft.errors import require
from deft.nn.decoder import DecoderConfig
from deft.nn.fast import FastTokenizer
from deft.nn.flow import FlowConfig
from deft.nn.vlm import VLMConfig
from deft.robot.images import SquareRule
from deft.robot.window import Window

FLOW = FlowConfig(steps=10, guided_steps=10)


@dataclass(frozen=True)
class PiConfig:
    vlm: VLMConfig
    images: SquareRule
    expert: DecoderConfig | None
    """pi0.5's has adaptive norms. With none, the policy acts by writing FAST tokens."""
    state: Literal["token", "text", "none"]
    """Whether the state goes to the expert, as in pi0, or into the prompt."""
    last_spare: int
    """The id of FAST's first token. Its others, and the 1,024 places of a box, count down from it."""
    horizon: int = 50
    state_width: int = 32
    action_width: int = 32
    flow: FlowConfig = FLOW
    flow_weight: float = 1.0
    insulated: bool = False
    """The expert's gradient stops at the backbone's keys and values."""
    learns_fast: bool = False
    fast: FastTokenizer | None = None
    """Fitted when training starts."""
    opening: tuple[int, ...] = ()
    """Ids that start a FAST answer, in a model whose prompt does not end with "Action: "."""
    subtasks: bool = False
    boxes: bool = False

    def __post_init__(self) -> None:
        for name, count in (("horizon", self.horizon), ("flow steps", self.flow.steps)):
            require(0 < count <= 1024, f"The {name} must be from 1 to 1024, got {count}.")
        require(self.expert or self.learns_fast, "With no action expert, pi needs --modules fast.")
        require(self.subtasks or not self.boxes, "Boxes come before a subtask, so they need --modules subtasks too.")
        require(
            self.learns_fast or not self.insulated, "An insulated backbone learns actions only with --modules fast."
        )

    @property
    def window(self) -> Window:
        return Window(self.horizon)

    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        return {"action": (self.horizon, self.action_width)}
