"""Success against delay, and the trained policies at work."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.skills.runs import EPISODES, Folder
from deft.evaluate.rollouts import roll_out
from deft.robot.scaling import Signals
from deft.sim.simulator import Status
from deft.sim.skills.bodies import FPS
from deft.sim.skills.suite import Skill

DELAYS = range(5)
KINDS = {
    "language": ("place", "sequence"),
    "motion": ("conveyor", "ball"),
    "memory": ("box", "shell"),
    "touch": ("plug", "fragile"),
    "bodies": ("handover", "hand"),
}


def plot_delay(runs: Folder, path: Path) -> None:
    figure = Figure((6, 3.4), layout="constrained")
    axes, milliseconds = figure.subplots(), [1000 * delay / FPS for delay in DELAYS]
    for rtc, label, colour in ((True, "Real-Time Chunking", "#2563a8"), (False, "switching at once", "#e0662a")):
        scores = [runs.score("conveyor", "conveyor", delay=delay, rtc=rtc) for delay in DELAYS]
        axes.plot(milliseconds, [100 * score["success_rate"] for score in scores], "o-", color=colour, label=label)
        axes.fill_between(milliseconds, *100 * np.array([s["interval"] for s in scores]).T, color=colour, alpha=0.15)
    axes.set(xlabel="inference delay, ms", ylabel="success, %", ylim=(0, 102), xticks=milliseconds)
    axes.set_title(f"skills/conveyor: {EPISODES} episodes a point, with 95% intervals", fontsize=10)
    axes.legend(frameon=False, loc="lower left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


class Filmed(Skill):
    def step(self, action: Signals) -> Status:
        self.film.append(self.picture())
        return super().step(action)


def animate(runs: Folder, folder: Path) -> None:
    """Each task's first success, by its own policy, in real time."""
    for kind, tasks in KINDS.items():
        films = []
        for task in tasks:
            episode = int(np.argmax(runs.score(task, task)["outcomes"]))
            with Filmed(f"skills/{task}") as skill:
                skill.film = []
                roll_out(runs.policy(task, task), skill, 0, episode, skill.replan)
                films.append([*skill.film, skill.picture()])
        steps = range(max(map(len, films)) + FPS)
        frames = [Image.fromarray(np.hstack([film[min(i, len(film) - 1)] for film in films])) for i in steps]
        frames[0].save(folder / f"{kind}.gif", save_all=True, append_images=frames[1:], duration=1000 // FPS, loop=0)
