"""First values for the tensors that no checkpoint provides."""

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


def initial(name: str, shape: torch.Size, is_added: bool) -> Tensor:
    if len(shape) < 2:
        return torch.full(shape, float(name.endswith(("weight", "_norm", "running_var"))))
    for pattern, deviation in ADDED.items() if is_added else ():
        if re.search(pattern, name):
            return torch.randn(shape) * deviation
    if name.endswith("weight"):
        return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5)
    return torch.randn(shape) * (1 if name.endswith(("words", "cognition")) else 0.02)
