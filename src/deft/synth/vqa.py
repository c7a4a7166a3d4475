"""Questions about a robot's own pictures, with answers worked out from its recording."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from deft.data.dataset import Episode, open_dataset
from deft.data.labels import Labels
from deft.data.steps import Steps
from deft.errors import DeftError, require, require_choice
from deft.files import new_folder
from deft.progress import console, progress

MOST_QUESTIONS = 1_000_000
SECONDS_AHEAD = 0.4
CLEAR = 1.5  # how far the leading direction must exceed the next, for a question to have one answer
STILL = 0.05  # of a dimension's range
NEAR = 0.02  # metres
RARE = 0.25  # of the median answer's count; a rarer answer is left out, or it would cap all the others
AXES = ("x", "y", "z")


class Asked(NamedTuple):
    row: int
    question: str
    answer: str


@dataclass(frozen=True)
class QuestionFiles:
    train: str
    test: str
    counts: dict[str, dict[str, int]]
    """By file, then by kind."""


def make_questions(
    data: str | Path,
    out: str | Path,
    count: int = 3000,
    holdout: float = 0.2,
    seed: int = 0,
    camera: str | None = None,
    robot: str | Path | None = None,
) -> QuestionFiles:
    """Write `train.jsonl` and `test.jsonl`, which share no episode. The arguments are those of `deft synth vqa`."""
    require(0 < count <= MOST_QUESTIONS, f"Ask for 1 to {MOST_QUESTIONS} questions, not {count}.")
    require(
        0 < holdout < 1 and seed >= 0, f"holdout lies between 0 and 1, and the seed is not negative: {holdout}, {seed}."
    )
    dataset, out, random = open_dataset(data, robot), Path(out), np.random.default_rng(seed)
    require(not out.resolve().is_relative_to(dataset.root.resolve()), f"{out} is inside the dataset {data}.")
    require(dataset.robot.cameras and len(dataset.episodes) > 1, f"{data} needs a camera, and two episodes or more.")
    require_choice("camera", camera := camera or dataset.robot.camera_names[0], dataset.robot.camera_names)
    steps, kinds = Steps(dataset.episodes), {"action": list[Asked]()}
    kinds["action"] += _actions(steps)
    try:
        labels = Labels(steps, str(data))
        kinds["subtask"] = list(_subtasks(steps, labels))
        kinds["spatial"] = list(_places(steps, labels))
    except DeftError as error:
        console.print(f"Making only {' and '.join(kinds)} questions. {error}")
    held = np.clip(round(holdout * len(steps.episodes)), 1, len(steps.episodes) - 1)
    is_held = (random.permutation(len(steps.episodes)) < held)[steps.episode_of(np.arange(len(steps)))]
    chosen = {
        name: {
            kind: balanced([q for q in asked if is_held[q.row] == is_test], share * count / len(kinds), random)
            for kind, asked in kinds.items()
        }
        for name, is_test, share in (("train", False, 1 - holdout), ("test", True, holdout))
    }
    require(all(any(each.values()) for each in chosen.values()), f"{data} gives too few questions with a clear answer.")
    with new_folder(out) as draft:
        _write_pictures(draft, steps, camera, {q.row for each in chosen.values() for qs in each.values() for q in qs})
        for name, each in chosen.items():
            lines = [_line(steps, kind, asked) for kind, questions in each.items() for asked in questions]
            (draft / f"{name}.jsonl").write_text("".join(random.permutation(lines)), "utf-8")
    counts = {name: {kind: len(questions) for kind, questions in each.items()} for name, each in chosen.items()}
    return QuestionFiles(str(out / "train.jsonl"), str(out / "test.jsonl"), counts)


def balanced(asked: Sequence[Asked], most: float, random: np.random.Generator) -> list[Asked]:
    """Each answer equally often, so that a model gains nothing by guessing the usual one."""
    by_answer = defaultdict(list)
    for each in asked:
        by_answer[each.answer].append(each)
    least = RARE * np.median([len(group) for group in by_answer.values()] or [0])
    groups = [group for group in by_answer.values() if len(group) >= least]
    size = min([max(1, int(most / max(len(groups), 1))), *map(len, groups)])
    return [group[i] for group in groups for i in random.permutation(len(group))[:size]]


def _actions(steps: Steps) -> Iterator[Asked]:
    """By what the robot then did, since an action may be a target that it was far from reaching."""
    names = [label for g in steps.robot.state for label in g.labels or [f"{g.name} {i}" for i in range(g.width)]]
    state, rows = np.concatenate(list(steps.state.values()), 1), np.arange(len(steps))
    later, is_inside = steps.around(rows, [max(1, round(SECONDS_AHEAD * (steps.robot.fps or 10)))])
    span, jitter = np.ptp(state, axis=0), np.median(np.abs(np.diff(state, axis=0)), axis=0)
    changes = (state[later[:, 0]] - state) / np.where(span > 12 * jitter, span, np.inf)
    for row, i, is_up in _leading(changes * is_inside, STILL):
        question = f"The task is: {steps.instructions(rows[row, None])[0]}. How should the robot move now?"
        yield Asked(row, question, f"{'increase' if is_up else 'decrease'} {names[i]}")


def _subtasks(steps: Steps, labels: Labels) -> Iterator[Asked]:
    rows = np.arange(len(steps))
    for row, (instruction, subtask) in enumerate(zip(steps.instructions(rows), labels.subtasks(rows), strict=True)):
        yield Asked(row, f"The task is: {instruction}. Which subtask is under way?", subtask)


def _places(steps: Steps, labels: Labels) -> Iterator[Asked]:
    """Of the last thing that the subtask names, which is where the hand is going."""
    groups = [group.name for group in steps.robot.state if group.labels[:3] == AXES]
    require(groups, "Spatial questions need the hand's position: a state group whose labels begin with x, y and z.")
    offsets, things = np.zeros((len(steps), 3)), {}
    for episode, start in zip(steps.episodes, steps.starts, strict=True):
        poses, subtasks = _poses(episode), labels.subtasks(start + np.arange(len(episode)))
        for step, (names, subtask) in enumerate(zip(episode.column("objects.names"), subtasks, strict=True)):
            at, i, name = max((subtask.rfind(name), i, name) for i, name in enumerate(map(str.strip, names.split(","))))
            if at >= 0 and name:
                offsets[start + step] = poses[step, i, :3] - steps.state[groups[0]][start + step, :3]
                things[start + step] = name
    for row, i, is_up in _leading(offsets, NEAR):
        question = f"Along which of the robot's axes is the {things[row]} furthest from the gripper?"
        yield Asked(row, question, f"{'positive' if is_up else 'negative'} {AXES[i]}")


def _poses(episode: Episode) -> np.ndarray:  # -> [T, things, 7]
    require("objects.poses" in episode.rows.numeric_columns(), "Spatial questions need the column objects.poses.")
    return episode.column("objects.poses").reshape(len(episode), -1, 7)


def _leading(vectors: np.ndarray, least: float) -> Iterator[tuple[int, int, bool]]:  # [N, d]
    """The rows with one clear direction: each with its dimension, and whether it is positive."""
    second, first = np.sort(np.pad(np.abs(vectors), ((0, 0), (1, 0))))[:, -2:].T
    for row in np.flatnonzero((first > least) & (first > CLEAR * second)).tolist():
        i = int(np.abs(vectors[row]).argmax())
        yield row, i, bool(vectors[row, i] > 0)


def _picture_name(steps: Steps, row: int) -> str:
    place = int(steps.episode_of(np.array(row)))
    return f"pictures/{steps.episodes[place].index:06}-{row - steps.starts[place]:06}.png"


def _line(steps: Steps, kind: str, asked: Asked) -> str:
    entry = {"image": _picture_name(steps, asked.row), "question": asked.question, "answer": asked.answer}
    return json.dumps(entry | {"kind": kind}) + "\n"


def _write_pictures(folder: Path, steps: Steps, camera: str, wanted: set[int]) -> None:
    (folder / "pictures").mkdir()
    rows = np.array(sorted(wanted))
    with progress("Writing pictures", len(rows)) as report:
        for own in np.split(rows, np.flatnonzero(np.diff(steps.episode_of(rows))) + 1):
            place = int(steps.episode_of(own[0]))
            for row, frame in zip(own, steps.episodes[place].frames(camera, own - steps.starts[place]), strict=True):
                cv2.imencode(".png", frame[..., ::-1])[1].tofile(folder / _picture_name(steps, row))
            report(rows.searchsorted(own[-1]))
