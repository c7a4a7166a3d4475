"""From an instruction and a window of frames to cognition tokens.

The sequence is: text, each frame's images, closing text, cognition tokens. Attention is causal, so it can be run in
pieces as they arrive: `read` the text, `advance` by past frames, then `perceive` the rest. Training and a
whole-window call skip `advance`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.motion import Motion
from deft.models.rldx.plan import FramePlan, plan_frames
from deft.nn.decoder import Decoder, add_tap
from deft.nn.layers import causal_bias
from deft.nn.tokens import PADDING
from deft.nn.tower import Tower
from deft.ops.fused import Cache, Residual, extend


class Prompt(NamedTuple):
    """Token ids before and after the images, each [B, T], with `PADDING` on the left."""

    head: Tensor
    tail: Tensor


class Context(NamedTuple):
    """What is known of a window before its newest frame."""

    prompt: Prompt
    caches: list[Cache]
    """Of the text, in every layer; and of the frames so far, in the layers before the compression."""
    pooled: Tensor  # float32 [B, 1, D]: the sum of those frames' tokens where they reach the compression
    begun: list[Tensor]
    """With motion, frames get only part of the way through the tower until their neighbours are known."""


class Backbone(nn.Module):
    def __init__(self, config: RLDXConfig) -> None:
        super().__init__()
        self.config, width = config, config.decoder.width
        self.tower, self.decoder = Tower(config.tower, width), Decoder(config.decoder)
        self.motion = Motion(config.motion, config.tower.width, config.tower.merge) if config.motion else None
        self.words = nn.Parameter(torch.randn(config.prompt.vocabulary, width))
        self.cognition = nn.Parameter(torch.randn(config.cognition_tokens, width))
        self.split = config.motion.after_block + 1 if config.motion else 0
        self.early = min(config.compress_layer, config.decoder.depth)

    def read(self, prompt: Prompt) -> Context:
        x, length = self._embed(prompt.head), prompt.head.shape[1]
        rope = self.config.decoder.rope(torch.arange(-length, 0, device=x.device)[None, :, None])
        bias = causal_bias(prompt.head != PADDING, length, x.dtype)
        caches = self.decoder(x, rope, bias, keep=1)[1]
        return Context(prompt, caches, torch.zeros_like(x[:, :1], dtype=torch.float32), [])

    def advance(self, context: Context, images: Sequence[Tensor]) -> Context:
        """Take in past frames: uint8 [B, F, h, w, 3] for each camera."""
        plan = self._plan(images)
        if self.motion:
            return context._replace(begun=self._begin(context, images, plan))
        x, taps, rope = self._frame_tokens(context, images, plan)
        x, caches = self._run(context, x, rope, taps, layers=self.early)
        pooled = context.pooled + x.sum(1, keepdim=True, dtype=torch.float32)
        return context._replace(
            caches=[*map(extend, context.caches, caches), *context.caches[self.early :]], pooled=pooled
        )

    def perceive(self, context: Context, images: Sequence[Tensor]) -> Tensor:  # -> [B, cognition tokens, D]
        """Take in the frames that `context` lacks, the newest among them."""
        keep, tail = self.config.cognition_tokens, context.prompt.tail
        plan = self._plan(images) if images else None
        x = torch.cat([self._embed(tail), self.cognition.expand(len(tail), -1, -1)], 1)
        valid = F.pad(tail != PADDING, (0, keep), value=True)
        rope = self.config.decoder.rope((valid.cumsum(1) + (plan.end if plan else 0) - 1)[..., None])
        taps: list[Tensor] = []
        if plan:
            frames, taps, frame_rope = self._frame_tokens(context, images, plan)
            if x.requires_grad and not frames.requires_grad:
                # Fine-tuning. Run on their own, frames need no backward pass through the frozen layers.
                _, caches = self._run(context, frames, frame_rope, taps, plan, keep=1)
                context, taps, plan = context._replace(caches=list(map(extend, context.caches, caches))), [], None
            else:
                x, rope = torch.cat([frames, x], 1), torch.cat([frame_rope, rope], 1)
        return self.decoder.norm(self._run(context, x, rope, taps, plan, valid, keep)[0])

    def look(self, context: Context, images: Sequence[Tensor]) -> list[Tensor]:
        """The tower's share of the work: image tokens, then taps, each [B, F, tokens, D]."""
        plan = self._plan(images)
        x, *taps = self._begin(context, images, plan)
        return self.tower.finish(
            [self.motion(x, plan.tower.grids) if self.motion else x, *taps], plan.tower, self.split
        )

    def _plan(self, images: Sequence[Tensor]) -> FramePlan:
        return plan_frames(self.config, self.tower.grids(images), self.words.device)

    def _embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids.clamp(min=0), self.words).type_as(self.cognition)  # a frozen table may be narrower

    def _begin(self, context: Context, images: Sequence[Tensor], plan: FramePlan) -> list[Tensor]:
        begun = self.tower.begin(images, plan.tower, self.split)
        return [torch.cat(pair, 1) for pair in zip(context.begun, begun, strict=True)] if context.begun else begun

    def _frame_tokens(
        self, context: Context, images: Sequence[Tensor], plan: FramePlan
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """The decoder's input for these frames, [B, T, D]; what each early layer adds to it; and its rotation."""
        tokens, *taps = self.look(context, images)
        markers = torch.stack([self.words[i] for i in self.config.prompt.image_markers]).type_as(self.cognition)
        x = torch.cat([markers.expand(*tokens.shape[:2], -1, -1), tokens], 2)
        x, *taps = (
            rows.index_select(2, plan.layout).flatten(1, 2) for rows in (x, *(F.pad(tap, (0, 0, 2, 0)) for tap in taps))
        )
        seen = _frame_tokens_seen(context)
        return x, taps, plan.rope[:, seen : seen + x.shape[1]].expand(len(x), -1, -1)

    def _run(
        self,
        context: Context,
        x: Tensor,
        rope: Tensor,
        taps: list[Tensor],
        plan: FramePlan | None = None,
        tail_valid: Tensor | None = None,
        keep: int | None = None,
        layers: int | None = None,
    ) -> tuple[Tensor, list[Cache]]:
        """The decoder on `x`, which follows `context`: frames if there is a `plan`, then any tail.

        Also returns the keys and values of these tokens.
        """
        head, depth, stream, caches = context.prompt.head, len(self.decoder.layers), Residual(x), []
        for i in range(layers or depth):
            if i == self.early and plan and self.config.frames > 1:
                newest = len(plan.layout) + (0 if tail_valid is None else tail_valid.shape[1])
                x, rope = self._compress(context, stream.total(), rope, plan, x.shape[1] - newest)
                stream = Residual(x)
            if i in (0, self.early):
                valid = F.pad(head != PADDING, (0, _frame_tokens_seen(context, i) + x.shape[1]), value=True)
                if tail_valid is not None:
                    valid[:, -tail_valid.shape[1] :] = tail_valid
                bias = causal_bias(valid, x.shape[1], x.dtype)
            layer = self.decoder.layers[i]
            stream, cache = layer(stream, rope, bias, context.caches[i], keep if i == depth - 1 else None)
            caches.append(cache)
            if i < min(len(taps), depth - 1):
                stream = add_tap(stream, taps[i])
        return stream.total(), caches

    def _compress(self, context: Context, x: Tensor, rope: Tensor, plan: FramePlan, past: int) -> tuple[Tensor, Tensor]:
        """Replace all past frames, of which `x` starts with `past` tokens, by their mean, at the first one's place."""
        total = context.pooled + x[:, :past].sum(1, keepdim=True, dtype=torch.float32)
        mean = total / (len(plan.layout) * (self.config.frames - 1))
        first = plan.rope[:, :1].expand(len(x), -1, -1)
        return torch.cat([mean.type_as(x), x[:, past:]], 1), torch.cat([first, rope[:, past:]], 1)


def _frame_tokens_seen(context: Context, layer: int = 0) -> int:
    return context.caches[layer][0].shape[1] - context.prompt.head.shape[1]
