"""Scenes as MJCF. Each episode compiles its own, which takes milliseconds.

The table's top is at z = 0. The scene camera looks along +y, so +x is on its right. Units are metres and seconds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

TIMESTEP = 0.005
HALF = 0.018  # of a block's side
COLOURS = {"red": (0.9, 0.1, 0.1), "green": (0.1, 0.8, 0.1), "blue": (0.1, 0.25, 1), "yellow": (1, 0.9, 0.05)}
GHOST: dict[str, Any] = {"contype": 0, "conaffinity": 0, "mass": 0}  # is seen, and lets things through
UNSEEN = 3  # a group of geoms that is not drawn
Vector = Sequence[float] | np.ndarray


def tag(kind: str, /, *children: str, **attributes: Any) -> str:
    def spell(value: Any) -> str:
        return " ".join(map(str, value)) if isinstance(value, tuple | list | np.ndarray) else str(value)

    spelled = "".join(f' {name}="{spell(value)}"' for name, value in attributes.items())
    return f"<{kind}{spelled}>{''.join(children)}</{kind}>"


def geom(shape: str, size: Vector, colour: Vector, pos: Vector = (0, 0, 0), **more: Any) -> str:
    return tag("geom", type=shape, size=size, rgba=(*colour, 1), pos=pos, **more)


def loose(name: str, pos: Vector, *geoms: str) -> str:
    return tag("body", tag("freejoint", name=name), *geoms, name=name, pos=pos)


def fixed(name: str, pos: Vector, *geoms: str) -> str:
    return tag("body", *geoms, name=name, pos=pos)


class Looks:
    """An episode's shapes, colours, light and camera. Nothing that the hard split draws occurs in the other."""

    def __init__(self, random: np.random.Generator, is_hard: bool, decor: np.random.Generator | None) -> None:
        """`decor` changes the table and the light further, by anything from nothing to as much as the hard split."""
        self._random, self._is_hard, self._decor = random, is_hard, decor

    def tint(self, colour: Vector) -> np.ndarray:
        return np.clip(colour + self._away(0.05, 0.15, 3), 0, 1)

    def shape(self, usual: tuple[str, Vector], *unseen: tuple[str, Vector]) -> tuple[str, Vector]:
        return unseen[self._random.integers(len(unseen))] if self._is_hard else usual

    def block(self, name: str, xy: Vector, colour: Vector, above: float = 0, mass: float = 0.1, **more: Any) -> str:
        shape, size = self.shape(("box", (HALF,) * 3), ("box", (0.014, 0.022, HALF)), ("cylinder", (0.02, HALF)))
        return loose(name, (*xy, HALF + above), geom(shape, size, self.tint(colour), mass=mass, **more))

    def room(self) -> str:
        table = self.tint((0.35, 0.35, 0.35))
        parts = [_patch(i, self._random, self.tint, table) for i in range(4 * self._is_hard)]
        light = np.full(3, 0.5 + self._away(0.05, 0.15, 1))
        if decor := self._decor:
            most = 0.15 * decor.random()
            table, light = table + decor.uniform(-most, most, 3), light + decor.uniform(-most, most)
            parts += [_patch(i, decor, lambda x: x + decor.uniform(-most, most, 3), table) for i in range(4, 8)]
        eye = np.array([0, -0.42, 0.62]) + self._away(0.004, 0.012, 3)
        turn = np.array([34, 0, 0]) + self._away(0.3, 1, 3)
        return "".join(
            [
                tag("light", directional="true", dir=(0.3, 0.5, -1), diffuse=light, specular=(0, 0, 0)),
                tag("camera", name="scene", pos=eye, euler=turn, fovy=35),
                tag("geom", name="table", type="plane", size=(1, 1, 1), group=UNSEEN, contype=0),
                geom("box", (0.6, 0.6, 0.01), table, (0, 0, -0.01), **GHOST),
                *parts,
            ]
        )

    def _away(self, least: float, most: float, count: int) -> np.ndarray:
        """A change that is never small in the hard split, and none in the other."""
        return self._random.uniform(least, most, count) * self._random.choice([-1, 1], count) * self._is_hard


def _patch(layer: int, random: np.random.Generator, tint: Callable[[np.ndarray], Vector], table: np.ndarray) -> str:
    size, place = (*random.uniform(0.03, 0.1, 2), 1e-4), (*random.uniform(-0.25, 0.25, 2), 1e-4 * layer)
    return geom("box", size, tint(table), place, euler=(0, 0, random.uniform(0, 90)), **GHOST)


def scene(world: Sequence[str], sections: Sequence[str]) -> str:
    return tag(
        "mujoco",
        tag("option", timestep=TIMESTEP, integrator="implicitfast", cone="elliptic", impratio=20),
        tag("size", memory="2M"),
        tag("statistic", extent=1, center=(0, 0, 0)),
        tag("visual", tag("map", znear=0.01, zfar=5), tag("headlight", active=0)),
        tag(
            "default",
            tag("geom", friction=(0.8, 0.01, 0.002), solref=(0.01, 1), solimp=(0.95, 0.99, 0.001)),
            tag("light", ambient=(0.55, 0.55, 0.55), castshadow="false"),
            tag("site", group=UNSEEN),
        ),
        tag("worldbody", *world),
        *sections,
    )
