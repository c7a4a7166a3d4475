"""First values for the tensors that no checkpoint provides."""

import math
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Numerals = Mapping[int, int]  # token ids, and their values
# About the size of a new tower's image tokens. With words larger or positions smaller, finding the named thing in a
# picture is learned later.
TABLES = {"words": 0.1, "head": 0.1, "cognition": 0.1, "tower.positions": 0.3}
CHROMA_GAIN = 5


def initial(name: str, shape: torch.Size, deviations: Mapping[str, float], numerals: Sequence[Numerals] = ()) -> Tensor:
    """`deviations` override the defaults, by pattern. `numerals` are rows of a word table."""
    if len(shape) < 2:
        return torch.full(shape, float(name.endswith(("weight", "_norm", "running_var"))))
    for pattern, deviation in deviations.items():
        if re.search(pattern, name):
            return torch.randn(shape) * deviation
    if name.endswith("tower.patches.weight"):
        return _patch_filters(shape[0], math.isqrt(shape[1] // 3))
    if name.endswith("weight"):
        return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5)
    table = torch.randn(shape)
    for values in numerals:
        table[list(values)] = 0.3 * table[list(values)] + _smooth_rows(torch.tensor(list(values.values())), shape[1])
    return table * next((deviation for end, deviation in TABLES.items() if name.endswith(end)), 0.02)


def _smooth_rows(values: Tensor, width: int) -> Tensor:  # [N] -> [N, width]
    """Waves of 0.25 to 16 turns over all values, so that what is learned of one holds for its neighbours."""
    shares = (values - values.min()) / (values.max() - values.min())
    turns = shares[:, None] * torch.logspace(-2, 4, width // 2, base=2) + torch.rand(width // 2)
    return torch.view_as_real(torch.polar(torch.tensor(math.sqrt(2)), 2 * math.pi * turns)).flatten(1)


def _patch_filters(count: int, side: int) -> Tensor:  # -> [count, side * side * 3]
    """Smooth, and more sensitive to colour than to brightness.

    White noise answers mostly to the background's brightness, and changes at random as a small thing moves by a pixel.
    From these, a tower learns where things are in a third of the steps.
    """
    waves = torch.arange(side)
    cosines = (waves[:, None] * (waves + 0.5) * math.pi / side).cos()
    cosines = cosines / cosines.norm(dim=1, keepdim=True)
    spectra = torch.randn(count, side, side, 3) / (1 + waves[:, None] ** 2 + waves**2)[..., None]
    filters = torch.einsum("nuvc,uy,vx->nyxc", spectra, cosines, cosines)
    filters = filters / filters.flatten(1).norm(dim=1).mean()
    return filters.mean(3, keepdim=True).lerp(filters, CHROMA_GAIN).flatten(1)
