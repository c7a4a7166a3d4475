"""A network with all that it needs to read a robot's observations. Training and control share these methods."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from deft.errors import require
from deft.models.rldx.backbone import PADDING, Prompt
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.loss import Batch, distinct_windows
from deft.models.rldx.network import RLDX
from deft.robot.robot import Robot
from deft.robot.scaling import Scaling, Signals
from deft.robot.window import Samples

MAX_CHARACTERS = 4096
MAX_TOKENS = 512


@dataclass(frozen=True, eq=False)
class Model:
    network: RLDX
    tokenizer: Tokenizer
    scaling: Scaling
    slot: int = 0
    """Which of the network's robots this is. A policy has only one."""

    def __post_init__(self) -> None:
        config, name = self.config, self.robot.name
        for kind, width, room in (
            ("state", self.scaling.state_width, config.action.state_width),
            ("action", self.scaling.action_width, config.action.action_width),
        ):
            require(width <= room, f"The {kind} of {name!r} is {width} wide, and this model takes at most {room}.")
        width = sum(group.width for group in self.robot.physics)
        expected = config.physics.width if config.physics else 0
        require(
            width in (0, expected),
            f"The physics of {name!r} is {width} wide, and this model takes {expected}. A robot file can choose it.",
        )
        require(
            width or not config.physics or config.physics.optional,
            f"This model needs force or touch signals, and {name!r} has none.",
        )
        markers = *config.prompt.turn_markers, *config.prompt.image_markers
        require(
            max(self.tokenizer.get_vocab_size() - 1, *markers) < config.prompt.vocabulary,
            f"The tokenizer has more tokens than the model's {config.prompt.vocabulary}.",
        )

    @property
    def config(self) -> RLDXConfig:
        return self.network.config

    @property
    def robot(self) -> Robot:
        return self.scaling.robot

    def prompt(self, instructions: Sequence[str], bucket: int = 1) -> Prompt:
        """The part that holds the instruction is padded to a multiple of `bucket`."""
        heads, tails = zip(*map(self._tokenize, instructions), strict=True)
        image_first = self.config.prompt.image_first
        return Prompt(_pad_left(heads, 1 if image_first else bucket), _pad_left(tails, bucket if image_first else 1))

    def state(self, state: Signals) -> Tensor:  # [..., d] each -> [..., state width]
        return pad_to(self.scaling.encode_state(state), self.config.action.state_width)

    def columns(self) -> Tensor | None:  # -> [1, 1, A]
        """1 on the robot's own action columns, if the others are to be held at zero."""
        ones = np.ones((1, 1, self.scaling.action_width), np.float32)
        return pad_to(ones, self.config.action.action_width) if self.config.action.mask_padding else None

    def physics(self, physics: Signals, count: int) -> tuple[Tensor | None, Tensor | None]:
        """[count, L, d] each, or none -> the scaled signal [count, L, P], and whether each row has it, if optional."""
        config, window = self.config.physics, self.config.window
        if not config:
            return None, None
        if not physics or not self.robot.physics:
            length = len(window.physics + window.physics_future)
            return torch.zeros(count, length, config.width), torch.zeros(count, dtype=torch.bool)
        scaled = torch.from_numpy(self.scaling.encode_physics(physics))
        if not config.optional:
            return scaled, None
        # Such models learned that a sense which reads exactly zero throughout is unplugged.
        live: dict[str, Any] = {}
        for group in self.robot.physics:
            sense = group.name.partition(".")[0]
            reads = physics[group.name][:, : len(window.physics)].any(axis=(1, 2))
            live[sense] = live.get(sense, sense not in ("torque", "tactile")) | reads
        present = torch.from_numpy(np.all(list(live.values()), axis=0))
        return scaled * present[:, None, None], present

    def batch(self, samples: Samples) -> Batch:
        shape, count = self.config.noise_shapes["action"], len(samples.action_valid)
        action = self.scaling.encode_action(samples.action, samples.state)
        distinct = {text: row for row, text in enumerate(dict.fromkeys(samples.instructions))}
        return Batch(
            self.slot,
            self.prompt(list(distinct)),
            torch.tensor([distinct[text] for text in samples.instructions]),
            [torch.from_numpy(samples.images[name]).flatten(0, 1) for name in self.robot.camera_names],
            self.state(samples.state),
            pad_to(action, *shape),
            pad_to(np.broadcast_to(samples.action_valid[..., None], action.shape), *shape),
            *self.physics(samples.physics, count),
            torch.from_numpy(samples.future_valid),
            None if samples.is_new.all() else distinct_windows(samples.is_new),
        )

    def _tokenize(self, instruction: str) -> tuple[list[int], list[int]]:
        config = self.config.prompt
        require(len(instruction) <= MAX_CHARACTERS, f"The instruction is over {MAX_CHARACTERS} characters long.")
        text = formalize(instruction) if config.formalize else instruction
        before, after = ("", text) if config.image_first else (text, "")
        head, tail, newline = (self.tokenizer.encode(part).ids for part in (config.header + before, after, "\n"))
        require(len(head + tail) < MAX_TOKENS, f"The instruction is over the limit of {MAX_TOKENS} tokens.")
        return [config.turn_markers[0], *head], [*tail, config.turn_markers[1], *newline]


def formalize(instruction: str) -> str:
    return re.sub(r"[^\w\s]", "", instruction.lower())


def pad_to(x: np.ndarray, *sizes: int) -> Tensor:
    """Extend the last axes with zeros."""
    padded = np.zeros((*x.shape[: -len(sizes)], *sizes), x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return torch.from_numpy(padded)


def _pad_left(rows: Sequence[list[int]], bucket: int) -> Tensor:
    length = -(-max(map(len, rows)) // bucket) * bucket
    return torch.tensor([[PADDING] * (length - len(row)) + row for row in rows])
