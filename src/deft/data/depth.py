"""A recording's depth: which columns hold it and its calibration, and reading them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from deft.data.tables import Rows
from deft.errors import require
from deft.robot.depth import METRES, Calibration, View, in_metres, require_calibration
from deft.robot.robot import Camera, Depth

DEPTH, CALIBRATION = "observation.depth.{}", {kind: f"observation.{kind}.{{}}" for kind in Calibration._fields}


def describe_depth(camera: Camera, features: dict[str, Any], episodes: Sequence[Rows], stated: Depth) -> Depth | None:
    """What a recording says counts before what is `stated`. A matrix that never changes is kept as the camera's own."""
    known = stated.column, DEPTH.format(camera.name), f"{camera.column}_depth", f"{camera.column}.depth"
    if not (column := next((key for key in known if key in features), None)):
        return None
    unit, fixed = (features[column].get("info") or {}).get("depth_unit") or stated.unit, dict[str, Any]()
    for (kind, pattern), side in zip(CALIBRATION.items(), (3, 4), strict=True):
        if (name := pattern.format(camera.name)) in episodes[0].numeric_columns():
            rows = np.concatenate([episode.column(name) for episode in episodes])
            is_fixed = rows.shape[1] == side**2 and np.allclose(rows, rows[0], atol=1e-6)
            fixed[kind] = tuple(map(tuple, rows[0].reshape(side, side).tolist())) if is_fixed else ()
    return replace(stated, column=column, unit=unit if unit in METRES else None, **fixed)


def read_calibration(rows: Rows, camera: Camera) -> Calibration:  # [T, 3, 3], [T, 4, 4]
    found, where = [], f"camera {camera.name!r} in episode {rows.index}"
    for (kind, pattern), side in zip(CALIBRATION.items(), (3, 4), strict=True):
        name = pattern.format(camera.name)
        flat = rows.column(name) if name in rows.numeric_columns() else np.ravel(getattr(camera.depth, kind))[None]
        require(
            flat.shape[1] == side**2,
            f"The {where} has no {kind}. Give the {side}x{side} matrix as `{kind}` under [depth.{camera.name}] in a "
            f"robot file, or for each step in a column {name}.",
        )
        found.append(np.broadcast_to(flat.reshape(-1, side, side), (rows.length, side, side)).astype(np.float32))
    require_calibration(calibration := Calibration(*found), camera.size or (), where)
    return calibration


def read_views(rows: Rows, camera: Camera, steps: np.ndarray | None = None) -> Iterator[View]:
    depth, steps = camera.depth, np.arange(rows.length) if steps is None else steps
    where, advice = f"camera {camera.name!r} in episode {rows.index}", f"under [depth.{camera.name}] in a robot file"
    require(depth and depth.column, f"The {where} has no depth. Name its `column` {advice}.")
    assert depth
    require(depth.column not in rows.clips, f"{depth.column} is video, which loses millimetres. Store depth as images.")
    require(depth.unit, f"{depth.column} does not state its unit. Give `unit` as m or mm {advice}.")
    calibration = read_calibration(rows, camera)
    for step, raw in zip(steps, rows.pictures(depth.column or "", steps, is_raw=True), strict=True):
        require(
            raw.shape == camera.size, f"The depth of {where} is {raw.shape}. Align it to its {camera.size} picture."
        )
        yield View(in_metres(raw, depth.unit or "", where), *(matrices[step] for matrices in calibration))
