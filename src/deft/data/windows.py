"""Training samples: shuffled moments of a recording, as a policy would have seen them."""

import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from deft.data.frames import CachedFrames, DecodedFrames, bytes_per_step
from deft.data.steps import Moments, Steps
from deft.robot.depth import PLANE, View, stretched
from deft.robot.images import PictureRule
from deft.robot.scaling import Signals
from deft.robot.window import Samples, Window

SEGMENT = 64  # consecutive moments that are decoded together


def frames_needed(steps: Steps, window: Window, rows: np.ndarray) -> np.ndarray:  # [B] -> [B, K, F]
    return steps.around(steps.around(rows, window.memory)[0], window.frames)[0]


def gather(steps: Steps, window: Window, rows: np.ndarray, images: dict[str, np.ndarray]) -> Samples:
    """`images` are those of `frames_needed`."""
    chunk, chunk_valid = steps.around(rows, range(window.horizon))
    touch, touch_valid = steps.around(rows, window.physics + window.physics_future)
    moments = steps.around(rows, window.memory)[0]
    return Samples(
        images,
        steps.instructions(moments),
        _take(steps.state, rows),
        _take(steps.action, chunk),
        chunk_valid,
        _take(steps.physics, touch),
        touch_valid[:, len(window.physics) :],
        np.diff(moments, prepend=-1) > 0,
        steps.ends[steps.episode_of(rows)] - rows,
        views=dict(_views(steps, rows, images)),
    )


def _views(steps: Steps, rows: np.ndarray, images: dict[str, np.ndarray]) -> Iterator[tuple[str, View]]:
    for camera in steps.robot.cameras:
        if (planes := images.get(PLANE.format(camera.name))) is not None:
            depth = np.ascontiguousarray(planes[:, -1, -1]).view(np.uint16)[..., 0] * np.float32(0.001)
            intrinsics, extrinsics = (matrices[rows] for matrices in steps.calibrations[camera.name])
            yield camera.name, View(depth, stretched(intrinsics, camera.size or (), depth.shape[1]), extrinsics)


def gather_once(steps: Steps, window: Window, rule: PictureRule, rows: np.ndarray) -> Samples:
    needed = frames_needed(steps, window, rows)
    return gather(steps, window, rows, DecodedFrames(steps, rule, np.unique(needed)).take(needed))


class Shuffled:
    """Every moment once an epoch, in an order that follows from the seed alone, with frames from the cache."""

    def __init__(self, moments: Moments, window: Window, rule: PictureRule, seed: int, cache_bytes: float) -> None:
        self._moments, self._window, steps = moments, window, moments.steps
        self._frames = CachedFrames(steps, rule, cache_bytes) if steps.robot.cameras else None
        self._order = functools.lru_cache(1)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(moments))
        )

    def take(self, position: int, count: int, rank: int = 0, ranks: int = 1) -> tuple[np.ndarray, Samples]:
        """This rank's share of the `count` moments from `position` on: their rows, and their samples."""
        share, size, steps = count // ranks, len(self._moments), self._moments.steps
        places = range(position + rank * share, position + (rank + 1) * share)
        rows = self._moments[np.array([self._order(place // size)[place % size] for place in places])]
        images = self._frames.take(frames_needed(steps, self._window, rows)) if self._frames else {}
        return rows, gather(steps, self._window, rows, images)


class Streamed:
    """For data too large to cache. Random segments are decoded a block at a time, and shuffled within the block.

    Each rank has segments of its own, so the order depends on the number of ranks too.
    """

    def __init__(self, moments: Moments, window: Window, rule: PictureRule, seed: int, buffer_bytes: float) -> None:
        self._steps, self._window, self._rule, self._seed = moments.steps, window, rule, seed
        spans = zip(moments.starts, moments.ends, strict=True)
        self._segments = np.array(
            [(i, min(i + SEGMENT, end)) for start, end in spans for i in range(start, end, SEGMENT)]
        )
        segment_bytes = (SEGMENT + window.reach) * bytes_per_step(moments.steps, rule)
        self._per_block = max(2, int(buffer_bytes / 2 / max(segment_bytes, 1)))  # one block in use, one on its way
        self._samples: Iterator[tuple[int, dict[str, np.ndarray]]] = iter(())
        self._next: tuple[int, int, int] | None = None

    def take(self, position: int, count: int, rank: int = 0, ranks: int = 1) -> tuple[np.ndarray, Samples]:
        if self._next != (position, rank, ranks):
            self._samples = self._stream(position // ranks, rank, ranks)
        self._next = position + count, rank, ranks
        taken, pictures = zip(*itertools.islice(self._samples, count // ranks), strict=True)
        rows, images = np.array(taken), {name: np.stack([each[name] for each in pictures]) for name in pictures[0]}
        return rows, gather(self._steps, self._window, rows, images)

    def _stream(self, skip: int, rank: int, ranks: int) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        def decode(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, DecodedFrames]:
            needed = frames_needed(self._steps, self._window, rows)
            return rows, needed, DecodedFrames(self._steps, self._rule, np.unique(needed))

        blocks, worker = self._blocks(skip, rank, ranks), ThreadPoolExecutor(1)
        coming = worker.submit(decode, next(blocks))
        while True:
            rows, needed, frames = coming.result()
            coming = worker.submit(decode, next(blocks))
            yield from zip(rows, map(frames.take, needed), strict=True)
            del frames

    def _blocks(self, skip: int, rank: int, ranks: int) -> Iterator[np.ndarray]:
        for epoch in itertools.count():
            order = np.random.default_rng([self._seed, epoch]).permutation(self._segments)
            own = order[rank % len(order) :: ranks]
            for number, block in enumerate(np.array_split(own, -(-len(own) // self._per_block))):
                size = int(np.diff(block).sum())
                if skip < size:
                    rows = np.concatenate([np.arange(*segment) for segment in block])
                    yield np.random.default_rng([self._seed, epoch, rank, number]).permutation(rows)[skip:]
                skip = max(0, skip - size)


def _take(signals: Signals, rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: values[rows] for name, values in signals.items()}
