"""The scores as Markdown. Asking for one that is not there yet trains and evaluates it."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.skills.runs import FAMILY_MINUTES, MODULE_MINUTES, RUNS, Folder
from deft.evaluate.intervals import wilson
from deft.sim.skills.suite import SKILLS

ABLATIONS = {"conveyor": ("frames", "four frames alone"), "plug": ("no-future", "no future-signal loss")}
FAMILY_RUNS = (*FAMILY_MINUTES, "rdt-handover", "pi05-sequence")
WITH_DIFFUSION = ("conveyor", "box", "plug")


def module_row(runs: Folder, task: str, lerobot: str | None) -> list[str]:
    module, minutes = MODULE_MINUTES[task]
    row = [f"`{task}`", module, f"{minutes:g}", *(_cell(runs.score(name, task)) for name in (task, f"{task}-without"))]
    name, label = ABLATIONS.get(task, (None, None))
    row.append(f"{label}: {_cell(runs.score(f'{task}-{name}', task))}" if name else "")
    return [*row, _cell(runs.diffusion_score(task, lerobot)) if lerobot and task in WITH_DIFFUSION else ""]


def modules(runs: Folder, lerobot: str | None) -> str:
    header = "Task", "Module", "Minutes", "With", "Without", "Ablation", "Diffusion Policy"
    return _table(header, [module_row(runs, task, lerobot) for task in MODULE_MINUTES])


def others(runs: Folder) -> str:
    rows = []
    for task in ("place", "sequence", "handover", "hand"):
        swapped = _cell(runs.score(task, task, swapped=True)) if task in ("place", "sequence") else ""
        rows.append([f"`{task}`", f"{RUNS[task].all_minutes:g}", _cell(runs.score(task, task)), swapped])
    return _table(("Task", "Minutes", "Success", "With another episode's instruction"), rows)


def one_checkpoint(runs: Folder) -> str:
    scores = {task: [runs.score("finetune", task + split) for split in ("", "-hard")] for task in SKILLS}
    rows = [
        [f"`{task}`", *(x for s in pair for x in (_cell(s), f"{s['progress']:.2f}"))] for task, pair in scores.items()
    ]
    total = ["All"]
    for column in zip(*scores.values(), strict=True):
        won, count = (sum(score[key] for score in column) for key in ("successes", "episodes"))
        total.append(_cell({"success_rate": won / count, "interval": wilson(won, count)}))
        total.append(f"{sum(score['progress'] for score in column) / len(column):.2f}")
    return _table(("Task", "Success", "Progress", "Hard: success", "Hard: progress"), [*rows, total])


def family_row(runs: Folder, name: str) -> list[str]:
    run = RUNS[name]
    task = list(run.weights)[-1]
    score, size = runs.score(name, task), (runs.checkpoint(name) / "model.safetensors").stat().st_size
    named = f", {score['subtask_accuracy']:.0%} of subtasks right" if score.get("subtask_accuracy") is not None else ""
    cells = f"{run.all_minutes:g}", _cell(score) + named, f"{score['latency_ms']['p50']:.0f}", f"{size / 1e6:.1f}"
    return [f"`{run.preset}`", f"`{task}`", *cells]


def families(runs: Folder) -> str:
    header = "Preset", "Task", "Minutes", "Success", "ms a plan", "Weights, MB"
    return _table(header, [family_row(runs, name) for name in ("place", *FAMILY_RUNS)])


def chain(runs: Folder, with_one_checkpoint: bool) -> list[str]:
    """The policy for all tasks goes on from the one for `sequence`, so one process must train both."""
    return [others(runs), *([one_checkpoint(runs)] if with_one_checkpoint else [])]


def _cell(score: dict[str, Any]) -> str:
    low, high = score["interval"]
    return f"{score['success_rate']:.0%} ({100 * low:.0f}\N{EN DASH}{100 * high:.0f})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
