"""A page that shows how a trained policy did: scores, videos, the training curve and latency."""

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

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
    _plot_curve(folder / "training.svg", curve)
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True).render(scores=scores, videos=videos, facts=facts, tasks=TASKS)
    (folder / "index.html").write_text(page, "utf-8")


def _plot_curve(path: Path, curve: Sequence[Mapping[str, float]]) -> None:
    figure = Figure((8, 3), layout="constrained")
    axes = figure.subplots()
    axes.semilogy([point["step"] for point in curve], [point["loss"] for point in curve], color="#2563a8")
    axes.set(xlabel="training step", ylabel="flow-matching loss")
    axes.grid(which="both", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
