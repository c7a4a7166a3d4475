"""Each step's subtask, and the box of the thing that it names."""

import functools

import numpy as np

from deft.data.steps import Steps
from deft.errors import DeftError, require

COLUMN = "subtask"


class Labels:
    def __init__(self, steps: Steps, source: str) -> None:
        self._steps, known, places = steps, dict[str, int](), []
        for episode in steps.episodes:
            try:
                column = episode.column(COLUMN).tolist()
            except DeftError as error:
                raise DeftError(f"Learning subtasks needs a text column {COLUMN!r} in {source}. {error}") from error
            is_text = all(isinstance(text, str) and text.strip() for text in column)
            require(is_text, f"Episode {episode.index} of {source} has a step whose {COLUMN!r} is not words.")
            places.append(np.array([known.setdefault(text.strip(), len(known)) for text in column], np.int32))
        self.texts, self._text_of = list(known), np.concatenate(places)

    def subtasks(self, rows: np.ndarray) -> list[str]:
        return [self.texts[i] for i in self._text_of[rows]]

    def boxes(self, rows: np.ndarray) -> list[np.ndarray | None]:
        """Odd rows get none, so that a policy also learns to write a subtask without a box before it."""
        return [box if box.any() and row % 2 == 0 else None for row, box in zip(rows, self._boxes[rows], strict=True)]

    @functools.cached_property
    def _boxes(self) -> np.ndarray:  # [N, 4], zero where the subtask names nothing that has a box
        steps, found = self._steps, np.zeros((len(self._steps), 4), np.float32)
        column = f"objects.boxes.{steps.robot.camera_names[0]}"
        for episode, start in zip(steps.episodes, steps.starts, strict=True):
            if column in episode.rows.numeric_columns():
                boxes = episode.column(column).reshape(len(episode), -1, 4)
                for step, names in enumerate(episode.column("objects.names")):
                    subtask = self.texts[self._text_of[start + step]]
                    named = [
                        (at, i) for i, name in enumerate(names.split(",")) if (at := subtask.find(name.strip())) >= 0
                    ]
                    found[start + step] = boxes[step, min(named)[1]] if named else 0
        return found
