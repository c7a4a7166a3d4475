"""Decoding and encoding video with PyAV, whose wheel brings AV1, H.264 and HEVC."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from deft.errors import require
from deft.files import reading


@dataclass(frozen=True)
class Clip:
    """One episode's part of a file, in seconds. With no `end`, it is the whole file."""

    path: Path
    start: float = 0.0
    end: float | None = None

    def frames(self, timestamps: np.ndarray) -> Iterator[np.ndarray]:  # uint8 [h, w, 3] for each row
        with reading(self.path, av.FFmpegError), self.path.open("rb") as file, av.open(file, "r", "mp4") as container:
            stream = container.streams.video[0]
            rate, origin = float(stream.guessed_rate or 0), stream.start_time or 0
            require(rate and stream.time_base, f"{self.path} does not state its frame rate.")
            tick = float(stream.time_base or 0)
            count = stream.frames if self.end is None else round((self.end - self.start) * rate)
            # Recorders often store wall-clock times beside one frame a row. Then only the row's number is right.
            numbers = np.arange(count) if count == len(timestamps) else np.rint(timestamps * rate)
            require(
                not count or numbers.max() < count,
                f"{self.path} holds {count} frames of an episode with {len(timestamps)} rows.",
            )
            container.seek(origin + int((self.start + 0.25 / rate) / tick), stream=stream)
            decoded, at = container.decode(stream), -np.inf
            is_all = self.end is None and count == len(timestamps)  # then the file's own clock need not be even either
            for number in numbers:
                while at < number and (frame := next(decoded, None)):
                    at = int(number) if is_all else round((((frame.pts or 0) - origin) * tick - self.start) * rate)
                require(at == number, f"{self.path} has no frame at {self.start + number / rate:.3f} s.")
                yield frame.to_ndarray(format="rgb24")  # type: ignore[union-attr]


def write_video(path: Path, frames: Sequence[np.ndarray], fps: int) -> None:
    """H.264, which every browser plays."""
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", fps, {"preset": "veryfast", "crf": "23"})
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode(None))
