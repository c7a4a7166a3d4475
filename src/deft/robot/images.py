"""How a camera's picture is brought to the size that a model sees."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import cv2
import numpy as np

from deft.errors import require

MAX_SIDE = 8192
MAX_ASPECT = 8


@dataclass(frozen=True)
class ImageRule:
    """Shrink to an area, keeping the shape, then crop the middle to a multiple."""

    max_area: int = 65536
    multiple: int = 32
    crop_fraction: float | None = None
    """Zoom into this share of each side."""
    min_area: int = 4096
    """A smaller result is enlarged."""

    def apply(self, image: np.ndarray) -> np.ndarray:  # uint8 [h, w, 3]
        shrunk, cropped, final = self._sizes(*image.shape[:2])
        if shrunk != image.shape[:2]:
            image = cv2.resize(image, shrunk[::-1], interpolation=cv2.INTER_AREA)
        image = _zoom(_middle(image, *cropped), self.crop_fraction)
        return image if final == cropped else _bicubic(image, final)

    def size(self, height: int, width: int) -> tuple[int, ...]:
        """What `apply` makes of a picture of this size."""
        return self._sizes(height, width)[-1]

    def _sizes(self, height: int, width: int) -> list[tuple[int, ...]]:
        short, long, m = min(height, width), max(height, width), self.multiple
        _check_size(height, width)
        new_short = max(m, int(short * min(1, math.sqrt(self.max_area / (height * width))) / m) * m)
        new_long = max(new_short, int(long * (new_short / short)))
        shrunk = (new_short, new_long) if height <= width else (new_long, new_short)
        cropped = tuple(side // m * m for side in shrunk)
        gain = max(1, math.sqrt(self.min_area / math.prod(cropped)))
        return [shrunk, cropped, tuple(math.ceil(side * gain / m) * m for side in cropped)]


@dataclass(frozen=True)
class SquareRule:
    """Fit into a square."""

    side: int
    fill: int | None = None
    """The grey of the bars that keep a picture's shape. With none, it is stretched."""
    filter: Literal["area", "linear", "cubic"] = "area"
    """As a pretrained model knows it: `linear` does not smooth before it shrinks, and `cubic` is Pillow's."""
    crop_fraction: float | None = None
    """Zoom into this share of each side."""

    def apply(self, image: np.ndarray) -> np.ndarray:  # uint8 [h, w, 3]
        side, _ = size = self.size(*image.shape[:2])
        if self.fill is not None:
            ratio = max(image.shape[:2]) / side
            size = tuple(max(1, int(length / ratio)) for length in image.shape[:2])
        if size != image.shape[:2] and self.filter == "cubic":
            image = _bicubic(image, size)
        elif size != image.shape[:2]:
            image = cv2.resize(image, size[::-1], interpolation=getattr(cv2, f"INTER_{self.filter.upper()}"))
        if size != (side, side):
            (top, bottom), (left, right) = (((side - length) // 2, (side - length + 1) // 2) for length in size)
            image = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=[self.fill or 0] * 3)
        return _zoom(image, self.crop_fraction)

    def size(self, height: int, width: int) -> tuple[int, ...]:
        _check_size(height, width)
        return self.side, self.side

    def resized(self, side: int | None, multiple: int) -> Self:
        require(
            not side or side % multiple == 0, f"This model's pictures are a multiple of {multiple} a side, not {side}."
        )
        return replace(self, side=side or self.side)


PictureRule = ImageRule | SquareRule


def _check_size(height: int, width: int) -> None:
    require(
        0 < max(height, width) <= min(MAX_SIDE, MAX_ASPECT * min(height, width)),
        f"Cannot use a {height}x{width} picture: the limits are {MAX_SIDE} a side and a shape of {MAX_ASPECT}:1.",
    )


def _zoom(image: np.ndarray, fraction: float | None) -> np.ndarray:
    if not fraction:
        return image
    inner = _middle(image, *(int(side * fraction) for side in image.shape[:2]))
    return cv2.resize(inner, image.shape[1::-1], interpolation=cv2.INTER_LINEAR)


def _middle(image: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def _bicubic(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    import torch  # Hugging Face's processors use this filter; OpenCV's bicubic is another

    planes = torch.tensor(image).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(planes, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()
