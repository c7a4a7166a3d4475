"""One map from the recorded runs of a team."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from deft.assist.detect import DETECTOR
from deft.errors import require
from deft.files import new_folder, parse
from deft.navigation.bags import Bag
from deft.navigation.drawing import draw_map
from deft.navigation.finder import find_masks
from deft.navigation.frames import Body
from deft.navigation.goals import find_frontiers
from deft.navigation.maps import CELL, SURE, SharedMap
from deft.navigation.odometry import align
from deft.navigation.settings import BagSettings
from deft.navigation.terrain import Terrain
from deft.progress import progress


@dataclass(frozen=True)
class Survey:
    picture: str
    frames: int
    explored: float
    """Square metres."""


def map_bags(
    bags: Sequence[str | Path],
    out: str | Path,
    things: Sequence[str] = (),
    detector: str = DETECTOR,
    side: float = 100,
    **chosen: Any,
) -> Survey:
    """The arguments are those of `deft navigate map`. The world is the first bag's."""
    require(bags, "Name at least one bag.")
    settings, shared, count, robots = parse(BagSettings, chosen, "The settings"), SharedMap(body := Body(), side), 0, {}
    opened = [Bag(Path(path), settings) for path in bags]
    with new_folder(Path(out)) as draft, progress("Mapping", len(bags)) as report:
        for i, bag in enumerate(opened):
            start = align(bag.first_scan(), opened[0].first_scan()) if i else np.eye(4)
            for frame in bag.frames():
                masks = find_masks(np.ascontiguousarray(frame.picture), things, detector)
                shared.add(
                    seen := replace(frame, extrinsics=start @ frame.extrinsics, masks=masks).checked(str(bag.path))
                )
                report(i, f"{(count := count + 1)} frames")
            robots[i] = seen.pose(body), None
        terrain = Terrain(shared, body, [])
        Image.fromarray(draw_map(shared, robots, find_frontiers(terrain))).save(draft / "map.png")
        layers = {"obstacles": shared.solid > 0, "explored": shared.explored, "top_view": shared.colours}
        found = np.array([shared.things[name][terrain.crop] >= SURE for name in things])
        arrays: dict[str, Any] = {name: layer[terrain.crop] for name, layer in layers.items()}
        np.savez_compressed(
            draft / "map.npz", **arrays, things=found, names=things, origin=terrain.patch.low * CELL, cell=CELL
        )
    return Survey(str(Path(out, "map.png")), count, float(shared.explored.sum() * CELL**2))
