"""The vision tower: a transformer over each image's patches, in Qwen3-VL's form."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.nn.layers import MLP, Norm, attend, frequencies, rotation, to_bias
from deft.ops.fused import Projection, prepare_heads

MERGE = 2  # each square of this many patches a side becomes one token
Grids = tuple[tuple[int, int], ...]  # rows and columns of patches, for each camera


@dataclass(frozen=True)
class TowerConfig:
    width: int
    depth: int
    heads: int
    mlp_width: int
    patch: int
    position_grid: int
    """Side of the square table of learned positions."""
    taps: tuple[int, ...] = ()
    """Blocks whose outputs also go to the decoder's first layers ("deepstack")."""


class TowerPlan(NamedTuple):
    """Equal images are rows of a batch. Unequal ones share a row, and a mask keeps them apart."""

    grids: Grids
    rope: Tensor  # [1, T, d / 2]
    bias: Tensor | None  # [T, T]


def merge_order(x: Tensor) -> Tensor:  # [rows, columns, ...] -> [rows * columns, ...]
    """List a grid so that the patches of each token are neighbours."""
    return x.unflatten(1, (-1, MERGE)).unflatten(0, (-1, MERGE)).transpose(1, 2).flatten(0, 3)


def coordinates(rows: int, columns: int) -> Tensor:  # -> [rows, columns, 2]
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(rows, columns, 2)


@functools.cache
def plan_tower(config: TowerConfig, grids: Grids, device: torch.device) -> TowerPlan:
    row = grids[:1] if len(set(grids)) == 1 else grids
    places = [merge_order(coordinates(*grid)) for grid in row]
    angles = torch.cat(places)[..., None] * frequencies(config.width // config.heads // 4, 10_000.0)
    bias = None
    if len(row) > 1:
        image = torch.cat([torch.full((len(place),), i) for i, place in enumerate(places)])
        bias = to_bias(image[:, None] == image, torch.float32).to(device)
    return TowerPlan(grids, rotation(angles.flatten(1))[None].to(device), bias)


def cut_patches(images: Tensor, patch: int) -> Tensor:  # [..., h, w, 3] -> [..., patches, patch * patch * 3]
    *batch, height, width, _ = images.shape
    x = images.reshape(-1, height // (MERGE * patch), MERGE, patch, width // (MERGE * patch), MERGE, patch * 3)
    return x.permute(0, 1, 4, 2, 5, 3, 6).reshape(*batch, -1, patch * patch * 3)


class TowerBlock(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.norm1, self.qkv, self.out = Norm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.mlp = Norm(width), MLP(width, config.mlp_width, width, nn.GELU("tanh"))

    def forward(self, x: Tensor, plan: TowerPlan) -> Tensor:  # [B, F, patches, D]
        qkv = self.qkv(self.norm1(x))
        images = qkv.view(-1, plan.rope.shape[1], qkv.shape[-1])
        q, k, v = prepare_heads([Projection(images)], plan.rope, self.heads, self.heads)
        x, h = self.norm2.add(x, self.out(attend(q, k, v, plan.bias)).view(x.shape))
        return x + self.mlp(h)


class Merger(nn.Module):
    def __init__(self, width: int, outputs: int, norm_joined: bool) -> None:
        super().__init__()
        self.joined = width * MERGE**2
        self.norm_width = self.joined if norm_joined else width
        self.norm, self.mlp = Norm(self.norm_width), MLP(self.joined, self.joined, outputs, nn.GELU())

    def forward(self, x: Tensor) -> Tensor:  # [B, F, patches, D] -> [B, F, patches / 4, outputs]
        return self.mlp(self.norm(x.view(-1, self.norm_width)).view(*x.shape[:2], -1, self.joined))


class Tower(nn.Module):
    """Runs in two parts, `begin` and `finish`, so that a module which mixes frames can come between them."""

    def __init__(self, config: TowerConfig, outputs: int) -> None:
        super().__init__()
        self.config = config
        self.patches = nn.Linear(3 * config.patch**2, config.width)
        self.positions = nn.Parameter(torch.randn(config.position_grid**2, config.width) * 0.02)
        self.blocks = nn.ModuleList(TowerBlock(config) for _ in range(config.depth))
        self.taps = nn.ModuleList(Merger(config.width, outputs, norm_joined=True) for _ in config.taps)
        self.merger = Merger(config.width, outputs, norm_joined=False)

    def embed(self, images: Sequence[Tensor], plan: TowerPlan) -> Tensor:
        """uint8 [B, F, h, w, 3] for each camera -> [B, F, patches, D]"""
        pixels = torch.cat([cut_patches(image, self.config.patch) for image in images], 2)
        table = self.positions.unflatten(0, (self.config.position_grid, -1)).permute(2, 0, 1)[None]
        positions = {
            grid: merge_order(F.interpolate(table, grid, mode="bilinear", align_corners=True)[0].permute(1, 2, 0))
            for grid in dict.fromkeys(plan.grids)
        }
        x = self.patches(pixels.float().div_(127.5).sub_(1).type_as(table))
        return x + torch.cat([positions[grid] for grid in plan.grids])

    def begin(self, images: Sequence[Tensor], plan: TowerPlan, stop: int) -> list[Tensor]:
        """The stream after `stop` blocks, then the taps taken before the last of them."""
        x, taps = self.embed(images, plan), []
        for i in range(stop):
            taps += self._tap(x, i - 1)
            x = self.blocks[i](x, plan)
        return [x, *taps]

    def finish(self, begun: Sequence[Tensor], plan: TowerPlan, start: int) -> list[Tensor]:
        """The image tokens, then every tap, each [B, F, tokens, outputs]."""
        x, *taps = begun
        taps += self._tap(x, start - 1)
        for i in range(start, self.config.depth):
            x = self.blocks[i](x, plan)
            taps += self._tap(x, i)
        return [self.merger(x), *taps]

    def _tap(self, x: Tensor, block: int) -> list[Tensor]:
        return [tap(x) for tap, source in zip(self.taps, self.config.taps, strict=True) if source == block]
