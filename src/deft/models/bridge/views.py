"""Between the cube and its three orthographic views: from the top (+z), the front (+x) and the right (+y)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

SLAB = 16  # layers of cells that are scored at once


def project(points: Tensor) -> Tensor:  # [..., 3] -> [..., 3, 2]: row and column in each view, from 0 to 1
    x, y, z = ((points + 1) / 2).unbind(-1)
    return torch.stack([1 - y, x, 1 - z, y, 1 - z, 1 - x], -1).unflatten(-1, (3, 2))


def render(points: Tensor, colours: Tensor, side: int, radius: float) -> Tensor:
    """[B, N, 3], and uint8 [B, N, 3] -> uint8 [B, 3, side, side, 3]. Points are discs, of a `radius` in pixels.

    A pixel keeps the largest of its points' keys, which hold their nearness above their colour.
    """
    reach, cells = int(radius), points.mT.clamp(-2, 2).add(1).mul_(side / 2).contiguous()
    is_inside = ((cells >= 0) & (cells < side)).all(1)
    (x, y, z), near = cells.int().unbind(1), (cells * (2**14 / side)).long() + 1 << 24
    red, green, blue = colours.int().unbind(-1)
    colour, last = red << 16 | green << 8 | blue, side - 1
    buffer = near.new_zeros(len(points), 3, side * side + 1)  # the last pixel takes all that lies outside
    for view, (row, column, axis) in enumerate(((last - y, x, 2), (last - z, y, 0), (last - z, last - x, 1))):
        pixel = torch.where(is_inside, row * side + column, side * side).long()
        buffer[:, view].scatter_reduce_(1, pixel, near[:, axis] | colour, "amax")
    keys = buffer[..., :-1].unflatten(2, (side, side))
    padded = F.pad(keys, (reach,) * 4)
    for i in range(2 * reach + 1):
        for j in range(2 * reach + 1):
            if math.hypot(i - reach, j - reach) <= radius:
                keys = keys.maximum(padded[..., i : i + side, j : j + side])
    return torch.stack([keys >> 16, keys >> 8, keys], -1).to(torch.uint8)


def best_point(heatmaps: Tensor) -> Tensor:  # [B, 3, S, S] -> [B, 3]
    """The middle of the cell whose three values sum the highest. Only the best height is kept for each x and y."""
    top, front, right = heatmaps.flip(2).mT.unbind(1)  # by x and y, by y and z, by -x and z
    right, rows, side = right.flip(1), torch.arange(len(heatmaps), device=heatmaps.device), heatmaps.shape[-1]
    columns = torch.cat([(front[:, None] + slab[:, :, None]).amax(3) for slab in right.split(SLAB, 1)], 1)
    best = (top + columns).flatten(1).argmax(1)
    x, y = best // side, best % side
    return (torch.stack([x, y, (front[rows, y] + right[rows, x]).argmax(1)], 1) + 0.5) * (2 / side) - 1


def gaussians(places: Tensor, side: int, sigma: float) -> Tensor:  # [..., 2] from 0 to 1 -> [..., side, side]
    """Each sums to 1, and is zero past three deviations."""
    rows, columns = (torch.arange(side, device=places.device) + 0.5 - places[..., None] * side).square().unbind(-2)
    squares = (rows[..., None] + columns[..., None, :]) / sigma**2
    bells = (-squares / 2).exp() * (squares <= 9)
    return bells / bells.sum((-2, -1), keepdim=True).clamp(min=1e-9)
