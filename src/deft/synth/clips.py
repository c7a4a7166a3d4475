"""Making and judging one clip, in a worker. Its folder appears only when it is whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from deft.assist.chat import Chat, InvalidReply
from deft.data.dataset import Episode, open_dataset
from deft.data.video import Clip, write_video
from deft.errors import BadClip
from deft.files import new_folder, parse, read_json, write_json
from deft.synth import quality
from deft.synth.compositing import Compositor
from deft.synth.diffusion import VideoRestyler

RECORDED = "recorded"
QUALITY = 17  # H.264's, at which losses are hard to see


@dataclass(frozen=True)
class Plan:
    """Clips are numbered: first the recording's own episodes, then new ones from each of them in turn."""

    data: str
    robot: str | None
    out: str
    seed: int
    segmenter: str
    restyler: str | None
    steps: int
    chat: str | None
    endpoint: str | None

    def folder(self, number: int) -> Path:
        return Path(self.out, "clips", f"{number:06}")


@dataclass(frozen=True)
class Note:
    number: int
    source: int
    """The episode's index in the recording."""
    generator: str
    instruction: str
    caption: str | None = None
    """What it shows instead, if the judge found that it does not follow its instruction."""
    plausibility: int | None = None
    remark: str = ""
    is_kept: bool = True

    @staticmethod
    def read(folder: Path) -> "Note":
        return parse(Note, read_json(folder / "note.json"), folder / "note.json")


class Restyler(Protocol):
    name: str

    def restyle(self, episode: Episode, camera: str, seed: list[int]) -> Iterator[np.ndarray]: ...


@contextmanager
def worker(plan: Plan) -> Iterator[Callable[[int], Note]]:
    yield Maker(plan).make


class Maker:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._dataset = plan, open_dataset(plan.data, plan.robot)
        self._restyler: Restyler = (
            VideoRestyler(plan.restyler, plan.steps) if plan.restyler else Compositor(plan.segmenter)
        )
        self._chat = Chat(plan.chat, plan.endpoint) if plan.chat else None

    def make(self, number: int) -> Note:
        episodes, folder = self._dataset.episodes, self._plan.folder(number)
        episode, is_new = episodes[number % len(episodes)], number >= len(episodes)
        note = Note(number, episode.index, self._restyler.name if is_new else RECORDED, episode.instructions[0])
        if not folder.exists():  # a worker may die after it has finished
            with new_folder(folder) as draft:
                try:
                    self._film(episode, draft, [self._plan.seed, number] if is_new else None)
                    note = self._judged(note, episode, draft) if is_new and self._chat else note
                except (BadClip, InvalidReply) as error:
                    note = replace(note, is_kept=False, remark=str(error))
                write_json(draft / "note.json", asdict(note))
        return Note.read(folder)

    def _film(self, episode: Episode, folder: Path, seed: list[int] | None) -> None:
        for i, camera in enumerate(episode.robot.camera_names):
            frames = self._restyler.restyle(episode, camera, seed) if seed else episode.frames(camera)
            write_video(folder / f"{i}.mp4", frames, episode.robot.fps or 1, QUALITY)

    def _judged(self, note: Note, episode: Episode, folder: Path) -> Note:
        assert self._chat
        steps = np.unique(np.linspace(0, len(episode) - 1, quality.FRAMES).astype(int))
        frames = list(Clip(folder / "0.mp4").frames(steps, len(episode), lambda: steps))
        following, plausibility = quality.judge_clip(self._chat, frames, note.instruction)
        note = replace(note, caption=None if following.follows else following.caption, remark=plausibility.reason)
        return replace(note, plausibility=plausibility.score, is_kept=plausibility.score >= quality.LEAST_PLAUSIBLE)
