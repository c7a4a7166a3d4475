from pathlib import Path

import deft
from deft.cli.output import print_table


def main(
    data: str,
    out: Path,
    episodes: int | None = None,
    seed: int = 0,
    segmenter: str = "facebook/sam-vit-base",
    restyler: str | None = None,
    steps: int = 30,
    chat: str | None = None,
    endpoint: str | None = None,
    workers: int = 1,
    ray: str | None = None,
    robot: Path | None = None,
) -> None:
    """Make a larger dataset, with copies of each episode in other scenes. The same command again resumes.

    Args:
        data: A LeRobot dataset: a folder or a Hub id.
        out: The job's folder. The new dataset is its dataset/.
        episodes: How many to add. By default three of each.
        seed: Decides the scenes.
        segmenter: The SAM that finds the surfaces to give new textures.
        restyler: A Wan VACE video model to use instead, as a folder or a Hub id. It needs a large GPU.
        steps: Of that model's solver.
        chat: A vision-language model that judges the clips: a folder or a Hub id, or its name at the endpoint.
        endpoint: An OpenAI-compatible one, such as http://localhost:8000/v1.
        workers: Local processes, each with its own copy of the models.
        ray: The address of a Ray cluster to work on instead.
        robot: A TOML file that overrides what is inferred about the robot.
    """
    made = deft.synthesize(**locals())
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
