"""Masks from Segment Anything, kept in Deft's cache."""

import functools
import hashlib
from typing import Any

import numpy as np
import torch

from deft.assist.local import load_frozen, load_pretrained
from deft.extras import import_extra
from deft.files import cache_folder, reading, replaced_file

SAM = "facebook/sam-vit-base"


def segment(picture: np.ndarray, prompts: np.ndarray, name: str = SAM) -> np.ndarray:
    """uint8 [h, w, 3] -> bool [N, h, w]: the best mask at each point [N, 2] or box [N, 4]. Columns come first."""
    key = hashlib.sha256(repr((name, picture.shape, prompts.tolist())).encode() + picture.tobytes()).hexdigest()
    if not (path := cache_folder() / "masks" / f"{key}.npz").exists():
        with replaced_file(path) as draft:
            np.savez_compressed(draft, masks=segment_anew(picture, prompts, name))
    with reading(path), np.load(path) as kept:
        return kept["masks"]


def segment_anew(picture: np.ndarray, prompts: np.ndarray, name: str = SAM) -> np.ndarray:
    """The same without the cache, for a live camera."""
    (processor, model), is_box = _load(name), prompts.shape[1] == 4
    given = {"input_boxes": [prompts.tolist()]} if is_box else {"input_points": [prompts[:, None].tolist()]}
    inputs = processor(picture, **given, return_tensors="pt")
    found = model(**inputs.to(model.dtype).to(model.device))
    best = found.pred_masks[0, torch.arange(len(prompts)), found.iou_scores[0].argmax(1)][None, :, None].float()
    (masks,) = processor.post_process_masks(best.cpu(), inputs["original_sizes"], inputs["reshaped_input_sizes"])
    return masks[:, 0].numpy()


@functools.lru_cache(1)
def _load(name: str) -> tuple[Any, Any]:
    library = import_extra("transformers", "vision")
    return load_pretrained(library.SamProcessor, name), load_frozen(library.SamModel, name)
