"""How a camera's picture is brought to the size that a model sees."""

import math
from dataclasses import dataclass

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
        image = _middle(image, *cropped)
        if self.crop_fraction:
            zoomed = _middle(image, *(int(side * self.crop_fraction) for side in cropped))
            image = cv2.resize(zoomed, cropped[::-1], interpolation=cv2.INTER_LINEAR)
        return image if final == cropped else _enlarge(image, final)

    def size(self, height: int, width: int) -> tuple[int, ...]:
        """What `apply` makes of a picture of this size."""
        return self._sizes(height, width)[-1]

    def _sizes(self, height: int, width: int) -> list[tuple[int, ...]]:
        short, long, m = min(height, width), max(height, width), self.multiple
        require(
            0 < long <= min(MAX_SIDE, MAX_ASPECT * short),
            f"Cannot use a {height}x{width} picture: the limits are {MAX_SIDE} a side and a shape of {MAX_ASPECT}:1.",
        )
        new_short = max(m, int(short * min(1, math.sqrt(self.max_area / (height * width))) / m) * m)
        new_long = max(new_short, int(long * (new_short / short)))
        shrunk = (new_short, new_long) if height <= width else (new_long, new_short)
        cropped = tuple(side // m * m for side in shrunk)
        gain = max(1, math.sqrt(self.min_area / math.prod(cropped)))
        return [shrunk, cropped, tuple(math.ceil(side * gain / m) * m for side in cropped)]


def _middle(image: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def _enlarge(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    import torch  # Qwen's processor enlarges with this filter; OpenCV's bicubic is another

    planes = torch.tensor(image).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(planes, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()
