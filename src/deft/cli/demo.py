from pathlib import Path

import deft
from deft.cli.output import print_json, print_scores


def main(
    out: Path = Path("runs/demo"),
    episodes: int = 50,
    seed: int = 0,
    minutes: float = 5,
    demonstrations: int = 320,
    json: bool = False,
) -> None:
    """Collect, train, evaluate and report, on a laptop.

    Args:
        out: Folder for the data, the policy and the report.
        episodes: Evaluation episodes of each task.
        seed: Decides the start states and the training.
        minutes: How long to train.
        demonstrations: How many to collect, over all tasks.
        json: Print one JSON object.
    """
    result = deft.run_demo(out, episodes, seed, minutes, demonstrations)
    if json:
        print_json(result)
    else:
        print_scores(result.tasks)
        print(f"Open the report: {(out / 'report/index.html').resolve().as_uri()}")
