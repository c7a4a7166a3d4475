from pathlib import Path
from typing import Any

import tyro

import deft
from deft.cli.flags import flags, given
from deft.cli.output import print_json, print_table
from deft.synth.settings import Settings

Flags: Any = flags(Settings)


def main(
    data: str,
    out: Path,
    settings: tyro.conf.OmitArgPrefixes[Flags],
    task: str | None = None,
    workers: int = 1,
    ray: str | None = None,
    robot: Path | None = None,
    json: bool = False,
) -> None:
    """Turn a small recording into a larger, checked dataset. The same command again resumes.

    Args:
        data: A LeRobot dataset: a folder or a Hub id.
        out: The job's folder. The new dataset is its dataset/.
        settings: How to make episodes. Models are folders or Hub ids.
        task: The recording's simulated task, as for `deft collect`. It gives new scenes, and replays their labels.
        workers: Local processes, each with its own copy of the models.
        ray: The address of a Ray cluster to work on instead.
        robot: A TOML file that overrides what is inferred about the robot.
        json: Print one JSON object.
    """
    made = deft.synthesize(data, out, task, workers=workers, ray=ray, robot=robot, **given(settings))
    if json:
        print_json(made)
        return
    print(f"{made.dataset} holds {made.recorded} recorded episodes and {made.kept} new ones.")
    print(f"{made.rejected} were rejected. Look them over: {made.review}")


def vqa(
    data: str,
    out: Path,
    count: int = 3000,
    holdout: float = 0.2,
    seed: int = 0,
    camera: str | None = None,
    robot: Path | None = None,
) -> None:
    """Make questions about a recording's pictures, to tune a vision-language model on.

    Args:
        data: A LeRobot dataset: a folder or a Hub id.
        out: A new folder.
        count: The most questions. Balancing the answers may leave fewer.
        holdout: The share of episodes whose questions go to the test file.
        seed: Decides the split and the frames.
        camera: By default the first.
        robot: A TOML file that overrides what is inferred about the robot.
    """
    made = deft.make_questions(data, out, count, holdout, seed, camera, robot)
    rows = [(kind, str(count), str(made.counts["test"][kind])) for kind, count in made.counts["train"].items()]
    print_table(["Questions", made.train, made.test], rows)
