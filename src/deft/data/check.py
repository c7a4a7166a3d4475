"""Finding what would spoil training, by episode and dimension."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from deft.data.dataset import Dataset, Episode, open_dataset, spell
from deft.data.frames import DECODERS
from deft.data.quantiles import quantiles
from deft.data.steps import Moments, Steps
from deft.errors import DeftError
from deft.progress import progress
from deft.robot.robot import Group, Robot
from deft.robot.scaling import FITTED

SAME_EVERYWHERE = ("damaged", "missing_instruction", "action_copies_state")  # the others' messages hold figures
BLACK = 16  # of 255: a picture with nothing brighter
FROZEN_SECONDS = 1.0
FROZEN_CHANGE = 0.02  # of 255, on average; compression makes a repeated picture differ by less
JITTER = 8  # typical steps; noise spans fewer
OUTLIER = 3  # times the span of the 1st to 99th percentile, beyond it
GLITCH = 20  # times the widest such span in its group: a brief value this far out would flatten its dimension
GLITCH_STEPS = 3  # one that lasts longer may be a real, rare motion


@dataclass
class Finding:
    kind: str
    is_error: bool
    """Whether training on these episodes would be wrong."""
    message: str
    episodes: list[int] = field(default_factory=list)
    """Empty if it concerns the whole dataset."""
    dimension: str | None = None
    """A camera, or a group and a place in it."""

    def __str__(self) -> str:
        episodes = f"episode{'s' * (len(self.episodes) > 1)} {spell(self.episodes)}" if self.episodes else None
        return f"{self.kind} ({', '.join(filter(None, (self.dimension, episodes)))}): {self.message}"


@dataclass(frozen=True)
class DataReport:
    ok: bool
    """Whether no finding is an error."""
    robot: Robot
    episodes: int
    frames: int
    findings: list[Finding]

    @property
    def bad_episodes(self) -> set[int]:
        return {index for finding in self.findings if finding.is_error for index in finding.episodes}


def check_data(data: Dataset | str | Path, robot: str | Path | None = None, quick: bool = False) -> DataReport:
    """With `quick`, videos are judged by their headers alone. `robot` is a TOML file, as for `open_dataset`."""
    dataset = data if isinstance(data, Dataset) else open_dataset(data, robot, skip_damaged=True)
    found = [Finding("damaged", True, reason, [index]) for index, reason in dataset.damaged.items()]
    with progress("Checking", len(dataset.episodes)) as report, ThreadPoolExecutor(1 if quick else DECODERS) as pool:
        for done, findings in enumerate(pool.map(lambda episode: _check_episode(episode, quick), dataset.episodes), 1):
            found += findings
            report(done)
    unreadable = {index for finding in found if finding.kind in ("damaged", "nan") for index in finding.episodes}
    if readable := [episode for episode in dataset.episodes if episode.index not in unreadable]:
        found += _check_together(Steps(readable))
    merged: dict[object, Finding] = {}
    for finding in sorted(found, key=lambda finding: not finding.is_error):
        key = finding.kind, finding.is_error, finding.dimension, finding.kind == "damaged" and finding.message
        if merged.setdefault(key, finding) is not finding:
            if len(merged[key].episodes) == 1 and finding.kind not in SAME_EVERYWHERE:
                merged[key].message = f"in episode {merged[key].episodes[0]}, {merged[key].message}"
            merged[key].episodes += finding.episodes
    is_ok = not any(finding.is_error for finding in found)
    return DataReport(is_ok, dataset.robot, len(dataset.episodes), len(dataset), list(merged.values()))


def _check_episode(episode: Episode, quick: bool) -> list[Finding]:
    found: list[Finding] = []
    try:
        found += _check_numbers(episode)
        for camera in episode.robot.cameras:
            clip = episode.rows.clips.get(camera.column or "")
            if clip and (count := clip.count()) not in (0, len(episode)):
                note = "" if count < len(episode) else ", so they are matched by timestamp"
                message = f"{clip.path} has {count} frames for {len(episode)} rows{note}"
                found.append(Finding("frame_count", count < len(episode), message, dimension=camera.name))
            if not quick and not any(finding.kind == "frame_count" and finding.is_error for finding in found):
                found += _check_pictures(episode, camera.name)
            if not quick and camera.depth:
                found += _check_depth(episode, camera.name)
    except DeftError as error:
        found.append(Finding("damaged", True, str(error)))
    for finding in found:
        finding.episodes = [episode.index]
    return found


def _check_numbers(episode: Episode) -> Iterator[Finding]:
    robot, state, action = episode.robot, episode.state, episode.action
    for kind, signals in (("state", state), ("action", action), ("physics", episode.physics)):
        for group in getattr(robot, kind):
            is_bad = ~np.isfinite(signals[group.name])
            for i in np.flatnonzero(is_bad.any(0)).tolist():
                yield Finding(
                    "nan", True, f"NaN or infinity at step {is_bad[:, i].argmax()}", [], _name(kind, group, i)
                )
    for name, targets in action.items():
        if np.ptp(targets, 0).any() and any(np.array_equal(targets, reached) for reached in state.values()):
            message = "it equals the state of the same step, so a robot that follows it lags or never starts"
            yield Finding("action_copies_state", False, message, dimension=f"action {name}")
    if not all(text.strip() for text in episode.instructions):
        yield Finding("missing_instruction", False, "the policy cannot be told what these do")
    times, fps = episode.column("timestamp")[:, 0].astype(float), robot.fps or 1
    drift = np.abs(times - times[0] - np.arange(len(times)) / fps).max()
    if drift > 1 / fps:
        message = f"timestamps stray up to {drift:.2f} s from {fps:g} steps a second; rows are taken as evenly spaced"
        yield Finding("clock_drift", False, message)


def _check_pictures(episode: Episode, camera: str) -> Iterator[Finding]:
    black, repeats, last = [], [], None
    for frame in episode.frames(camera):
        sample = frame[:: len(frame) // 64 + 1, :: len(frame) // 64 + 1].astype(np.int16)
        if last is not None and sample.shape != last.shape:
            raise DeftError(f"Camera {camera!r} changes shape within an episode of {episode.rows.file}.")
        black.append(sample.max() <= BLACK)
        repeats.append(last is not None and not black[-1] and np.abs(sample - last).mean() <= FROZEN_CHANGE)
        last = last if repeats[-1] else sample
    if any(black):
        message = f"{sum(black)} of {len(black)} frames are black, from step {np.argmax(black)}"
        yield Finding("black_camera", bool(np.mean(black) > 0.5), message, dimension=camera)
    edges = np.flatnonzero(np.diff([False, *repeats, False])).reshape(-1, 2)
    start, end = max(edges.tolist(), key=lambda run: run[1] - run[0], default=(0, 0))
    state = np.concatenate(list(episode.state.values()), 1)
    is_long = end - start >= min(FROZEN_SECONDS * (episode.robot.fps or 1), max(2, len(episode) - 1))
    if is_long and _moves(state[start:end], np.ptp(state, 0)):
        message = f"the picture stays the same from step {start - 1} to {end - 1} while the robot moves"
        yield Finding("frozen_camera", end - start > len(episode) / 2, message, dimension=camera)


def _check_depth(episode: Episode, camera: str) -> Iterator[Finding]:
    """No error, since only 3D policies read it."""
    try:
        if not any([view.depth.any() for view in episode.views(camera)]):  # noqa: C419 (all must decode)
            yield Finding("depth", False, "it is all holes", dimension=camera)
    except DeftError as error:
        yield Finding("depth", False, f"a 3D policy cannot use it. {error}", dimension=camera)


def _moves(state: np.ndarray, spans: np.ndarray) -> bool:  # [T, d], [d]
    """Over a tenth of some dimension's span, and further than a resting robot's sensors jitter."""
    jitter = min(JITTER, len(state) - 1.5) * np.median(np.abs(np.diff(state, axis=0)), 0)
    return bool((np.ptp(state, 0) > np.maximum(0.1 * spans, jitter)).any())


def _check_together(steps: Steps) -> Iterator[Finding]:
    everything = Moments(steps, steps.starts, steps.ends)
    for kind in ("state", "action", "physics"):
        for group in getattr(steps.robot, kind):
            yield from _check_spread(everything, kind, group)
    if (idle := steps.idle_starts()).any():
        message = f"up to {idle.max() / (steps.robot.fps or 1):.1f} s pass before anything moves; training skips that"
        yield Finding("idle_start", False, message, [steps.episodes[i].index for i in np.flatnonzero(idle).tolist()])


def _check_spread(everything: Moments, kind: str, group: Group) -> Iterator[Finding]:
    steps = everything.steps
    x = getattr(steps, kind)[group.name]
    least, low, high, most = quantiles(lambda: (x[rows] for rows in everything.chunks()), FITTED)
    if len(constant := np.flatnonzero(np.isclose(most, least, atol=1e-6))):
        yield Finding("constant", False, "never changes, and is kept at its value", [], _name(kind, group, *constant))
    for i in np.flatnonzero((high > low) & (np.maximum(low - least, most - high) > OUTLIER * (high - low))).tolist():

        def excess(rows: np.ndarray, i: int = i) -> np.ndarray:
            return np.maximum(low[i] - x[rows, i], x[rows, i] - high[i]) / (high[i] - low[i])

        rows = np.concatenate([rows[excess(rows) > OUTLIER] for rows in everything.chunks()])
        beside, is_inside = steps.around(rows, [-GLITCH_STEPS, GLITCH_STEPS])
        is_glitch = (excess(rows) * (high[i] - low[i]) > GLITCH * (high - low).max()) & (
            (excess(beside) <= OUTLIER) | ~is_inside
        ).all(1)
        for is_error, chosen in ((True, rows[is_glitch]), (False, rows[~is_glitch])):
            if len(chosen):
                places, first = steps.episode_of(chosen), chosen[0]
                episodes = [steps.episodes[place].index for place in np.unique(places)]
                seen = f"{x[first, i]:.4g} at step {first - steps.starts[places[0]]} of episode {episodes[0]}"
                message = f"{seen}, where 98% of values lie from {low[i]:.4g} to {high[i]:.4g}"
                yield Finding("outlier", is_error, message, episodes, _name(kind, group, i))


def _name(kind: str, group: Group, *places: int) -> str:
    label = f" {group.labels[places[0]]}" if group.labels and len(places) == 1 else ""
    return f"{kind} {group.name}[{', '.join(map(str, places))}]{label}"
