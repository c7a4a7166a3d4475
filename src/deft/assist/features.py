"""Dense features of pictures, from a frozen DINOv2."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deft.assist.local import load_frozen
from deft.extras import import_extra

IMAGENET = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def imagenet_planes(pixels: Tensor) -> Tensor:  # uint8 [..., h, w, 3] -> [..., 3, h, w]
    mean, deviation = (x.to(pixels.device) for x in IMAGENET)
    return ((pixels / 255 - mean) / deviation).movedim(-1, -3)


def patch_features(name: str, pictures: Tensor, grid: int) -> Tensor:  # uint8 [N, h, w, 3] -> [N, C, grid, grid]
    model = _load(name)
    planes = F.interpolate(imagenet_planes(pictures.to(model.device)), grid * model.config.patch_size, mode="bilinear")
    tokens = model(planes.to(model.dtype)).last_hidden_state[:, -(grid**2) :]
    return tokens.mT.unflatten(2, (grid, grid)).to(pictures.device)


@functools.lru_cache(1)
def _load(name: str) -> Any:
    return load_frozen(import_extra("transformers", "vision").AutoModel, name)
