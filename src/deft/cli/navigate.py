from pathlib import Path
from typing import Any

import tyro

import deft
from deft.cli.flags import flags, given
from deft.cli.output import print_json, print_table, unused_path
from deft.navigation.settings import BagSettings, Settings

Flags: Any = flags(Settings)
BagFlags: Any = flags(BagSettings)


def main(
    settings: tyro.conf.OmitArgPrefixes[Flags],
    episodes: int = 1,
    out: Path | None = None,
    workers: int = 1,
    json: bool = False,
) -> None:
    """Let a team of robots search generated homes for an object.

    Args:
        settings: The task and the team. Models are folders or Hub ids.
        episodes: Each is another home.
        out: A folder for each one's video and result. A single search goes to a new one in runs/ by default.
        workers: Searches that run side by side.
        json: Print one JSON object.
    """
    if not out and episodes == 1:
        out = unused_path("runs", "search-{}")
    score = deft.navigate(episodes, out, workers=workers, **given(settings))
    if json:
        print_json(score)
        return
    row = f"{score.success_rate:.0%} of {episodes}", "{:.0%} to {:.0%}".format(*score.interval)
    header = "Succeeded", "95% interval", "SPL", "Steps", "Time to plan"
    print_table(header, [(*row, f"{score.spl:.2f}", f"{score.steps:.0f}", f"{score.step_ms:.1f} ms")])
    print(f"Masks came from {score.masks}.")
    if tally := score.advice:
        print(
            f"Of {tally.asked} questions, {tally.late} got a late reply and {tally.bad} a bad one. {tally.last_error}"
        )
    if out:
        print(f"Watch it: {out / '000.mp4'}")


def map_bags(
    bags: list[Path],
    /,
    out: Path,
    settings: tyro.conf.OmitArgPrefixes[BagFlags],
    things: tuple[str, ...] = (),
    detector: str = "google/owlvit-base-patch32",
    side: float = 100,
) -> None:
    """Map a recorded run.

    Args:
        bags: ROS 2 bags, one for each robot.
        out: A new folder.
        settings: How to read them.
        things: What to look for and mark, such as chair "potted plant".
        detector: The model that finds them.
        side: Of the square around the start that the robots stay in, in metres.
    """
    made = deft.map_bags(bags, out, things, detector, side, **given(settings))
    print(f"{made.frames} frames show {made.explored:.0f} square metres: {made.picture}")
