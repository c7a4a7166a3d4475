"""Masks of named things in a camera's picture, from a detector and SAM."""

from collections.abc import Iterable

import numpy as np

from deft.assist.detect import DETECTOR, detect
from deft.assist.segment import SAM, segment_anew

LEAST_SCORE = 0.1  # OWL-ViT's scores are low
MOST_BOXES = 4


def find_masks(
    picture: np.ndarray,
    names: Iterable[str],
    detector: str = DETECTOR,
    segmenter: str = SAM,
    least: float = LEAST_SCORE,
) -> dict[str, np.ndarray]:  # uint8 [h, w, 3] -> bool [h, w] each
    """SAM runs only if there is a box, and then once for all."""
    masks = {name: np.zeros(picture.shape[:2], bool) for name in names}
    found = [(name, each.box) for name in masks for each in detect(picture, name, detector, least)[:MOST_BOXES]]
    if found:
        for (name, _), mask in zip(
            found, segment_anew(picture, np.stack([box for _, box in found]), segmenter), strict=True
        ):
            masks[name] |= mask
    return masks
