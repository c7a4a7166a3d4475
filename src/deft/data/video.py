"""Decoding and encoding video with PyAV, whose wheel brings AV1, H.264 and HEVC."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from deft.errors import require
from deft.files import reading

SEEK_FROM = 48  # frames; a shorter gap is decoded through


@dataclass(frozen=True)
class Clip:
    """One episode's part of a file, in seconds. With no `end`, it is the whole file."""

    path: Path
    start: float = 0.0
    end: float | None = None

    def count(self) -> int:
        """Its frames, by the file's header. 0 if that does not say."""
        with self._open() as stream:
            return self._count(stream)

    def frames(self, steps: np.ndarray, length: int, timestamps: Callable[[], np.ndarray]) -> Iterator[np.ndarray]:
        """uint8 [h, w, 3] at these rising `steps` of an episode with `length` rows."""
        with self._open() as stream:
            rate, count, origin = float(stream.guessed_rate), self._count(stream), stream.start_time or 0
            # Recorders often store wall-clock times beside one frame a row. Then only the row's number is right.
            numbers = steps if count == length else np.rint(timestamps() * rate).astype(int)[steps]
            require(
                not count or numbers.max() < count,
                f"{self.path} holds {count} frames of an episode with {length} rows.",
            )
            # If the file's own clock is uneven too, frames can only be counted from its start.
            is_uneven = self.end is None and count == length and stream.average_rate != stream.guessed_rate
            decoded, at = stream.container.decode(stream), -1
            for i, number in enumerate(numbers):
                if not is_uneven and (i == 0 or number - at > SEEK_FROM):
                    place = int((self.start + (number + 0.25) / rate) / stream.time_base)
                    stream.container.seek(origin + place, stream=stream)
                    decoded, at = stream.container.decode(stream), -(2**31)
                while at < number and (frame := next(decoded, None)):
                    seconds = float((frame.pts - origin) * stream.time_base) - self.start
                    at = at + 1 if is_uneven else round(seconds * rate)
                require(at == number, f"{self.path} has no frame at {self.start + number / rate:.3f} s.")
                yield frame.to_ndarray(format="rgb24")  # type: ignore[union-attr]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with reading(self.path, av.FFmpegError), self.path.open("rb") as file, av.open(file, "r", "mp4") as container:
            stream = container.streams.video[0]
            require(stream.guessed_rate and stream.time_base, f"{self.path} does not state its frame rate.")
            stream.thread_count = 1  # episodes are decoded side by side instead
            yield stream

    def _count(self, stream: Any) -> int:
        if self.end is None:
            return stream.frames
        end = min(self.end, float(stream.duration * stream.time_base)) if stream.duration else self.end
        require(end > self.start, f"{self.path} ends before {self.start:.3f} s, where an episode should start.")
        return round((end - self.start) * stream.guessed_rate)


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float, quality: int = 23) -> None:
    """H.264, which every browser plays. A lower `quality` is better."""
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        options = {"preset": "veryfast", "crf": str(quality), "g": str(SEEK_FROM)}
        options["x264-params"] = "cpu-independent=1"  # or, with AVX-512, the same frames give other files
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        for frame in frames:
            if not (codec := stream.codec_context).is_open:
                codec.height, codec.width, codec.pix_fmt = *frame.shape[:2], "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode(None))
