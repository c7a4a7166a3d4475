"""Resized frames by row: decoded into memory, or kept in a cache on the disk."""

import hashlib
import itertools
import math
import os
import shutil
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock

from deft.data.steps import Steps
from deft.errors import require
from deft.files import cache_folder
from deft.progress import progress
from deft.robot.depth import PLANE, DepthRule, in_millimetres
from deft.robot.images import PictureRule

DECODERS = min(os.cpu_count() or 1, 16)
FILL_BYTES = 1 << 28  # decoded at once while a cache is written


def frame_shapes(steps: Steps, rule: PictureRule) -> dict[str, tuple[int, ...]]:
    shapes = {camera.name: (*rule.size(*camera.size), 3) for camera in steps.robot.cameras if camera.size}
    if isinstance(rule, DepthRule):
        shapes |= {PLANE.format(name): (rule.side, rule.side, 2) for name in steps.robot.depth_names}
    return shapes


def bytes_per_step(steps: Steps, rule: PictureRule) -> int:
    return sum(map(math.prod, frame_shapes(steps, rule).values()))


class DecodedFrames:
    """The frames of some rising `rows`. Each episode is decoded in one sweep, which costs far less than seeking."""

    def __init__(self, steps: Steps, rule: PictureRule, rows: np.ndarray) -> None:
        self._rows, places = rows, steps.episode_of(rows)
        self.images = {
            name: np.empty((len(rows), *shape), np.uint8) for name, shape in frame_shapes(steps, rule).items()
        }
        edges = [0, *np.flatnonzero(np.diff(places)) + 1, len(rows)]
        planes = {PLANE.format(name): name for name in steps.robot.depth_names}

        def decode(name: str, first: int, end: int) -> None:
            episode, images = steps.episodes[places[first]], self.images[name]
            own = rows[first:end] - steps.starts[places[first]]
            if isinstance(rule, DepthRule) and name in planes:
                planes_of = np.stack(
                    [in_millimetres(rule.shrink(view.depth)) for view in episode.views(planes[name], own)]
                )
                images[first:end] = planes_of[..., None].view(np.uint8)
                return
            for i, frame in enumerate(map(rule.apply, episode.frames(name, own)), first):
                require(frame.shape == images.shape[1:], f"Camera {name!r} changes shape in episode {episode.index}.")
                images[i] = frame

        with ThreadPoolExecutor(DECODERS) as pool:
            for job in [pool.submit(decode, name, *span) for span in itertools.pairwise(edges) for name in self.images]:
                job.result()

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:  # [...] -> uint8 [..., h, w, 3]
        return {name: images[self._rows.searchsorted(rows)] for name, images in self.images.items()}


class CachedFrames:
    """One file for a dataset, named after all that its content depends on. A changed dataset gets a new one."""

    def __init__(self, steps: Steps, rule: PictureRule, limit: float) -> None:
        """The least recently used files go when the cache would exceed `limit` bytes."""
        self._shapes, self._size, self._lock = frame_shapes(steps, rule), bytes_per_step(steps, rule), threading.Lock()
        path = cache_folder() / f"{_key(steps, rule)}.frames"
        with FileLock(cache_folder() / "frames.lock"):
            if not path.exists() or path.stat().st_size != len(steps) * self._size:
                _make_room(len(steps) * self._size, limit)
                _fill(path, steps, rule)
            path.touch()
            self._file = path.open("rb", buffering=0)  # stays readable if another run evicts it
        weakref.finalize(self, self._file.close)

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:  # [...] -> uint8 [..., h, w, 3]
        raw = np.empty((rows.size, self._size), np.uint8)
        with self._lock:  # read, not mapped, so that the process does not seem to grow
            for row, target in zip(rows.flat, raw, strict=True):
                self._file.seek(row * self._size)
                self._file.readinto(target.data)
        parts = np.split(raw, np.cumsum([math.prod(shape) for shape in self._shapes.values()], dtype=int), 1)
        return {
            name: part.reshape(*rows.shape, *shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=False)
        }


def _key(steps: Steps, rule: PictureRule) -> str:
    def facts() -> Iterator[object]:
        yield rule, steps.robot.cameras, [camera.depth for camera in steps.robot.cameras]
        for rows in (episode.rows for episode in steps.episodes):
            clips = [rows.clips[camera.column] for camera in steps.robot.cameras if camera.column in rows.clips]
            yield rows.index, rows.length, [(clip.start, clip.end) for clip in clips]
            for path in (rows.file, *(clip.path for clip in clips)):
                yield path.resolve(), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns

    return hashlib.sha256("".join(map(repr, facts())).encode()).hexdigest()[:32]


def _make_room(needed: int, limit: float) -> None:
    folder = cache_folder()
    kept = sorted(folder.glob("*.frames"), key=lambda path: path.stat().st_mtime)
    while kept and (sum(p.stat().st_size for p in kept) + needed > limit or shutil.disk_usage(folder).free < needed):
        kept.pop(0).unlink()
    require(
        needed < shutil.disk_usage(folder).free,
        f"Caching the frames takes {needed / 1e9:.1f} GB, which {folder} lacks. Set DEFT_CACHE, or --cache-gb 0.",
    )


def _fill(path: Path, steps: Steps, rule: PictureRule) -> None:
    draft, count = path.with_name("frames.partial"), max(1, FILL_BYTES // bytes_per_step(steps, rule))
    try:
        with draft.open("wb") as file, progress("Decoding frames", len(steps)) as report:
            for first in range(0, len(steps), count):
                report(first)
                images = DecodedFrames(steps, rule, np.arange(first, min(first + count, len(steps)))).images
                file.write(np.concatenate([x.reshape(len(x), -1) for x in images.values()], 1).data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
