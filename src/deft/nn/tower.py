"""The vision tower: a transformer over each image's patches, in the forms of Qwen3-VL, SigLIP and DINOv2."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.nn.layers import MLP, Activation, Block, Norm, frequencies, rotation, to_bias
from deft.ops.fused import Projection, Residual, attend, prepare_heads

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
    merge: int = 2
    """Each square of this many patches a side becomes one token."""
    form: Literal["qwen", "siglip", "paligemma", "normed", "timm"] = "qwen"
    """Only Qwen's has rotary positions and interpolates its learned ones. The others differ in how they end.

    SmolVLM's `siglip` merges by a linear map, and `paligemma` by one with a bias. `normed` stops after the last norm,
    and `timm` before it. That one's GELU is exact.
    """
    registers: int = 0
    """Learned tokens beside the patches, a class token included. They are not returned."""


class TowerPlan(NamedTuple):
    """Equal images are rows of a batch. Unequal ones share a row, and a mask keeps them apart."""

    grids: Grids
    rope: Tensor  # [1, T, d / 2]
    bias: Tensor | None  # [T, T]
    cells: Tensor  # [patches of all cameras]: the row of the position table that each patch falls in


def merge_order(x: Tensor, merge: int) -> Tensor:  # [rows, columns, ...] -> [rows * columns, ...]
    """List a grid so that the patches of each token are neighbours."""
    return x.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


def coordinates(rows: int, columns: int) -> Tensor:  # -> [rows, columns, 2]
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(rows, columns, 2)


@functools.cache
def plan_tower(config: TowerConfig, grids: Grids, device: torch.device) -> TowerPlan:
    side, places = config.position_grid, [merge_order(coordinates(*grid), config.merge) for grid in grids]
    cells = torch.cat([place * side // torch.tensor(grid) for place, grid in zip(places, grids, strict=True)])
    places = places[:1] if len(set(grids)) == 1 else places
    angles = torch.cat(places)[..., None] * frequencies(config.width // config.heads // 4, 10_000.0)
    bias = None
    if len(places) > 1:
        image = torch.cat([torch.full((len(place),), i) for i, place in enumerate(places)])
        bias = to_bias(image[:, None] == image, torch.float32).to(device)
    return TowerPlan(
        grids, rotation(angles.flatten(1))[None].to(device), bias, (cells[:, 0] * side + cells[:, 1]).to(device)
    )


def cut_patches(
    images: Tensor, patch: int, merge: int
) -> Tensor:  # [..., h, w, 3] -> [..., patches, patch * patch * 3]
    *batch, height, width, _ = images.shape
    images = images[..., : height - height % patch, : width - width % patch, :]  # as a strided convolution does
    x = images.reshape(-1, height // (merge * patch), merge, patch, width // (merge * patch), merge, patch * 3)
    return x.permute(0, 1, 4, 2, 5, 3, 6).reshape(*batch, -1, patch * patch * 3)


class TowerBlock(Block):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        width, self.heads, self.rotates = config.width, config.heads, config.form == "qwen"
        self.registers = config.registers
        self.norm1, self.qkv, self.out = Norm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        gelu = nn.GELU() if config.form == "timm" else Activation("gelu")
        self.norm2, self.mlp = Norm(width), MLP(width, config.mlp_width, width, gelu)

    def forward(self, stream: Residual, plan: TowerPlan) -> Residual:  # [B, F, patches, D]
        x, h = self.norm1.add(stream)
        images = self.qkv(h).view(-1, plan.rope.shape[1] + self.registers, 3 * x.shape[-1])
        if self.rotates:
            q, k, v = prepare_heads([Projection(images)], plan.rope, self.heads, self.heads)
        else:
            q, k, v = images.unflatten(2, (3, self.heads, -1)).unbind(2)
        x, h = self.norm2.add(Residual(x, self.out(attend(q, k, v, plan.bias)).view(x.shape)))
        return Residual(x, self.mlp(h))


class Merger(nn.Module):
    def __init__(self, config: TowerConfig, outputs: int, norm_joined: bool) -> None:
        super().__init__()
        self.joined = joined = config.width * config.merge**2
        self.norm_width = joined if norm_joined else config.width
        self.norm: nn.Module = nn.Identity() if config.form == "timm" else Norm(self.norm_width)
        self.mlp: nn.Module = nn.Identity()
        if config.form == "qwen":
            self.mlp = MLP(joined, joined, outputs, nn.GELU())
        elif config.form in ("siglip", "paligemma"):
            self.mlp = nn.Linear(joined, outputs, bias=config.form == "paligemma")

    def forward(self, x: Tensor) -> Tensor:  # [B, F, patches, D] -> [B, F, tokens, outputs]
        return self.mlp(self.norm(x.view(-1, self.norm_width)).view(*x.shape[:2], -1, self.joined))


class Tower(nn.Module):
    """Runs in two parts, `begin` and `finish`, so that a module which mixes frames can come between them."""

    def __init__(self, config: TowerConfig, outputs: int) -> None:
        super().__init__()
        self.config = config
        self.patches = nn.Linear(3 * config.patch**2, config.width)
        self.positions = nn.Parameter(torch.randn(config.position_grid**2, config.width) * 0.02)
        self.blocks = nn.ModuleList(TowerBlock(config) for _ in range(config.depth))
        self.taps = nn.ModuleList(Merger(config, outputs, norm_joined=True) for _ in config.taps)
        self.merger = Merger(config, outputs, norm_joined=False)
        self.registers = nn.Parameter(torch.randn(config.registers, config.width)) if config.registers else None

    def forward(self, images: Sequence[Tensor]) -> list[Tensor]:
        """uint8 [B, F, h, w, 3] for each camera -> the image tokens, then every tap, each [B, F, tokens, outputs]"""
        plan = plan_tower(self.config, self.grids(images), self.positions.device)
        return self.finish([self.embed(images, plan)], plan, 0)

    def grids(self, images: Sequence[Tensor]) -> Grids:
        return tuple((image.shape[2] // self.config.patch, image.shape[3] // self.config.patch) for image in images)

    def embed(self, images: Sequence[Tensor], plan: TowerPlan) -> Tensor:
        """uint8 [B, F, h, w, 3] for each camera -> [B, F, patches, D]"""
        config = self.config
        pixels = torch.cat([cut_patches(image, config.patch, config.merge) for image in images], 2)
        x = self.patches(pixels.float().div_(127.5).sub_(1).type_as(self.positions))
        if config.form != "qwen":
            x = (x + self.positions.index_select(0, plan.cells)).unflatten(2, (-1, plan.rope.shape[1]))
            if self.registers is not None:
                x = torch.cat([x, self.registers.expand(*x.shape[:3], -1, -1)], 3)
            return x.flatten(2, 3)
        table = self.positions.unflatten(0, (config.position_grid, -1)).permute(2, 0, 1)[None]
        resized = {
            grid: F.interpolate(table, grid, mode="bilinear", align_corners=True) for grid in dict.fromkeys(plan.grids)
        }
        return x + torch.cat([merge_order(resized[grid][0].permute(1, 2, 0), config.merge) for grid in plan.grids])

    def begin(self, images: Sequence[Tensor], plan: TowerPlan, stop: int) -> list[Tensor]:
        """The stream after `stop` blocks, then the taps taken before the last of them."""
        stream, taps = Residual(self.embed(images, plan)), []
        for i in range(stop):
            taps += self._tap(stream, i - 1)
            stream = self.blocks[i](stream, plan)
        return [stream.total(), *taps]

    def finish(self, begun: Sequence[Tensor], plan: TowerPlan, start: int) -> list[Tensor]:
        """The image tokens, then every tap, each [B, F, tokens, outputs]."""
        stream = Residual(begun[0])
        taps = [*begun[1:], *self._tap(stream, start - 1)]
        for i in range(start, self.config.depth):
            stream = self.blocks[i](stream, plan)
            taps += self._tap(stream, i)
        x, patches = stream.total(), plan.rope.shape[1]
        if self.config.registers:
            x = x.unflatten(2, (-1, patches + self.config.registers))[:, :, :, :patches].flatten(2, 3).contiguous()
        return [self.merger(x), *taps]

    def _tap(self, stream: Residual, block: int) -> list[Tensor]:
        return [tap(stream.total()) for tap, source in zip(self.taps, self.config.taps, strict=True) if source == block]
