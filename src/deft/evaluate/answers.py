"""How often a model gives the recorded answer to a question about a picture."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deft.data.questions import Questions
from deft.evaluate.intervals import wilson
from deft.progress import progress
from deft.runtime.policy import Policy, load

BATCH = 16


@dataclass(frozen=True)
class Accuracy:
    questions: int
    accuracy: float
    interval: tuple[float, float]
    """95%, Wilson's. Questions from one episode are not independent, so it is on the narrow side."""


@dataclass(frozen=True)
class AnswerScore(Accuracy):
    kinds: dict[str, Accuracy]


def evaluate_questions(policy: Policy | str | Path, questions: str | Path) -> AnswerScore:
    """An answer is right if its words are the recorded ones, whatever its case and punctuation."""
    policy, asked = policy if isinstance(policy, Policy) else load(policy), Questions(Path(questions))
    is_right: list[bool] = []
    with progress("Asking", len(asked)) as report:
        for rows in np.array_split(np.arange(len(asked)), -(-len(asked) // BATCH)):
            pictures, texts, answers = asked.take(rows, policy.model.config.images)
            is_right += [
                _words(said) == _words(known)
                for said, known in zip(policy.answer(pictures, texts), answers, strict=True)
            ]
            report(len(is_right))
    kinds = {
        kind: Accuracy(*_count(np.array(is_right)[np.equal(asked.kinds, kind)]))
        for kind in sorted({*asked.kinds} - {""})
    }
    return AnswerScore(*_count(np.array(is_right)), kinds)


def _words(text: str) -> list[str]:
    return re.findall(r"[-+]?\w+", text.casefold())


def _count(is_right: np.ndarray) -> tuple[int, float, tuple[float, float]]:
    return len(is_right), float(is_right.mean()), wilson(int(is_right.sum()), len(is_right))
