"""How some rollouts went, and whether they went better than others."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from deft.adapt.film import Verdict
from deft.adapt.reward import credited
from deft.evaluate.intervals import wilson

CONFIDENCE = 0.9  # that a result is better, for it to be kept


@dataclass(frozen=True)
class Tally:
    """Of some rollouts, each of which has a place in every list."""

    progress: list[float]
    pleased: list[bool]
    finished: list[bool]
    spare: list[float]
    """The share of the time that was left at the finish."""
    succeeded: list[bool]
    """By the simulator. It decides nothing."""

    @staticmethod
    def of(verdicts: Sequence[Verdict], succeeded_at: Sequence[int | None]) -> "Tally":
        return Tally(
            [round(float(credited(verdict)[-1].mean()), 3) for verdict in verdicts],
            [verdict.pleased for verdict in verdicts],
            [verdict.finished_at is not None for verdict in verdicts],
            [round(1 - v.finished_at / len(v.progress), 3) if v.finished_at else 0 for v in verdicts],
            [plan is not None for plan in succeeded_at],
        )

    @property
    def success_rate(self) -> float:
        return float(np.mean(self.succeeded))

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(sum(self.succeeded), len(self.succeeded))

    def lead(self, other: "Tally") -> np.ndarray:
        """By the judge, on each of the same starts."""
        return np.subtract(*(np.add(each.progress, each.finished) + each.spare for each in (self, other)))

    def beats(self, other: "Tally") -> bool:
        lead = self.lead(other)
        return bool(lead.mean() > stats.t.ppf(CONFIDENCE, len(lead) - 1) * stats.sem(lead))
