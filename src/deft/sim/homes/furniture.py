"""Furniture from plain shapes. A piece stands on the origin, with its back toward -y."""

from collections.abc import Callable
from typing import NamedTuple

from deft.sim.skills.scene import Vector, geom, tag

WHITE, BLACK, WOOD = (0.95, 0.95, 0.95), (0.04, 0.04, 0.05), (0.5, 0.32, 0.16)


class Kind(NamedTuple):
    width: float
    depth: float
    height: float
    shapes: Callable[[Vector], list[str]]
    """From a colour for its cloth or paint."""


def box(x: Vector, y: Vector, z: Vector, colour: Vector) -> str:
    """Each axis is given from end to end."""
    return geom("box", [abs(b - a) / 2 for a, b in (x, y, z)], colour, [(a + b) / 2 for a, b in (x, y, z)])


def _legs(x: float, y: float, height: float) -> list[str]:
    return [box((i * x, i * (x - 0.05)), (j * y, j * (y - 0.05)), (0, height), WOOD) for i in (-1, 1) for j in (-1, 1)]


def _chair(colour: Vector) -> list[str]:
    posts = [box((i * 0.23, i * 0.18), (-0.23, -0.18), (0.45, 0.95), WOOD) for i in (-1, 1)]
    seat, back = box((-0.23, 0.23), (-0.23, 0.23), (0.42, 0.48), colour), ((-0.2, 0.2), (-0.22, -0.19), (0.65, 0.93))
    return [*_legs(0.23, 0.23, 0.42), *posts, seat, box(*back, colour)]


def _bed(colour: Vector) -> list[str]:
    return [
        box((-0.75, 0.75), (-1, 1), (0, 0.25), WOOD),
        box((-0.75, 0.75), (-1, -0.94), (0, 1), WOOD),
        box((-0.72, 0.72), (-0.94, 0.97), (0.25, 0.5), WHITE),
        box((-0.74, 0.74), (-0.4, 0.99), (0.3, 0.54), colour),
        *(geom("ellipsoid", (0.3, 0.18, 0.1), WHITE, (x, -0.72, 0.57)) for x in (-0.35, 0.35)),
    ]


def _couch(colour: Vector) -> list[str]:
    dark = [0.75 * x for x in colour]
    parts = [box((-0.95, 0.95), (-0.42, 0.42), (0, 0.3), dark), box((-0.95, 0.95), (-0.42, -0.27), (0.3, 0.75), dark)]
    for i in (-1, 1):
        parts.append(box((i * 0.95, i * 0.75), (-0.42, 0.42), (0.3, 0.62), dark))
        parts.append(box((i * 0.02, i * 0.74), (-0.27, 0.42), (0.31, 0.46), colour))
        parts.append(box((i * 0.02, i * 0.74), (-0.27, -0.12), (0.48, 0.85), colour))
    return parts


def _plant(_: Vector) -> list[str]:
    tips = (0.2, 0, 0.8), (-0.2, 0.05, 0.85), (0.03, 0.2, 0.75), (0, -0.2, 0.9), (0.1, 0.1, 1.05), (-0.08, -0.06, 1.1)
    leaves = [
        tag("geom", type="ellipsoid", size=0.045, rgba=(0.1, 0.3 + tip[2] / 4, 0.12, 1), fromto=(0, 0, 0.3, *tip))
        for tip in tips
    ]
    return [geom("cylinder", (0.16, 0.17), (0.7, 0.33, 0.2), (0, 0, 0.17)), *leaves]


def _toilet(_: Vector) -> list[str]:
    return [
        box((-0.2, 0.2), (-0.35, -0.15), (0.35, 0.8), WHITE),
        box((-0.11, 0.11), (-0.3, 0.18), (0, 0.35), WHITE),
        geom("ellipsoid", (0.19, 0.26, 0.15), WHITE, (0, 0.09, 0.3)),
        geom("cylinder", (0.2, 0.015), (0.85, 0.85, 0.85), (0, 0.12, 0.44)),
    ]


def _tv(_: Vector) -> list[str]:
    return [
        box((-0.6, 0.6), (-0.2, 0.2), (0, 0.45), WOOD),
        box((-0.1, 0.1), (-0.05, 0.05), (0.45, 0.55), BLACK),
        box((-0.55, 0.55), (-0.02, 0.02), (0.53, 1.17), BLACK),
        box((-0.52, 0.52), (0.02, 0.025), (0.56, 1.14), (0.12, 0.18, 0.3)),
    ]


def _cabinet(width: float, depth: float, height: float) -> Kind:
    def shapes(colour: Vector) -> list[str]:
        x, y = width / 2, depth / 2
        doors = [box((i * 0.01, i * (x - 0.03)), (y - 0.02, y), (0.08, height - 0.05), colour) for i in (-1, 1)]
        return [box((-x, x), (-y, y - 0.02), (0, height), WOOD), *doors]

    return Kind(width, depth, height, shapes)


KINDS = {
    "chair": Kind(0.46, 0.46, 0.95, _chair),
    "bed": Kind(1.5, 2, 1, _bed),
    "plant": Kind(0.44, 0.44, 1.1, _plant),
    "toilet": Kind(0.4, 0.7, 0.8, _toilet),
    "tv": Kind(1.2, 0.4, 1.17, _tv),
    "couch": Kind(1.9, 0.84, 0.85, _couch),
    "table": Kind(
        1.3, 0.8, 0.75, lambda _: [*_legs(0.62, 0.37, 0.67), box((-0.65, 0.65), (-0.4, 0.4), (0.67, 0.75), WOOD)]
    ),
    "bathtub": Kind(1.6, 0.7, 0.55, lambda _: [box((-0.8, 0.8), (-0.35, 0.35), (0, 0.55), WHITE)]),
    "wardrobe": _cabinet(1.2, 0.6, 2),
    "counter": _cabinet(1.8, 0.6, 0.9),
    "dresser": _cabinet(0.8, 0.45, 0.7),
}
TARGETS = "chair", "bed", "plant", "toilet", "tv", "couch"
ROOMS = {
    "living room": ("couch", "tv", "table", "plant", "dresser"),
    "kitchen": ("counter", "counter", "table", "chair", "chair", "wardrobe"),
    "bedroom": ("bed", "wardrobe", "dresser"),
    "study": ("table", "chair", "wardrobe", "plant"),
    "hall": ("dresser", "wardrobe"),
    "bathroom": ("toilet", "bathtub", "dresser"),
}
