from pathlib import Path
from typing import Any

import tyro

import deft
from deft.cli.flags import flags, given
from deft.train.recipe import Recipe

Settings: Any = flags(Recipe)


def main(
    model: str,
    data: list[str],
    out: Path,
    settings: tyro.conf.OmitArgPrefixes[Settings],
    recipe: str | None = None,
    robot: tuple[str, ...] = (),
    device: str | None = None,
) -> None:
    """Train a policy on recordings. The same command again resumes.

    Args:
        model: A preset, such as rldx-tiny, rldx-2b, pi05-tiny or rt2-small; or the folder or Hub id of a checkpoint or
            of a vision-language model. rldx:, rt2:, oft:, pi0:, pi05: or pi0-fast: before the latter chooses that
            family; before an RT-2, it takes that one's backbone.
        data: LeRobot datasets: folders or Hub ids.
        out: The run's folder.
        settings: These override the recipe.
        recipe: small, finetune, lora, midtrain, pretrain, pi05-pretrain, pi05-posttrain, rdt, 3d or a TOML file.
            The default depends on the model.
        robot: A TOML file that overrides what is inferred about the robot; or one for each dataset, with - for none.
        device: By default the GPU, if there is one.
    """
    overrides = given(settings)
    print(f"Saved {deft.train_policy(model, data, out, recipe=recipe, robot=robot, device=device, **overrides)}")
