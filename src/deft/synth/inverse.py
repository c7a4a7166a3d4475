"""The inverse dynamics model: a frame and two later ones in, and out the states and actions that follow it.

It is an ordinary flow policy, for a robot whose cameras are each there three times and which feels nothing.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from deft.data.dataset import Dataset, Episode, open_dataset
from deft.data.writer import Recording, write_dataset
from deft.errors import BadClip, require
from deft.progress import progress
from deft.robot.images import PictureRule
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.runtime.policy import load
from deft.sim.simulator import Scripted
from deft.synth.generators import Scene, Simulated, Videos
from deft.synth.replay import Labelled, disturbed, replay
from deft.train.start import Origin
from deft.train.trainer import train_policy

GAP = 0.1  # seconds that are labelled at once
MOMENTS = {"now": 0, "next": 1, "later": 4}  # in gaps; one step does not show how far off a target is
BATCH = 32
STRAY = 0.5  # of their deviation: how far recorded targets are moved, so that replays reach other places
INSTRUCTION = "what happened"


class InverseModel:
    def __init__(self, checkpoint: str | Path) -> None:
        self._policy = load(checkpoint)

    def label(self, videos: Videos) -> Labelled:
        """T + 1 frames of each camera give T steps. Each is the median of the windows that hold it."""
        policy, gap, count = self._policy, self._policy.window.horizon, len(next(iter(videos.values()))) - 1
        require(count > 0, "A video needs two frames or more to have an action.")
        moments = _moments(videos, gap, policy.model.config.images)
        still = {name: np.zeros(shape) for name, shape in policy.model.config.noise_shapes.items()}
        seen = [
            {"images": {name: x[t] for name, x in moments.items()}, "state": {"none": [0]}, "instruction": INSTRUCTION}
            for t in range(count)
        ]
        chunks = []
        for first in range(0, count, BATCH):
            some = seen[first : first + BATCH]
            chunks += policy.act_batch([policy.session(0) for _ in some], some, noises=[still] * len(some))
        found: dict[str, dict[str, np.ndarray]] = {"state": {}, "action": {}}
        for key in chunks[0]:
            kind, _, name = key.partition(".")
            found[kind][name] = np.stack(
                [np.median([chunks[t - i][key][i] for i in range(min(gap, t + 1))], 0) for t in range(count)]
            )
        return Labelled(videos, **found)


def train_inverse(
    dataset: Dataset,
    out: Path,
    model: str = "inverse-tiny",
    steps: int = 2000,
    simulator: Scripted | None = None,
    replays: int = 300,
    seed: int = 0,
    side: int | None = None,
) -> Path:
    """Returns its checkpoint. The same call again resumes.

    With a `simulator`, it also learns from the recorded actions played in new scenes, and in a second round from its
    own labels played back. A replay shows exactly what its actions do, whether or not they do the task.
    """
    robot, cameras, origin = dataset.robot, dataset.robot.camera_names, Origin.open(model)
    rule = origin.family.with_settings(origin.config, [robot], {"picture_side": side}).images
    gap, learned = max(1, round(GAP * (robot.fps or 0))), list[Dataset]()
    twin, random = _twin(robot, rule), np.random.default_rng(seed)

    def learn(name: str, start: str | Path, examples: Iterable[Labelled], count: int) -> Path:
        def recordings() -> Iterator[Recording]:
            with progress("Making examples for the inverse model", count) as report:
                for done, (videos, state, action) in enumerate(examples, 1):
                    length = len(videos[cameras[0]]) - 1
                    signals = {f"action.{n}": x for n, x in action.items()} | {
                        f"state.{n}": x for n, x in state.items()
                    }
                    targets = {key: x[:length] for key, x in signals.items()}
                    yield Recording(INSTRUCTION, _moments(videos, gap, rule), {"none": np.zeros((length, 1))}, targets)
                    report(done)

        if not (out / f"{name}-data").exists():
            write_dataset(out / f"{name}-data", twin, recordings())
        learned.append(open_dataset(out / f"{name}-data", twin))
        recipe: dict[str, Any] = {"horizon": gap, "shift": 0, "trim_idle": False, "skip_bad": True, "holdout": 0}
        return train_policy(start, learned, out / name, steps=steps, picture_side=side, seed=seed, **recipe)

    def played(number: int, action: dict[str, np.ndarray]) -> Labelled:
        assert simulator
        return replay(simulator, Scene("practice", seed, number), action, cameras, is_restyled=True)[0]

    def strayed(episode: Episode) -> dict[str, np.ndarray]:
        targets = {group.name: episode.action[group.name] for group in robot.action if group.relative_to}
        return episode.action | disturbed(targets, STRAY, random, is_steady=True)

    episodes = [episode for episode in dataset.episodes if len(episode) > 1]
    recorded = (Labelled({n: list(map(rule.apply, e.frames(n))) for n in cameras}, e.state, e.action) for e in episodes)
    if not simulator:
        return learn("recorded", model, recorded, len(episodes))
    copies = (played(i, strayed(episodes[i % len(episodes)])) for i in range(replays))
    first = learn("recorded", model, itertools.chain(recorded, copies), len(episodes) + replays)
    scenes = (Scene("practice", seed, replays + i) for i in range(replays))
    own = (
        played(scene.number, action) for scene, action in label_scenes(InverseModel(first), simulator, scenes, cameras)
    )
    return learn("replayed", first, own, replays)


def label_scenes(
    inverse: InverseModel, simulator: Scripted, scenes: Iterable[Scene], cameras: list[str]
) -> Iterator[tuple[Scene, dict[str, np.ndarray]]]:
    """The actions read from the expert's video of each scene, but for those that it fails."""
    generator = Simulated(simulator, cameras)
    for scene in scenes:
        with contextlib.suppress(BadClip):
            yield scene, dict(inverse.label(generator.generate(scene)[1]).action)


def _moments(videos: Videos, gap: int, rule: PictureRule) -> dict[str, list[np.ndarray]]:
    """After its end, a video stands still."""
    moments = {}
    for name, video in videos.items():
        frames, last = list(map(rule.apply, video)), len(video) - 1
        for moment, gaps in MOMENTS.items():
            moments[f"{name}.{moment}"] = [frames[min(t + gaps * gap, last)] for t in range(last)]
    return moments


def _twin(robot: Robot, rule: PictureRule) -> Robot:
    cameras = tuple(
        Camera(name, (height, width), f"observation.images.{name}")
        for camera in robot.cameras
        for height, width in [rule.size(*camera.size or ())]
        for name in (f"{camera.name}.{moment}" for moment in MOMENTS)
    )
    groups = [replace(group, name=f"action.{group.name}", relative_to=None, max_step=()) for group in robot.action]
    groups += [ActionGroup(f"state.{group.name}", group.width) for group in robot.state]
    starts = itertools.accumulate((group.width for group in groups), initial=0)
    action = (replace(g, labels=(), column="action", start=start) for g, start in zip(groups, starts, strict=False))
    return Robot("inverse", cameras, (Group("none", 1, (), "observation.state"),), tuple(action), fps=robot.fps)
