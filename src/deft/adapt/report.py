"""A page that shows how adapting went."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from deft.adapt.record import Adaptation, Record
from deft.evaluate.page import BLUE, GREY, ORANGE, new_plot, write_page
from deft.files import write_json


def write_report(folder: Path, record: Record, result: Adaptation) -> None:
    """Writes `index.html` and its files, among them the `record` as JSON. It needs no network."""
    tallies = [point.tally for point in record.points]
    found = {name: np.concatenate([getattr(t, name) for t in tallies]) for name in asdict(tallies[0])}
    plots = {"success": _success(record), "critic": _critic(found["progress"], found["succeeded"])}
    if record.points[0].weights:
        plots["weights"] = _weights(record)
    if record.meter.calls:
        plots["costs"] = _costs(record)
    for name, figure in plots.items():
        figure.savefig(folder / f"{name}.svg")
    kinds = {
        "Finished": found["finished"],
        "Pleased the critic, and was caught by the second check": found["pleased"] & ~found["finished"],
        "Fell short": ~found["pleased"],
    }
    agreement = {
        name: ((kind & found["succeeded"]).sum(), (kind & ~found["succeeded"]).sum()) for name, kind in kinds.items()
    }
    write_json(folder / "record.json", asdict(record))
    write_page(folder, "adapt/report.html", record=record, result=result, plots=plots, agreement=agreement)


def _success(record: Record) -> Figure:
    figure, axes = new_plot("rollouts", "share")
    counts, held_out = [point.rollouts for point in record.points], [record.before, *record.rounds]
    for name, label, colour in (("succeeded", "simulator", BLUE), ("finished", "judge", ORANGE)):
        practice = [np.mean(getattr(point.tally, name)) for point in record.points]
        axes.plot(counts, practice, ".-", color=colour, alpha=0.35, label=f"practice, by the {label}")
        shares = [np.mean(getattr(tally, name)) for tally in held_out]
        axes.plot(
            np.linspace(0, counts[-1], len(shares)), shares, "o-", color=colour, label=f"held out, by the {label}"
        )
    if any(chances := [point.hint_chance for point in record.points]):
        axes.plot(counts, chances, ":", color=GREY, label="chance of a hint")
    axes.set_ylim(0, 1.02)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _weights(record: Record) -> Figure:
    figure, axes = new_plot("rollouts", "weight")
    for k, subgoal in enumerate(record.subgoals):
        counts, weights = zip(*((point.rollouts, point.weights[k]) for point in record.points), strict=True)
        axes.plot(counts, weights, label=f"{k + 1}. {subgoal[:40]}")
    axes.set_ylim(0)
    for text in figure.legend(loc="outside right center", frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def _critic(progress: np.ndarray, succeeded: np.ndarray) -> Figure:
    figure, axes = new_plot("progress, by the judge", "rollouts")
    parts = [progress[succeeded], progress[~succeeded]]
    axes.hist(parts, np.linspace(0, 1, 21).tolist(), color=[BLUE, GREY], label=["succeeded", "failed"])
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _costs(record: Record) -> Figure:
    (figure, axes), meter = new_plot("seconds, over all workers", ""), record.meter
    names, seconds = (
        ["the whole run, by the clock", *meter.calls],
        [record.seconds, *map(meter.seconds.get, meter.calls)],
    )
    bars = axes.barh(range(len(names)), np.array(seconds), color=[GREY] + [BLUE] * len(meter.calls))
    axes.bar_label(bars, ["", *(f" {count:,} call{'s' * (count > 1)}" for count in meter.calls.values())])
    axes.set_yticks(range(len(names)), [name[-45:] for name in names], parse_math=False)
    axes.invert_yaxis()
    return figure
