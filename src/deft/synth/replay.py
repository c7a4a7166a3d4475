"""Playing a sequence of actions in a simulator."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deft.robot.scaling import Signals
from deft.sim.collect import stack_steps
from deft.sim.simulator import Scripted
from deft.synth.generators import Scene, Videos

SETTLING = 0.2  # seconds of the last action, for what was let go to land


class Labelled(NamedTuple):
    videos: Videos
    state: Signals  # [T, d]
    action: Signals


def replay(
    simulator: Scripted, scene: Scene, action: Signals, cameras: Sequence[str], is_restyled: bool = False
) -> tuple[Labelled, bool]:
    """Also whether that did the task."""
    scene.open(simulator, is_restyled)
    steps = [dict(zip(action, rows, strict=True)) for rows in zip(*action.values(), strict=True)]
    seen, statuses = [simulator.observe(cameras)], []
    for step in steps:
        statuses.append(simulator.step(step))
        seen.append(simulator.observe(cameras))
    statuses += [simulator.step(steps[-1]) for _ in range(round(SETTLING * (simulator.robot.fps or 0)))]
    videos = {name: [each["images"][name] for each in seen] for name in cameras}
    ending = next((status for status in statuses if status.is_over), statuses[-1])
    return Labelled(videos, stack_steps([each["state"] for each in seen[:-1]]), action), ending.succeeded


def disturbed(action: Signals, share: float, random: np.random.Generator, is_steady: bool) -> dict[str, np.ndarray]:
    """By this `share` of each number's deviation: alike at all steps, or anew at each."""
    return {
        name: x + share * x.std(0) * random.normal(size=x.shape[1:] if is_steady else x.shape)
        for name, x in action.items()
    }
