"""First values for the tensors that no checkpoint provides."""

import math
import re

import torch
from torch import Tensor

# A module added to a trained model starts almost silent, so that what was learned survives. Pattern: deviation.
ADDED = {
    r"motion\.out\.": 0.0,
    r"physics\.((history|future)\.mlp\.down|readout\.modulate)\.": 1e-5,
    r"physics\.(readout\.out|velocity\.down)\.": 1e-4,
    r"double_blocks\.\d+\.streams\.2\.(out|mlp\.down)\.|single_blocks\.\d+\.streams\.1\.out\.": 1e-4,
    r"^memory\.|\.motion\.|\.cognition$": 0.02,
}
# About the size of a new tower's image tokens. With words larger or positions smaller, finding the named thing in a
# picture is learned later.
TABLES = {"words": 0.1, "cognition": 0.1, "tower.positions": 0.3}
CHROMA_GAIN = 5


def initial(name: str, shape: torch.Size, is_added: bool) -> Tensor:
    if len(shape) < 2:
        return torch.full(shape, float(name.endswith(("weight", "_norm", "running_var"))))
    for pattern, deviation in ADDED.items() if is_added else ():
        if re.search(pattern, name):
            return torch.randn(shape) * deviation
    if name.endswith("tower.patches.weight"):
        return _patch_filters(shape[0], math.isqrt(shape[1] // 3))
    if name.endswith("weight"):
        return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5)
    return torch.randn(shape) * next((deviation for end, deviation in TABLES.items() if name.endswith(end)), 0.02)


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
