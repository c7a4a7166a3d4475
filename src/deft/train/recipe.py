"""How a model is trained, by where it starts."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from deft.models.rldx.network import RLDX

WARM_UP = 0.05
DECAY = 0.5  # the share of a run over which the rate falls to zero


@dataclass(frozen=True)
class Recipe:
    optimizer: Literal["adamw", "muon"]
    learning_rate: float
    weight_decay: float
    batch_size: int
    steps: int
    draws: int = 1
    """Noise draws that share one pass of the backbone."""
    shift: float = 0.03
    """The most that a picture is moved, as a share of its shorter side."""
    tuned_layers: int | None = None
    """If set, the tower, the word table and all but this many top decoder layers stay as they are."""

    def rate(self, done: float) -> float:
        return self.learning_rate * min(1, (done + 1e-3) / WARM_UP, (1 - done) / DECAY)

    def freeze(self, network: RLDX) -> None:
        if self.tuned_layers is not None:
            backbone = network.backbone
            for part in (backbone.tower, backbone.words, backbone.decoder.layers[: -self.tuned_layers]):
                part.requires_grad_(False)


SMALL = Recipe("muon", learning_rate=3e-3, weight_decay=0.01, batch_size=32, steps=2000, draws=2)
LARGE = Recipe("adamw", learning_rate=1e-4, weight_decay=1e-5, batch_size=16, steps=20_000)
SMALL_PARAMETERS = 20e6


def default_recipe(network: RLDX, is_pretrained: bool) -> Recipe:
    if sum(parameter.numel() for parameter in network.parameters()) < SMALL_PARAMETERS:
        return SMALL
    return replace(LARGE, tuned_layers=4 if is_pretrained else None)


def shift_images(images: Tensor, share: float) -> Tensor:  # uint8 [N, F, h, w, 3]
    """Move each window by a few pixels, repeating the edge. Its frames move together, or motion would be invented."""
    count, _, height, width, _ = images.shape
    reach = math.ceil(share * min(height, width))
    if not reach:
        return images
    rows, columns = (
        torch.arange(-reach, side + reach, device=images.device).clamp(0, side - 1) for side in (height, width)
    )
    padded = images.index_select(2, rows).index_select(3, columns)
    corners = torch.randint(2 * reach + 1, (count, 2)).tolist()
    return torch.stack(
        [window[:, y : y + height, x : x + width] for window, (y, x) in zip(padded, corners, strict=True)]
    )
