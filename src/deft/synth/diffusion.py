"""Restyling by a video model from diffusers, under each frame's Canny edges."""

import itertools
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from deft.assist.local import load_pretrained
from deft.data.dataset import Episode
from deft.errors import BadClip, require
from deft.extras import import_extra

WINDOW = 81  # frames
AREA = 480 * 832
CANNY = 100, 200
LOOKS = (
    ("an oak", "a white plastic", "a brushed steel", "a dark slate", "a cloth-covered"),
    ("a kitchen", "a workshop", "an office", "a laboratory"),
    ("daylight", "warm lamplight", "cool fluorescent light", "dim evening light"),
)


class VideoRestyler:
    def __init__(self, name: str, steps: int) -> None:
        device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
        library = import_extra("diffusers", "synth")
        self._pipeline: Any = load_pretrained(library.DiffusionPipeline, name, dtype=dtype, use_safetensors=True)
        kind = type(self._pipeline).__name__
        require(kind == "WanVACEPipeline", f"{name} is a {kind}. Restyling takes Wan's VACE.")
        self._pipeline.vae.float()  # as its authors advise
        self._pipeline.to(device).set_progress_bar_config(disable=True)
        self.name, self._steps = name, steps

    def restyle(self, episode: Episode, camera: str, seed: list[int]) -> Iterator[np.ndarray]:
        """Each window begins with the last frame of the one before, so that the scene keeps its look."""
        random, frames, last = np.random.default_rng(seed), episode.frames(camera), list[np.ndarray]()
        table, room, light = (random.choice(choices) for choices in LOOKS)
        prompt = f"A robot at {table} table in {room}, in {light}. Its task: {episode.instructions[0]}"
        generator = torch.Generator().manual_seed(int(random.integers(2**63)))
        while window := list(itertools.islice(frames, WINDOW - len(last))):
            shape = np.array(window[0].shape[1::-1])
            size = (np.rint(shape * (AREA / shape.prod()) ** 0.5 / 16).astype(int) * 16).tolist()
            edges = [cv2.Canny(cv2.resize(frame, size), *CANNY)[..., None].repeat(3, 2) for frame in window]
            given = last + edges + edges[-1:] * ((1 - len(last) - len(edges)) % 4)  # the model takes 4 n + 1
            made = self._pipeline(
                prompt=prompt,
                video=list(map(Image.fromarray, given)),
                mask=[Image.new("L", size, 255 * (i >= len(last))) for i in range(len(given))],
                width=size[0],
                height=size[1],
                num_frames=len(given),
                num_inference_steps=self._steps,
                generator=generator,
            ).frames[0][len(last) : len(last) + len(window)]
            if not np.isfinite(made).all():
                raise BadClip(f"{self.name} gave pictures that are not finite.")
            last = [(made := np.rint(255 * made).astype(np.uint8))[-1]]
            yield from (cv2.resize(frame, shape.tolist(), interpolation=cv2.INTER_AREA) for frame in made)
