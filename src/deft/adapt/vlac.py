"""VLAC as the critic, or any vision-language model that is asked in its way. It needs no demonstrations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deft.adapt.film import Film, Verdict
from deft.adapt.reward import ACHIEVED
from deft.assist.chat import Chat
from deft.assist.local import Turn
from deft.assist.meter import Meter
from deft.errors import require, require_choice
from deft.files import parse, read_toml

STEPS_BETWEEN_CHECKS = 16
PICTURE, TASK = "<image>", "{task}"


@dataclass(frozen=True)
class Wording:
    """VLAC's weights expect their own prompts to the letter. These defaults are for a general model."""

    model: str
    endpoint: str | None = None
    camera: str | None = None
    progress: str = (
        "Image-1: <image>\nImage-2: <image>\nThe task is: {task}\nWhat percentage of the way that was left in Image-1 "
        "has been gone in Image-2? Reply with one number from -100 to 100, negative if it is further from done."
    )
    done: str = "<image>\nThe task is: {task}\nIs it complete? Reply with 1 for yes or 0 for no."

    def __post_init__(self) -> None:
        for name, count in (("progress", 2), ("done", 1)):
            prompt = getattr(self, name)
            require(
                prompt.count(PICTURE) == count and TASK in prompt, f"{name} needs {TASK}, and {count} of {PICTURE}."
            )


class Vlac:
    def __init__(self, path: Path, cameras: Sequence[str], replan: int, meter: Meter) -> None:
        self._wording = wording = parse(Wording, read_toml(path), path)
        self._chat, self._camera = Chat(wording.model, wording.endpoint, meter), wording.camera or cameras[0]
        require_choice(f"camera in {path}:", self._camera, cameras)
        self.name = f"{wording.model}, with its question whether the task is done"
        self._stride = max(1, STEPS_BETWEEN_CHECKS // replan)

    def judge(self, film: Film, subgoals: Sequence[str]) -> Verdict:
        """Each score is a share of what was left of the current sub-goal, so scores compound and do not add."""
        pictures, progress = film.images[self._camera], np.zeros((len(film), len(subgoals)))
        current, reached, pleased = 0, 0.0, False
        for before in range(0, len(film) - 1, self._stride):
            now = min(before + self._stride, len(film) - 1)
            score = self._ask(self._wording.progress, subgoals[current], pictures[[before, now]], -100, 100)
            reached = max(0, reached + (1 - reached) * score / 100)
            progress[now:, current] = np.maximum(progress[now:, current], min(1, reached / ACHIEVED))
            if reached >= ACHIEVED and current < len(subgoals) - 1:
                current, reached = current + 1, 0
            elif reached >= ACHIEVED:
                pleased = True
                if self._ask(self._wording.done, film.instruction, pictures[[now]], 0, 1) > 0.9:
                    return Verdict(progress, True, now)
        return Verdict(progress, pleased, None)

    def _ask(self, prompt: str, task: str, pictures: np.ndarray, least: float, most: float) -> float:
        def read(reply: str) -> float:
            numbers = re.findall(r"[-+]?\d+(?:\.\d+)?", re.sub(r"Image-\d", "", reply))
            require(len(numbers) == 1 and least <= float(numbers[0]) <= most, f"Give one number, {least} to {most}.")
            return float(numbers[0])

        first, *others = (text.replace(TASK, task) for text in prompt.split(PICTURE))
        parts = [first, *(part for pair in zip(pictures, others, strict=True) for part in pair)]
        return self._chat.converse([Turn("user", [part for part in parts if len(part)])], read)
