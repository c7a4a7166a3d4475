"""Positions and layouts, which depend on shapes alone and are worked out once.

Rotary attention sees only differences of position. So the first image starts at 0 and the text before it counts
back from -1, and one plan serves instructions of every length.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from deft.errors import require
from deft.models.rldx.config import MotionConfig, RLDXConfig
from deft.nn.layers import frequencies, rotation
from deft.nn.tower import Grids, TowerPlan, coordinates, merge_order, plan_tower
from deft.nn.vlm import image_positions

# Plans are never evicted, because CUDA graphs keep their addresses.


class FramePlan(NamedTuple):
    tower: TowerPlan
    layout: Tensor  # [tokens of a frame]: rows of (start marker, end marker, image tokens of all cameras)
    rope: Tensor  # [1, tokens of all frames, d / 2]
    end: int
    """The position that follows the last image."""


class MotionPlan(NamedTuple):
    neighbours: Tensor  # [F * patches, L * U * U]: which of a clip's patches each one is compared with
    on_grid: Tensor  # bool, the same shape


class ActionPlan(NamedTuple):
    double_rope: Tensor  # [1, T, d / 2]
    single_rope: Tensor


@functools.cache
def plan_frames(config: RLDXConfig, grids: Grids, device: torch.device) -> FramePlan:
    layout: list[int] = []
    for i, (rows, columns) in enumerate(grids):
        first = 2 + len(layout) - 2 * i
        layout += [0, *range(first, first + rows * columns // config.tower.merge**2), 1]
    positions = image_positions(grids * config.frames, config.tower.merge)
    if not any(config.decoder.sections[1:]):
        positions = torch.arange(len(positions))[:, None]
    rope = config.decoder.rope(positions)[None].to(device)
    tower = plan_tower(config.tower, grids, device)
    return FramePlan(tower, torch.tensor(layout, device=device), rope, int(positions[-1, 0]) + 1)


@functools.cache
def plan_motion(config: MotionConfig, frames: int, grids: Grids, merge: int, device: torch.device) -> MotionPlan:
    require(len(set(grids)) == 1, f"The motion module needs cameras of one shape; in patches, these are {grids}.")
    (rows, columns), (span, side) = grids[0], config.window
    places = merge_order(coordinates(rows, columns), merge)  # [patches, 2]
    patch_at = merge_order(torch.arange(rows * columns).view(rows, columns), merge).argsort().view(rows, columns)
    y, x = (places[:, None] + coordinates(side, side).flatten(0, 1) - side // 2).unbind(-1)  # [patches, U * U]
    on_grid = (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
    t = (torch.arange(frames)[:, None] + torch.arange(span) - span // 2).clamp(0, frames - 1)  # [F, L]
    neighbours = t[:, None, :, None] * len(places) + patch_at[y * on_grid, x * on_grid][:, None]
    on_grid = on_grid[:, None].expand_as(neighbours)
    return MotionPlan(*(table.reshape(frames * len(places), -1).to(device) for table in (neighbours, on_grid)))


@functools.cache
def plan_actions(config: RLDXConfig, cognition: int, device: torch.device) -> ActionPlan:
    action, window = config.action, config.window
    pairs = action.head_width // 2

    def rope(state_position: int) -> Tensor:
        places = [(0, 0)] * (cognition + 1)  # and the time token
        places += [(0, state_position + i) for i in range(1 + action.horizon)]
        places += [(1, i) for i in range(len(window.physics + window.physics_future))]
        a, b = torch.tensor(places).split(1, dim=1)
        angles = a * frequencies(pairs // 4, action.theta), b * frequencies(pairs - pairs // 4, action.theta)
        return rotation(torch.cat(angles, -1))[None].to(device)

    return ActionPlan(rope(1), rope(2))  # the released weights were trained with this difference
