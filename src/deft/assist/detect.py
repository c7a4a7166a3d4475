"""Boxes around things that are named in words, from OWL-ViT, OWLv2 or Grounding DINO."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deft.assist.local import load_frozen, load_pretrained
from deft.extras import import_extra

DETECTOR = "google/owlvit-base-patch32"


class Detection(NamedTuple):
    score: float
    box: np.ndarray  # left, top, right and bottom, in pixels


def detect(picture: np.ndarray, phrase: str, name: str = DETECTOR, least: float = 0) -> Sequence[Detection]:
    """In a uint8 [h, w, 3] picture, best first."""
    processor, model = _load(name)
    inputs = processor(images=picture, text=[[phrase]], truncation=True, return_tensors="pt")
    outputs = model(**inputs.to(model.device, model.dtype))
    outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
    (found,) = processor.post_process_grounded_object_detection(
        outputs, threshold=least, target_sizes=[picture.shape[:2]]
    )
    pairs = zip(found["scores"].tolist(), found["boxes"].cpu().numpy(), strict=True)
    return sorted((Detection(*pair) for pair in pairs), key=lambda each: -each.score)


@functools.lru_cache(1)
def _load(name: str) -> tuple[Any, Any]:
    library = import_extra("transformers", "vision")
    return load_pretrained(library.AutoProcessor, name), load_frozen(library.AutoModelForZeroShotObjectDetection, name)
