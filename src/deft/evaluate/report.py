"""A page that shows how a trained policy did: scores, videos, the training curve and latency."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from deft.evaluate.page import BLUE, new_plot, write_page
from deft.evaluate.rollouts import TaskScore, roll_out
from deft.progress import progress
from deft.runtime.policy import Policy
from deft.sim.metaworld import TASKS
from deft.sim.tasks import open_task

VIDEOS = 3  # for each task; one is a failure, if there was any


def write_report(
    folder: Path,
    policy: Policy,
    scores: Sequence[TaskScore],
    seed: int,
    curve: Sequence[Mapping[str, float]],
    facts: Mapping[str, str],
) -> None:
    """Writes `index.html` and its files into `folder`. It needs no network."""
    videos: dict[str, list[int]] = {}
    with progress("Filming", len(scores)) as report:
        for score in scores:
            failures = [episode for episode, won in enumerate(score.outcomes) if not won][:1]
            videos[score.task] = [episode for episode, won in enumerate(score.outcomes) if won][
                : VIDEOS - len(failures)
            ]
            videos[score.task] += failures
            with open_task(score.task) as simulator:
                for episode in videos[score.task]:
                    roll_out(policy, simulator, seed, episode, video=folder / f"{score.task}-{episode}.mp4")
            report(len(videos))
    figure, axes = new_plot("training step", "flow-matching loss")
    axes.semilogy([point["step"] for point in curve], [point["loss"] for point in curve], color=BLUE)
    figure.savefig(folder / "training.svg")
    write_page(folder, "evaluate/report.html", scores=scores, videos=videos, facts=facts, tasks=TASKS)
