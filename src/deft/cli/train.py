from pathlib import Path

import deft


def main(
    model: str,
    data: list[str],
    out: Path,
    steps: int | None = None,
    minutes: float | None = None,
    modules: tuple[str, ...] = (),
    robot: Path | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    holdout: float = 0.1,
    seed: int = 0,
    device: str | None = None,
) -> None:
    """Train a policy on recordings. The same command again resumes.

    Args:
        model: A preset (rldx-tiny, rldx-1), or a checkpoint to fine-tune: a folder or a Hub id.
        data: LeRobot datasets of one robot: folders or Hub ids.
        out: The run's folder.
        steps: How many steps to train. The default depends on the model.
        minutes: How long to train, in place of --steps.
        modules: Any of motion, memory and physics, to add to a preset.
        robot: A TOML file that overrides what is inferred about the robot.
        batch_size: The default depends on the model.
        learning_rate: The default depends on the model.
        holdout: The share of episodes kept back for `deft eval --data`.
        seed: Decides the first weights, the order of samples and the held-out episodes.
        device: By default the GPU, if there is one.
    """
    print(f"Saved {deft.train_policy(**locals())}")
