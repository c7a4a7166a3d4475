"""The picture of a training run."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from deft.evaluate.page import BLUE, GREY, ORANGE
from deft.standup.rewards import GROUPS


class Point(NamedTuple):
    steps: int
    seconds: float
    rewards: list[float]
    """Of each group, a step."""
    stood: float
    """The share of robots that ended their last episode from lying on their feet, helped as they were."""
    pull: float
    bound: float


def plot_curves(curve: Sequence[Point], path: Path) -> None:
    figure, millions = Figure((9, 5), layout="constrained"), [point.steps / 1e6 for point in curve]
    panels = figure.subplot_mosaic([list(GROUPS), ["curriculum"] * len(GROUPS)])
    for i, group in enumerate(GROUPS):
        panels[group].plot(millions, [point.rewards[i] for point in curve], color=BLUE)
    labels = {"stood": "Share that stand", "pull": "Pull, as a share of weight", "bound": "Action bound"}
    for (name, label), colour in zip(labels.items(), (BLUE, ORANGE, GREY), strict=True):
        panels["curriculum"].plot(millions, [getattr(point, name) for point in curve], color=colour, label=label)
    for name, axes in panels.items():
        axes.set_title(str(name).capitalize(), loc="left", fontsize=10)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[GROUPS[0]].set_ylabel("Reward a step")
    panels["curriculum"].set(xlabel="Control steps, millions", ylim=(0, None))
    panels["curriculum"].legend(frameon=False)
    figure.savefig(path, dpi=100)
