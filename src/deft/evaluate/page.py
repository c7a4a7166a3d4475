"""The look that all reports share."""

from pathlib import Path

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#2563a8", "#e0662a", "#8a94a3"


def write_page(folder: Path, template: str, **values: object) -> None:
    """`template` is a path within the package. Every value is escaped."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader("deft", ""), autoescape=True, trim_blocks=True)
    (folder / "index.html").write_text(pages.get_template(template).render(values), "utf-8")


def new_plot(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure((9, 3), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up, axisbelow=True)
    axes.grid(which="both", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
