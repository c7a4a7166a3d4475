"""Questions about pictures, with their answers: a JSON Lines file of `image`, `question` and `answer`."""

import functools
import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from deft.data.dataset import spell
from deft.errors import DeftError, require
from deft.files import parse, reading
from deft.robot.images import PictureRule

MAX_BYTES = 2**30


@dataclass(frozen=True)
class Question:
    image: str
    """A path inside the file's folder."""
    question: str
    answer: str | int
    kind: str = field(default="", repr=False)
    """Scores are also given for each. It is no part of a run's digest."""


class Questions:
    PLACE = "lines"

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of 1 GiB.")
            found = self._load(path.read_text("utf-8-sig"))
        self._entries, self._lines = list(found.values()), list(found)
        require(self._entries, f"{path} holds no questions.")
        self._order = functools.lru_cache(2)(lambda *seed: np.random.default_rng(seed).permutation(len(self._lines)))

    def __len__(self) -> int:
        return len(self._entries)

    def __str__(self) -> str:
        return f"{len(self)} questions, {hashlib.sha256(repr(self._entries).encode()).hexdigest()[:8]}"

    @property
    def texts(self) -> list[str]:
        return [text for entry in self._entries for text in (entry.question, str(entry.answer))]

    @property
    def kinds(self) -> list[str]:
        return [entry.kind for entry in self._entries]

    def shuffled(self, seed: int, position: int, count: int) -> np.ndarray:
        """`count` rows from `position` on, in an order that has each once an epoch."""
        places = (divmod(place, len(self)) for place in range(position, position + count))
        return np.array([self._order(seed, epoch)[place] for epoch, place in places])

    def take(self, rows: np.ndarray, rule: PictureRule) -> tuple[np.ndarray, list[str], list[str]]:
        """Pictures as uint8 [B, h, w, 3], questions and answers."""
        entries = [self._entries[row] for row in rows]
        pictures = np.stack([rule.apply(self._picture(entry)) for entry in entries])
        return pictures, [entry.question for entry in entries], [str(entry.answer) for entry in entries]

    def name(self, rows: np.ndarray) -> str:
        return f"{self.PLACE} {spell([self._lines[row] for row in rows])} of {self.path}"

    def _load(self, text: str) -> dict[int, Question]:
        lines = enumerate(text.split("\n"), 1)
        return {number: self._read(line, f"{self.path}, line {number}") for number, line in lines if line.strip()}

    def _read(self, line: str, where: str) -> Question:
        with reading(where):
            content = {key.lower(): value for key, value in json.loads(line).items()}
            entry = parse(Question, {key: content[key] for key in ("image", "question", "answer")}, where)
        return self._checked(replace(entry, kind=str(content.get("kind") or "")), where)

    def _checked(self, entry: Question, where: str) -> Question:
        require(entry.question.strip() and str(entry.answer).strip(), f"{where}: the question or the answer is empty.")
        image = Path(entry.image.replace("\\", "/"))
        require(not image.is_absolute() and ".." not in image.parts, f"{where}: {entry.image} is outside its folder.")
        require((self.path.parent / image).is_file(), f"{where}: there is no picture {self.path.parent / image}.")
        return Question(image.as_posix(), entry.question.strip(), str(entry.answer).strip(), entry.kind)

    def _picture(self, entry: Question) -> np.ndarray:
        path = self.path.parent / entry.image
        with reading(path, cv2.error):
            picture = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
        if picture is None:
            raise DeftError(f"{path} is not a picture that OpenCV can read.")
        return picture
