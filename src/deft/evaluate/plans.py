"""What a 3D policy saw and meant at each plan: as a picture, and for Rerun."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from deft.extras import import_extra
from deft.files import replaced_file
from deft.robot.cloud import world_points
from deft.robot.depth import Calibration, View

SHOWN = 6  # plans in a picture


class Plan(NamedTuple):
    step: int
    observation: Mapping[str, Any]
    spatial: Mapping[str, np.ndarray]


def draw_plans(path: Path, plans: Sequence[Plan]) -> None:
    """Keyposes are numbered stars and point flow is lines, in the first camera. Heatmaps follow below."""
    plans = [plans[i] for i in np.unique(np.linspace(0, len(plans) - 1, SHOWN).round().astype(int))]
    has_heat = "heatmaps" in plans[0].spatial
    figure = Figure((2.4 * len(plans), 2.7 + 1.7 * has_heat), layout="constrained")
    grid = figure.subplots(1 + has_heat, len(plans), squeeze=False, height_ratios=[3, 2][: 1 + has_heat])
    for (step, seen, spatial), (axes, *below) in zip(plans, grid.T, strict=True):
        name, picture = next(iter(seen["images"].items()))
        camera = Calibration(seen["intrinsics"][name], seen["extrinsics"][name])
        axes.imshow(picture)
        axes.set(title=f"step {step}", autoscale_on=False)
        if "point_flow" in spatial:
            axes.plot(*np.moveaxis(camera.project(spatial["point_flow"]), -1, 0), ".-", color="cyan", lw=0.6, ms=2)
        for order, places in enumerate(camera.project(spatial.get("keyposes", np.zeros((0, 1, 3)))), 1):
            axes.plot(*places.T, "*", color="magenta", markeredgecolor="white", ms=12)
            for place in places:
                axes.annotate(str(order), place, (5, 5), textcoords="offset points", color="white")
        for heat in below:
            heat.imshow(_heated(spatial))
    for axes in grid.flat:
        axes.set_axis_off()
    with replaced_file(path) as draft:
        figure.savefig(draft, dpi=90)


def log_plans(path: Path, plans: Sequence[Plan]) -> None:
    rr = import_extra("rerun", "view")
    with replaced_file(path) as draft:
        stream = rr.RecordingStream("deft")
        stream.save(draft)
        stream.log("world", rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
        for step, seen, spatial in plans:
            stream.set_time("step", sequence=step)
            for name, depth in seen["depth"].items():
                view = View(*(seen[kind][name] for kind in View._fields))
                cloud = rr.Points3D(world_points(view)[depth > 0], colors=seen["images"][name][depth > 0])
                stream.log(rr.new_entity_path(["world", "cloud", name]), cloud)
            if "keyposes" in spatial:
                stream.log(
                    "world/keyposes", rr.Points3D(spatial["keyposes"].reshape(-1, 3), radii=0.01, colors=[255, 0, 255])
                )
            if "point_flow" in spatial:
                stream.log(
                    "world/point_flow", rr.LineStrips3D(spatial["point_flow"].swapaxes(0, 1), colors=[0, 255, 255])
                )
            if "heatmaps" in spatial:
                stream.log("heatmaps", rr.Image(_heated(spatial)))
        stream.disconnect()


def _heated(spatial: Mapping[str, np.ndarray]) -> np.ndarray:  # -> uint8 [2 S, 3 S, 3]: a row for each pass
    heat = spatial["heatmaps"] / spatial["heatmaps"].max((2, 3), keepdims=True)
    blended = spatial["views"] + heat[..., None] * (255 * colormaps["spring"](heat)[..., :3] - spatial["views"])
    return np.concatenate(np.concatenate(blended, 1), 1).astype(np.uint8)
