"""Restyling that runs anywhere: new textures on a scene's large surfaces, and other light. Nothing moves."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from deft.assist.segment import segment
from deft.data.dataset import Episode

SAMPLED_FRAMES = 9
UNCHANGED = 20  # of 255, in every channel
STILL = 0.6  # the share of pixels that stay unchanged before a fixed camera
CARRIED = "wrist|hand|gripper"  # over a plain table, such a camera's pictures hardly change either
LARGE = 0.08  # of the picture; anything smaller may be a thing that an instruction names
BLACK = 12  # the bars around a letterboxed picture
GRID = 4
SHADE, TINT = 70, 11  # how far a surface's pixel may lie from its usual lightness and colour, in Lab


@dataclass(frozen=True)
class Surface:
    mask: np.ndarray  # bool [h, w]
    hull: np.ndarray  # the same, with what stands on it
    colour: np.ndarray  # [3], in Lab


class Compositor:
    def __init__(self, segmenter: str) -> None:
        self.name, self._segmenter = f"compositing with {segmenter}", segmenter

    def restyle(self, episode: Episode, camera: str, seed: list[int]) -> Iterator[np.ndarray]:
        """A moving camera gets only the light. Hues are kept, so that a red block stays one."""
        steps = np.unique(np.linspace(0, len(episode) - 1, SAMPLED_FRAMES).astype(int))
        frames = np.stack(list(episode.frames(camera, steps)))
        background, random = np.median(frames, 0).astype(np.uint8), np.random.default_rng(seed)
        is_still = np.mean([_is_near(frame, background) for frame in frames]) > STILL
        is_fixed = is_still and not re.search(CARRIED, camera, re.IGNORECASE)
        light = 255 * random.uniform(0.75, 1.2) * np.linspace(0, 1, 256) ** random.uniform(0.8, 1.25)
        surfaces = self._surfaces(background) if is_fixed else []
        textures = [_texture(background.shape[:2], random) for _ in surfaces]
        for frame in episode.frames(camera):
            lab, is_unchanged, new = _lab(frame), _is_near(frame, background), frame.astype(np.float32)
            for surface, texture in zip(surfaces, textures, strict=True):
                is_other = is_unchanged & ~surface.mask  # a thing that stands on it, of whatever colour
                is_bare = surface.hull & ~is_other & (np.abs(lab - surface.colour) < (SHADE, TINT, TINT)).all(-1)
                share = cv2.blur(cv2.medianBlur(is_bare.astype(np.float32), 5), (3, 3))[..., None]
                new += share * (texture * lab[..., :1] / surface.colour[0] - new)  # shadows and outlines stay
            yield light.clip(0, 255).astype(np.uint8)[new.clip(0, 255).astype(np.uint8)]

    def _surfaces(self, background: np.ndarray) -> list[Surface]:
        across = (np.arange(GRID) + 0.5) / GRID
        points = np.stack(np.meshgrid(across, across), -1).reshape(-1, 2) * background.shape[1::-1]
        found, taken = [], np.zeros(background.shape[:2], bool)
        for mask in sorted(segment(background, points, self._segmenter), key=lambda mask: -mask.sum()):
            if (mask := mask & ~taken & (background.max(-1) > BLACK)).mean() >= LARGE:
                outline = cv2.convexHull(cv2.findNonZero(mask.astype(np.uint8)))
                hull = cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), outline, [1]) > 0
                found.append(Surface(mask, hull & ~taken, np.median(_lab(background)[mask], 0)))
                taken |= mask
        return found


def _lab(picture: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(picture, cv2.COLOR_RGB2Lab).astype(np.float32)


def _is_near(frame: np.ndarray, background: np.ndarray) -> np.ndarray:
    return cv2.absdiff(frame, background).max(-1) < UNCHANGED


def _texture(size: tuple[int, ...], random: np.random.Generator) -> np.ndarray:  # -> [h, w, 3]
    """A muted colour with a grain, which may be stretched as wood's is."""
    stretch = 2 ** random.uniform(-3, 3)
    octaves = (random.normal(size=np.ceil([n * stretch, n / stretch]).astype(int)) for n in (4, 16, 64))
    grain = np.sum([random.uniform(0, 0.1) * cv2.resize(octave, size[::-1]) for octave in octaves], 0)
    return random.uniform(50, 190) * random.uniform(0.8, 1.2, 3) * (1 + grain[..., None])
