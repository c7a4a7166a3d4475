"""Predicted against recorded actions, joint by joint."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from deft.data.dataset import Episode
from deft.files import new_file
from deft.robot.robot import Robot
from deft.runtime.chunk import Chunk

MOST_PANELS = 96


def plot_actions(path: Path, robot: Robot, episode: Episode, plans: list[tuple[int, Chunk]]) -> None:
    """Dimensions in which nothing moves, predicted or recorded, are left out."""
    panels = []
    for group in robot.action:
        recorded = episode.action[group.name]
        predicted = np.concatenate([chunk[group.name] for _, chunk in plans])[: len(episode)]
        for i in np.flatnonzero(np.ptp(np.concatenate([recorded, predicted]), 0)):
            panels.append((f"{group.name} {group.labels[i] if group.labels else i}", recorded[:, i], predicted[:, i]))
    panels, starts = panels[:MOST_PANELS], [step for step, _ in plans]
    columns = min(4, max(1, math.ceil(len(panels) / 3)))
    rows = max(1, math.ceil(len(panels) / columns))
    figure = Figure((4 * columns + 1, 1.7 * rows + 1), layout="constrained")
    seconds = np.arange(len(episode)) / (episode.robot.fps or 1)
    for place, (title, recorded, predicted) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.plot(seconds, recorded, color="#1c2430", linewidth=1.5, label="recorded")
        apart = (np.insert(x.astype(float), starts[1:], np.nan) for x in (seconds, predicted))  # one stroke a chunk
        axes.plot(*apart, color="#e0662a", linewidth=1, label="predicted")
        axes.set_title(title, fontsize=9, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        if place == 1:
            figure.legend(loc="outside lower right", ncols=2, frameon=False)
    figure.suptitle(f"Episode {episode.index}: {episode.instructions[0][:80]}", parse_math=False)
    figure.supxlabel("seconds", fontsize=10)
    with new_file(path) as draft:
        figure.savefig(draft, dpi=110)
