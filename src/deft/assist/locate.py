"""Points on a named thing, from one camera with depth."""

import numpy as np

from deft.assist.detect import detect
from deft.assist.segment import segment
from deft.errors import DeftError
from deft.robot.cloud import world_points
from deft.robot.depth import View

ABOVE_TABLE, GAP = 0.005, 0.02  # metres


def locate(picture: np.ndarray, view: View, phrase: str, detector: str, segmenter: str) -> np.ndarray:  # -> [n, 3]
    """Under the mask of the best box that holds any depth."""
    for _, box in detect(picture, phrase, detector):
        if (_inside(box, view) & (view.depth > 0)).any():
            mask = segment(picture, box[None].round(1), segmenter)[0] & (view.depth > 0)
            return world_points(view)[mask] if mask.any() else standing_in(box, view)
    raise DeftError(f"{detector} finds no {phrase!r} in the first camera, or that has no depth there.")


def standing_in(box: np.ndarray, view: View) -> np.ndarray:  # -> [n, 3]
    """With no model: what lies in a box of pixels, but for the surface below it and whatever hovers above."""
    points = world_points(view)[_inside(box, view) & (view.depth > 0)]
    above = points[points[:, 2] > points[:, 2].min(initial=np.inf) + ABOVE_TABLE]
    heights = np.sort(above[:, 2])
    return above[above[:, 2] <= heights[np.argmax(np.diff(heights, append=np.inf) > GAP)]] if len(above) else points


def spread(points: np.ndarray, count: int) -> np.ndarray:  # [n, 3] -> [count, 3]
    return points[np.random.default_rng(0).choice(len(points), count, replace=len(points) < count)].astype(np.float32)


def _inside(box: np.ndarray, view: View) -> np.ndarray:
    rows, columns = np.indices(view.depth.shape) + 0.5
    return (box[0] <= columns) & (columns <= box[2]) & (box[1] <= rows) & (rows <= box[3])
