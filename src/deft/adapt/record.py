"""How far adapting has come, and what came of it."""

from dataclasses import dataclass, field

from deft.adapt.bank import Recalled
from deft.adapt.tally import Tally
from deft.assist.meter import Meter


@dataclass(frozen=True)
class Point:
    """One batch of practice."""

    rollouts: int
    seconds: float
    """Both since the run began."""
    tally: Tally
    weights: list[float] = field(default_factory=list)
    hint_chance: float = 0


@dataclass
class Record:
    task: str
    method: str
    judge: str
    subgoals: list[str]
    meter: Meter
    seconds: float = 0
    points: list[Point] = field(default_factory=list)
    recalled: list[Recalled] = field(default_factory=list)
    is_warm: bool = False
    """Whether the run began from what was recalled."""
    before: Tally | None = None
    rounds: list[Tally] = field(default_factory=list)
    """On the held-out starts, after each."""

    @property
    def offered(self) -> int:
        """The round whose policy is the result, if it beats the start. RECAP trains anew, so any may be its best."""
        assert self.before
        leads = [tally.lead(self.before).mean() for tally in self.rounds]
        return leads.index(max(leads)) if self.method == "recap" else len(leads) - 1


@dataclass(frozen=True)
class Adaptation:
    checkpoint: str
    """The adapted policy if it was kept, and otherwise a copy of the starting one."""
    is_kept: bool
    seconds: float
    judge: str | None = None
    """This and the rest are None if there was no task to make rollouts on."""
    judged: tuple[float, float] | None = None
    """The share of held-out rollouts that the judge saw finish, before and after."""
    succeeded: tuple[float, float] | None = None
    """The same by the simulator, which decided nothing."""
    success_rate: float | None = None
    interval: tuple[float, float] | None = None
    """Of `checkpoint`, by the simulator. Rollouts are shorter than the episodes of `deft eval`."""
    episodes: int | None = None
    rollouts: int | None = None
    report: str | None = None
