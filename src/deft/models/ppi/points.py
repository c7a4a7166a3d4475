"""Choosing a cloud's points, and PointNet++ over them."""

import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from deft.robot.cloud import NOWHERE

SHADES, LAYERS = 8, 16  # of each colour, and of the cube's height


@dataclass(frozen=True)
class Level:
    centres: int
    radius: float
    """In metres."""
    neighbours: int
    widths: tuple[int, ...]


def choose_points(cloud: Tensor, colours: Tensor, count: int) -> Tensor:  # [B, N, 3] twice -> [B, count, 3]
    """Each colour and height has an equal chance, so a bare table does not take nearly all.

    Any first few are such a sample too. They stand in for the paper's farthest points, which take a step each to find.
    """
    red, green, blue = (colours // (256 // SHADES)).long().unbind(-1)
    layer = ((cloud[..., 2] + 1) * (LAYERS / 2)).long().clamp(0, LAYERS)
    kinds, is_there = ((layer * SHADES + red) * SHADES + green) * SHADES + blue, cloud[..., 0] != NOWHERE
    sizes = cloud.new_zeros(len(cloud), (LAYERS + 1) * SHADES**3).scatter_add_(1, kinds, is_there.float())
    turns = torch.where(is_there, _luck(cloud.shape[1], cloud.device) * (sizes.gather(1, kinds) + 8), torch.inf)
    chosen = _rows(cloud, turns.topk(count, largest=False).indices)
    return torch.where(chosen == NOWHERE, chosen[:, :1], chosen)


@functools.cache
def _luck(count: int, device: torch.device) -> Tensor:
    return torch.empty(count).exponential_(generator=torch.Generator().manual_seed(0)).to(device)


def _rows(x: Tensor, places: Tensor) -> Tensor:  # [B, N, C], [B, ...] -> [B, ..., C]
    first = torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).index_select(0, (first + places.flatten(1)).flatten()).view(*places.shape, -1)


class Abstraction(nn.Module):
    """Each of the first points becomes the maximum over its neighbours within a radius."""

    def __init__(self, inputs: int, level: Level) -> None:
        super().__init__()
        self.level, self.features, self.offsets = (
            level,
            nn.Linear(inputs, level.widths[0]),
            nn.Linear(3, level.widths[0]),
        )
        self.mlp = nn.Sequential(
            *(x for pair in itertools.pairwise(level.widths) for x in (nn.ReLU(), nn.Linear(*pair)))
        )

    def forward(self, points: Tensor, x: Tensor) -> Tensor:  # [B, N, 3] in metres, [B, N, C] -> [B, centres, C']
        level, centres = self.level, points[:, : self.level.centres]
        distances, near = torch.cdist(centres, points, compute_mode="donot_use_mm_for_euclid_dist").topk(
            level.neighbours, largest=False
        )
        near = torch.where(distances <= level.radius, near, near[..., :1])
        offsets = ((_rows(points, near) - centres[:, :, None]) / level.radius).type_as(x)
        return self.mlp(_rows(self.features(x), near) + self.offsets(offsets)).amax(2)
