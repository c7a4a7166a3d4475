"""A whole vision-language model, as PaliGemma, SmolVLM, Qwen3-VL or OpenVLA: pictures, a prompt, then an answer."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.nn.decoder import Decoder, DecoderConfig
from deft.nn.layers import to_bias
from deft.nn.tokens import PADDING
from deft.nn.tower import Grids, Tower, TowerConfig, coordinates
from deft.ops.fused import Cache


@dataclass(frozen=True)
class Template:
    """The token ids that frame a conversation, in the order in which they come."""

    first: tuple[int, ...] = ()
    image_start: tuple[int, ...] = ()
    image_end: tuple[int, ...] = ()
    before_prompt: tuple[int, ...] = ()
    after_prompt: tuple[int, ...] = ()
    end: int = 0
    lead: str = " "
    """The text with which an answer starts."""


@dataclass(frozen=True)
class VLMConfig:
    tower: TowerConfig
    decoder: DecoderConfig
    vocabulary: int
    template: Template
    causal: bool = True
    """False if the pictures and the prompt all see each other. An answer is always causal."""
    tied: bool = True
    """Whether the word table also scores the next token."""
    word_gain: float = 1.0
    second_tower: TowerConfig | None = None
    """Its features join the first one's, and an MLP projects both."""


class Seen(NamedTuple):
    """The sequence up to the prompt."""

    x: Tensor  # [B, T, D]
    taps: list[Tensor]  # what each early layer adds to it
    rope: Tensor  # [1, T, d / 2]
    end: int
    """The position that follows."""


class Reading(NamedTuple):
    hidden: Tensor  # [B, keep, D]: of the last tokens
    caches: list[Cache]
    valid: Tensor  # bool [B, S]
    end: Tensor  # [B, 1]: the position that follows the prompt


class VLM(nn.Module):
    def __init__(self, config: VLMConfig) -> None:
        super().__init__()
        self.config, width = config, config.decoder.width
        self.tower, self.decoder = Tower(config.tower, width), Decoder(config.decoder)
        self.words = nn.Parameter(torch.randn(config.vocabulary, width))
        self.head = None if config.tied else nn.Parameter(torch.randn(config.vocabulary, width))
        if config.second_tower:
            joined = config.tower.width + config.second_tower.width
            self.tower2 = Tower(config.second_tower, width)
            self.projector = nn.Sequential(
                nn.Linear(joined, 4 * joined),
                nn.GELU(),
                nn.Linear(4 * joined, width),
                nn.GELU(),
                nn.Linear(width, width),
            )

    def look(self, images: list[Tensor]) -> Seen:  # uint8 [B, 1, h, w, 3] for each camera
        tokens, *taps = self.tower(images)
        if self.config.second_tower:
            tokens = self.projector(torch.cat([tokens, self.tower2(images)[0]], -1))
        markers, layout, rope, end = _plan(self.config, self.tower.grids(images), tokens.device)
        x = torch.cat([self.embed(markers).expand(len(tokens), -1, -1), tokens[:, 0]], 1)
        taps = [F.pad(tap[:, 0], (0, 0, len(markers), 0)).index_select(1, layout) for tap in taps]
        return Seen(x.index_select(1, layout), taps, rope, end)

    def embed(self, ids: Tensor) -> Tensor:  # [...] -> [..., D]
        x = F.embedding(ids.clamp(min=0), self.words).type_as(self.tower.positions)  # a frozen table may be narrower
        return x * self.config.word_gain

    def read(self, seen: Seen, prompt: Tensor, answer: Tensor | None = None) -> Reading:
        """Ids [B, T], padded. With an `answer`, `hidden` holds the state from which each of its tokens is predicted."""
        ids = prompt if answer is None else torch.cat([prompt, answer[:, :-1]], 1)
        answered = ids.shape[1] - prompt.shape[1]
        return self(seen, self.embed(ids), ids != PADDING, answered, answered + 1)

    def forward(self, seen: Seen, text: Tensor, valid: Tensor, answered: int, keep: int | None) -> Reading:
        """`text` [B, T, D] follows the pictures. Its last `answered` tokens are causal. Padding has no position."""
        x, after = torch.cat([seen.x, text], 1), seen.end + valid.cumsum(1)
        rope = torch.cat([seen.rope.expand(len(x), -1, -1), self.config.decoder.rope(after[..., None] - 1)], 1)
        valid = F.pad(valid, (seen.x.shape[1], 0), value=True)
        visible = valid[:, None, None]
        if self.config.causal or answered:
            order = torch.arange(x.shape[1], device=x.device)
            order = order if self.config.causal else order.clamp(min=x.shape[1] - answered - 1)
            visible = visible & (order[:, None] >= order)
        hidden, caches = self.decoder(x, rope, to_bias(visible, x.dtype), keep, taps=seen.taps)
        return Reading(hidden, caches, valid, after[:, -answered - 1, None])

    def logits(self, hidden: Tensor, choices: Tensor | None = None) -> Tensor:  # [..., D] -> float32 [..., choices]
        """Of these ids, or of all."""
        table = self.words if self.head is None else self.head
        return F.linear(hidden, table if choices is None else table.index_select(0, choices)).float()

    def surprise(self, hidden: Tensor, answer: Tensor) -> Tensor:  # [B, T, D], [B, T] -> [B]
        """Each answer's cross-entropy, summed over its tokens."""
        each = F.cross_entropy(
            self.logits(hidden).flatten(0, 1), answer.flatten(), ignore_index=PADDING, reduction="none"
        )
        return each.view(answer.shape).sum(1)


def image_positions(grids: Grids, merge: int, before: int = 1, after: int = 1) -> Tensor:  # -> [T, 3]
    """Qwen3-VL's time, row and column of each token, with so many markers before and after each image."""
    parts, p = [], 0
    for rows, columns in grids:
        places = F.pad(coordinates(rows // merge, columns // merge).flatten(0, 1), (1, 0))
        end = p + before + max(rows, columns) // merge
        parts += [_counted(p, before), p + before + places, _counted(end, after)]
        p = end + after
    return torch.cat(parts)


def _counted(first: int, count: int) -> Tensor:  # -> [count, 3]
    return torch.arange(first, first + count)[:, None].expand(-1, 3)


@functools.cache  # never evicted, because CUDA graphs keep the addresses
def _plan(config: VLMConfig, grids: Grids, device: torch.device) -> tuple[Tensor, Tensor, Tensor, int]:
    """The markers' ids; the sequence as rows of the markers followed by all image tokens; its rotation; its end."""
    template, merge = config.template, config.tower.merge
    markers = [*template.first, *template.image_start, *template.image_end]
    first, start, end = torch.arange(len(markers)).split(
        [len(template.first), len(template.image_start), len(template.image_end)]
    )
    counts = [rows * columns // merge**2 for rows, columns in grids]
    pictures = (len(markers) + torch.arange(sum(counts))).split(counts)
    layout = torch.cat([first, *(part for picture in pictures for part in (start, picture, end))])
    positions = torch.arange(len(layout))[:, None]
    if any(config.decoder.sections[1:]):
        positions = torch.cat(
            [_counted(0, len(first)), len(first) + image_positions(grids, merge, len(start), len(end))]
        )
    rope = config.decoder.rope(positions)[None].to(device)
    return torch.tensor(markers, dtype=torch.long, device=device), layout.to(device), rope, int(positions.max()) + 1
