"""Making, labelling and judging one clip, in a worker. Its folder appears only when it is whole."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from deft.assist.chat import Chat, InvalidReply
from deft.data.dataset import Episode, open_dataset
from deft.data.video import Clip, write_video
from deft.errors import BadClip
from deft.files import new_folder, parse, read_json, write_json
from deft.sim.simulator import Scripted
from deft.synth import quality
from deft.synth.compositing import Compositor
from deft.synth.consistency import Probe
from deft.synth.diffusion import Animator, Editor, VideoRestyler
from deft.synth.generators import Generator, Imagined, Scene, Simulated
from deft.synth.instructions import Instructor
from deft.synth.inverse import InverseModel
from deft.synth.replay import replay
from deft.synth.settings import Settings

RECORDED = "recorded"
LABELS = "labels.safetensors"
QUALITY = 17  # H.264's, at which losses are hard to see


@dataclass(frozen=True)
class Plan:
    """Clips are numbered: first the recording's own episodes, then new ones from each of them in turn."""

    data: str
    robot: str | None
    out: Path
    settings: Settings
    task: Callable[[], Scripted] | None

    @property
    def makes_motion(self) -> bool:
        """Otherwise a new clip keeps its source's actions."""
        return bool(self.task or self.settings.animator)

    @property
    def inverse(self) -> Path:
        return self.out / "inverse" / ("replayed" if self.task else "recorded")

    @property
    def probe(self) -> Path:
        return self.out / "probe.safetensors"

    def folder(self, number: int) -> Path:
        return self.out / "clips" / f"{number:06}"

    def simulator(self) -> AbstractContextManager[Scripted | None]:
        return self.task() if self.task else nullcontext()


@dataclass(frozen=True)
class Note:
    number: int
    source: int
    """The episode's index in the recording, or -1 for a scene of the simulator's."""
    generator: str
    instruction: str
    caption: str | None = None
    """What it shows instead, if the judge found that it does not follow its instruction."""
    plausibility: int | None = None
    consistency: float | None = None
    """How far the probe's logit lies above its threshold."""
    completes: bool | None = None
    """Whether the replay of its labels did the task."""
    remark: str = ""
    is_kept: bool = True

    @staticmethod
    def read(folder: Path) -> "Note":
        return parse(Note, read_json(folder / "note.json"), folder / "note.json")


@contextmanager
def worker(plan: Plan) -> Iterator[Callable[[int], Note]]:
    with plan.simulator() as simulator:
        yield Maker(plan, simulator).make


class Maker:
    def __init__(self, plan: Plan, simulator: Scripted | None) -> None:
        self._plan, self._simulator, settings = plan, simulator, plan.settings
        self._dataset = dataset = open_dataset(plan.data, plan.robot)
        self._cameras, self._fps = dataset.robot.camera_names, dataset.robot.fps or 1
        self._chat = Chat(settings.chat, settings.endpoint) if settings.chat else None
        if not plan.makes_motion:
            name = settings.restyler
            self._restyler = VideoRestyler(name, settings.steps) if name else Compositor(settings.segmenter)
            return
        self.generator: Generator
        if settings.animator:
            editor = Editor(settings.editor, settings.steps) if settings.editor else None
            instructor = Instructor(self._chat, [e.instructions[0] for e in dataset.episodes]) if self._chat else None
            self.generator = Imagined(
                dataset, Animator(settings.animator, settings.steps), editor, instructor, simulator
            )
        elif simulator:
            self.generator = Simulated(simulator, self._cameras)
        self._inverse = functools.cache(lambda: InverseModel(plan.inverse))  # not trained yet
        probe = Probe(self._fps, settings.video_encoder)
        self._probe = functools.cache(lambda: probe.read(plan.probe))

    def make(self, number: int) -> Note:
        episodes, folder = self._dataset.episodes, self._plan.folder(number)
        if not folder.exists():  # a worker may die after it has finished
            with new_folder(folder) as draft:
                episode = episodes[number % len(episodes)]
                note = Note(number, episode.index, RECORDED, episode.instructions[0])
                if number < len(episodes):
                    self._film(draft, {name: episode.frames(name) for name in self._cameras})
                else:
                    note = self._new(note, episode, draft)
                write_json(draft / "note.json", asdict(note))
        return Note.read(folder)

    def _new(self, note: Note, episode: Episode, folder: Path) -> Note:
        plan = self._plan
        name = (self.generator if plan.makes_motion else self._restyler).name
        note = replace(note, generator=name, source=-1 if self._simulator else note.source)
        try:
            if plan.makes_motion:
                note = self._generated(note, folder)
            else:
                seed = [plan.settings.seed, note.number]
                self._film(folder, {name: self._restyler.restyle(episode, name, seed) for name in self._cameras})
            return self._judged(note, folder) if note.is_kept and self._chat else note
        except (BadClip, InvalidReply) as error:
            return replace(note, is_kept=False, remark=str(error))

    def _generated(self, note: Note, folder: Path) -> Note:
        instruction, videos = self.generator.generate(
            scene := Scene("synthesis", self._plan.settings.seed, note.number)
        )
        self._film(folder, {name: frames[:-1] for name, frames in videos.items()})
        note, labelled = replace(note, instruction=instruction), self._inverse().label(videos)
        if self._simulator:
            labelled, completes = replay(self._simulator, scene, labelled.action, self._cameras)
            write_video(folder / "replay.mp4", labelled.videos[self._cameras[0]][:-1], self._fps)
            margin = self._probe().score(videos, labelled.videos) - self._probe().calibration.threshold
            faults = ["Its replay moves otherwise."] * (margin <= 0) + ["Its replay fails the task."] * (not completes)
            note = replace(note, consistency=margin, completes=completes, remark=" ".join(faults), is_kept=not faults)
        signals = {f"{kind}/{n}": x for kind in ("state", "action") for n, x in getattr(labelled, kind).items()}
        save_file({name: np.ascontiguousarray(x, np.float32) for name, x in signals.items()}, folder / LABELS)
        return note

    def _film(self, folder: Path, videos: Mapping[str, Iterable[np.ndarray]]) -> None:
        for i, name in enumerate(self._cameras):
            write_video(folder / f"{i}.mp4", videos[name], self._fps, QUALITY)

    def _judged(self, note: Note, folder: Path) -> Note:
        assert self._chat
        length = (clip := Clip(folder / "0.mp4")).count()
        steps = np.unique(np.linspace(0, length - 1, quality.FRAMES).astype(int))
        frames = list(clip.frames(steps, length, lambda: steps))
        following, plausibility = quality.judge_clip(self._chat, frames, note.instruction)
        caption = None if following.follows or note.completes else following.caption  # the simulator knows better
        note = replace(note, caption=caption, remark=plausibility.reason, plausibility=plausibility.score)
        return replace(note, is_kept=plausibility.score >= quality.LEAST_PLAUSIBLE)
