"""Joining a new chunk to the command that was sent last, which only the robot's side knows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

FADE = 0.25  # of a chunk


def hand_over(chunk: np.ndarray, row: int, last: np.ndarray, groups: Sequence[dict[str, Any]], fade: bool) -> None:
    """Change `chunk` [H, all groups] from `row` on. Its row before that stands for the step at which `last` was sent.

    Only joint targets that follow the state are faded. A gripper's switch must not lag, and rotations do not add.
    """
    start = 0
    for group in groups:
        columns = slice(start, start := start + group["width"])
        rows, before = chunk[row:, columns], last[columns]
        if fade and row and len(rows) and group["relative_to"] and not group["rotation"]:
            weights = (1 - np.arange(len(rows)) / (FADE * len(chunk))).clip(0)[:, None]
            low, high = (np.array(group[key] or sign * np.inf) for key, sign in (("low", -1), ("high", 1)))
            # A robot on its way back into range is outside it already, and must be taken no further.
            low, high = np.minimum(low, rows), np.maximum(high, rows)
            rows[:] = (rows + weights * (before - chunk[row - 1, columns])).clip(low, high)
        for target in rows if group["max_step"] and not group["delta"] else ():
            before = target[:] = target.clip(before - group["max_step"], before + group["max_step"])
