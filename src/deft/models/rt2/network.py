"""RT-2 adds nothing to its vision-language model. OpenVLA-OFT reads a whole chunk from placeholders, in one pass."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.errors import require
from deft.nn.layers import MLP, Norm
from deft.nn.tokens import PADDING
from deft.nn.vlm import VLM, Seen, VLMConfig
from deft.robot.images import SquareRule
from deft.robot.window import Window


@dataclass(frozen=True)
class RT2Config:
    vlm: VLMConfig
    images: SquareRule
    head: Literal["serial", "tokens", "l1"] = "serial"
    """RT-2 writes one token after another. OFT's two heads give bins or numbers for all of a chunk at once."""
    horizon: int = 1
    state_width: int = 0
    action_width: int = 0
    has_state: bool = False
    """OFT's state token."""
    mapping: Literal["rare", "integers"] = "rare"
    bins: tuple[int, ...] = ()
    """The id of each bin, lowest first. They are chosen when training starts."""
    is_openvla: bool = False
    """It has a prompt and bin edges of its own, and no terminate flag."""
    subtasks: bool = False

    def __post_init__(self) -> None:
        require(0 < self.horizon <= 1024, f"The horizon must be from 1 to 1024, got {self.horizon}.")
        require(
            self.head != "serial" or not self.has_state, "Only the parallel heads take the state: --head tokens or l1."
        )

    @property
    def window(self) -> Window:
        return Window(self.horizon)

    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        return {"action": (self.horizon, self.action_width)}


class L1Head(nn.Module):
    def __init__(self, width: int, actions: int) -> None:
        super().__init__()
        self.norm1, self.up = Norm(actions * width, 1e-5), nn.Linear(actions * width, width)
        self.blocks = nn.ModuleList(nn.Sequential(Norm(width, 1e-5), nn.Linear(width, width)) for _ in range(2))
        self.norm2, self.out = Norm(width, 1e-5), nn.Linear(width, actions)

    def forward(self, hidden: Tensor) -> Tensor:  # [B, H, A, D] -> [B, H, A]
        x = F.relu(self.up(self.norm1(hidden.flatten(2))))
        for block in self.blocks:
            x = x + F.relu(block(x))
        return self.out(self.norm2(x))


class RT2(nn.Module):
    def __init__(self, config: RT2Config) -> None:
        super().__init__()
        self.config, self.backbone, width = config, VLM(config.vlm), config.vlm.decoder.width
        self.state = MLP(config.state_width, width, width, nn.GELU()) if config.has_state else None
        # OpenVLA-OFT's placeholders are zero, and differ only by position. A small network cannot tell them apart so.
        has_own = config.head != "serial" and not config.is_openvla
        self.placeholders = nn.Parameter(torch.zeros(config.horizon * config.action_width, width)) if has_own else None
        self.l1 = L1Head(width, config.action_width) if config.head == "l1" else None

    def forward(self, seen: Seen, prompt: Tensor, state: Tensor, bins: Tensor) -> Tensor:
        """A parallel head's result: actions [B, H, A], or the logits of their `bins` [B, H, A, 256]."""
        vlm, shape = self.backbone, self.config.noise_shapes["action"]
        count, words = shape[0] * shape[1], vlm.embed(prompt)
        end = vlm.embed(torch.full_like(prompt[:, :1], self.config.vlm.template.end))
        before = [] if self.state is None else [self.state(state.type_as(words))[:, None]]
        blanks = end.new_zeros(count, end.shape[2]) if self.placeholders is None else self.placeholders
        text = torch.cat([*before, words, blanks.expand(len(end), -1, -1), end], 1)
        valid = F.pad(prompt != PADDING, (len(before), count + 1), value=True)
        # Each output is read one token early, as if it were predicted.
        hidden = vlm(seen, text, valid, 0, count + 2).hidden[:, :-2].unflatten(1, shape)
        return vlm.logits(hidden, bins) if self.l1 is None else self.l1(hidden).float()
