"""The limits that a robot's description puts on its actions."""

import numpy as np

from deft.robot.robot import ActionGroup


def enforce(group: ActionGroup, actions: np.ndarray, position: np.ndarray | None) -> np.ndarray:  # [H, d]
    """A robot that is outside its range at `position` is led back at the allowed step, not made to jump."""
    actions = actions.clip(group.low or -np.inf, group.high or np.inf).astype(np.float32)
    if not group.max_step:
        return actions
    step = np.array(group.max_step, np.float32)
    if group.delta:
        return actions.clip(-step, step)
    last = actions[0] if position is None else position
    for row in actions:
        last = row[:] = row.clip(last - step, last + step)
    return actions
