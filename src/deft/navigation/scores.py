"""Many searches, and their score."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deft.assist.chat import Chat
from deft.data.video import write_video
from deft.errors import require, require_choice
from deft.evaluate.intervals import around_mean, wilson
from deft.files import new_file, parse, read_json, replaced_file, write_json
from deft.jobs import claim
from deft.navigation.adviser import Tally
from deft.navigation.search import Outcome, Search
from deft.navigation.settings import Settings
from deft.pool import open_pool
from deft.progress import progress
from deft.sim.homes.furniture import TARGETS

FPS = 6


@dataclass(frozen=True)
class SearchScore:
    episodes: int
    success_rate: float
    interval: tuple[float, float]
    spl: float
    spl_interval: tuple[float, float] | None
    steps: float
    steps_interval: tuple[float, float] | None
    step_ms: float
    """Mapping and planning, for one robot."""
    pose_error: float
    masks: str
    """Where they came from."""
    advice: Tally | None


def navigate(episodes: int = 1, out: str | Path | None = None, *, workers: int = 1, **chosen: Any) -> SearchScore:
    """Search generated homes. The arguments are those of `deft navigate`. `out` gets each one's video and result."""
    settings, folder = parse(Settings, chosen, "The settings"), Path(out) if out else None
    require(episodes > 0 and workers > 0, f"Ask for at least one episode and worker, not {episodes} and {workers}.")
    require_choice("target", settings.target or TARGETS[0], TARGETS)
    outcomes = []
    with (
        open_pool(functools.partial(_searcher, settings, folder), workers) as spread,
        claim(folder, asdict(settings) | {"endpoint": None}, "search.json") if folder else nullcontext(),
        progress("Searching", episodes) as report,
    ):
        for outcome in spread(range(episodes)):
            outcomes.append(outcome)
            report(len(outcomes))
    successes, spls, steps = ([getattr(each, name) for each in outcomes] for name in ("succeeded", "spl", "steps"))
    tallies, advice = [each.advice for each in outcomes if each.advice], None
    if tallies:
        counts = {name: sum(getattr(tally, name) for tally in tallies) for name in ("asked", "followed", "bad", "late")}
        advice = Tally(**counts, last_error=max(tally.last_error for tally in tallies))
    labels = f"the simulator's labels, with {settings.miss:.0%} missed and {settings.false_alarm:.0%} false alarms"
    return SearchScore(
        episodes,
        sum(successes) / episodes,
        wilson(sum(successes), episodes),
        float(np.mean(spls)),
        around_mean(spls),
        float(np.mean(steps)),
        around_mean(steps),
        float(np.concatenate([each.step_ms for each in outcomes]).mean()),
        float(np.mean([each.pose_error for each in outcomes])),
        f"{settings.detector} and {settings.segmenter}" if settings.detector else labels,
        advice,
    )


@contextmanager
def _searcher(settings: Settings, folder: Path | None) -> Iterator[Callable[[int], Outcome]]:
    chat = Chat(settings.chat, settings.endpoint) if settings.chat else None

    def run(number: int) -> Outcome:
        if folder and (path := folder / f"{number:03}.json").exists():
            return parse(Outcome, read_json(path), path)
        search = Search(settings, number, chat)
        if not folder:
            deque(search.run(is_filmed=False), 0)
            return search.outcome
        with replaced_file(path.with_suffix(".mp4")) as draft:
            write_video(draft, search.run(is_filmed=True), FPS)
        with new_file(path) as draft:
            write_json(draft, asdict(search.outcome))
        return search.outcome

    yield run
