"""Random changes to pictures. All frames and cameras of a sample change alike, or motion would be invented."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from deft.train.recipe import Recipe

DRAWS = 7  # numbers from -1 to 1 for each sample: down, right, turn, brightness, contrast, saturation, hue
YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def augment(images: Tensor, draws: Tensor, recipe: Recipe) -> Tensor:
    """uint8 [B * K, F, h, w, 3], with `draws` [B, 7] on the host."""
    windows = images.unflatten(0, (len(draws), -1)).flatten(1, 2)
    if reach := math.ceil(recipe.shift * min(windows.shape[2:4])):
        windows = _shift(windows, ((draws[:, :2] + 1) * (reach + 0.5)).long().clamp(max=2 * reach), reach)
    if recipe.rotation:
        windows = _turn(windows, draws[:, 2] * math.radians(recipe.rotation))
    if any(limits := (recipe.brightness, recipe.contrast, recipe.saturation, recipe.hue)):
        windows = _recolour(windows, draws[:, 3:] * torch.tensor(limits))
    return windows.reshape(images.shape)


def _shift(windows: Tensor, corners: Tensor, reach: int) -> Tensor:
    """By whole pixels, repeating the edge."""
    height, width = windows.shape[2:4]
    padded = windows
    for axis, side in ((2, height), (3, width)):
        first, last = (padded.narrow(axis, edge, 1) for edge in (0, side - 1))
        padded = torch.cat([*[first] * reach, padded, *[last] * reach], axis)
    return torch.stack(
        [x[:, y : y + height, i : i + width] for x, (y, i) in zip(padded, corners.tolist(), strict=True)]
    )


def _turn(windows: Tensor, angles: Tensor) -> Tensor:
    planes, aspect = windows.permute(0, 1, 4, 2, 3).flatten(1, 2).float(), windows.shape[2] / windows.shape[3]
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    matrices = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], 1).view(-1, 2, 3).to(planes.device)
    grid = F.affine_grid(matrices, list(planes.shape), align_corners=False)
    turned = F.grid_sample(planes, grid, padding_mode="border", align_corners=False)
    return turned.round_().byte().unflatten(1, (-1, 3)).permute(0, 1, 3, 4, 2)


def _recolour(windows: Tensor, changes: Tensor) -> Tensor:
    """All four changes are linear in YIQ, so they are one product."""
    (brightness, contrast, saturation), hue = (1 + changes[:, :3]).T, 2 * math.pi * changes[:, 3]
    cos, sin, zero = saturation * hue.cos(), saturation * hue.sin(), torch.zeros_like(hue)
    chroma = torch.stack([zero + 1, zero, zero, zero, cos, -sin, zero, sin, cos], 1).view(-1, 3, 3)
    matrices = (brightness * contrast)[:, None, None] * (YIQ.inverse() @ chroma @ YIQ)
    pixels = windows.flatten(1, 3).float()
    grey = pixels.mean(1) @ YIQ[0].to(pixels.device) * (brightness * (1 - contrast)).to(pixels.device)
    recoloured = torch.baddbmm(grey[:, None, None], pixels, matrices.mT.to(pixels.device))
    return recoloured.round_().clamp_(0, 255).byte().view(windows.shape)
