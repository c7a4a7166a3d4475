from pathlib import Path
from typing import Any

import tyro

import deft
from deft.cli.flags import flags, given
from deft.cli.output import print_json, print_table, unused_path
from deft.standup.settings import Settings, TaskName

Flags: Any = flags(Settings)


def train(
    out: Path,
    settings: tyro.conf.OmitArgPrefixes[Flags],
    model: str | None = None,
    robot: Path | None = None,
    device: str | None = None,
) -> None:
    """Teach a humanoid to stand up. The same command again resumes.

    Args:
        out: The run's folder.
        settings: What to learn, and for how long.
        model: A run to go on from, or g1 for the policy that comes with Deft.
        robot: The TOML file of a humanoid. By default the Unitree G1.
        device: By default the GPU, if there is one.
    """
    done = deft.train_standup(out, model, robot, device, **given(settings))
    print(f"{done.steps:,} control steps in {done.seconds / 60:.1f} minutes: {out / 'training.png'}")
    print(f"Score it: deft standup eval {out}")


def evaluate(
    model: str = "g1",
    /,
    task: TaskName = "ground",
    episodes: int = 250,
    seed: int = 0,
    robot: Path | None = None,
    ground_friction: float = 0.8,
    json: bool = False,
) -> None:
    """Score a stand-up policy, with no help.

    Args:
        model: A run, or g1 for the policy that comes with Deft.
        task: How the robot lies.
        episodes: Each is another robot.
        seed: Decides them.
        robot: The TOML file of a humanoid, if not the one that the policy was trained on.
        ground_friction: A contact's friction is the mean of this and the robot's, which is 0.1 to 1.
        json: Print one JSON object.
    """
    score = deft.evaluate_standup(model, task, episodes, seed=seed, robot=robot, ground_friction=ground_friction)
    if json:
        print_json(score)
        return
    row = (
        task,
        f"{score.success_rate:.0%} ({score.successes} of {episodes})",
        "{:.0%} to {:.0%}".format(*score.interval),
    )
    header = "Task", "Succeeded", "95% interval", "Seconds to stand", "Action change"
    print_table(header, [(*row, score.seconds_to_stand or "", f"{score.action_change:.3f}")])


def play(
    model: str = "g1", /, task: TaskName = "ground", seed: int = 0, robot: Path | None = None, out: Path | None = None
) -> None:
    """Film a humanoid as it stands up.

    Args:
        model: A run, or g1 for the policy that comes with Deft.
        task: How the robot lies.
        seed: Decides its masses, gains and start.
        robot: The TOML file of a humanoid, if not the one that the policy was trained on.
        out: The MP4 to write. By default a new one in runs/.
    """
    out = out or unused_path("runs", "standup-{}.mp4")
    score = deft.play_standup(out, model, task, seed=seed, robot=robot)
    print(f"It stood after {score.seconds_to_stand:.1f} s." if score.successes else "It failed.", f"Watch it: {out}")


def export(model: str = "g1", /, *, out: Path, robot: Path | None = None) -> None:
    """Write a stand-up policy as ONNX, with its observation layout and gains.

    Args:
        model: A run, or g1 for the policy that comes with Deft.
        out: The new file.
        robot: The TOML file of a humanoid, if not the one that the policy was trained on.
    """
    print(f"Wrote {deft.export_standup(out, model, robot=robot)}")
