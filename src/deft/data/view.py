"""Looking at episodes in Rerun."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from deft.data.dataset import Episode, open_dataset, spell
from deft.errors import require
from deft.extras import import_extra
from deft.files import new_file
from deft.progress import progress

SHOWN = 10  # episodes, unless others are asked for


def view_data(
    data: str | Path, episodes: Sequence[int] = (), save: str | Path | None = None, robot: str | Path | None = None
) -> None:
    """Play episodes one after another in the viewer, or `save` them as an `.rrd` file for it."""
    rr = import_extra("rerun", "view")
    dataset = open_dataset(data, robot, skip_damaged=True)
    known = {episode.index: episode for episode in dataset.episodes}
    require(
        set(episodes) <= set(known),
        f"{data} has no episode {spell(set(episodes) - set(known))}. It has {spell(known)}.",
    )
    chosen = [known[index] for index in episodes] or dataset.episodes[:SHOWN]
    stream = rr.RecordingStream("deft")
    with ExitStack() as stack:
        if save:
            stream.save(stack.enter_context(new_file(Path(save))))
        else:
            has_screen = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
            require(has_screen, "There is no screen for the viewer. Pass --save FILE.rrd, and open that elsewhere.")
            stream.spawn()
        stack.callback(stream.disconnect)
        report, first = stack.enter_context(progress("Sending episodes", len(chosen))), 0
        for done, episode in enumerate(chosen, 1):
            _log(rr, stream, episode, first)
            first += len(episode)
            report(done)


def _log(rr: Any, stream: Any, episode: Episode, first: int) -> None:
    robot, instructions = episode.robot, episode.instructions
    steps = [rr.TimeColumn("step", sequence=first + np.arange(len(episode)))]
    for kind in ("state", "action", "physics"):
        signals = getattr(episode, kind)
        for group in getattr(robot, kind):
            path = rr.new_entity_path([kind, group.name])
            stream.log(path, rr.SeriesLines(names=list(group.labels or map(str, range(group.width)))), static=True)
            stream.send_columns(path, steps, rr.Scalars.columns(scalars=signals[group.name]))
    cameras = {name: episode.frames(name) for name in robot.camera_names}
    for step, text in enumerate(instructions):
        stream.set_time("step", sequence=first + step)
        if step == 0 or text != instructions[step - 1]:
            stream.log("instruction", rr.TextDocument(f"Episode {episode.index}: {text}", media_type="text/plain"))
        for name, frames in cameras.items():
            jpeg = cv2.imencode(".jpg", next(frames)[..., ::-1])[1].tobytes()
            stream.log(rr.new_entity_path(["camera", name]), rr.EncodedImage(contents=jpeg, media_type="image/jpeg"))
